"""Refuses a family that the model's own tensors contradict.

A *family* is a YAML description of an architecture, which says how tensor parallelism (mp) splits
each weight. We may have chosen it only because the keys look right, and a wrong family would
split the weights into a checkpoint that loads but computes something else.

A Linear's weight has the shape (inputs, outputs). An MLP is usually a *column* layer, whose outputs
are split over the mp ranks, and then a *row* layer, whose inputs are.

`model.family` says how the family was chosen: `is_given` by the user, or `is_assumed` as a guess.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from ..conventions import patterns
from ..errors import InputError
from ..families.family import Family
from ..families.splits import Splits
from ..model.model import WEIGHT, Model, Parameter, Value

_REMEDY = "Describe the model in a family file, and pass that as --family."


class _LinearWeight(NamedTuple):
    key: str
    inputs: int
    outputs: int
    split: str | None
    """`split` is the family's word for it, such as "column" or "row", or else "fused"."""


def refuse_odd_widths(model: Model, family: Family | None) -> None:
    """Refuses a column layer with several times as many outputs as its row layer has inputs.

    Such a layer must hold several matrices side by side, such as a gate and an up projection. The
    family does not know that, and would split it as one.
    """
    if family is None or model.family.is_given:
        return
    for weights in _group_weights_by_parent(model, family).values():
        weights_by_split = defaultdict(list)
        for weight in weights:
            weights_by_split[weight.split].append(weight)
        columns = weights_by_split["column"]
        rows = weights_by_split["row"]
        # Only a lone column and row pair is sure to feed one into the other.
        if len(columns) == 1 and len(rows) == 1 and not weights_by_split["fused"]:
            _refuse_wider_column(columns[0], rows[0], family)


def _group_weights_by_parent(model: Model, family: Family) -> dict[str, list[_LinearWeight]]:
    """Groups the Linear weights by their parent module: `3.mlp` for `3.mlp.up.weight`."""
    splits = Splits(model, family)
    groups = defaultdict(list)
    for key, parameter in model.parameters():
        if parameter.split and parameter.split.is_proved:
            continue
        rule = splits.find_family_rule(key, parameter)
        if rule is None or (rule.split == "replicated" and not rule.fused):
            continue
        is_matrix = key.endswith(".weight") and len(parameter.shape) == 2
        if is_matrix and not rule.vocabulary:  # The embedding and the head are no MLP.
            parent = key.rsplit(".", 2)[0]
            inputs, outputs = parameter.shape
            # A rule that gives its sections or its own heads knows what the weight holds.
            is_fused = rule.fused or rule.widths_from or rule.head_count
            split = "fused" if is_fused else rule.split
            groups[parent].append(_LinearWeight(key, inputs, outputs, split))
    return groups


def _refuse_wider_column(column: _LinearWeight, row: _LinearWeight, family: Family) -> None:
    if column.outputs <= row.inputs or column.outputs % row.inputs != 0:
        return
    sublayer = column.key.split(".")[-2]
    raise InputError(
        f"{column.key} is {column.outputs // row.inputs} times as wide as {row.key} is deep, "
        f"so it fuses several matrices, which it does not in the family {family.name}\n"
        f"{_REMEDY} For SwiGLU, its rule is "
        f"{{match: {sublayer}, split: column, fused: gate_then_up}}."
    )


def refuse_equal_parts(
    model: Model, family: Family | None, are_copies: Callable[[Value], bool]
) -> None:
    """Refuses a guessed family that splits a matrix which is the same on every mp rank.

    `are_copies` tells whether the ranks' parts are equal. It has to read them, so only one key
    of each pattern is compared: `3.mlp.up.weight` also stands for `4.mlp.up.weight`.
    """
    if family is None or not model.family.is_assumed:
        return
    splits = Splits(model, family)
    compared_patterns = set()
    for key, parameter in model.parameters():
        if not _is_split_by_family_alone(key, parameter, splits):
            continue
        key_pattern = patterns.mask_numbers(key)
        if key_pattern in compared_patterns:
            continue
        compared_patterns.add(key_pattern)
        if are_copies(parameter.state[WEIGHT]):
            raise InputError(
                f"every mp rank holds the same {key}, but the family {family.name}, "
                f"whose keys look like this model's, splits it\n{_REMEDY}"
            )


def _is_split_by_family_alone(key: str, parameter: Parameter, splits: Splits) -> bool:
    """Tells whether this is a matrix that the family always splits, though no file says so."""
    if parameter.split:
        return False
    split = splits.find_split(key, parameter)
    # No axis means never split. `whole_if_indivisible` means split only where mp divides it.
    if not split or split.axis is None or split.rule.whole_if_indivisible:
        return False
    has_several_parts = len(parameter.state.get(WEIGHT, ())) > 1
    has_recorded_axis = parameter.axis is not None
    return has_several_parts and len(parameter.shape) > 1 and not has_recorded_axis
