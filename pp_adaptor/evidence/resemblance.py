"""Tests a family against the tensors themselves, and says what is left to assumption."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable

from ..conventions import patterns
from ..errors import InputError
from ..families.family import Family
from ..families.splits import Splits
from ..model.facts import Doubt
from ..model.model import WEIGHT, Model, Parameter, Value
from ..model.notes import Notes
from .family import CONFIG_SETTLES

_ORDERS = {
    "by_head": "q, k and v head by head",
    "by_kv_group": "q, k and v by groups of heads",
    "gated_kv_group": "gated q, k and v by groups of heads",
    "gate_then_up": "the gate and then the up projection",
    "thirds": "q, k and v as three equal parts",
    "q_then_k_then_v": "all of q, then of k, then of v",
}
_DESCRIBE = "Describe the model in a family file, and pass that as --family."


def doubt_fused_orders(model: Model, family: Family | None, notes: Notes) -> bool:
    """No shape and no code shows how a model reads a fused tensor. True if there is a doubt."""
    if family is None or model.family.basis != "assumed":
        return False
    matches = filter(None, map(family.match, model.full_keys()))
    orders = {m.pattern.rpartition(".")[2]: m.rule.order(model.heads) for m in matches}
    for name, order in orders.items():
        if order:
            notes.assume(
                Doubt(
                    f"each {name} holds {_ORDERS[order]}, as in the family {family.name}, "
                    "whose keys look like this model's",
                    f"If so, pass --family {family.origin}. If not, describe it in a family file."
                    + CONFIG_SETTLES * (model.config is None),
                )
            )
    return any(orders.values())


def refuse_odd_widths(model: Model, family: Family | None) -> None:
    """A column layer that is wider than the row layer after it holds more than one matrix."""
    if family is None or model.family.basis == "given":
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
    if family is None or model.family.basis != "assumed":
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
