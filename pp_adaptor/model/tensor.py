"""Lazy tensors: where the bytes of a tensor lie. Nothing here reads them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from math import prod
from operator import add

from msgspec import Struct
from msgspec.structs import replace

from .boxes import Box, Shape, distance, flat_boxes, origin, row_major_strides, with_item
from .dtypes import ITEM_SIZE


class InFile(Struct, frozen=True, array_like=True, gc=False, tag="file"):
    path: str


class InText(Struct, frozen=True, array_like=True, gc=False, tag="text"):
    """`size` bytes that pickle protocol 2 has stored as `length` bytes of UTF-8."""

    path: str
    start: int
    length: int
    size: int


class InMemory(Struct, frozen=True, array_like=True, gc=False, tag="bytes"):
    data: bytes


class LowRankSum(Struct, frozen=True, array_like=True, gc=False, tag="sum"):
    """The matrix base + scale × a @ b."""

    base: Tensor
    a: Tensor
    b: Tensor
    scale: float


class BlockScaled(Struct, frozen=True, array_like=True, gc=False, tag="scaled"):
    """The matrix `base`, with each block multiplied by its own scale."""

    base: Tensor
    scales: Tensor
    block: tuple[int, int]


Stored = InFile | InText | InMemory
Computed = LowRankSum | BlockScaled
"""A row-major float32 matrix that lies nowhere. Whoever reads a part of it computes that part."""
Store = Stored | Computed


class Piece(Struct, frozen=True, array_like=True, gc=False):
    """A box of a tensor, filled from a strided view of a store. Offset and strides count bytes."""

    store: Store
    dtype: str
    offset: int
    strides: Shape
    corner: Shape
    shape: Shape
    averaged: int = 1
    """Above 1, that many pieces fill the same box, and the value is their mean."""

    @property
    def span(self) -> int:
        """The length of the stretch of its store that the piece takes from, gaps included."""
        return self.end - self.offset

    @property
    def end(self) -> int:
        """Just past the last byte that the piece takes from its store."""
        last = distance(self.shape, self.strides) - sum(self.strides)
        return self.offset + last + ITEM_SIZE[self.dtype]

    def viewed(self, skip: int, strides: Shape, corner: Shape, shape: Shape) -> Piece:
        offset = self.offset + skip
        return Piece(self.store, self.dtype, offset, strides, corner, shape, self.averaged)

    def clipped(self, axis: int, start: int, stop: int) -> Piece | None:
        """The part within [start, stop) of an axis, with `start` as that axis' new zero."""
        first = self.corner[axis]
        low, high = max(first, start), min(first + self.shape[axis], stop)
        if low >= high:
            return None
        corner = self.corner if low - start == first else with_item(self.corner, axis, low - start)
        shape = with_item(self.shape, axis, high - low)
        return self.viewed((low - first) * self.strides[axis], self.strides, corner, shape)


class Tensor(Struct, frozen=True, array_like=True, gc=False):
    """A dtype, a shape and the pieces that fill it. What no piece fills is zero."""

    dtype: str
    shape: Shape
    pieces: tuple[Piece, ...] = ()

    @classmethod
    def stored(cls, store: Store, offset: int, dtype: str, shape: Shape) -> Tensor:
        """A tensor whose elements lie end to end in row-major order."""
        if 0 in shape:
            return cls(dtype, shape)
        strides = row_major_strides(shape, ITEM_SIZE[dtype])
        return cls(dtype, shape, (Piece(store, dtype, offset, strides, origin(len(shape)), shape),))

    @classmethod
    def computed(cls, store: Computed, dtype: str) -> Tensor:
        return cls.stored(store, 0, "float32", store.base.shape).cast(dtype)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * ITEM_SIZE[self.dtype]

    @property
    def plain_piece(self) -> Piece | None:
        """The one piece, if the tensor's bytes are a range of that piece's store as it stands."""
        if len(self.pieces) != 1:
            return None
        piece = self.pieces[0]
        is_changed = piece.dtype != self.dtype or isinstance(piece.store, Computed)
        if piece.shape != self.shape or is_changed or piece.averaged > 1:
            return None
        dense = row_major_strides(self.shape, ITEM_SIZE[self.dtype])
        in_order = piece.strides == dense or all(
            length == 1 or a == b for length, a, b in zip(self.shape, piece.strides, dense)
        )
        return piece if in_order else None

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"

    def slice(self, axis: int, start: int, stop: int) -> Tensor:
        axis %= len(self.shape)
        if (start, stop) == (0, self.shape[axis]):
            return self
        pieces = [part for piece in self.pieces if (part := piece.clipped(axis, start, stop))]
        return Tensor(self.dtype, with_item(self.shape, axis, stop - start), tuple(pieces))

    def resize(self, axis: int, length: int) -> Tensor:
        """Trims an axis, or pads it with zeros."""
        return self.slice(axis, 0, length)

    def box(self, box: Box) -> Tensor:
        part = self
        for axis, (start, length) in enumerate(zip(*box)):
            part = part.slice(axis, start, start + length)
        return part

    def cut(self, axis: int, lengths: Iterable[int]) -> list[Tensor]:
        bounds = [0, *accumulate(lengths)]
        return [self.slice(axis, start, stop) for start, stop in pairwise(bounds)]

    def split(self, axis: int, count: int) -> list[Tensor]:
        return self.cut(axis, [self.shape[axis] // count] * count)

    def transpose(self, order: Sequence[int] | None = None) -> Tensor:
        axes = range(len(self.shape))[::-1] if order is None else order

        def permuted(items: Shape) -> Shape:
            return tuple(items[axis] for axis in axes)

        pieces = tuple(
            piece.viewed(0, permuted(piece.strides), permuted(piece.corner), permuted(piece.shape))
            for piece in self.pieces
        )
        return Tensor(self.dtype, permuted(self.shape), pieces)

    def cast(self, dtype: str) -> Tensor:
        """Casts from the stored values, so a second cast takes the place of the first."""
        return Tensor(dtype, self.shape, self.pieces)

    def reinterpret(self, dtype: str) -> Tensor:
        """The same bits as another type of the same size."""
        return Tensor(dtype, self.shape, tuple(replace(p, dtype=dtype) for p in self.pieces))

    def reshape(self, shape: Shape) -> Tensor:
        if shape == self.shape:
            return self
        # Axes that stay as they are need not be merged, which keeps the pieces few.
        front = _common_start(self.shape, shape)
        back = _common_start(self.shape[front:][::-1], shape[front:][::-1])
        old, new = self.shape[front : len(self.shape) - back], shape[front : len(shape) - back]
        pieces = [_with_new_axis(piece, front) for piece in self.pieces]
        for length in old:
            pieces = [part for piece in pieces for part in _merged(piece, front, length)]
        pieces = [part for piece in pieces for part in _unmerged(piece, front, new)]
        return Tensor(self.dtype, shape, tuple(pieces))


class FlatRange(Struct, frozen=True, gc=False):
    """A row-major range of a tensor's elements, as a 1-D array. Past its end are zeros."""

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

    def parts(self) -> list[Tensor]:
        """Tensors whose bytes, end to end, are this array's."""
        end = max(self.start, min(self.stop, self.whole.size))
        parts = [self.whole.box(box) for box in flat_boxes(self.whole.shape, self.start, end)]
        return [*parts, Tensor(self.dtype, (self.stop - end,))]


Array = Tensor | FlatRange


def matrices(pile: Tensor) -> list[Tensor]:
    """Those that a tensor of three axes stacks."""
    return [part.reshape(pile.shape[1:]) for part in pile.split(0, pile.shape[0])]


def strata(tensor: Tensor) -> list[Tensor]:
    """Cuts the rows wherever a piece starts or ends."""
    ranges = [(piece.corner[0], piece.corner[0] + piece.shape[0]) for piece in tensor.pieces]
    edges = sorted({0, tensor.shape[0], *(edge for pair in ranges for edge in pair)})
    places = {edge: place for place, edge in enumerate(edges)}
    held: list[list[Piece]] = [[] for _ in edges]
    for piece, (start, stop) in zip(tensor.pieces, ranges):
        for place in range(places[start], places[stop]):
            held[place] += filter(None, [piece.clipped(0, edges[place], edges[place + 1])])
    return [
        Tensor(tensor.dtype, (stop - start, *tensor.shape[1:]), tuple(pieces))
        for (start, stop), pieces in zip(pairwise(edges), held)
    ]


def assemble(dtype: str, shape: Shape, parts: Iterable[tuple[Shape, Tensor]]) -> Tensor:
    """A tensor with each part laid at its corner."""
    pieces = tuple(
        piece.viewed(0, piece.strides, tuple(map(add, corner, piece.corner)), piece.shape)
        for corner, part in parts
        for piece in part.pieces
    )
    return Tensor(dtype, shape, pieces)


def concatenate(parts: Sequence[Tensor], axis: int) -> Tensor:
    first = parts[0]
    if len(parts) == 1:
        return first
    axis %= len(first.shape)
    starts = [0, *accumulate(part.shape[axis] for part in parts)]
    corners = (with_item(origin(len(first.shape)), axis, start) for start in starts)
    return assemble(first.dtype, with_item(first.shape, axis, starts[-1]), zip(corners, parts))


def stack(parts: Sequence[Tensor]) -> Tensor:
    pieces = tuple(
        _with_new_axis(piece, 0, index) for index, part in enumerate(parts) for piece in part.pieces
    )
    return Tensor(parts[0].dtype, (len(parts), *parts[0].shape), pieces)


def mean(copies: Sequence[Tensor]) -> Tensor:
    pieces = (
        replace(piece, averaged=piece.averaged * len(copies))
        for copy in copies
        for piece in copy.pieces
    )
    return Tensor(copies[0].dtype, copies[0].shape, tuple(pieces))


def _common_start(first: Shape, second: Shape) -> int:
    differing = (axis for axis, (a, b) in enumerate(zip(first, second)) if a != b)
    return next(differing, min(len(first), len(second)))


def _spliced(
    piece: Piece, axes: slice, skip: int, strides: Shape, corner: Shape, shape: Shape
) -> Piece:
    """The piece with a run of its axes replaced by others."""
    start, stop = axes.start, axes.stop
    return piece.viewed(
        skip,
        piece.strides[:start] + strides + piece.strides[stop:],
        piece.corner[:start] + corner + piece.corner[stop:],
        piece.shape[:start] + shape + piece.shape[stop:],
    )


def _with_new_axis(piece: Piece, axis: int, index: int = 0) -> Piece:
    return _spliced(piece, slice(axis, axis), 0, (0,), (index,), (1,))


def _merged(piece: Piece, axis: int, row_length: int) -> Iterator[Piece]:
    """Makes one axis of `axis` and the next, which is `row_length` long in the tensor."""
    both = slice(axis, axis + 2)
    (row_stride, stride), (rows, width) = piece.strides[both], piece.shape[both]
    start = piece.corner[axis] * row_length + piece.corner[axis + 1]
    if row_length == 1:
        stride = row_stride
    if width == row_length and row_stride == stride * width:
        rows, width = 1, rows * width
    for row in range(rows):
        corner = (start + row * row_length,)
        yield _spliced(piece, both, row * row_stride, (stride,), corner, (width,))


def _unmerged(piece: Piece, axis: int, lengths: Shape) -> Iterator[Piece]:
    """Makes several axes of one."""
    start, stride = piece.corner[axis], piece.strides[axis]
    strides = row_major_strides(lengths, stride)
    for corner, shape in flat_boxes(lengths, start, start + piece.shape[axis]):
        skip = distance(corner, strides) - start * stride
        yield _spliced(piece, slice(axis, axis + 1), skip, strides, corner, shape)
