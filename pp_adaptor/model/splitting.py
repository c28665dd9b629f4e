"""Describes how tensor parallelism (mp) splits one tensor, as found from the job's own model.

The *whole* tensor is the one that the model has at mp=1. Its split axis consists of *stretches*,
each of which is cut into *parts* by itself. A fused `[gate | up]` has two stretches, so that at
mp=2 the first rank holds the first half of each.
"""

from __future__ import annotations

from fractions import Fraction

from msgspec import Struct

from .boxes import Shape
from .facts import Basis


class TensorSplit(Struct, frozen=True, omit_defaults=True):
    """A tensor's split outranks its family's rule. The manifest stores it under these names."""

    axis: int | None
    """This is None if every rank holds the whole tensor."""
    basis: Basis
    """It is "proved" by a run, "recorded" from an earlier run, "given" by a family or "assumed"."""
    widths: tuple[int, ...] = (1,)
    """These are the relative widths of the stretches."""
    most_parts: tuple[int, ...] = ()
    """This limits each stretch's number of parts, such as to the KV heads. 0 means no limit.

    At a higher degree, neighbouring ranks hold the same part.
    """
    whole_at: int = 0
    """At this degree and its multiples, every rank holds the whole tensor. 0 means at no degree."""
    vocabulary_axis: int | None = None
    reason: str = ""
    """For a split that is not proved, this says what we assumed, and why it could not be proved."""

    def __post_init__(self) -> None:
        check_stretches(self.widths, self.most_parts)
        if min(self.axis or 0, self.vocabulary_axis or 0, self.whole_at) < 0:
            raise ValueError("an axis or a degree is negative")

    @property
    def is_proved(self) -> bool:
        return self.basis in ("proved", "recorded")

    def is_whole_at(self, degree: int) -> bool:
        if self.axis is None or degree == 1:
            return True
        return self.whole_at > 0 and degree % self.whole_at == 0

    def has_order_of(self, other: TensorSplit) -> bool:
        """Tells whether the two splits agree at every degree at which neither is whole."""
        has_same_stretches = self.widths == other.widths and self.most_parts == other.most_parts
        return self.axis == other.axis and has_same_stretches

    def moves_values_like(self, other: TensorSplit, degree: int) -> bool:
        """Tells whether the two splits give each rank of this degree the same elements."""
        if self.is_whole_at(degree) or other.is_whole_at(degree):
            return self.is_whole_at(degree) and other.is_whole_at(degree)
        return self.axis == other.axis and self._list_shares(degree) == other._list_shares(degree)

    def compute_whole_shape(self, part_shape: Shape, degree: int) -> Shape:
        """Returns the whole tensor's shape, given the shape of one rank's part at this degree."""
        if self.axis is None or self.is_whole_at(degree):
            return part_shape
        rank_share = sum(share / part_count for share, part_count in self._list_shares(degree))
        shape = list(part_shape)
        shape[self.axis] = int(part_shape[self.axis] / rank_share)
        return tuple(shape)

    def _list_shares(self, degree: int) -> list[tuple[Fraction, int]]:
        """Returns each stretch's share of the axis, and its number of parts."""
        part_counts = count_stretch_parts(self.widths, self.most_parts, degree)
        shares = [Fraction(width, sum(self.widths)) for width in self.widths]
        return list(zip(shares, part_counts))


class KeyedSplit(Struct, frozen=True):
    """This is a split with the keys of all the tensors that have it, as a manifest lists them."""

    split: TensorSplit
    keys: list[str]


def count_stretch_parts(
    widths: tuple[int, ...], most_parts: tuple[int, ...], degree: int
) -> list[int]:
    """Returns the number of different parts of each stretch, at this degree."""
    limits = most_parts or (0,) * len(widths)
    return [min(limit or degree, degree) for limit in limits]


def check_stretches(widths: tuple[int, ...], most_parts: tuple[int, ...]) -> None:
    """Raises ValueError for impossible stretches, which makes the decoder refuse the record."""
    if not widths or min(widths) < 1:
        raise ValueError("widths must be numbers from 1 up")
    if most_parts and (len(most_parts) != len(widths) or min(most_parts) < 0):
        raise ValueError("most_parts must have a number from 0 up for each of the widths")
