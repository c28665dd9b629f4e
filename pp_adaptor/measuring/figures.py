"""Defines what is measured of some values, and how the results for several parts are combined.

The records hold norms, and not sums of squares, so that combining them cannot overflow.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace


class Fault(Struct, frozen=True, array_like=True, gc=False):
    """A fault counts the values in one file that healthy training never produces."""

    path: str
    """`path` is empty for values that are not read straight from a file."""
    nan: int
    inf: int
    negative: int
    """Negative values are counted only in a second moment."""
    small_array: bytes = b""
    """These are the bytes of the array, if it is so small that the index holds it in memory."""


class Figures(Struct, frozen=True, array_like=True, gc=False):
    """These describe the values of a tensor, of a part of one, or of several tensors."""

    size: int = 0
    norm: float = 0.0
    """`norm` and `max_abs` are those of the finite values."""
    max_abs: float = 0.0
    zeros: int = 0
    nan: int = 0
    inf: int = 0
    misrounded: int = 0
    """This many values of a weight differ from the rounded values of its master weight."""
    faults: tuple[Fault, ...] = ()

    @property
    def rms(self) -> float:
        """This is the root of the mean square of the finite values, or 0 if there are none."""
        finite_count = self.size - self.nan - self.inf
        if finite_count == 0:
            return 0.0
        return self.norm / math.sqrt(finite_count)


class Change(Struct, frozen=True, array_like=True, gc=False):
    """A change says how far the values B lie from the values A, where both are finite."""

    norm_a: float = 0.0
    norm_b: float = 0.0
    distance: float = 0.0
    """The distance is the norm of B - A."""
    cosine: float = 0.0
    """The cosine is 0 if either norm is."""
    max_difference: float = 0.0
    non_finite: int = 0
    """In this many places A and B differ, and one of them is NaN or infinite."""

    @property
    def relative_change(self) -> float:
        """This is the distance over A's norm. It is infinite if A is all zero and B is not."""
        if self.distance == 0:
            return 0.0
        if self.norm_a == 0:
            return math.inf
        return self.distance / self.norm_a


def combine_figures(parts: Sequence[Figures]) -> Figures:
    """Returns the figures of all the parts' values together."""
    if len(parts) == 1:
        return parts[0]
    return Figures(
        size=sum(part.size for part in parts),
        norm=math.hypot(*(part.norm for part in parts)),
        max_abs=max((part.max_abs for part in parts), default=0.0),
        zeros=sum(part.zeros for part in parts),
        nan=sum(part.nan for part in parts),
        inf=sum(part.inf for part in parts),
        misrounded=sum(part.misrounded for part in parts),
        faults=merge_faults([fault for part in parts for fault in part.faults]),
    )


def merge_faults(faults: Sequence[Fault]) -> tuple[Fault, ...]:
    """Returns one fault for each file or small array."""
    fault_by_place: dict[tuple[str, bytes], Fault] = {}
    for fault in faults:
        place = (fault.path, fault.small_array)
        if earlier := fault_by_place.get(place):
            fault = replace(
                fault,
                nan=earlier.nan + fault.nan,
                inf=earlier.inf + fault.inf,
                negative=earlier.negative + fault.negative,
            )
        fault_by_place[place] = fault
    return tuple(fault_by_place.values())


def combine_changes(parts: Sequence[Change]) -> Change:
    """Returns the change of all the parts' values together."""
    if len(parts) == 1:
        return parts[0]
    norm_a = math.hypot(*(part.norm_a for part in parts))
    norm_b = math.hypot(*(part.norm_b for part in parts))
    cosine = 0.0
    if norm_a and norm_b:
        cosine = math.fsum(
            part.cosine * (part.norm_a / norm_a) * (part.norm_b / norm_b) for part in parts
        )
    return Change(
        norm_a=norm_a,
        norm_b=norm_b,
        distance=math.hypot(*(part.distance for part in parts)),
        cosine=cosine,
        max_difference=max((part.max_difference for part in parts), default=0.0),
        non_finite=sum(part.non_finite for part in parts),
    )
