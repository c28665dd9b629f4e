"""This module copies transposed arrays quickly. The result is always that of `out[...] = values`.

A transposed matrix is read down the columns of its memory. That is fast only if the rows stay in
the processor's cache from one column to the next, so the copy takes a strip of rows at a time. Rows
that lie a power of two apart would compete for the same few places in the cache, and rows that lie
far apart are slow to fetch. So such rows are first moved together, an odd number of lines apart.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_CACHE_LINE_BYTES = 64
_STRIP_ROWS = 512
_MIN_ELEMENTS_FOR_STRIPS = 1 << 15
_COMPETING_STRIDE = 4 * _CACHE_LINE_BYTES
"""Rows compete for places in the cache if their distance is a multiple of this."""


def _compute_row_gap(row_bytes: int) -> int:
    """Returns how many bytes must follow a row to make it an odd number of cache lines long."""
    return (_CACHE_LINE_BYTES - row_bytes) % (2 * _CACHE_LINE_BYTES)


def copy_into(out: NDArray[Any], values: NDArray[Any]) -> None:
    """Copies values into an array of the same shape."""
    if not _is_large_and_transposed(values):
        out[...] = values
    elif values.ndim > 2:
        for out_part, values_part in zip(out, values):
            copy_into(out_part, values_part)
    else:
        rows_in_memory = values.T
        for start in range(0, len(rows_in_memory), _STRIP_ROWS):
            strip = slice(start, start + _STRIP_ROWS)
            out[:, strip] = _space_out_rows(rows_in_memory[strip]).T


def _is_large_and_transposed(values: NDArray[Any]) -> bool:
    """Tells whether the matrices in the last two axes are worth copying in strips."""
    if values.size < _MIN_ELEMENTS_FOR_STRIPS or values.ndim < 2:
        return False
    row_count, column_count = values.shape[-2:]
    row_stride, column_stride = values.strides[-2:]
    is_transposed = 0 < row_stride < column_stride
    return is_transposed and row_count * column_count >= _MIN_ELEMENTS_FOR_STRIPS


def _space_out_rows(rows: NDArray[Any]) -> NDArray[Any]:
    """Returns the rows, in a copy with small gaps between them if that is faster to read."""
    row_count, width = rows.shape
    lie_close = rows.strides[0] < 2 * width * rows.itemsize
    if lie_close and rows.strides[0] % _COMPETING_STRIDE != 0:
        return rows
    gap_elements = _compute_row_gap(width * rows.itemsize) // rows.itemsize
    padded_rows = np.empty((row_count, width + gap_elements), rows.dtype)
    spaced_rows = padded_rows[:, :width]
    spaced_rows[...] = rows
    return spaced_rows
