"""Reconciles a LoRA checkpoint with a running job on what tensors do not show: config and scale.

A LoRA adds `scale × lora_A @ lora_B` to a weight of its frozen *base* model. The scale is a
setting, so the same tensors make another model in a job that has another scale.
"""

from __future__ import annotations

from math import isclose
from typing import Any

from msgspec.structs import replace

from ..conventions.config import read_head_counts
from ..conventions.lora import compute_alpha_divisor, find_lora_variant, is_rslora
from ..errors import InputError
from ..evidence.family import recognise_transformers_family
from ..model.model import Model, get_lora_settings
from .paddle_objects import unwrap_model


def lend_base_config(adapter: Model, live_model: Any) -> Model:
    """Gives a PEFT adapter the config of the job's base model, which shows the fused weights."""
    live_config = getattr(unwrap_model(live_model), "config", None)
    if live_config is None or not hasattr(live_config, "to_dict"):
        return adapter
    config = live_config.to_dict()
    family = adapter.family
    if not family.is_given:
        family = recognise_transformers_family(config)
    heads = read_head_counts(config, given_query=None, given_kv=None)
    return replace(adapter, config=config, family=family, heads=heads)


def check_lora_scale(adapter: Model, live_model: Any) -> None:
    """Refuses a job with another LoRA scale. `adapter` is already converted for the job."""
    settings = get_lora_settings(adapter)
    alpha = settings.get("lora_alpha")
    if not isinstance(alpha, int | float):  # A flex checkpoint, for one, records no settings.
        return
    if find_lora_variant(settings):  # A variant has a scale of its own.
        return
    for name, layer in unwrap_model(live_model).named_sublayers():
        job_scale = vars(layer).get("scaling")
        rank = vars(layer).get("r")
        if job_scale is None or rank is None:
            continue
        saved_scale = alpha / compute_alpha_divisor(rank, settings)
        if not isclose(job_scale, saved_scale, rel_tol=1e-9):
            raise InputError(
                f"the job scales the LoRA of {name} by {job_scale:g}, but the checkpoint's is "
                f"scaled by {saved_scale:g}\nBuild the job's with lora_alpha={alpha:g} and "
                f"rslora={is_rslora(settings)}."
            )
