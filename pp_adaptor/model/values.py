"""Turns lazy tensors into NumPy arrays, a bounded block at a time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .arithmetic import evaluate, slowest_axis
from .boxes import with_item
from .dtypes import FLOAT4_PAIR, FLOATS, ITEM_SIZE
from .stores import Stores
from .tensor import Computed, InMemory, Piece, Stored, Tensor
from .transposing import copy_into, gap_after

BLOCK_BYTES = 1 << 22
SPAN_BYTES = 1 << 23
"""The longest stretch of a store that is read in one go, gaps included."""
STRIP_BYTES = 1 << 20
"""What is gathered or computed at a time, so that it is still in the cache when it is used."""

Span = tuple[Stored, int, int]
Values = NDArray[Any]


def numpy_dtype(dtype: str) -> np.dtype[Any]:
    if dtype.startswith(("bfloat", "float8")):
        import ml_dtypes

        extended: np.dtype[Any] = np.dtype(getattr(ml_dtypes, dtype))
        return extended
    return np.dtype("uint8" if dtype == FLOAT4_PAIR else dtype)


def _bits(dtype: str) -> np.dtype[Any]:
    """A type that moves the elements without looking at them."""
    size = ITEM_SIZE[dtype]
    return np.dtype(f"u{size}" if size <= 8 else f"V{size}")


def as_bytes(values: Values) -> memoryview:
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8).data


class Reader(Stores):
    def __init__(self) -> None:
        super().__init__()
        # Once glibc has freed a block this large, it keeps smaller ones for reuse. It would
        # otherwise give each strip's memory back to the system, and have it zeroed for the next.
        np.empty(2 * SPAN_BYTES, np.uint8)
        self._held: dict[Stored, list[tuple[int, memoryview]]] = {}
        self.overflowed = 0
        """How many finite values a cast has made infinite."""

    def __enter__(self) -> Reader:
        return self

    def hold(self, spans: Iterable[Span]) -> None:
        """Reads these spans once, for all the tensors that are read until the next call."""
        self._held = {}
        for store, start, stop in spans:
            data = self._fetch(store, start, stop)
            self._held.setdefault(store, []).append((start, data))

    def bits(self, tensor: Tensor) -> Values:
        """The whole tensor, as unsigned integers. It may be a view of what is held."""
        if piece := tensor.plain_piece:
            return next(self._views([piece], piece.span))[1]
        return self._filled(np.empty(tensor.shape, _bits(tensor.dtype)), tensor)

    def fill(self, buffer: memoryview, tensor: Tensor) -> None:
        """Puts the tensor's bytes into a buffer of just their length."""
        piece = tensor.plain_piece
        if piece and not isinstance(piece.store, Computed) and piece.store not in self._held:
            self.read_into(piece.store, piece.offset, buffer)
        elif buffer:
            self._filled(np.ndarray(tensor.shape, _bits(tensor.dtype), buffer), tensor)

    def _filled(self, out: Values, tensor: Tensor) -> Values:
        copied = [piece for piece in tensor.pieces if piece.averaged == 1]
        if len(copied) < len(tensor.pieces):
            out[...] = self._means(tensor)
        elif sum(prod(piece.shape) for piece in copied) < tensor.size:
            out[...] = np.zeros((), out.dtype)
        for piece, values in self._views(copied):
            if piece.dtype != tensor.dtype:
                stored = values.view(numpy_dtype(piece.dtype))
                values = _cast(stored, tensor.dtype)
                self.overflowed += _overflows(stored, values, tensor.dtype)
            copy_into(out[_place(piece)] if out.ndim else out, values)
        return out

    def values(self, tensor: Tensor) -> Values:
        return self.bits(tensor).view(numpy_dtype(tensor.dtype))

    def _means(self, tensor: Tensor) -> Values:
        """The averaged pieces alone, so that the others keep every bit."""
        total = np.zeros(tensor.shape, np.float64)
        for piece, values in self._views(p for p in tensor.pieces if p.averaged > 1):
            with np.errstate(all="ignore"):
                wide = values.view(numpy_dtype(piece.dtype)).astype(np.float64)
                total[_place(piece)] += wide / piece.averaged
        return _cast(total, tensor.dtype)

    def _views(
        self, pieces: Iterable[Piece], most_span: int = SPAN_BYTES
    ) -> Iterator[tuple[Piece, Values]]:
        for piece in pieces:
            if isinstance(piece.store, Computed):
                yield from self._computed(piece, piece.store)
            elif piece.span <= most_span:
                yield piece, self._view(piece, self._fetch(piece.store, piece.offset, piece.end))
            else:
                yield from self._gathered(piece, piece.store)

    def _computed(self, piece: Piece, store: Computed) -> Iterator[tuple[Piece, Values]]:
        size, axis = prod(piece.shape) * ITEM_SIZE[piece.dtype], slowest_axis(piece, store)
        step = max(STRIP_BYTES * piece.shape[axis] // size, 1) if size > STRIP_BYTES else 0
        for strip in _strips(piece, axis, step) if step else [piece]:
            yield strip, evaluate(strip, store, self.values).view(np.uint32)

    def _gathered(self, piece: Piece, store: Stored) -> Iterator[tuple[Piece, Values]]:
        """Reads a piece that is spread too widely for one read, such as a transposed one."""
        long_axes = (axis for axis, length in enumerate(piece.shape) if length > 1)
        axis = max(long_axes, key=piece.strides.__getitem__)
        count, stride = piece.shape[axis], piece.strides[axis]
        run = piece.span - (count - 1) * stride
        step = STRIP_BYTES // run
        if not step:
            yield from self._views(_strips(piece, axis, -(-count // 2)))
            return
        gap = gap_after(run)
        for strip in _strips(piece, axis, step):
            starts = range(strip.offset, strip.offset + strip.shape[axis] * stride, stride)
            strides = with_item(strip.strides, axis, run + gap)
            packed = strip.viewed(0, strides, strip.corner, strip.shape)
            yield strip, self._view(packed, self.read_runs(store, starts, run, gap))

    def _fetch(self, store: Stored, start: int, stop: int) -> memoryview:
        if isinstance(store, InMemory):
            return memoryview(store.data)[start:stop]
        for first, data in self._held.get(store, ()):
            if first <= start and stop <= first + len(data):
                return data[start - first : stop - first]
        data = np.empty(stop - start, np.uint8).data
        self.read_into(store, start, data)
        return data

    @staticmethod
    def _view(piece: Piece, data: memoryview) -> Values:
        return np.ndarray(piece.shape, _bits(piece.dtype), data, strides=piece.strides)


def _place(piece: Piece) -> tuple[slice, ...]:
    return tuple(slice(start, start + n) for start, n in zip(piece.corner, piece.shape))


def _strips(piece: Piece, axis: int, step: int) -> Iterator[Piece]:
    for skip in range(0, piece.shape[axis], step):
        corner = with_item(piece.corner, axis, piece.corner[axis] + skip)
        shape = with_item(piece.shape, axis, min(step, piece.shape[axis] - skip))
        yield piece.viewed(skip * piece.strides[axis], piece.strides, corner, shape)


def _cast(values: Values, dtype: str) -> Values:
    """Rounds to nearest, ties to even, as Paddle's cast does."""
    with np.errstate(all="ignore"):
        return values.astype(numpy_dtype(dtype)).view(_bits(dtype))


def _overflows(stored: Values, bits: Values, dtype: str) -> int:
    """On the bits, since NumPy's isinf takes as long on 16-bit floats as the cast itself."""
    if dtype not in FLOATS or not bits.size:
        return 0
    infinity = np.array(np.inf, numpy_dtype(dtype)).view(bits.dtype)
    sizes = bits & bits.dtype.type(np.iinfo(bits.dtype).max >> 1)
    if sizes.max() < infinity:
        return 0
    return int(np.isfinite(stored[sizes == infinity].astype(np.float64)).sum())
