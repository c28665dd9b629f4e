"""Refuses a config that is not the model's, which transformers would load with random weights."""

from __future__ import annotations

from collections.abc import Iterator

from ..conventions import patterns
from ..conventions.config import of_the_text
from ..errors import Problems
from ..families.family import Family
from ..families.splits import Splits
from ..model.model import Model

_REMEDY = "Pass --config with the config.json of this very model."


def refuse_foreign_config(model: Model, family: Family) -> None:
    """`model` has the architecture's own keys. Its vocabulary may well have been padded."""
    problems = Problems()
    for words, told, found in _sizes(model, family):
        if isinstance(told, int) and found not in (None, told):
            problems.add(f"the config's {words} is {told}, but the weights have {found}\n{_REMEDY}")
    shapes = {patterns.generalised(key) for key in model.full_keys()}
    # The other marks of a family are options of its config, or depend on the library.
    for line in (line for line in family.file.signature if "norm" in line and "!" not in line):
        choices = [choice.strip() for choice in line.split("|")]
        if not any(patterns.is_among(choices, key) for key in shapes):
            problems.add(f"a {family.name} model has {choices[0]}, but this one has not\n{_REMEDY}")
    problems.raise_any()


def _sizes(model: Model, family: Family) -> Iterator[tuple[str, object, int | None]]:
    config = of_the_text(model.config or {})
    yield "hidden_size", config.get("hidden_size"), Splits(model, family).hidden_size
    yield "intermediate_size", config.get("intermediate_size"), _inputs(model, "mlp.down_proj")
    if model.heads and isinstance(head := config.get("v_head_dim") or config.get("head_dim"), int):
        width = model.heads.query * head
        yield "number of heads times their size", width, _inputs(model, "self_attn.o_proj")


def _inputs(model: Model, sublayer: str) -> int | None:
    """The width that this linear layer takes, in the first block that has it."""
    weights = (p for k, p in model.parameters() if patterns.find(f"layers.*.{sublayer}.weight", k))
    return next((weight.shape[0] for weight in weights if len(weight.shape) == 2), None)
