"""Fuses several sublayers into one, and takes a fused one apart, with their optimizer state.

A fused sublayer, such as qkv_proj, holds the columns of its parts, such as q_proj, k_proj and
v_proj. Its *order* says how they are arranged: one part after another, or head by head.
Sublayers are named by key patterns, in which * stands for any one component of a key. `heads`
holds the numbers of query and KV heads. A family describes an architecture, by rules for its keys.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from ..conventions import fused, patterns
from ..conventions.combining import combine_parameters
from ..conventions.names import parse_counters
from ..errors import InputError, list_some
from ..families.family import LORA_LEAVES, Family
from ..model.model import Heads, Model, Parameter
from ..model.rule import FusedOrder
from ..model.tensor import Tensor
from .editing import EditedParameter, edit_layers


def fuse_sublayers(
    model: Model,
    part_patterns: Sequence[str],
    fused_pattern: str,
    order: FusedOrder,
    family: Family | None = None,
) -> Model:
    """Fuses each group of these parts into one sublayer, which takes the place of the first.

    `family`, the description of the architecture, may mark some matching sublayers `never_fused`.
    """

    def fuse_in_layer(parameters: list[Parameter]) -> Iterator[EditedParameter]:
        parameters_by_key = {parameter.key: parameter for parameter in parameters}
        fused_keys = set()
        for parameter in parameters:
            match = _match_any_part(part_patterns, parameter.key)
            if match is None or is_never_fused(family, parameter.key):
                yield EditedParameter(parameter)
                continue
            fused_key = patterns.replace_match(match, fused_pattern)
            if fused_key in fused_keys:  # An earlier part of this group has fused it already.
                continue
            fused_keys.add(fused_key)
            part_keys = [patterns.replace_match(match, pattern) for pattern in part_patterns]
            parts = _look_up_parts(fused_key, part_keys, parameters_by_key)
            yield EditedParameter(_fuse_parameters(fused_key, parts, order, model.heads))

    return edit_layers(model, fuse_in_layer)


def _match_any_part(part_patterns: Sequence[str], key: str) -> re.Match[str] | None:
    for pattern in part_patterns:
        match = patterns.find_in_key(pattern, key)
        if match:
            return match
    return None


def is_never_fused(family: Family | None, key: str) -> bool:
    """Returns whether the family keeps this sublayer apart, though it is named like a part."""
    if family is None:
        return False
    match = family.match(key)
    return match is not None and match.rule.never_fused


def _look_up_parts(
    fused_key: str, part_keys: list[str], parameters_by_key: dict[str, Parameter]
) -> list[Parameter]:
    missing_keys = [key for key in part_keys if key not in parameters_by_key]
    if missing_keys:
        raise InputError(f"cannot fuse {fused_key}: there is no {list_some(missing_keys)}")
    return [parameters_by_key[key] for key in part_keys]


def _fuse_parameters(
    fused_key: str, parts: list[Parameter], order: FusedOrder, heads: Heads | None
) -> Parameter:
    def fuse_tensors(tensors: list[Tensor]) -> Tensor:
        return fused.fuse(tensors, fused.resolve_order_alias(order), heads, fused_key)

    _refuse_lora(fused_key)
    return combine_parameters(fused_key, parts, fuse_tensors)


def unfuse_sublayers(
    model: Model, fused_pattern: str, part_patterns: Sequence[str], order: FusedOrder
) -> Model:
    """Replaces each sublayer that matches `fused_pattern` with its parts."""
    order = fused.resolve_order_alias(order)
    part_count = fused.count_fused_parts(order)
    if len(part_patterns) != part_count:
        raise InputError(
            f"unfusing {fused_pattern}: {order} has {part_count} parts, not {len(part_patterns)}"
        )

    def unfuse_in_layer(parameters: list[Parameter]) -> Iterator[EditedParameter]:
        # Splitting qkv.weight and qkv.bias must give a state dict's order: q.weight, q.bias,
        # k.weight, k.bias, and so on. So all parts of one fused sublayer are collected at the
        # position of its first parameter, and sorted by `name_offset`: 0 for q, 1 for k, 2 for v.
        # `edit_layers` also uses that offset to give the parts consecutive tensor names, such as
        # `linear_6.w_0`, `linear_7.w_0` and `linear_8.w_0`.
        edits_by_position: dict[int, list[EditedParameter]] = defaultdict(list)
        first_positions: dict[str, int] = {}
        for position, parameter in enumerate(parameters):
            match = patterns.find_in_key(fused_pattern, parameter.key)
            if match is None:
                edits_by_position[position].append(EditedParameter(parameter))
                continue
            sublayer, _, _ = parameter.key.rpartition(".")
            first_position = first_positions.setdefault(sublayer, position)
            for number, pattern in enumerate(part_patterns):
                part = _extract_part(parameter, number, order, model.heads)
                part = replace(part, key=patterns.replace_match(match, pattern))
                edits_by_position[first_position].append(EditedParameter(part, name_offset=number))
        for edits in edits_by_position.values():
            yield from sorted(edits, key=lambda edited: edited.name_offset)

    return edit_layers(model, unfuse_in_layer)


def _extract_part(
    parameter: Parameter, number: int, order: FusedOrder, heads: Heads | None
) -> Parameter:
    """Returns one part of a fused parameter, still under the fused key."""
    _refuse_lora(parameter.key)
    # From a generated tensor name such as `linear_6.w_0`, the parts get consecutive numbers.
    # `parse_counters` finds no such number in a custom or temporary name, so that name is cleared.
    if parameter.name and not parse_counters(parameter.name):
        parameter = replace(parameter, name="")

    def cut_tensor(tensor: Tensor) -> Tensor:
        parts = fused.unfuse(tensor, order, heads, parameter.key)
        return parts[number]

    return parameter.map_tensors(cut_tensor)


def _refuse_lora(key: str) -> None:
    if key.endswith(LORA_LEAVES):
        raise InputError(
            f"{key}: a LoRA cannot be fused or unfused\n"
            "Merge it into its model first, with --merge_lora."
        )


def set_fused_sublayers(model: Model, family: Family, fused_names: set[str]) -> Model:
    """Fuses the family's sublayers of these names, such as qkv_proj, and unfuses its others."""
    present_names = family.find_fused_sublayers(model.full_keys())
    for name in sorted(present_names - fused_names):
        rule = family.fusable[name]
        order = rule.choose_fused_order(model.heads)
        if order:  # It is None if the family does not fuse this sublayer in such a model.
            model = unfuse_sublayers(model, name, rule.parts, order)
    for name in sorted(fused_names - present_names):
        rule = family.fusable[name]
        order = rule.choose_fused_order(model.heads)
        if order:
            model = fuse_sublayers(model, rule.parts, name, order, family)
    return model


def unfuse_all(model: Model, family: Family) -> Model:
    """Takes apart every fused sublayer whose parts the family knows."""
    return set_fused_sublayers(model, family, fused_names=set())
