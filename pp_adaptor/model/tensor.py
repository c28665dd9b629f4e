"""This module defines lazy tensors, which say where their bytes lie and never read them.

A tensor is filled by pieces. Each piece is a rectangular part of the tensor, and points into a
store, which is usually a source file. Slicing, joining or transposing a tensor only makes other
pieces. The `Reader` in values.py is what reads the bytes.

A checkpoint can have millions of these records, so they are structs that the garbage collector
does not track. The per-layer files store them by their tags and in the order of their fields.
A manifest's digest covers them too, so a record that has been released must not gain a field.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from math import prod
from operator import add

from msgspec import Struct
from msgspec.structs import replace

from .boxes import (
    Box,
    Shape,
    compute_last_offset,
    compute_row_major_strides,
    cover_flat_range,
    make_origin,
    reorder_axes,
    replace_at_axis,
)
from .dtypes import ITEM_SIZE
from .reshaping import insert_axis, reshape_pieces


class InFile(Struct, frozen=True, array_like=True, gc=False, tag="file"):
    """This store is a file's bytes as they stand."""

    path: str


class InText(Struct, frozen=True, array_like=True, gc=False, tag="text"):
    """This store is an array that pickle protocol 2 has written as text, a character for a byte.

    The UTF-8 takes `length` bytes of the file from `start`, and decodes to `size` bytes.
    """

    path: str
    start: int
    length: int
    size: int


class InMemory(Struct, frozen=True, array_like=True, gc=False, tag="bytes"):
    """This store holds its bytes itself."""

    data: bytes


class LowRankSum(Struct, frozen=True, array_like=True, gc=False, tag="sum"):
    """This store is the matrix base + scale × a @ b, which is a weight with a LoRA merged in."""

    base: Tensor
    a: Tensor
    b: Tensor
    scale: float


class RescaledSum(LowRankSum, frozen=True, tag="rescaled"):
    """This store is a weight with a DoRA merged in: the sum, multiplied by its gains."""

    gains: Tensor
    """`gains` is a matrix of one row or of one column."""


class BlockScaled(Struct, frozen=True, array_like=True, gc=False, tag="scaled"):
    """This store is an FP8 matrix in which each block is multiplied by its own scale."""

    base: Tensor
    scales: Tensor
    block: tuple[int, int]
    """`block` is the height and the width of a block."""


class WeightedMean(Struct, frozen=True, array_like=True, gc=False, tag="mean"):
    """This store is the mean of one matrix over several checkpoints, each with its own weight."""

    terms: tuple[Tensor, ...]
    weights: tuple[float, ...]
    dtype: str
    """The mean is computed in float64, and given as this type, which may also be float32."""
    key: str
    sources: tuple[str, ...]
    """`key` and `sources` name the tensor and each term's checkpoint in a message."""

    @property
    def base(self) -> Tensor:
        """The base is the term by whose place in its file the reads are ordered."""
        return self.terms[-1]


Stored = InFile | InText | InMemory
Computed = LowRankSum | RescaledSum | BlockScaled | WeightedMean
"""A computed store acts as a row-major matrix of floats. A part is computed when it is read."""
Store = Stored | Computed


class Piece(Struct, frozen=True, array_like=True, gc=False):
    """A piece fills one box of a tensor from a store.

    `dtype`, `offset` and `strides` say how the elements lie in the store, and the last two count
    bytes. `corner` and `shape` say where the box lies in the tensor, and count elements.
    """

    store: Store
    dtype: str
    offset: int
    strides: Shape
    corner: Shape
    shape: Shape
    averaged: int = 1
    """If `averaged` is above 1, that many pieces fill the same box, whose value is their mean."""

    @property
    def span(self) -> int:
        """The span is the number of bytes from the piece's first to its last, gaps included."""
        return compute_last_offset(self.shape, self.strides) + ITEM_SIZE[self.dtype]

    @property
    def end(self) -> int:
        """The end is the offset in the store just past the piece's last element."""
        return self.offset + self.span

    def make_view(self, skip_bytes: int, strides: Shape, corner: Shape, shape: Shape) -> Piece:
        """Returns another piece of the same store, which starts `skip_bytes` further on."""
        offset = self.offset + skip_bytes
        return Piece(self.store, self.dtype, offset, strides, corner, shape, self.averaged)

    def clip(self, axis: int, start: int, stop: int) -> Piece | None:
        """Returns what this piece gives to the slice [start, stop) of its tensor, if anything."""
        piece_start = self.corner[axis]
        kept_start = max(piece_start, start)
        kept_stop = min(piece_start + self.shape[axis], stop)
        if kept_start >= kept_stop:
            return None
        start_in_slice = kept_start - start
        corner = self.corner
        # Most pieces keep their corner, and sharing its tuple saves memory.
        if start_in_slice != piece_start:
            corner = replace_at_axis(corner, axis, start_in_slice)
        shape = replace_at_axis(self.shape, axis, kept_stop - kept_start)
        skip_bytes = (kept_start - piece_start) * self.strides[axis]
        return self.make_view(skip_bytes, self.strides, corner, shape)


class Tensor(Struct, frozen=True, array_like=True, gc=False):
    """A tensor is a dtype, a shape and the pieces that fill it. What no piece fills is zero.

    A piece of another dtype is cast to the tensor's when it is read.
    """

    dtype: str
    shape: Shape
    pieces: tuple[Piece, ...] = ()

    @classmethod
    def from_store(cls, store: Store, offset: int, dtype: str, shape: Shape) -> Tensor:
        """Returns the tensor whose elements lie end to end from `offset`, in row-major order."""
        if 0 in shape:
            return cls(dtype, shape)
        strides = compute_row_major_strides(shape, ITEM_SIZE[dtype])
        piece = Piece(store, dtype, offset, strides, make_origin(len(shape)), shape)
        return cls(dtype, shape, (piece,))

    @classmethod
    def from_computed_store(cls, store: Computed, dtype: str) -> Tensor:
        """Returns the store's whole matrix, which is computed in float32 and cast to `dtype`."""
        return cls.from_store(store, 0, "float32", store.base.shape).cast(dtype)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * ITEM_SIZE[self.dtype]

    @property
    def plain_piece(self) -> Piece | None:
        """The plain piece is the only piece of a tensor that can be copied as one range of bytes.

        It is None if the tensor has to be joined, padded, cast, computed or reordered.
        """
        if len(self.pieces) != 1:
            return None
        piece = self.pieces[0]
        if piece.shape != self.shape or piece.dtype != self.dtype:
            return None
        if piece.averaged > 1 or isinstance(piece.store, Computed):
            return None
        dense_strides = compute_row_major_strides(self.shape, ITEM_SIZE[self.dtype])
        if piece.strides == dense_strides:
            return piece
        # The stride of an axis of length 1 is never taken, so it may be anything.
        for length, stride, dense_stride in zip(self.shape, piece.strides, dense_strides):
            if length != 1 and stride != dense_stride:
                return None
        return piece

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"

    def slice(self, axis: int, start: int, stop: int) -> Tensor:
        """Returns the part [start, stop) of an axis. What lies past the axis' end is zero."""
        axis %= len(self.shape)
        if start == 0 and stop == self.shape[axis]:
            return self
        pieces = []
        for piece in self.pieces:
            clipped_piece = piece.clip(axis, start, stop)
            if clipped_piece is not None:
                pieces.append(clipped_piece)
        return Tensor(self.dtype, replace_at_axis(self.shape, axis, stop - start), tuple(pieces))

    def resize(self, axis: int, length: int) -> Tensor:
        """Trims an axis to a length, or pads it with zeros."""
        return self.slice(axis, 0, length)

    def slice_box(self, box: Box) -> Tensor:
        """Returns the part that lies in a box, by slicing every axis."""
        corner, extent = box
        if extent == self.shape and not any(corner):
            return self
        part = self
        for axis, start in enumerate(corner):
            part = part.slice(axis, start, start + extent[axis])
        return part

    def cut(self, axis: int, lengths: Iterable[int]) -> list[Tensor]:
        """Cuts an axis into consecutive parts of these lengths."""
        bounds = [0, *accumulate(lengths)]
        return [self.slice(axis, start, stop) for start, stop in pairwise(bounds)]

    def split(self, axis: int, count: int) -> list[Tensor]:
        """Splits an axis into `count` equal parts. The caller checks that `count` divides it."""
        part_length = self.shape[axis] // count
        return self.cut(axis, [part_length] * count)

    def transpose(self, order: Sequence[int] | None = None) -> Tensor:
        """Puts the axes in the given order, or reverses them, as NumPy's transpose does."""
        if order is not None:
            order = tuple(order)
        pieces = []
        for piece in self.pieces:
            strides = reorder_axes(piece.strides, order)
            corner = reorder_axes(piece.corner, order)
            shape = reorder_axes(piece.shape, order)
            pieces.append(piece.make_view(0, strides, corner, shape))
        return Tensor(self.dtype, reorder_axes(self.shape, order), tuple(pieces))

    def cast(self, dtype: str) -> Tensor:
        """Casts from the stored values, so a second cast takes the place of the first."""
        return Tensor(dtype, self.shape, self.pieces)

    def reinterpret(self, dtype: str) -> Tensor:
        """Returns the same bits as another dtype of the same size."""
        pieces = tuple(replace(piece, dtype=dtype) for piece in self.pieces)
        return Tensor(dtype, self.shape, pieces)

    def reshape(self, shape: Shape) -> Tensor:
        """Returns the same elements, in row-major order, in another shape of the same size."""
        if shape == self.shape:
            return self
        pieces = reshape_pieces(self.pieces, self.shape, shape)
        return Tensor(self.dtype, shape, tuple(pieces))


class FlatRange(Struct, frozen=True, gc=False):
    """A flat range is the 1-D array of a flattened tensor's elements [start, stop).

    It is what one rank holds of a sharded optimizer state. What lies past the tensor is zero.
    """

    whole: Tensor
    start: int
    stop: int

    @property
    def dtype(self) -> str:
        return self.whole.dtype

    @property
    def shape(self) -> Shape:
        return (self.stop - self.start,)

    @property
    def nbytes(self) -> int:
        return (self.stop - self.start) * ITEM_SIZE[self.dtype]

    def split_into_tensors(self) -> list[Tensor]:
        """Returns tensors whose bytes, end to end, are this array's. The last is the padding."""
        padding_start = max(self.start, min(self.stop, self.whole.size))
        boxes = cover_flat_range(self.whole.shape, self.start, padding_start)
        parts = [self.whole.slice_box(box) for box in boxes]
        padding = Tensor(self.dtype, (self.stop - padding_start,))
        return [*parts, padding]


Array = Tensor | FlatRange
"""An array is anything that can be written into a file as one tensor."""


def split_rows_at_pieces(tensor: Tensor) -> list[Tensor]:
    """Cuts the first axis wherever a piece starts or ends, and returns the bands of rows.

    Slicing once for each band would look at every piece each time. For speed, this visits each
    piece once, and only in the bands that it reaches into.
    """
    edge_set = {0, tensor.shape[0]}
    for piece in tensor.pieces:
        edge_set.add(piece.corner[0])
        edge_set.add(piece.corner[0] + piece.shape[0])
    edges = sorted(edge_set)
    band_at_edge = {edge: band for band, edge in enumerate(edges)}

    pieces_by_band: list[list[Piece]] = [[] for _ in pairwise(edges)]
    for piece in tensor.pieces:
        start_row = piece.corner[0]
        stop_row = start_row + piece.shape[0]
        for band in range(band_at_edge[start_row], band_at_edge[stop_row]):
            clipped_piece = piece.clip(0, edges[band], edges[band + 1])
            if clipped_piece is not None:
                pieces_by_band[band].append(clipped_piece)

    bands = []
    for band, pieces in enumerate(pieces_by_band):
        shape = replace_at_axis(tensor.shape, 0, edges[band + 1] - edges[band])
        bands.append(Tensor(tensor.dtype, shape, tuple(pieces)))
    return bands


def assemble(dtype: str, shape: Shape, parts: Iterable[tuple[Shape, Tensor]]) -> Tensor:
    """Returns a tensor that is made of parts, each of which comes with the corner where it goes."""
    pieces = []
    for part_corner, part in parts:
        for piece in part.pieces:
            corner = tuple(map(add, part_corner, piece.corner))
            pieces.append(piece.make_view(0, piece.strides, corner, piece.shape))
    return Tensor(dtype, shape, tuple(pieces))


def concatenate(parts: Sequence[Tensor], axis: int) -> Tensor:
    """Joins tensors along an axis. The result has the dtype of the first."""
    first = parts[0]
    if len(parts) == 1:
        return first
    axis %= len(first.shape)
    zero_corner = make_origin(len(first.shape))
    corners = []
    length = 0
    for part in parts:
        corners.append(replace_at_axis(zero_corner, axis, length))
        length += part.shape[axis]
    shape = replace_at_axis(first.shape, axis, length)
    return assemble(first.dtype, shape, zip(corners, parts))


def stack(parts: Sequence[Tensor]) -> Tensor:
    """Joins tensors of one shape along a new first axis."""
    pieces = []
    for index, part in enumerate(parts):
        for piece in part.pieces:
            pieces.append(insert_axis(piece, 0, index))
    first = parts[0]
    return Tensor(first.dtype, (len(parts), *first.shape), tuple(pieces))


def unstack(tensor: Tensor) -> list[Tensor]:
    """Undoes `stack`: a tensor of three axes gives its matrices."""
    part_shape = tensor.shape[1:]
    return [part.reshape(part_shape) for part in tensor.split(0, tensor.shape[0])]


def average_copies(copies: Sequence[Tensor]) -> Tensor:
    """Returns the mean, element by element, of tensors of one shape."""
    pieces = []
    for copy in copies:
        for piece in copy.pieces:
            pieces.append(replace(piece, averaged=piece.averaged * len(copies)))
    first = copies[0]
    return Tensor(first.dtype, first.shape, tuple(pieces))
