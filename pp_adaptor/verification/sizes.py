"""Compares two arrays, and measures how far apart they are."""

from __future__ import annotations

from itertools import cycle
from math import prod
from typing import NamedTuple

import numpy as np

from ..model.dtypes import ITEM_SIZE
from . import views
from .findings import Findings, Size
from .views import NumpyArray, Slices, View


class _Pair(NamedTuple):
    expected: View
    ceiling: View | None
    """Where rounding leaves a choice, every value from the expected one up to this is right."""
    found: View

    def nearest_right(self, box: Slices, found: NumpyArray) -> NumpyArray:
        expected = self.expected.read(box)
        if self.ceiling is None:
            return expected
        low, high, value = (a.astype(np.float64) for a in (expected, self.ceiling.read(box), found))
        is_right = ((low <= value) & (value <= high)) | (np.isnan(low) & np.isnan(value))
        nearest = np.where(is_right, value, np.where(value > high, high, low))
        return nearest.astype(found.dtype if is_right.all() else expected.dtype)


def same(
    label: str,
    expected: list[View],
    found: list[View],
    findings: Findings,
    ceilings: list[View] | None = None,
) -> None:
    """One view stands for every rank. Also notes NaN and infinity, since the bytes are at hand."""
    findings.tensors += 1
    ranks = zip(range(max(len(expected), len(found))), cycle(expected), cycle(found))
    pairs = [_Pair(a, ceilings[n % len(ceilings)] if ceilings else None, b) for n, a, b in ranks]
    odd = next((pair for pair in pairs if str(pair.expected) != str(pair.found)), None)
    if odd and any(pair.expected.shape != pair.found.shape for pair in pairs):
        findings.differ(f"{label} differs: {odd.expected} against {odd.found}")
        return
    findings.bytes += sum(prod(p.found.shape) * ITEM_SIZE[p.found.dtype] for p in pairs)
    if odd or not all(_matches(label, pair, findings) for pair in pairs):
        types = f"{odd.expected} against {odd.found}" if odd else ""
        findings.measured(_size(label, pairs), types)


def _matches(label: str, pair: _Pair, findings: Findings) -> bool:
    for box in pair.found.boxes():
        values = pair.found.read(box)
        if not views.have_same_bits(pair.nearest_right(box, values), values):
            return False
        for kind in views.odd_values(values, pair.found.dtype):
            findings.odd_values[label, kind] = None
    return True


def _size(label: str, pairs: list[_Pair]) -> Size:
    absolute = relative = 0.0
    count = 0
    for pair in pairs:
        for box in pair.found.boxes():
            found = pair.found.read(box)
            expected = pair.nearest_right(box, found)
            if expected.dtype == found.dtype:
                differs = views.bits(expected) != views.bits(found)
            else:
                differs = _wide(expected) != _wide(found)
            ours, theirs = _wide(expected[differs]), _wide(found[differs])
            with np.errstate(all="ignore"):
                gaps = np.nan_to_num(np.abs(ours - theirs), nan=np.inf, posinf=np.inf)
                shares = np.where(np.isinf(gaps), np.inf, gaps / np.maximum(abs(ours), abs(theirs)))
            absolute = max(absolute, float(gaps.max(initial=0)))
            relative = max(relative, float(shares[gaps > 0].max(initial=0)))
            count += ours.size
    return Size(label, absolute, relative, count, sum(prod(pair.found.shape) for pair in pairs))


def _wide(values: NumpyArray) -> NumpyArray:
    return values.astype(np.complex128 if values.dtype.kind == "c" else np.float64)
