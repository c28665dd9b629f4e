"""This module says along which axis tensor parallelism (mp) splits each parameter, and splits it.

A family's rule describes a whole sublayer, whose weight is [in, out]. `column` splits the outputs,
and so the weight, the bias and `lora_B`. `row` splits the inputs, and so the weight and `lora_A`.
`vocab` splits the vocabulary. A key's *leaf*, its last component, tells which of a sublayer's
tensors it names. A *family* is a YAML description of an architecture. A parameter may also have a
`split` of its own, which the job's model has shown, and which outranks the family's rule.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from operator import itemgetter

from msgspec import Struct
from msgspec.structs import replace

from ..conventions import fused
from ..conventions.sizes import compute_size
from ..conventions.stacks import is_stacked
from ..errors import InputError
from ..model.boxes import Shape
from ..model.dtypes import QUANTISED
from ..model.model import Model, Parameter
from ..model.splitting import TensorSplit, count_stretch_parts
from ..model.tensor import Tensor, concatenate
from .family import Family
from .schema import TensorRule

_REPLICATED_RULE = TensorRule(match=[], split="replicated")


class Split(Struct, frozen=True):
    """A split says how the mp ranks divide one parameter."""

    key: str
    rule: TensorRule
    axis: int | None
    """This is the axis that is split, or None if every rank holds the whole tensor."""
    vocabulary_axis: int | None = None
    """This is the axis that runs over the vocabulary, if there is one."""
    widths: tuple[int, ...] = (1,)
    """These are the relative widths of the *stretches*: sections of the axis, each split by itself.

    A fused `[gate | up]` has widths (1, 1), so at mp=2 rank 0 gets the first half of each.
    An unfused tensor is one stretch.
    """
    most_parts: tuple[int, ...] = ()
    """Each stretch has at most this many parts, which further ranks repeat, or 0 for no limit."""
    whole_at: int = 0
    """Every rank holds the whole tensor at this degree, and at its multiples."""

    def is_whole_at(self, degree: int) -> bool:
        return self.axis is None or (self.whole_at > 0 and degree % self.whole_at == 0)

    def as_unfused(self) -> Split:
        """Returns the split that cuts the same axis into equal parts, whatever is fused in it."""
        return replace(self, widths=(1,), most_parts=())

    def list_stretch_lengths(self, whole: Tensor) -> list[int]:
        """Returns the lengths along the split axis that the degree must divide."""
        if self.axis is None:
            return []
        stretches = fused.cut_by_widths(whole, self.axis, self.widths, self.key)
        limits = self.most_parts or (0,) * len(stretches)
        return [stretch.shape[self.axis] for stretch, limit in zip(stretches, limits) if not limit]

    def split_over_ranks(self, whole: Tensor, degree: int) -> tuple[Tensor, ...]:
        """Returns each rank's part of a tensor, or just the whole if it is not split."""
        if self.axis is None:
            return (whole,)
        stretches = fused.cut_by_widths(whole, self.axis, self.widths, self.key)
        slices_by_stretch = []
        for stretch, part_count in zip(stretches, self._count_parts(degree)):
            length = stretch.shape[self.axis]
            if length % part_count != 0:
                raise InputError(f"{self.key}: a width of {length} has no {part_count} equal parts")
            parts = stretch.split(self.axis, part_count)
            slices_by_stretch.append([parts[rank * part_count // degree] for rank in range(degree)])
        return tuple(concatenate(rank_slices, self.axis) for rank_slices in zip(*slices_by_stretch))

    def join_rank_parts(
        self,
        parts: Sequence[Tensor],
        merge_copies: Callable[[Sequence[Tensor]], Tensor] = itemgetter(0),
    ) -> Tensor:
        """Returns the whole tensor, given each rank's part of it.

        `merge_copies` chooses the values of a slice that several ranks hold.
        """
        if self.axis is None:
            return parts[0]
        degree = len(parts)
        copy_counts = [degree // part_count for part_count in self._count_parts(degree)]
        rank_widths = [width * count for width, count in zip(self.widths, copy_counts)]
        slices_by_rank = [
            fused.cut_by_widths(part, self.axis, rank_widths, self.key) for part in parts
        ]
        slices: list[Tensor] = []
        for stretch_slices, copy_count in zip(zip(*slices_by_rank), copy_counts):
            for first_rank in range(0, degree, copy_count):
                slices.append(merge_copies(stretch_slices[first_rank : first_rank + copy_count]))
        return concatenate(slices, self.axis)

    def _count_parts(self, degree: int) -> list[int]:
        part_counts = count_stretch_parts(self.widths, self.most_parts, degree)
        for part_count in part_counts:
            if degree % part_count != 0:
                raise InputError(
                    f"{self.key}: {degree} ranks cannot share its {part_count} parts evenly\n"
                    f"Choose an mp that is a multiple or a divisor of {part_count}."
                )
        return part_counts


class Splits:
    """This looks up the splits of one checkpoint's parameters.

    Every `key` argument includes its layer's prefix, which `parameter.key` may lack.
    """

    def __init__(self, model: Model, family: Family | None) -> None:
        self.model = model
        self.family = family
        self.hidden_size = self._find_hidden_size()

    def _find_hidden_size(self) -> int | None:
        """Returns the width of the embedding table, which is the first with a row per token."""
        for key, parameter in self.model.parameters():
            rule = self.find_family_rule(key, parameter)
            is_scalar = not parameter.shape
            if rule and rule.has_row_for_each_token and not is_scalar:
                return parameter.shape[-1]
        return None

    def find_rule(self, key: str, parameter: Parameter) -> TensorRule | None:
        """Returns the rule for a parameter, or None if its split would be a guess."""
        rule = self.find_family_rule(key, parameter)
        if rule is None and parameter.split:
            return _make_bare_rule(parameter.split)
        return rule

    def find_family_rule(self, key: str, parameter: Parameter) -> TensorRule | None:
        match = self.family.match_parameter(key, parameter) if self.family else None
        if match is None:
            # A vector that lies in no sublayer, as a final norm's does, is never split. Nor is a
            # stack of experts, which is one tensor that holds all of a layer's experts.
            is_bare_vector = "." not in parameter.key and len(parameter.shape) <= 1
            if is_bare_vector or is_stacked(key):
                return _REPLICATED_RULE
            return None
        is_split_as_sublayer = match.rule.split != "replicated" and not match.includes_leaf
        if is_split_as_sublayer and parameter.main_tensor.dtype in QUANTISED:
            # A quantised weight must be split in step with its scales, of which a sublayer's rule
            # knows nothing. Only a rule that names the tensor itself (`includes_leaf`) is trusted.
            return None
        return match.rule

    def find_split(self, key: str, parameter: Parameter) -> Split | None:
        """Returns the parameter's own split, or else the family's, or None if it has no rule."""
        own_split = parameter.split
        if own_split is None:
            return self._find_family_split(key, parameter)
        rule = _make_bare_rule(own_split)
        # Unless the model has just been run at this degree, the family's checks of heads apply.
        family_split = self.describe_family_split(key, parameter)
        if family_split and own_split.basis != "proved" and own_split.has_order_of(family_split):
            rule = self.find_family_rule(key, parameter) or rule
        return Split(
            key,
            rule,
            own_split.axis,
            self.find_vocabulary_axis(key, parameter),
            own_split.widths,
            own_split.most_parts,
            own_split.whole_at,
        )

    def describe_family_split(self, key: str, parameter: Parameter) -> TensorSplit | None:
        """Returns what the family says, or None if it has no rule or lacks the head counts."""
        try:
            split = self._find_family_split(key, parameter)
        except InputError:
            return None
        if split is None:
            return None
        unit = math.gcd(*split.widths)
        widths = tuple(width // unit for width in split.widths)
        return TensorSplit(split.axis, "given", widths, split.most_parts, split.whole_at)

    def _find_family_split(self, key: str, parameter: Parameter) -> Split | None:
        rule = self.find_family_rule(key, parameter)
        if rule is None:
            return None
        if not parameter.shape:
            return Split(key, rule, axis=None)
        vocabulary_axis = self._find_vocabulary_axis_of_rule(rule, key, parameter)
        if rule.split == "replicated":
            return Split(key, rule, axis=None, vocabulary_axis=vocabulary_axis)
        if vocabulary_axis is not None:
            return Split(key, rule, vocabulary_axis, vocabulary_axis, whole_at=rule.whole_at)
        axis = _find_axis_of_rule(rule, key, parameter)
        if axis is None:
            return Split(key, rule, axis=None)
        widths = self._find_widths(key, rule)
        return Split(key, rule, axis, None, widths, tuple(rule.most_parts), rule.whole_at)

    def find_recorded_split(self, key: str, parameter: Parameter) -> Split | None:
        """Returns the family's split, but along the axis that the files show, if they show one."""
        split = self.find_split(key, parameter)
        recorded_axis = parameter.axis
        if split is None or recorded_axis is None or recorded_axis == split.axis:
            return split
        # Fused sublayers lie side by side only on the last axis.
        if recorded_axis == len(parameter.shape) - 1:
            widths = self._find_widths(key, split.rule)
            return replace(split, axis=recorded_axis, widths=widths, most_parts=())
        return replace(split, axis=recorded_axis, widths=(1,), most_parts=())

    def _find_widths(self, key: str, rule: TensorRule) -> tuple[int, ...]:
        """Returns the relative widths of the split axis's separately split sections."""
        if rule.widths:
            return tuple(rule.widths)
        if rule.widths_from:
            return tuple(compute_size(width, self.model.config, key) for width in rule.widths_from)
        # How fused sublayers, such as q, k and v, are ordered can depend on the head counts.
        heads = self.model.heads
        return fused.find_split_widths(rule.choose_fused_order(heads), heads, key)

    def find_vocabulary_axis(self, key: str, parameter: Parameter) -> int | None:
        """Returns the axis of a parameter that runs over the vocabulary, if it has one."""
        if parameter.split and parameter.split.vocabulary_axis is not None:
            return parameter.split.vocabulary_axis
        rule = self.find_family_rule(key, parameter)
        return self._find_vocabulary_axis_of_rule(rule, key, parameter)

    def _find_vocabulary_axis_of_rule(
        self, rule: TensorRule | None, key: str, parameter: Parameter
    ) -> int | None:
        shape = parameter.shape
        if rule is None or not shape:
            return None
        # `rule.vocabulary` marks a vocabulary axis under any other split, as in an output layer.
        if not rule.vocabulary and rule.split != "vocab":
            return None
        if rule.split == "axis":
            return _find_axis_of_rule(rule, key, parameter)
        # A `vocab` weight is [vocabulary, hidden], so its lora_B has no vocabulary axis. Any other
        # is taken as an output layer of [hidden, vocabulary], whose lora_A has none.
        factor_without_vocabulary = "lora_B" if rule.has_row_for_each_token else "lora_A"
        _, _, leaf = key.rpartition(".")
        if leaf == factor_without_vocabulary:
            return None

        # A tied output layer is the embedding table itself, whose rows are the vocabulary.
        if rule.split == "column" and not parameter.tied_to:
            usual_axis = len(shape) - 1
        else:
            usual_axis = 0
        if len(shape) != 2 or leaf.startswith("lora"):
            return usual_axis
        return self._choose_axis_by_shape(shape, usual_axis)

    def _choose_axis_by_shape(self, shape: Shape, usual_axis: int) -> int:
        """Returns a matrix's vocabulary axis, which is `usual_axis` unless the shape disagrees.

        Libraries differ in which way round they hold an output layer. If only `usual_axis` is as
        long as the hidden size, the vocabulary must be on the other axis.
        """
        other_axis = 1 - usual_axis
        if shape[usual_axis] == self.hidden_size and shape[other_axis] != self.hidden_size:
            return other_axis
        return usual_axis


def _make_bare_rule(split: TensorSplit) -> TensorRule:
    """Returns a rule for a split that no family has, which says nothing about heads."""
    if split.axis is None:
        return _REPLICATED_RULE
    return TensorRule(match=[], split="axis", axis=split.axis)


def _find_axis_of_rule(rule: TensorRule, key: str, parameter: Parameter) -> int | None:
    """Returns None for a tensor that lacks its sublayer's axis, as a `row` layer's bias does."""
    _, _, leaf = key.rpartition(".")
    axis_count = len(parameter.shape)
    if rule.split == "row" and leaf not in ("bias", "lora_B"):
        return 0
    if rule.split == "column" and leaf != "lora_A":
        return axis_count - 1
    if rule.axis is not None and rule.axis >= axis_count:
        raise InputError(
            f"the family splits {key} on axis {rule.axis}, but it is {parameter.main_tensor}\n"
            "Give each tensor of the sublayer a rule that names it in full."
        )
    return rule.axis


def refuse_partial_heads(model: Model, family: Family | None) -> None:
    """Refuses a vector that should have values for every attention head, but has too few.

    A library that forgets to mark such a tensor as split saves only one rank's heads of it.
    """
    if family is None or model.heads is None:
        return
    for key, parameter in model.parameters():
        match = family.match(key)
        # Only a rule that names the tensor itself (`includes_leaf`), and not its sublayer, is used.
        # `rule.heads` says which attention heads the tensor runs over: "query" or "kv".
        if match is None or not match.includes_leaf or not match.rule.heads:
            continue
        if len(parameter.shape) != 1:
            continue
        (value_count,) = parameter.shape
        head_count = model.heads.query if match.rule.heads == "query" else model.heads.kv
        if value_count % head_count != 0:
            raise InputError(
                f"{key} has {value_count} values for {head_count} heads\n"
                "The job has saved one rank's part as the whole, and the rest is lost."
            )
