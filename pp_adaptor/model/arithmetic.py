"""This module computes the values of a piece whose store is a formula and not a file.

There are three such stores: a weight with a LoRA added, an FP8 weight times its scales, and a mean
over checkpoints. Each acts as a row-major matrix with the shape of its `base`, whose elements are
float32 or, for a mean, may be float64. A piece points into that matrix with an offset and strides
in bytes. Only the box of the matrix that the piece touches is computed, and that a *band*
of a few rows at a time.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from .boxes import Box, Shape
from .casting import Values, cast_into, find_numpy_dtype
from .dtypes import ITEM_SIZE
from .means import compute_mean
from .tensor import BlockScaled, Computed, LowRankSum, Piece, RescaledSum, Tensor, WeightedMean

Floats = NDArray[np.floating[Any]]
ReadValues = Callable[[Tensor], Values]
_Bands = Iterator[tuple[slice, Floats]]
"""These are the bands of a box, each with its rows there."""

BAND_ELEMENTS = 1 << 16
"""A band of this size stays in the CPU's cache through all the passes that compute and round it."""


def list_stored_pieces(tensor: Tensor) -> Iterator[Piece]:
    """Yields the pieces of stored data that reading the tensor mostly reads.

    A computed piece gives way to the pieces of its base. LoRA factors and scales are left out,
    because they are small, and a mean's other terms, because there may be too many to keep.
    """
    for piece in tensor.pieces:
        store = piece.store
        if isinstance(store, Computed):
            box = _find_enclosing_box(piece, store.base.shape[1])
            yield from list_stored_pieces(store.base.slice_box(box))
        else:
            yield piece


def find_slowest_axis(piece: Piece, store: Computed) -> int:
    """Returns the axis of the piece that covers the longest stretch of the base's file.

    Cutting the piece along this axis gives strips whose bytes lie close together in that file.
    """
    width = store.base.shape[1]
    if store.base.pieces:
        row_stride, column_stride = store.base.pieces[0].strides
    else:
        row_stride = width
        column_stride = 1

    def measure_stretch(axis: int) -> int:
        rows, columns = divmod(piece.strides[axis] // ITEM_SIZE[piece.dtype], width)
        step_in_file = rows * row_stride + columns * column_stride
        return step_in_file * (piece.shape[axis] - 1)

    return max(range(len(piece.shape)), key=measure_stretch, default=0)


class ComputedValues(NamedTuple):
    values: Values
    dtype: str
    overflow_count: int = 0
    """This many finite values have become infinite as they were rounded to `dtype`."""


def compute_piece(
    piece: Piece, store: Computed, read_values: ReadValues, final_dtype: str
) -> ComputedValues:
    """Returns the piece's values, as a view of the computed box that encloses them.

    They are of the piece's dtype, or have been rounded to `final_dtype` already.
    """
    width = store.base.shape[1]
    box = _find_enclosing_box(piece, width)
    corner, extent = box
    # An overflow in the rest of a larger box must not be counted, so such a box is not rounded.
    dtype = final_dtype if prod(extent) == prod(piece.shape) else piece.dtype
    element_strides = [stride // ITEM_SIZE[piece.dtype] for stride in piece.strides]
    if _find_columns(piece, width) is None:
        # The box has whole rows, so the piece's own strides hold in it.
        computed = _compute_box(store, box, read_values, dtype)
        elements = computed.values.reshape(-1)
        first_column = piece.offset // ITEM_SIZE[piece.dtype] % width
        strides = [stride * elements.itemsize for stride in element_strides]
        return computed._replace(values=_restride(elements[first_column:], piece.shape, strides))

    if _is_transposed(piece, width) and not isinstance(store, WeightedMean):
        # For speed, the box is computed in the order in which the piece will be written. For a
        # mean that would transpose every term, so there only the result is transposed.
        transposed_box = (corner[::-1], extent[::-1])
        computed = _compute_box(_transpose_store(store), transposed_box, read_values, dtype)
        matrix = computed.values.T
    else:
        computed = _compute_box(store, box, read_values, dtype)
        matrix = computed.values

    # The piece's strides are for the whole matrix, whose rows are longer than the box's.
    row_stride, column_stride = matrix.strides
    strides = []
    for stride in element_strides:
        rows, columns = divmod(stride, width)
        strides.append(rows * row_stride + columns * column_stride)
    return computed._replace(values=_restride(matrix, piece.shape, strides))


def _restride(values: Values, shape: Shape, strides: list[int]) -> Values:
    """Does what `as_strided` does, which takes only NumPy's own types, and so no bfloat16."""
    bits = values.view(f"u{values.itemsize}")
    return as_strided(bits, shape, strides).view(values.dtype)


def _find_columns(piece: Piece, width: int) -> range | None:
    """Returns the columns that the piece touches in a matrix that is `width` columns wide.

    The result is None if the piece runs on from one row into the next, as it may after a reshape.
    """
    first_column = piece.offset // ITEM_SIZE[piece.dtype] % width
    last_column = first_column
    for length, stride in zip(piece.shape, piece.strides):
        if length <= 1:
            continue
        step = stride // ITEM_SIZE[piece.dtype]
        if step < width:
            last_column += (length - 1) * step
        elif step % width != 0:
            return None
    if last_column >= width:
        return None
    return range(first_column, last_column + 1)


def _find_enclosing_box(piece: Piece, width: int) -> Box:
    """Returns a box of the matrix that holds all of the piece's elements."""
    row_bytes = width * ITEM_SIZE[piece.dtype]
    first_row = piece.offset // row_bytes
    last_row = (piece.end - 1) // row_bytes
    columns = _find_columns(piece, width) or range(width)
    corner = (first_row, columns.start)
    extent = (last_row + 1 - first_row, len(columns))
    return corner, extent


def _is_transposed(piece: Piece, width: int) -> bool:
    """Tells whether the piece's last axis that is longer than 1 runs down the matrix's columns."""
    for axis in reversed(range(len(piece.shape))):
        if piece.shape[axis] > 1:
            return piece.strides[axis] // ITEM_SIZE[piece.dtype] >= width
    return False


def _transpose_store(store: LowRankSum | BlockScaled) -> Computed:
    base = store.base.transpose()
    if isinstance(store, BlockScaled):
        return BlockScaled(base, store.scales.transpose(), store.block[::-1])
    # The transpose of a @ b is b.T @ a.T.
    a = store.b.transpose()
    b = store.a.transpose()
    if isinstance(store, RescaledSum):
        return RescaledSum(base, a, b, store.scale, store.gains.transpose())
    return LowRankSum(base, a, b, store.scale)


def _compute_box(store: Computed, box: Box, read_values: ReadValues, dtype: str) -> ComputedValues:
    # A checkpoint may hold infinities and NaNs, which are carried along without NumPy's warnings.
    with np.errstate(all="ignore"):
        if isinstance(store, WeightedMean):
            return ComputedValues(compute_mean(store, box, read_values), store.dtype)
        if isinstance(store, LowRankSum):
            bands = _compute_low_rank_sum(store, box, read_values)
        else:
            bands = _compute_block_scaled(store, box, read_values)
        _, extent = box
        matrix = np.empty(extent, find_numpy_dtype(dtype))
        overflow_count = 0
        for rows, floats in bands:
            overflow_count += cast_into(matrix[rows], floats, dtype)
    return ComputedValues(matrix, dtype, overflow_count)


def _cut_into_bands(start_row: int, stop_row: int, column_count: int) -> Iterator[slice]:
    height = max(BAND_ELEMENTS // column_count, 1)
    for start in range(start_row, stop_row, height):
        yield slice(start, min(start + height, stop_row))


def _compute_low_rank_sum(store: LowRankSum, box: Box, read_values: ReadValues) -> _Bands:
    (first_row, first_column), (row_count, column_count) = box
    rows_of_a = store.a.slice(0, first_row, first_row + row_count)
    columns_of_b = store.b.slice(1, first_column, first_column + column_count)
    left = _copy_as_float32(read_values(rows_of_a))
    right = _copy_as_float32(read_values(columns_of_b))
    base = read_values(store.base.slice_box(box))
    gains = None
    if isinstance(store, RescaledSum):
        all_gains = np.broadcast_to(read_values(store.gains), store.base.shape)
        gains = all_gains[first_row:, first_column:][:row_count, :column_count]

    for rows in _cut_into_bands(0, row_count, column_count):
        total = left[rows] @ right
        total *= np.float32(store.scale)
        total += _copy_as_float32(base[rows])
        if gains is not None:
            total *= gains[rows]
        yield rows, total


def _compute_block_scaled(store: BlockScaled, box: Box, read_values: ReadValues) -> _Bands:
    (first_row, first_column), (row_count, column_count) = box
    block_height, block_width = store.block
    first_block_row = first_row // block_height
    last_block_row = (first_row + row_count - 1) // block_height
    scale_rows = store.scales.slice(0, first_block_row, last_block_row + 1)
    scales = _copy_as_float32(read_values(scale_rows))
    base = read_values(store.base.slice_box(box))

    block_of_column = np.arange(first_column, first_column + column_count) // block_width
    # Scaling one row of blocks at a time spares a matrix of scales as large as the box.
    for block_row, row_scales in enumerate(scales, start=first_block_row):
        column_scales = row_scales[block_of_column]
        start = max(block_row * block_height - first_row, 0)
        stop = min((block_row + 1) * block_height - first_row, row_count)
        for rows in _cut_into_bands(start, stop, column_count):
            values = _copy_as_float32(base[rows])
            values *= column_scales
            yield rows, values


def _copy_as_float32(values: Values) -> Floats:
    """Returns the values in a new row-major array, which the caller may change."""
    if values.itemsize == 1:
        return _widen_float8(values)
    return values.astype(np.float32, order="C")


def _widen_float8(values: Values) -> Floats:
    """Looks the values up in a table, two at a time, which is several times as fast as a cast."""
    codes = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
    if codes.size % 2:
        # Any byte will do to complete the last pair. Its value is dropped below.
        codes = np.append(codes, codes[:1])
    table = _build_float8_pair_table(values.dtype)
    # Every index is in range, and "clip" is the fastest of the ways to deal with one that is not.
    floats: Floats = table.take(codes.view(np.uint16), mode="clip").view(np.float32)
    return floats[: values.size].reshape(values.shape)


@cache
def _build_float8_pair_table(dtype: np.dtype[Any]) -> NDArray[np.uint64]:
    """Returns a table from any two bytes of a float8 type to the eight bytes of their float32s."""
    all_pairs = np.arange(1 << 16, dtype=np.uint16)
    with np.errstate(all="ignore"):
        floats = all_pairs.view(dtype).astype(np.float32)
    return floats.view(np.uint64)
