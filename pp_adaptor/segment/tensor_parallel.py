"""Joins the tensor-parallel (mp) ranks' parts into whole tensors, and splits whole tensors again.

The model's *family*, which describes its architecture, gives each parameter a `Split`: the axis
that mp cuts, or none if every rank holds a copy. A *fused* weight is several weights side by side,
such as gate and up. Each rank holds a slice of each of those, so it is not one plain slice of the
whole. Only a semi-automatic job, where Paddle does the splitting, cuts it into plain slices.

A parameter's `state` holds all of its tensors by *role*: the weight, the master weight, and each of
the optimizer's tensors. Those that have the weight's shape are *elementwise*, and are cut as the
weight is. A `Value` is one role's tensors: a *part* (shard) for each rank, or a single whole
tensor. `map_values` transforms the elementwise roles, and the others only with `change_scalar`.
`Replicas` reads the ranks' tensors, to compare them or to merge copies into one.
"""

from __future__ import annotations

from functools import partial
from itertools import filterfalse

from msgspec.structs import replace

from ..conventions import patterns
from ..conventions.names import is_semi_automatic
from ..errors import InputError, Problems
from ..families.draft import describe_missing_rules
from ..families.family import Family
from ..families.splits import Split, Splits
from ..model.facts import Doubt
from ..model.model import Model, Parameter, Value
from ..model.notes import Notes
from ..model.tensor import concatenate
from .divisibility import refuse_indivisible, stays_whole
from .replicas import Replicas

_JOINING = "the mp ranks' parts are joined"


def join_tensor_parallel(
    model: Model,
    family: Family | None,
    mp: int,
    replicas: Replicas,
    notes: Notes,
    *,
    is_undone: bool = False,
) -> Model:
    """Returns the model with whole tensors: parts are joined, and replicas become one.

    With `is_undone`, the same split follows. A weight then stays in its parts if only a config
    could tell how to join them, and there is none.
    """
    if mp == 1:
        return model
    has_plain_slices = is_semi_automatic(model)
    splits = Splits(model, family)
    # A parameter whose axis the files record can be joined without a family.
    parameters_needing_family = [
        (key, parameter)
        for key, parameter in model.parameters()
        if parameter.part_count > 1 and parameter.axis is None
    ]
    _refuse_parameters_without_rule(parameters_needing_family, splits)
    problems = Problems()

    def join_parameter(key: str, parameter: Parameter) -> Parameter:
        if parameter.part_count == 1:
            return parameter
        if parameter.axis is not None:
            rule = splits.find_rule(key, parameter)
            if is_undone and model.config is None and rule and rule.widths_from:
                return parameter
            parameter.refuse_cut(key, _JOINING)
            if has_plain_slices:
                return _concatenate_parts(parameter, parameter.axis)
            split = splits.find_recorded_split(key, parameter)
            return _join_on_recorded_axis(key, parameter, parameter.axis, split, replicas, notes)
        split = splits.find_split(key, parameter)
        with problems.gathering():
            return _join_as_family_says(key, parameter, split, model, replicas)
        # This is reached only if `gathering` has caught an error, which is raised below.
        return parameter

    whole_model = model.map_parameters(join_parameter)
    problems.raise_any()
    return whole_model


def _concatenate_parts(parameter: Parameter, axis: int) -> Parameter:
    return parameter.map_values(lambda parts: (concatenate(parts, axis),))


def _join_on_recorded_axis(
    key: str, parameter: Parameter, axis: int, split: Split | None, replicas: Replicas, notes: Notes
) -> Parameter:
    """Joins parts along the axis that the files record. Only a family knows if they are fused."""
    if split and split.axis == axis:
        merge_copies = partial(replicas.merge_copies, key)
        return parameter.map_values(lambda parts: (split.join_rank_parts(parts, merge_copies),))
    is_split_by_columns = axis == len(parameter.shape) - 1
    # A weight that is split by columns could be a fused gate and up. With no rule from the family
    # we assume that it is not, and tell the user.
    if split is None and is_split_by_columns:
        text = f"{patterns.mask_numbers(key)}, which no family covers, fuses no gate and up"
        remedy = (
            f"If it does, it stays in the order of mp={parameter.part_count}, which is wrong "
            "at any other. Describe it in a family file, and pass that as --family."
        )
        notes.assume(Doubt(text, remedy))
    return _concatenate_parts(parameter, axis)


def _join_as_family_says(
    key: str, parameter: Parameter, split: Split | None, model: Model, replicas: Replicas
) -> Parameter:
    """Joins the ranks' tensors if they are parts, and merges them if they are copies.

    State that is a single number, such as Adam's powers of beta, always comes as copies.
    """

    def merge_copies(copies: Value) -> Value:
        return (replicas.merge_copies(key, copies),)

    if split is None or _is_replicated(split, parameter, model, replicas):
        unneeded_roles = filterfalse(replicas.needs_role, parameter.state)
        first_copies = {role: parameter.state[role][:1] for role in unneeded_roles}
        parameter = replace(parameter, state=parameter.state | first_copies)
        return parameter.map_values(merge_copies, change_scalar=merge_copies)
    parameter.refuse_cut(key, _JOINING)
    merge_slices = partial(replicas.merge_copies, key)
    return parameter.map_values(
        lambda parts: (split.join_rank_parts(parts, merge_slices),), change_scalar=merge_copies
    )


def _is_replicated(split: Split, parameter: Parameter, model: Model, replicas: Replicas) -> bool:
    """Tells whether each rank holds the whole tensor.

    Either the family never splits it, or the job has left it whole since mp does not divide it.
    That is inferred from the head count or the shape if possible, and otherwise from the values.
    """
    if split.axis is None or split.is_whole_at(parameter.part_count):
        return True
    if not split.rule.whole_if_indivisible:
        return False
    mp = parameter.part_count
    # The family's rule splits this weight by key/value heads, and their number is known.
    if split.rule.heads == "kv" and model.heads:
        return model.heads.kv % mp != 0
    if split.vocabulary_axis is not None:
        length = parameter.shape[split.axis]
        # The job splits any vocabulary that mp divides, so a rank's tensor of such a length cannot
        # be the whole one.
        if length % mp == 0:
            return False
        if model.config and length == model.config.get("vocab_size"):
            return True
    return _has_equal_nonzero_tensors(parameter, replicas)


def _has_equal_nonzero_tensors(parameter: Parameter, replicas: Replicas) -> bool:
    """Tells whether the ranks' tensors are equal and not all zero, as zero parts are equal too."""
    elementwise_roles = [role for role in parameter.state if parameter.is_elementwise(role)]
    tensors = parameter.state[elementwise_roles[0]]
    return replicas.are_equal(tensors) and not replicas.is_zero(tensors[0])


def split_tensor_parallel(
    model: Model,
    family: Family | None,
    mp: int,
    notes: Notes,
    *,
    whole_experts: bool = False,
    keeps_axes: bool = False,
    plain_slices: bool = False,
) -> Model:
    """Splits a model's whole tensors into one part for each of `mp` ranks.

    With `whole_experts`, the experts' tensors are not split. With `keeps_axes`, an axis that the
    source's files record overrides the family's. With `plain_slices`, a fused weight is cut like
    any other.
    """
    if mp == 1:
        return forget_split_axes(model)
    splits = Splits(model, family)
    _refuse_parameters_without_rule(list(model.parameters()), splits)
    look_up_split = splits.find_recorded_split if keeps_axes else splits.find_split

    def choose_split(key: str, parameter: Parameter) -> Split | None:
        """Returns how the parameter is to be split, or None if it stays as it is."""
        split = look_up_split(key, parameter) if parameter.part_count == 1 else None
        if split is None or split.is_whole_at(mp):
            return None
        if whole_experts and patterns.parse_expert_key(key):
            return None
        if plain_slices:  # It is cut as one unfused weight.
            split = split.as_unfused()
        if stays_whole(split, parameter.main_tensor, model, mp, notes):
            return None
        return split

    chosen_splits = [choose_split(key, parameter) for key, parameter in model.parameters()]
    planned_splits = []
    for split, (_, parameter) in zip(chosen_splits, model.parameters()):
        if split is not None:
            planned_splits.append((split, parameter.main_tensor))
    refuse_indivisible(planned_splits, model, mp, notes)
    splits_in_order = iter(chosen_splits)
    return model.map_parameters(
        lambda key, parameter: _split_parameter(key, parameter, next(splits_in_order), mp)
    )


def _split_parameter(key: str, parameter: Parameter, split: Split | None, mp: int) -> Parameter:
    """Cuts the parameter into parts and records the axis. Without a split, it stays whole."""
    if parameter.part_count > 1:  # The join has left it in the target's parts.
        return parameter
    if split is None:
        return _forget_axis(key, parameter)
    parameter.refuse_cut(key, f"the weight is split for mp={mp}")
    parameter = parameter.map_values(lambda whole: split.split_over_ranks(whole[0], mp))
    return replace(parameter, axis=split.axis)


def forget_split_axes(model: Model) -> Model:
    """Marks every parameter as unsplit, for a target that has no tensor parallelism."""
    return model.map_parameters(_forget_axis)


def _forget_axis(_key: str, parameter: Parameter) -> Parameter:
    if parameter.axis is None:
        return parameter
    return replace(parameter, axis=None)


def _refuse_parameters_without_rule(
    parameters: list[tuple[str, Parameter]], splits: Splits
) -> None:
    uncovered = [
        (key, parameter)
        for key, parameter in parameters
        if splits.find_rule(key, parameter) is None
    ]
    if uncovered:
        raise InputError(describe_missing_rules(uncovered, splits.family))
