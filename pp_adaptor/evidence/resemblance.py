"""Tests a family against the tensors themselves."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable

from ..conventions import patterns
from ..errors import InputError
from ..families.family import Family
from ..families.splits import Splits
from ..model.model import WEIGHT, Model, Parameter, Value

_DESCRIBE = "Describe the model in a family file, and pass that as --family."


def refuse_odd_widths(model: Model, family: Family | None) -> None:
    """A column layer that is wider than the row layer after it holds more than one matrix."""
    if family is None or model.family.is_given:
        return
    splits = Splits(model, family)
    pairs: dict[str, dict[str, list[tuple[str, Parameter]]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for key, parameter in model.parameters():
        rule = splits.rule(key, parameter)
        if rule and key.endswith(".weight") and len(parameter.shape) == 2 and not rule.vocabulary:
            pairs[key.rsplit(".", 2)[0]]["fused" if rule.fused else rule.split].append(
                (key, parameter)
            )
    for found in pairs.values():
        if len(found["column"]) == len(found["row"]) == 1 and not found["fused"]:
            (key, column), (other, row) = found["column"][0], found["row"][0]
            if column.shape[1] > row.shape[0] and column.shape[1] % row.shape[0] == 0:
                raise InputError(
                    f"{key} is {column.shape[1] // row.shape[0]} times as wide as {other} is deep, "
                    f"so it fuses several matrices, which it does not in the family {family.name}\n"
                    f"{_DESCRIBE} For SwiGLU, its rule is "
                    f"{{match: {key.split('.')[-2]}, split: column, fused: gate_then_up}}."
                )


def refuse_equal_parts(
    model: Model, family: Family | None, are_copies: Callable[[Value], bool]
) -> None:
    """Ranks that hold the same values of a tensor have not split it."""
    if family is None or not model.family.is_assumed:
        return
    splits, seen = Splits(model, family), set()
    for key, parameter in model.parameters():
        split, weight = splits.find(key, parameter), parameter.state.get(WEIGHT, ())
        is_split = split and split.axis is not None and not split.rule.whole_if_indivisible
        is_matrix = len(weight) > 1 and len(parameter.shape) > 1 and parameter.axis is None
        if is_split and is_matrix and patterns.generalised(key) not in seen:
            seen.add(patterns.generalised(key))
            if are_copies(weight):
                raise InputError(
                    f"every mp rank holds the same {key}, but the family {family.name}, "
                    f"whose keys look like this model's, splits it\n{_DESCRIBE}"
                )
