"""Tells the user of a LoRA that converts without an error, but cannot be what they wanted."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from ..conventions.lora import factor_of
from ..conventions.lora_settings import ModuleSetting
from ..errors import InputError, some
from ..model.comparing import blocks, is_zero
from ..model.dtypes import FLOATS
from ..model.model import WEIGHT, Model, Parameter, get_lora_settings
from ..model.notes import Notes
from ..model.values import Reader
from .adapters import holds_base


def note_unusable_adapter(model: Model, alpha: float | None, reader: Reader, notes: Notes) -> None:
    """Reads the adapter's own tensors, and never those of a frozen base that it was saved with."""
    factors_by_weight: dict[str, list[Parameter]] = defaultdict(list)
    for key, parameter in model.parameters():
        if factor := factor_of(key):
            factors_by_weight[factor.weight].append(parameter)
    if not factors_by_weight:
        return

    damaged_keys = _find_non_finite_keys(model, reader)
    if damaged_keys:
        notes.add_notice(f"warning: the adapter holds NaN or infinity, in {some(damaged_keys)}")
        return

    zero_scaled = _find_weights_with_zero_alpha(model, alpha, list(factors_by_weight))
    causes: set[str] = set()
    for weight_key, factors in factors_by_weight.items():
        if weight_key in zero_scaled:
            causes.add("lora_alpha is 0")
        elif any(_is_all_zero(parameter, reader) for parameter in factors):
            causes.add("lora_A or lora_B is all zeros, as lora_B is before training")
        else:
            return
    notes.add_notice(
        "warning: the LoRA adds nothing to any weight, since in each layer "
        + ", or ".join(sorted(causes))
    )


def _find_non_finite_keys(model: Model, reader: Reader) -> list[str]:
    has_base = holds_base(model)
    keys = []
    for key, parameter in model.parameters():
        is_of_adapter = not has_base or parameter.is_trained or factor_of(key)
        if is_of_adapter and not _is_finite(parameter, reader):
            keys.append(key)
    return keys


def _is_finite(parameter: Parameter, reader: Reader) -> bool:
    for part in parameter.state.get(WEIGHT, ()):
        if part.dtype not in FLOATS:
            continue
        for (block,) in blocks(part):
            with np.errstate(invalid="ignore"):  # ml_dtypes warns of each NaN that it meets.
                if not np.isfinite(reader.values(block)).all():
                    return False
    return True


def _is_all_zero(parameter: Parameter, reader: Reader) -> bool:
    parts = parameter.state.get(WEIGHT, ())
    return bool(parts) and all(is_zero(reader, part) for part in parts)


def _find_weights_with_zero_alpha(model: Model, alpha: float | None, keys: list[str]) -> set[str]:
    try:
        alphas = ModuleSetting({"lora_alpha": alpha} | get_lora_settings(model), "lora_alpha")
        return {key for key in keys if alphas.look_up(key) == 0}
    except InputError:  # A step that needs the scale reports this. A change of degrees needs none.
        return set()
