"""Computes how far a tensor B lies from a tensor A, for `diff`. This runs in the workers.

A *block* is as much of a tensor as is read at once, and a *strip* as much as stays in the cache.
Finite *narrow* floats, of at most 32 bits, are nearly all of a checkpoint, and take a fast path.
"""

from __future__ import annotations

import math

import numpy as np

from ..model.values import Reader, Values
from . import float64
from .blocks import BLOCK_LENGTH, cut_alike, read_block
from .figures import Change, combine_changes
from .readings import Reading

_MOST_RATIO_OF_LIKE_NORMS = 4

# Allocating memory for each strip would take longer than the arithmetic.
_BUFFER_A = np.empty(float64.STRIP_LENGTH, np.float64)
_BUFFER_B = np.empty(float64.STRIP_LENGTH, np.float64)


def compare_tensors(reader: Reader, reading: Reading) -> Change:
    """Returns the change from the first of the reading's two tensors to the second."""
    are_narrow = all(tensor.dtype in float64.NARROW_FLOATS for tensor in reading.tensors)
    changes = []
    for block_a, block_b in cut_alike(reading.tensors, BLOCK_LENGTH):
        strips_a = float64.cut_into_strips(read_block(reader, block_a))
        strips_b = float64.cut_into_strips(read_block(reader, block_b))
        for strip_a, strip_b in zip(strips_a, strips_b):
            change = _compare_finite_floats(strip_a, strip_b) if are_narrow else None
            changes.append(change or _compare_any(strip_a, strip_b))
    return combine_changes(changes)


def _compare_finite_floats(strip_a: Values, strip_b: Values) -> Change | None:
    """Returns the change between narrow floats, or None if one of them is not finite."""
    a = float64.widen_strip(strip_a, _BUFFER_A)
    norm_a = math.sqrt(float64.sum_products(a, a))
    b = float64.widen_strip(strip_b, _BUFFER_B)
    norm_b = math.sqrt(float64.sum_products(b, b))
    if not math.isfinite(norm_a + norm_b):
        return None
    has_like_norms = max(norm_a, norm_b) < _MOST_RATIO_OF_LIKE_NORMS * min(norm_a, norm_b)
    product = 0.0 if has_like_norms else float64.sum_products(a, b)

    # We could derive the distance from the norms and the dot product, but a small distance would
    # lose its precision. So we compute the distance, and derive the dot product from it. That is
    # precise enough unless the norms are far apart, in which case it was computed directly above.
    differences = np.subtract(b, a, out=b)
    distance = math.sqrt(float64.sum_products(differences, differences))
    if has_like_norms:
        product = (norm_a**2 + norm_b**2 - distance**2) / 2
    cosine = product / norm_a / norm_b if norm_a and norm_b else 0.0
    max_difference = max(abs(float(differences.max())), abs(float(differences.min())))
    return Change(norm_a, norm_b, distance, cosine, max_difference)


def _compare_any(strip_a: Values, strip_b: Values) -> Change:
    a = float64.widen(strip_a)
    b = float64.widen(strip_b)
    are_finite = np.isfinite(a) & np.isfinite(b)
    # A mask may hold the same infinity in A and B, which is not a change. A NaN always counts.
    non_finite_count = int(np.count_nonzero(~are_finite & (a != b)))
    a = a[are_finite]
    b = b[are_finite]
    norm_a = float64.compute_norm(a)
    norm_b = float64.compute_norm(b)
    cosine = 0.0
    if norm_a and norm_b:
        cosine = float(np.sum(np.conj(a / norm_a) * (b / norm_b)).real)
    differences = np.abs(b - a)
    distance = float64.compute_norm(differences)
    max_difference = float(differences.max(initial=0))
    return Change(norm_a, norm_b, distance, cosine, max_difference, non_finite_count)
