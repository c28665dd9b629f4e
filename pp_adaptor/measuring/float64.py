"""Widens values to float64 and sums their products, a strip at a time.

A *strip* is a run of values that is short enough to stay in the CPU's cache while several passes go
over it. A *narrow* float has at most 32 bits. The product of two is exact in float64, and no sum of
such products can overflow.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cache

import numpy as np

from ..model.values import Values

STRIP_LENGTH = 1 << 16
NARROW_FLOATS = ("bfloat16", "float16", "float32")

_DOT_LENGTH = 1 << 13
"""OpenBLAS runs a much longer dot product on its own threads, which compete with our workers."""


def cut_into_strips(values: Values) -> Iterator[Values]:
    for start in range(0, values.size, STRIP_LENGTH):
        yield values[start : start + STRIP_LENGTH]


def widen_strip(strip: Values, buffer: Values) -> Values:
    """Puts narrow floats at the start of a float64 buffer, and returns that part of the buffer."""
    wide = buffer[: strip.size]
    if strip.dtype == np.float16:
        # NumPy's own cast of this type takes twice as long. Without a mode, `take` would buffer.
        np.take(_tabulate_float16(), strip.view(np.uint16), out=wide, mode="wrap")
    else:
        np.copyto(wide, strip)
    return wide


@cache
def _tabulate_float16() -> Values:
    """Returns a table of the float64 value of every float16, indexed by its bits."""
    return np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float64)


def widen(values: Values) -> Values:
    """Returns a copy of values of any type in float64, or in complex128 if they are complex."""
    if values.dtype.kind == "c":
        return values.astype(np.complex128)
    return values.astype(np.float64)


def sum_products(first: Values, second: Values) -> float:
    """Returns the dot product of two strips of float64."""
    if first.size <= _DOT_LENGTH:
        return float(first.dot(second))
    tail_start = first.size - first.size % _DOT_LENGTH
    rows = first[:tail_start].reshape(-1, 1, _DOT_LENGTH)
    columns = second[:tail_start].reshape(-1, _DOT_LENGTH, 1)
    total: float = sum(np.matmul(rows, columns).ravel().tolist())
    if tail_start < first.size:
        total += float(first[tail_start:].dot(second[tail_start:]))
    return total


def compute_norm(values: Values) -> float:
    """Returns the norm of finite values of any size. They are scaled, so no square overflows."""
    magnitudes = np.abs(values)
    largest = float(magnitudes.max(initial=0))
    if largest == 0 or math.isinf(largest):
        return largest
    magnitudes /= largest
    return largest * math.sqrt(sum_products(magnitudes, magnitudes))
