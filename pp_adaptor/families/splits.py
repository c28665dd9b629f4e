"""How tensor parallelism splits a parameter."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..conventions import fused
from ..conventions.stacks import is_stacked
from ..errors import InputError
from ..model.dtypes import QUANTISED
from ..model.model import Model, Parameter
from ..model.tensor import Tensor, concatenate
from .family import Family
from .schema import TensorRule

_REPLICATED = TensorRule([], "replicated")


@dataclass(frozen=True)
class Split:
    key: str
    rule: TensorRule
    axis: int | None
    """None for a tensor that every rank holds whole."""
    vocabulary_axis: int | None = None
    widths: tuple[int, ...] = (1,)

    def lengths(self, whole: Tensor) -> list[int]:
        """Those that the degree must divide."""
        if self.axis is None:
            return []
        parts = fused.cut_by_widths(whole, self.axis, self.widths, self.key)
        return [part.shape[self.axis] for part in parts]

    def apart(self, whole: Tensor, degree: int) -> tuple[Tensor, ...]:
        if self.axis is None:
            return (whole,)
        parts = fused.cut_by_widths(whole, self.axis, self.widths, self.key)
        ranks = zip(*(part.split(self.axis, degree) for part in parts))
        return tuple(concatenate(pieces, self.axis) for pieces in ranks)

    def together(self, ranks: Sequence[Tensor]) -> Tensor:
        if self.axis is None:
            return ranks[0]
        cut = (fused.cut_by_widths(rank, self.axis, self.widths, self.key) for rank in ranks)
        return concatenate([piece for part in zip(*cut) for piece in part], self.axis)


class Splits:
    """Looks up the splits of one checkpoint's parameters."""

    def __init__(self, model: Model, family: Family | None) -> None:
        self.model, self.family = model, family
        tables = (
            parameter.shape[-1]
            for key, parameter in model.parameters()
            if (rule := self.rule(key, parameter)) and rule.split == "vocab" and parameter.shape
        )
        self.hidden_size = next(tables, None)

    def rule(self, key: str, parameter: Parameter) -> TensorRule | None:
        found = self.family.match_parameter(key, parameter) if self.family else None
        if found is None:
            is_bare = "." not in parameter.key and len(parameter.shape) <= 1
            return _REPLICATED if is_bare or is_stacked(key) else None
        # Scales go with a quantised weight in ways that only a rule of its own can vouch for.
        is_quantised = parameter.main_tensor.dtype in QUANTISED and found.rule.split != "replicated"
        return None if is_quantised and not found.names_leaf else found.rule

    def find(self, key: str, parameter: Parameter) -> Split | None:
        rule = self.rule(key, parameter)
        if rule is None:
            return None
        last, leaf = len(parameter.shape) - 1, key.rpartition(".")[2]
        if last < 0:
            return Split(key, rule, None)
        vocabulary_axis = self.vocabulary_axis(key, parameter)
        if rule.split == "replicated":
            return Split(key, rule, None, vocabulary_axis)
        if vocabulary_axis is not None:
            return Split(key, rule, vocabulary_axis, vocabulary_axis)
        if rule.split == "row":
            return Split(key, rule, None if leaf in ("bias", "lora_B") else 0)
        if leaf == "lora_A" or rule.split == "vocab":
            return Split(key, rule, None)
        heads = self.model.heads
        widths = fused.separate_widths(rule.order(heads), heads, key)
        return Split(key, rule, last, None, widths)

    def as_recorded(self, key: str, parameter: Parameter) -> Split | None:
        """The family's split, unless the files show the tensor cut along another axis."""
        split, axis = self.find(key, parameter), parameter.axis
        if split is None or axis in (None, split.axis):
            return split
        heads, is_last = self.model.heads, axis == len(parameter.shape) - 1
        widths = fused.separate_widths(split.rule.order(heads) if is_last else None, heads, key)
        return replace(split, axis=axis, widths=widths)

    def vocabulary_axis(self, key: str, parameter: Parameter) -> int | None:
        rule, leaf = self.rule(key, parameter), key.rpartition(".")[2]
        if rule is None or not parameter.shape:
            return None
        if leaf == ("lora_B" if rule.split == "vocab" else "lora_A"):
            return None
        if not rule.vocabulary and rule.split != "vocab":
            return None
        shape = parameter.shape
        usual = len(shape) - 1 if rule.split == "column" and not parameter.tied_to else 0
        if len(shape) != 2 or leaf.startswith("lora"):
            return usual
        # Libraries disagree on whether an output layer is [H, V] or [V, H]. The shape tells.
        is_other = shape[usual] == self.hidden_size != shape[1 - usual]
        return 1 - usual if is_other else usual


def refuse_partial_heads(model: Model, family: Family | None) -> None:
    """A library that forgets to say that a tensor is split saves only one rank's heads of it."""
    for key, parameter in model.parameters():
        found = family.match(key) if family and model.heads else None
        if found and found.names_leaf and found.rule.heads and len(parameter.shape) == 1:
            held, count = parameter.shape[0], getattr(model.heads, found.rule.heads)
            if held % count:
                raise InputError(
                    f"{key} has {held} values for {count} heads\n"
                    "The job has saved one rank's part as the whole, and the rest is lost."
                )
