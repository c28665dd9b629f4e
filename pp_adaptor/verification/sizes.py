"""Compares a tensor with what it should be, and measures the size of any difference.

A tensor is passed as a list of views, one for each tensor-parallel rank's part. A view is a lazy
array, which is read one box (a slice of each axis) at a time.
"""

from __future__ import annotations

from math import prod

import numpy as np
from msgspec import Struct

from ..model.dtypes import ITEM_SIZE
from . import views
from .findings import Deviation, Findings
from .views import NumpyArray, Slices, View


class _RankPart(Struct, frozen=True):
    """This pairs the actual and the expected values of one rank's part of a tensor."""

    expected: View
    ceiling: View | None
    """If rounding allows a range of values, this is its upper bound and `expected` its lower."""
    actual: View

    def read_nearest_valid(self, box: Slices, actual_values: NumpyArray) -> NumpyArray:
        """Returns, for each actual value in the box, the nearest valid value."""
        expected_values = self.expected.read(box)
        if self.ceiling is None:
            return expected_values
        low = expected_values.astype(np.float64)
        high = self.ceiling.read(box).astype(np.float64)
        actual = actual_values.astype(np.float64)
        is_valid = (low <= actual) & (actual <= high)
        is_valid |= np.isnan(low) & np.isnan(actual)
        nearest_bound = np.where(actual > high, high, low)
        nearest = np.where(is_valid, actual, nearest_bound)
        # Valid values keep the actual dtype, so that they compare equal bit for bit. Otherwise
        # the result includes a bound, which the actual dtype might round.
        if is_valid.all():
            return nearest.astype(actual_values.dtype)
        return nearest.astype(expected_values.dtype)


def compare_tensor(
    label: str,
    expected: list[View],
    actual: list[View],
    findings: Findings,
    ceilings: list[View] | None = None,
) -> None:
    """Compares each rank's part of a tensor. A list with one view applies to every rank.

    With `ceilings`, any value from the expected one up to its ceiling is valid. The results go into
    `findings`, along with any NaN or infinity, since the values are read anyway.
    """
    findings.tensors += 1
    parts = []
    for rank in range(max(len(expected), len(actual))):
        ceiling = get_rank_view(ceilings, rank) if ceilings else None
        parts.append(_RankPart(get_rank_view(expected, rank), ceiling, get_rank_view(actual, rank)))

    mismatch = _describe_dtype_or_shape_mismatch(parts)
    if mismatch and any(part.expected.shape != part.actual.shape for part in parts):
        findings.differ(f"{label} differs: {mismatch}")
        return
    for part in parts:
        findings.bytes += prod(part.actual.shape) * ITEM_SIZE[part.actual.dtype]
    if mismatch or not all(_has_valid_bits(label, part, findings) for part in parts):
        findings.record_deviation(_measure_deviation(label, parts), mismatch)


def get_rank_view(rank_views: list[View], rank: int) -> View:
    """Returns the view of this rank. A list with one view applies to every rank."""
    return rank_views[rank % len(rank_views)]


def _describe_dtype_or_shape_mismatch(parts: list[_RankPart]) -> str:
    """Describes the first part that has a wrong dtype or shape. The text is empty if none has."""
    for part in parts:
        if part.expected.dtype != part.actual.dtype or part.expected.shape != part.actual.shape:
            return f"{part.expected} against {part.actual}"
    return ""


def _has_valid_bits(label: str, part: _RankPart, findings: Findings) -> bool:
    """Returns whether the part is valid bit for bit, and records the NaNs and infinities seen."""
    for box in part.actual.boxes():
        values = part.actual.read(box)
        if not views.have_same_bits(part.read_nearest_valid(box, values), values):
            return False
        for kind in views.find_non_finite(values, part.actual.dtype):
            findings.non_finite[label, kind] = None  # The dictionary serves as an ordered set.
    return True


def _measure_deviation(label: str, parts: list[_RankPart]) -> Deviation:
    absolute = 0.0
    relative = 0.0
    differing = 0
    for part in parts:
        for box in part.actual.boxes():
            expected, actual = _read_differing_values(part, box)
            with np.errstate(all="ignore"):
                gaps = np.nan_to_num(np.abs(expected - actual), nan=np.inf, posinf=np.inf)
                magnitudes = np.maximum(abs(expected), abs(actual))
                ratios = np.where(np.isinf(gaps), np.inf, gaps / magnitudes)
            absolute = max(absolute, float(gaps.max(initial=0)))
            relative = max(relative, float(ratios[gaps > 0].max(initial=0)))
            differing += actual.size
    elements = sum(prod(part.actual.shape) for part in parts)
    return Deviation(label, absolute, relative, differing, elements)


def _read_differing_values(part: _RankPart, box: Slices) -> tuple[NumpyArray, NumpyArray]:
    """Returns the expected and the actual values of the elements that differ, in a wide type."""
    actual = part.actual.read(box)
    expected = part.read_nearest_valid(box, actual)
    if expected.dtype == actual.dtype:
        differs = views.view_as_bits(expected) != views.view_as_bits(actual)
    else:
        differs = _widen(expected) != _widen(actual)
    return _widen(expected[differs]), _widen(actual[differs])


def _widen(values: NumpyArray) -> NumpyArray:
    if np.iscomplexobj(values):
        return values.astype(np.complex128)
    return values.astype(np.float64)
