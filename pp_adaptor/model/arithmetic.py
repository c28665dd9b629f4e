"""Computes the part of a computed matrix that one piece takes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from .boxes import Box
from .tensor import BlockScaled, Computed, LowRankSum, Piece, Tensor

Floats = NDArray[np.float32]
Read = Callable[[Tensor], NDArray[Any]]
_ITEM = 4


def _steps(piece: Piece) -> list[tuple[int, int]]:
    """For each axis that is longer than 1: how many steps it takes, and over how many elements."""
    return [(n - 1, stride // _ITEM) for n, stride in zip(piece.shape, piece.strides) if n > 1]


def _columns(piece: Piece, width: int) -> range | None:
    """None where the piece runs on from the end of one row into the next."""
    first, steps = piece.offset // _ITEM % width, _steps(piece)
    last = first + sum(count * step for count, step in steps if step < width)
    is_box = last < width and all(step < width or step % width == 0 for _, step in steps)
    return range(first, last + 1) if is_box else None


def _box(piece: Piece, width: int) -> Box:
    first, last = (offset // _ITEM // width for offset in (piece.offset, piece.end - 1))
    columns = _columns(piece, width) or range(width)
    return (first, columns.start), (last + 1 - first, len(columns))


def stored_pieces(tensor: Tensor) -> Iterator[Piece]:
    """The bulk of what reading it reads: in place of a computed piece, those of its base."""
    for piece in tensor.pieces:
        if isinstance(store := piece.store, Computed):
            yield from stored_pieces(store.base.box(_box(piece, store.base.shape[1])))
        else:
            yield piece


def slowest_axis(piece: Piece, store: Computed) -> int:
    """The axis along which the piece's base lies furthest apart in its file, to cut it there."""
    width = store.base.shape[1]
    down, across = store.base.pieces[0].strides if store.base.pieces else (width, 1)

    def distance(axis: int) -> int:
        rows, columns = divmod(piece.strides[axis] // _ITEM, width)
        return (rows * down + columns * across) * (piece.shape[axis] - 1)

    return max(range(len(piece.shape)), key=distance, default=0)


def evaluate(piece: Piece, store: Computed, read: Read) -> Floats:
    width = store.base.shape[1]
    box = _box(piece, width)
    if _columns(piece, width) is None:
        rows = _matrix(store, box, read).reshape(-1)
        return as_strided(rows[piece.offset // _ITEM % width :], piece.shape, piece.strides)
    # A transposed piece is computed transposed, which spares turning it there and back.
    is_turned = any(step >= width for _, step in _steps(piece)[-1:])
    if is_turned:
        matrix = _matrix(_transposed(store), (box[0][::-1], box[1][::-1]), read).T
    else:
        matrix = _matrix(store, box, read)
    steps = (divmod(stride // _ITEM, width) for stride in piece.strides)
    strides = [down * matrix.strides[0] + across * matrix.strides[1] for down, across in steps]
    return as_strided(matrix, piece.shape, strides)


def _transposed(store: Computed) -> Computed:
    base = store.base.transpose()
    if isinstance(store, LowRankSum):
        return LowRankSum(base, store.b.transpose(), store.a.transpose(), store.scale)
    return BlockScaled(base, store.scales.transpose(), store.block[::-1])


def _matrix(store: Computed, box: Box, read: Read) -> Floats:
    with np.errstate(all="ignore"):
        if isinstance(store, LowRankSum):
            return _low_rank_sum(store, box, read)
        return _block_scaled(store, box, read)


def _floats(values: NDArray[Any]) -> Floats:
    """A new array. Both short cuts are several times as fast as converting each value."""
    if values.dtype.name == "bfloat16":  # which is the upper half of a float32
        wide = values.view(np.uint16).astype(np.uint32, order="C")
        wide <<= 16
        return wide.view(np.float32)
    if values.itemsize > 1:
        return values.astype(np.float32, order="C")
    codes = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
    pairs = (np.append(codes, codes[:1]) if codes.size % 2 else codes).view(np.uint16)
    floats: Floats = _pair_table(values.dtype).take(pairs, mode="wrap").view(np.float32)
    return floats[: codes.size].reshape(values.shape)


@cache
def _pair_table(dtype: np.dtype[Any]) -> NDArray[np.uint64]:
    """For any two bytes of a float8 type, their two float32 values."""
    with np.errstate(all="ignore"):
        return np.arange(1 << 16, dtype=np.uint16).view(dtype).astype(np.float32).view(np.uint64)


def _low_rank_sum(store: LowRankSum, box: Box, read: Read) -> Floats:
    (row, column), (rows, columns) = box
    a = _floats(read(store.a.slice(0, row, row + rows)))
    total = a @ _floats(read(store.b.slice(1, column, column + columns)))
    total *= np.float32(store.scale)
    total += _floats(read(store.base.box(box)))
    return total


def _block_scaled(store: BlockScaled, box: Box, read: Read) -> Floats:
    (row, column), (rows, columns), (height, width) = *box, store.block
    first, last = row // height, (row + rows - 1) // height
    scales = _floats(read(store.scales.slice(0, first, last + 1)))
    values = _floats(read(store.base.box(box)))
    block_of_column = np.arange(column, column + columns) // width
    for number, own in enumerate(scales, first):
        values[max(number * height - row, 0) : (number + 1) * height - row] *= own[block_of_column]
    return values
