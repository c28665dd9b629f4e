"""Compares a tensor with what it should be, and measures the size of any difference.

Tensors are lazy views, which are read one box (a slice of each axis) at a time. A tensor is a list
of views, with one for each tensor-parallel rank.
"""

from __future__ import annotations

from math import prod
from typing import NamedTuple

import numpy as np

from ..model.dtypes import ITEM_SIZE
from . import views
from .findings import Deviation, Findings
from .views import NumpyArray, Slices, View


class _RankPart(NamedTuple):
    """A rank part is what one rank has of a tensor, beside what it should have."""

    expected: View
    ceiling: View | None
    """Where rounding leaves a choice, every value from the expected one up to this is right."""
    actual: View

    def read_nearest_right(self, box: Slices, actual_values: NumpyArray) -> NumpyArray:
        """Returns, for each actual value in the box, the right value that is nearest to it."""
        expected_values = self.expected.read(box)
        if self.ceiling is None:
            return expected_values
        low = expected_values.astype(np.float64)
        high = self.ceiling.read(box).astype(np.float64)
        actual = actual_values.astype(np.float64)
        is_right = (low <= actual) & (actual <= high)
        is_right |= np.isnan(low) & np.isnan(actual)
        nearest_bound = np.where(actual > high, high, low)
        nearest = np.where(is_right, actual, nearest_bound)
        if is_right.all():
            return nearest.astype(actual_values.dtype)
        return nearest.astype(expected_values.dtype)


def compare_tensor(
    label: str,
    expected: list[View],
    actual: list[View],
    findings: Findings,
    ceilings: list[View] | None = None,
) -> None:
    """Compares each rank's part of a tensor. A list of one view stands for every rank.

    With `ceilings`, any value from the expected one up to its ceiling is right. NaN and infinity
    are noted too, since the bytes are at hand.
    """
    findings.tensors += 1
    parts = []
    for rank in range(max(len(expected), len(actual))):
        ceiling = get_rank_view(ceilings, rank) if ceilings else None
        parts.append(_RankPart(get_rank_view(expected, rank), ceiling, get_rank_view(actual, rank)))

    type_mismatch = _describe_type_mismatch(parts)
    if any(part.expected.shape != part.actual.shape for part in parts):
        findings.differ(f"{label} differs: {type_mismatch}")
        return
    findings.bytes += sum(prod(part.actual.shape) * ITEM_SIZE[part.actual.dtype] for part in parts)
    if type_mismatch or not all(_has_right_bits(label, part, findings) for part in parts):
        findings.record_deviation(_measure_deviation(label, parts), type_mismatch)


def get_rank_view(rank_views: list[View], rank: int) -> View:
    """Returns the view of this rank. A list of one view stands for every rank."""
    return rank_views[rank % len(rank_views)]


def _describe_type_mismatch(parts: list[_RankPart]) -> str:
    """Describes the first part that has a wrong type or shape. The text is empty if none has."""
    for part in parts:
        if str(part.expected) != str(part.actual):  # A view prints as `float32[4, 8]`.
            return f"{part.expected} against {part.actual}"
    return ""


def _has_right_bits(label: str, part: _RankPart, findings: Findings) -> bool:
    for box in part.actual.boxes():
        values = part.actual.read(box)
        if not views.have_same_bits(part.read_nearest_right(box, values), values):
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
    expected = part.read_nearest_right(box, actual)
    if expected.dtype == actual.dtype:
        differs = views.view_as_bits(expected) != views.view_as_bits(actual)
    else:
        differs = _widen(expected) != _widen(actual)
    return _widen(expected[differs]), _widen(actual[differs])


def _widen(values: NumpyArray) -> NumpyArray:
    if np.iscomplexobj(values):
        return values.astype(np.complex128)
    return values.astype(np.float64)
