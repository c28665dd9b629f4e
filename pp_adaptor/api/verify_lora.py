"""Puts a Paddle library's LoRA on its base, so that `verify --run` has a whole model to run.

A *side* is the source or the target of the comparison. The base is the first of these that exists:
the source of a merge or the model of --base, the base weights in the LoRA's own checkpoint, or the
other side's checkpoint.

The LoRA's tensors are never changed. A base of another library or tensor degree is converted to fit
the LoRA, and the report then says so.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence

from msgspec.structs import replace

from ..changes.adapters import has_base_weights, has_lora
from ..changes.fusing import fuse_sublayers, unfuse_sublayers
from ..conventions.config import Config
from ..conventions.lora import parse_factor_key
from ..errors import InputError, list_some
from ..extract import Extraction
from ..families.catalog import load_job_family, load_libraries
from ..layouts import LAYOUTS
from ..live.forward.library_codes import has_library_classes
from ..model.model import Model, get_lora_settings, make_adapter, make_full_model
from ..model.notes import Notes
from ..model.request import Request
from ..model.steps import MergeLora, Step, find_step
from ..model.values import Reader
from ..segment.plan import plan_conversion
from ..segment.run import run_plan
from ..segment.target import choose_target_job
from ..segment.work import Checkpoint
from ..verification.findings import Findings
from .verify_peft import Side


def put_lora_on_base(
    side: Side, other: Side, plan: Sequence[Step], findings: Findings
) -> Extraction:
    """Returns a side as one checkpoint, with all that a library needs to run its LoRA, if any."""
    adapter = side.adapter or side.checkpoint
    if not has_lora(adapter.model) or not has_library_classes(adapter):
        if side.adapter:
            raise InputError("nothing says which code puts its LoRA on the base")
        return side.checkpoint
    settings = _infer_settings(adapter.model) | get_lora_settings(adapter.model)
    if "lora_alpha" not in settings:
        settings |= _borrow_scale(other.adapter or other.checkpoint, settings["r"], plan, findings)

    if side.adapter:
        base = side.checkpoint
    elif has_base_weights(adapter.model):
        return dataclasses.replace(adapter, model=make_adapter(adapter.model, settings))
    else:
        base = _take_base(other.checkpoint)
    base = _fit_base(base, adapter, findings)
    if missing_keys := _list_missing_weights(base.model, adapter.model):
        raise InputError(
            f"its LoRA adapts {list_some(missing_keys, most=2)}, which the base does not have\n"
            "Pass the base that the LoRA's job has loaded."
        )
    model = _overlay_weights(base.model, adapter.model)
    return dataclasses.replace(base, model=make_adapter(model, settings))


def _infer_settings(model: Model) -> Config:
    """Returns the rank and the adapted sublayers, as the LoRA's tensors show them."""
    ranks = set()
    paths: dict[str, None] = {}
    for key, parameter in model.parameters():
        factor = parse_factor_key(key)
        if factor and factor.letter == "A":
            ranks.add(parameter.shape[-1])
            path, _, _ = factor.weight.rpartition(".")
            paths[re.escape(path)] = None
    return {"r": max(ranks, default=1), "target_modules": list(paths)}


def _borrow_scale(other: Extraction, rank: int, plan: Sequence[Step], findings: Findings) -> Config:
    """Returns the scale of a LoRA that was saved without one: the merge's, or the other side's."""
    merge = find_step(plan, MergeLora)
    if merge and merge.alpha is not None:
        return {"lora_alpha": merge.alpha}
    findings.leave_unchecked("by running, the LoRA's scale: a side has no lora_alpha of its own")
    other_settings = get_lora_settings(other.model)
    is_rslora = bool(other_settings.get("rslora") or other_settings.get("use_rslora"))
    return {"lora_alpha": other_settings.get("lora_alpha", rank), "rslora": is_rslora}


def _take_base(checkpoint: Extraction) -> Extraction:
    """Returns a checkpoint without its LoRA, and refuses one that has nothing else."""
    if has_lora(checkpoint.model) and not has_base_weights(checkpoint.model):
        raise InputError("it is an adapter\nPass --base with the model that it adapts.")
    layers = []
    for layer in checkpoint.model.layers:
        kept = [p for p in layer.parameters if not parse_factor_key(layer.prefix + p.key)]
        layers.append(layer.replace_parameters(kept))
    model = make_full_model(checkpoint.model.replace_layers(layers))
    return dataclasses.replace(checkpoint, model=model)


def _fit_base(base: Extraction, adapter: Extraction, findings: Findings) -> Extraction:
    """Returns the base as the LoRA's job holds it: in its library, and at its tensor degree."""
    library = adapter.job.library.value
    mp = adapter.job.mp.value
    is_of_same_job = (base.job.library.value, base.job.mp.value) == (library, mp)
    if is_of_same_job and not _list_missing_weights(base.model, adapter.model):
        return base
    whole = _convert_weights(Checkpoint(base.model, base.job), library, mp=1)
    fitted = _convert_weights(_match_fusions(whole, adapter.model), library, mp)
    findings.leave_unchecked(
        f"by running, the LoRA's base on its own: pp-adapt converted it to "
        f"{load_libraries()[library].title} at mp={mp}, as the LoRA's job holds it"
    )
    return dataclasses.replace(adapter, model=fitted.model, job=fitted.job)


def _convert_weights(source: Checkpoint, library: str, mp: int) -> Checkpoint:
    """Converts lazy tensors without writing. The flex layout takes any library and degree."""
    request = Request(dst_library=library, dst_mp=mp, dst_pp=1, dst_ep=1, weights_only=True)
    job = choose_target_job(LAYOUTS["flex"], source.model, source.job, request, Notes())
    with Reader() as reader:
        result = run_plan(plan_conversion(source, job, request), source, request, reader, Notes())
    return Checkpoint(result.model, result.job)


def _match_fusions(base: Checkpoint, adapter: Model) -> Checkpoint:
    """Fuses or unfuses the base's sublayers, to match those that the LoRA adapts."""
    family = load_job_family(base.model, base.job)
    if family is None:
        return base
    missing_keys = _list_missing_weights(base.model, adapter)
    missing_sublayers = {word for key in missing_keys for word in key.split(".")}
    model = base.model
    for fused_name, rule in family.fusable.items():
        order = rule.choose_fused_order(model.heads)
        if not rule.config_flag or order is None:
            continue
        if fused_name in missing_sublayers:
            model = fuse_sublayers(model, rule.parts, fused_name, order, family)
        elif missing_sublayers.intersection(rule.parts):
            model = unfuse_sublayers(model, fused_name, rule.parts, order)
    return Checkpoint(model, base.job)


def _overlay_weights(base: Model, adapter: Model) -> Model:
    """Returns the base plus the adapter's tensors, which replace base weights of the same key."""
    replaced_keys = set(adapter.full_keys())
    for key, parameter in base.parameters():
        if parameter.tied_to and replaced_keys & {key, parameter.tied_to}:
            replaced_keys |= {key, parameter.tied_to}
    layers = []
    for layer in base.layers:
        kept = [p for p in layer.parameters if layer.prefix + p.key not in replaced_keys]
        layers.append(layer.replace_parameters(kept))
    model = base.replace_layers([*layers, *adapter.layers])
    return replace(model, config=base.config or adapter.config)


def _list_missing_weights(base: Model, adapter: Model) -> list[str]:
    """Returns the keys of the weights that the LoRA adapts, and that the base does not have."""
    factors = filter(None, map(parse_factor_key, adapter.full_keys()))
    return sorted({factor.weight for factor in factors} - set(base.full_keys()))
