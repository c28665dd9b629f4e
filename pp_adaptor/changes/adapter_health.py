"""Warns of a LoRA that converts without an error, but cannot be what the user wanted.

A LoRA adds a scaled product of two factors, `lora_A` and `lora_B`, to each weight that it adapts.
The scale is proportional to the setting `lora_alpha`.
"""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from ..conventions.lora import parse_factor_key
from ..conventions.lora_settings import ModuleSetting
from ..errors import InputError, list_some
from ..model.comparing import is_zero, split_into_blocks
from ..model.dtypes import FLOATS
from ..model.model import WEIGHT, Model, Parameter, get_lora_settings
from ..model.notes import Notes
from ..model.values import Reader
from .adapters import has_base_weights


def note_unusable_adapter(model: Model, alpha: float | None, reader: Reader, notes: Notes) -> None:
    """Warns of an adapter that holds NaN or infinity, or that adds nothing to any weight.

    Only the adapter's own tensors are read, even if it was saved with its frozen base model.
    `alpha` is the value of --lora_alpha.
    """
    factors_by_weight = _group_factors_by_weight(model)
    if not factors_by_weight:
        return

    damaged_keys = _find_non_finite_keys(model, reader)
    if damaged_keys:
        notes.add_notice(
            f"warning: the adapter holds NaN or infinity, in {list_some(damaged_keys)}"
        )
        return

    zero_scaled_keys = _find_weights_with_zero_alpha(model, alpha, list(factors_by_weight))
    causes: set[str] = set()
    for weight_key, factors in factors_by_weight.items():
        if weight_key in zero_scaled_keys:
            causes.add("lora_alpha is 0")
        elif any(_is_all_zero(parameter, reader) for parameter in factors):
            causes.add("lora_A or lora_B is all zeros, as lora_B is before training")
        else:
            return  # The LoRA does change this weight.
    cause_list = ", or ".join(sorted(causes))
    notes.add_notice(
        f"warning: the LoRA adds nothing to any weight, since in each layer {cause_list}"
    )


def _group_factors_by_weight(model: Model) -> dict[str, list[Parameter]]:
    factors_by_weight: dict[str, list[Parameter]] = defaultdict(list)
    for key, parameter in model.parameters():
        factor = parse_factor_key(key)
        if factor:
            factors_by_weight[factor.weight].append(parameter)
    return factors_by_weight


def _find_non_finite_keys(model: Model, reader: Reader) -> list[str]:
    """Returns the keys of the adapter's own weights that hold NaN or infinity."""
    has_base = has_base_weights(model)
    keys = []
    for key, parameter in model.parameters():
        # `is_trained` means that the parameter has optimizer state. A factor is never in the base.
        is_frozen_base = has_base and not parameter.is_trained and parse_factor_key(key) is None
        if not is_frozen_base and not _is_finite(parameter, reader):
            keys.append(key)
    return keys


def _is_finite(parameter: Parameter, reader: Reader) -> bool:
    weight_parts = parameter.state.get(WEIGHT, ())  # Each tensor-parallel rank has one part.
    for part in weight_parts:
        if part.dtype not in FLOATS:
            continue
        for (block,) in split_into_blocks(part):  # Each block is small enough to read at once.
            with np.errstate(invalid="ignore"):  # ml_dtypes warns of each NaN that it meets.
                if not np.isfinite(reader.read_values(block)).all():
                    return False
    return True


def _is_all_zero(parameter: Parameter, reader: Reader) -> bool:
    parts = parameter.state.get(WEIGHT)
    if not parts:
        return False
    return all(is_zero(reader, part) for part in parts)


def _find_weights_with_zero_alpha(model: Model, alpha: float | None, keys: list[str]) -> set[str]:
    """Returns those of the keys whose lora_alpha is 0. A config may give each module its own."""
    # The adapter's own lora_alpha, if it has one, overrides --lora_alpha.
    settings = {"lora_alpha": alpha} | get_lora_settings(model)
    try:
        alphas = ModuleSetting(settings, "lora_alpha")
        return {key for key in keys if alphas.look_up(key) == 0}
    except InputError:
        # A bad lora_alpha is reported by whatever computes with it, such as a merge. It must not
        # stop a conversion that only changes the parallel degrees.
        return set()
