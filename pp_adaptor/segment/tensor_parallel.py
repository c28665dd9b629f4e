"""Joins the mp ranks' parts into whole tensors, and splits whole tensors over mp ranks."""

from __future__ import annotations

import dataclasses

from msgspec.structs import replace

from ..conventions import patterns
from ..conventions.names import is_semi_automatic
from ..errors import InputError, Problems, some
from ..families.draft import asking_for_rules
from ..families.family import Family
from ..families.splits import Split, Splits
from ..model.facts import Doubt
from ..model.model import Model, Parameter, Value
from ..model.notes import Notes
from ..model.tensor import concatenate
from .divisibility import refuse_indivisible, stays_whole
from .replicas import Replicas


def gathered(
    model: Model, family: Family | None, mp: int, replicas: Replicas, notes: Notes
) -> Model:
    if mp == 1:
        return model
    has_plain_slices = is_semi_automatic(model)
    splits, problems = Splits(model, family), Problems()
    # Files that record how a tensor is cut need no family for that.
    _refuse_uncovered(
        [(k, p) for k, p in model.parameters() if p.part_count > 1 and p.axis is None], splits
    )

    def joined(key: str, parameter: Parameter) -> Parameter:
        def settled(value: Value) -> Value:
            return (replicas.settled(key, value),)

        if parameter.part_count == 1:
            return parameter
        axis = parameter.axis
        if axis is not None and has_plain_slices:
            return parameter.map_values(lambda value: (concatenate(value, axis),))
        if axis is not None:
            split = splits.as_recorded(key, parameter)
            return _joined_on_its_axis(key, parameter, axis, split, notes)
        split = splits.find(key, parameter)
        with problems.gathering():
            if (
                split
                and split.axis is not None
                and not _was_left_whole(split, parameter, model, replicas)
            ):
                return parameter.map_values(lambda value: (split.together(value),), settled)
            return parameter.map_values(settled, settled)
        return parameter

    whole = model.map_parameters(joined)
    problems.raise_any()
    return whole


def _joined_on_its_axis(
    key: str, parameter: Parameter, axis: int, split: Split | None, notes: Notes
) -> Parameter:
    if split is None and axis == len(parameter.shape) - 1:
        notes.assume(
            Doubt(
                f"{patterns.generalised(key)}, which no family covers, fuses no gate and up",
                f"If it does, it stays in the order of mp={parameter.part_count}, which is wrong "
                "at any other. Describe it in a family file, and pass that as --family.",
            )
        )
    if split and split.axis == axis:
        return parameter.map_values(lambda value: (split.together(value),))
    return parameter.map_values(lambda value: (concatenate(value, axis),))


def _was_left_whole(split: Split, parameter: Parameter, model: Model, replicas: Replicas) -> bool:
    if not split.rule.whole_if_indivisible or split.axis is None:
        return False
    if split.rule.heads == "kv" and model.heads:
        return model.heads.kv % parameter.part_count != 0
    length = parameter.shape[split.axis]
    if split.vocabulary_axis is not None and length % parameter.part_count == 0:
        return False
    if split.vocabulary_axis is not None and length == (model.config or {}).get("vocab_size"):
        return True
    value = next(v for role, v in parameter.state.items() if parameter.is_elementwise(role))
    return replicas.are_equal(value) and not replicas.is_zero(value[0])


def scattered(
    model: Model,
    family: Family | None,
    mp: int,
    notes: Notes,
    *,
    whole_experts: bool = False,
    keeps_axes: bool = False,
    plain_slices: bool = False,
) -> Model:
    """`model` has whole tensors. With `plain_slices`, a fused weight is cut like any other."""
    if mp == 1:
        return model.map_parameters(lambda _, p: p if p.axis is None else replace(p, axis=None))
    splits = Splits(model, family)
    _refuse_uncovered(list(model.parameters()), splits)

    def split_of(key: str, parameter: Parameter) -> Split | None:
        split = (splits.as_recorded if keeps_axes else splits.find)(key, parameter)
        if split is None or split.axis is None or (whole_experts and patterns.expert_of(key)):
            return None
        if plain_slices:
            split = dataclasses.replace(split, widths=(1,))
        return None if stays_whole(split, parameter.main_tensor, model, mp, notes) else split

    def apart(key: str, parameter: Parameter) -> Parameter:
        if (split := split_of(key, parameter)) is None:
            return replace(parameter, axis=None)
        return replace(
            parameter.map_values(lambda value: split.apart(value[0], mp)), axis=split.axis
        )

    due = [(split, p.main_tensor) for key, p in model.parameters() if (split := split_of(key, p))]
    refuse_indivisible(due, model, mp, notes)
    return model.map_parameters(apart)


def _refuse_uncovered(parameters: list[tuple[str, Parameter]], splits: Splits) -> None:
    odd = [
        f"{role} of {key}"
        for key, p in parameters
        for role, value in p.state.items()
        if value[0].size > 1 and not p.is_elementwise(role)
    ]
    if odd:
        raise InputError(f"no rule can split state that is not of its weight's shape: {some(odd)}")
    if uncovered := [(key, p) for key, p in parameters if splits.rule(key, p) is None]:
        raise InputError(asking_for_rules(uncovered, splits.family))
