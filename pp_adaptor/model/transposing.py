"""Copies an array whose axes may be turned, in strips that the processor's cache can hold.

A turned array is read down its columns. The rows of a strip must stay in the cache from one column
to the next, and rows that lie a power of two apart would all compete for the same few places in it.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_LINE = 64
_STRIP_ROWS = 512
_WORTH_IT = 1 << 15


def gap_after(row_bytes: int) -> int:
    """What makes a row an odd number of cache lines long."""
    return (_LINE - row_bytes) % (2 * _LINE)


def copy_into(out: NDArray[Any], values: NDArray[Any]) -> None:
    is_turned = values.ndim > 1 and 0 < values.strides[-2] < values.strides[-1]
    if not is_turned or values.shape[-2] * values.shape[-1] < _WORTH_IT:
        out[...] = values
    elif values.ndim > 2:
        for own, matrix in zip(out, values):
            copy_into(own, matrix)
    else:
        for start in range(0, values.shape[1], _STRIP_ROWS):
            strip = slice(start, start + _STRIP_ROWS)
            out[:, strip] = _spaced(values.T[strip]).T


def _spaced(rows: NDArray[Any]) -> NDArray[Any]:
    if rows.strides[0] % (4 * _LINE):
        return rows
    width = rows.shape[1]
    gap = gap_after(width * rows.itemsize) // rows.itemsize
    spaced = np.empty((len(rows), width + gap), rows.dtype)[:, :width]
    spaced[...] = rows
    return spaced
