"""This module changes the axes of a lazy tensor's pieces, for reshaping and stacking.

A piece is a box of a tensor together with the strides at which its elements lie in a file (see
tensor.py). A box of the old shape need not be a box of the new one, so reshaping may cut a piece
into several. No element is read or moved.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from .boxes import Shape, compute_offset, compute_row_major_strides, cover_flat_range

if TYPE_CHECKING:
    from .tensor import Piece


def reshape_pieces(pieces: Iterable[Piece], old_shape: Shape, new_shape: Shape) -> list[Piece]:
    """Returns the pieces that fill a tensor after it is reshaped in row-major order.

    The axes that change are flattened into one, which is then unfolded into the new axes. Axes
    that both shapes start or end with are left alone, which keeps the pieces few.
    """
    axis = _count_equal_leading_axes(old_shape, new_shape)
    trailing_count = _count_equal_leading_axes(old_shape[axis:][::-1], new_shape[axis:][::-1])
    old_lengths = old_shape[axis : len(old_shape) - trailing_count]
    new_lengths = new_shape[axis : len(new_shape) - trailing_count]

    # The flat axis starts with length 1, and takes in the old axes one after another.
    flat_pieces = [insert_axis(piece, axis) for piece in pieces]
    for length in old_lengths:
        merged_pieces: list[Piece] = []
        for piece in flat_pieces:
            merged_pieces.extend(_merge_with_next_axis(piece, axis, length))
        flat_pieces = merged_pieces

    new_pieces: list[Piece] = []
    for piece in flat_pieces:
        new_pieces.extend(_unfold_axis(piece, axis, new_lengths))
    return new_pieces


def insert_axis(piece: Piece, axis: int, index: int = 0) -> Piece:
    """Returns the piece with a new axis, along which it fills only the place `index`."""
    no_axes = slice(axis, axis)
    return _replace_axes(piece, no_axes, skip_bytes=0, strides=(0,), corner=(index,), shape=(1,))


def _count_equal_leading_axes(first: Shape, second: Shape) -> int:
    count = 0
    for first_length, second_length in zip(first, second):
        if first_length != second_length:
            break
        count += 1
    return count


def _merge_with_next_axis(piece: Piece, axis: int, row_length: int) -> Iterator[Piece]:
    """Yields the pieces that stand for this one when `axis` and the next axis become one.

    The two axes are thought of as rows and columns, and the tensor has `row_length` columns. Each
    row becomes a piece of its own, unless the rows adjoin both in the tensor and in the file.
    """
    both_axes = slice(axis, axis + 2)
    row_stride, column_stride = piece.strides[both_axes]
    first_row, first_column = piece.corner[both_axes]
    row_count, column_count = piece.shape[both_axes]
    start = first_row * row_length + first_column
    if row_length == 1:
        # The stride of an axis of length 1 means nothing, so it must not keep the rows apart.
        column_stride = row_stride
    strides = (column_stride,)

    do_rows_adjoin = column_count == row_length and row_stride == column_stride * column_count
    if do_rows_adjoin:
        yield _replace_axes(piece, both_axes, 0, strides, (start,), (row_count * column_count,))
        return
    for row in range(row_count):
        corner = (start + row * row_length,)
        yield _replace_axes(piece, both_axes, row * row_stride, strides, corner, (column_count,))


def _unfold_axis(piece: Piece, axis: int, lengths: Shape) -> Iterator[Piece]:
    """Yields the pieces that stand for this one when `axis` becomes axes of these lengths."""
    start = piece.corner[axis]
    stop = start + piece.shape[axis]
    flat_stride = piece.strides[axis]
    strides = compute_row_major_strides(lengths, flat_stride)
    for corner, shape in cover_flat_range(lengths, start, stop):
        skip_bytes = compute_offset(corner, strides) - start * flat_stride
        yield _replace_axes(piece, slice(axis, axis + 1), skip_bytes, strides, corner, shape)


def _replace_axes(
    piece: Piece, axes: slice, skip_bytes: int, strides: Shape, corner: Shape, shape: Shape
) -> Piece:
    """Returns the piece with `axes` replaced by axes of these strides, corner and shape."""
    start = axes.start
    stop = axes.stop
    return piece.make_view(
        skip_bytes,
        piece.strides[:start] + strides + piece.strides[stop:],
        piece.corner[:start] + corner + piece.corner[stop:],
        piece.shape[:start] + shape + piece.shape[stop:],
    )
