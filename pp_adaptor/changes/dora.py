"""Finishes the merge of a DoRA, which scales each column of the merged weight to a trained length.

The merged weight is the *sum* base + scale × A × B. A column is one output of a linear weight of
[in, out], or one feature of an embedding table. A column's *gain* is its trained length, or
*magnitude*, divided by its L2 norm in the sum.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from ..model.boxes import split_into_boxes
from ..model.tensor import InMemory, LowRankSum, RescaledSum, Tensor
from ..model.values import Reader

_BLOCK_ELEMENTS = 1 << 20


def scale_to_magnitude(total: LowRankSum, magnitude: Tensor, reader: Reader) -> RescaledSum:
    """Returns the sum scaled by its gains. A gain needs a whole column, so the weight is read."""
    lengths = np.sqrt(_sum_squares_of_columns(total, reader))
    magnitudes = reader.read_values(magnitude).astype(np.float64)
    with np.errstate(all="ignore"):
        # A column of zeros has no direction, and stays zero.
        gains = np.where(lengths == 0, 0, magnitudes / lengths).astype(np.float32)
    row = Tensor.from_store(InMemory(gains.tobytes()), 0, "float32", (1, len(gains)))
    return RescaledSum(total.base, total.a, total.b, total.scale, row)


def _sum_squares_of_columns(total: LowRankSum, reader: Reader) -> NDArray[np.float64]:
    matrix = Tensor.from_computed_store(total, "float32")
    squares = np.zeros(matrix.shape[1])
    # We read the matrix in blocks, in the order in which the weight's file stores it.
    is_stored_by_column = any(piece.strides[0] < piece.strides[1] for piece in total.base.pieces)
    column_axis = 0 if is_stored_by_column else 1
    if is_stored_by_column:
        matrix = matrix.transpose()
    for corner, extent in split_into_boxes(matrix.shape, _BLOCK_ELEMENTS):
        block = reader.read_values(matrix.slice_box((corner, extent)))
        columns = slice(corner[column_axis], corner[column_axis] + extent[column_axis])
        with np.errstate(all="ignore"):
            squares[columns] += np.square(block, dtype=np.float64).sum(axis=1 - column_axis)
    return squares
