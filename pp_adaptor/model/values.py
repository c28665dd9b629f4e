"""This module reads lazy tensors into NumPy arrays.

A lazy tensor is filled by pieces, each of which is a strided view of a store (see tensor.py).
Elements are moved as bits, which means as unsigned integers of their size, so that every NaN and
every signed zero stays as it is. They are taken for numbers only to be cast, averaged or computed.

A tensor is read whole. Callers keep memory flat by cutting it into blocks of BLOCK_BYTES first.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from functools import cache
from math import ceil, prod
from operator import itemgetter
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.lib.stride_tricks import as_strided

from .arithmetic import compute_piece, find_slowest_axis
from .boxes import replace_at_axis
from .casting import Values as Values
from .casting import cast_into
from .casting import find_numpy_dtype as find_numpy_dtype
from .dtypes import ITEM_SIZE
from .panels import PanelCache, Runs
from .stores import StoreReader
from .tensor import Computed, InMemory, Piece, Stored, Tensor, WeightedMean
from .transposing import copy_into

BLOCK_BYTES = 1 << 22
"""A block is as much of a tensor as a caller should read at a time."""
SPAN_BYTES = 1 << 23
"""A piece is read in one go, gaps included, if it spans at most this many bytes of its store."""
STRIP_BYTES = 1 << 20
"""A mean is computed in strips of this size, so that its running sum stays in the CPU's cache."""

_WIDEST_INTEGER_BYTES = 8
_get_start = itemgetter(0)

Span = tuple[Stored, int, int]
"""A span is a store, with the start and the stop of a range of its bytes."""
_PiecesWithBits = Iterator[tuple[Piece, Values]]


def flatten_to_bytes(values: Values) -> memoryview:
    """Returns an array's bytes in row-major order, without a copy if they already lie so."""
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8).data


class Reader(StoreReader):
    """A reader reads lazy tensors. It keeps files open, so it is used in a `with` block."""

    def __init__(self, local_panel_bytes: int = 0) -> None:
        """A caller that goes through transposed weights block by block gains from panels.

        `local_panel_bytes` is how much of a local file may be read ahead for them. See panels.py.
        """
        super().__init__()
        # This array is made and dropped for speed. Once glibc has freed a block this large, it
        # keeps smaller ones for reuse. It would otherwise give each strip's memory back to the
        # system, and have it zeroed again for the next strip.
        np.empty(2 * SPAN_BYTES, np.uint8)
        self._preloaded: dict[Stored, list[tuple[int, memoryview]]] = {}
        """`_preloaded` has the start and the bytes of each preloaded span, by store."""
        self._panels = PanelCache(local_panel_bytes)
        self.overflowed = 0
        """`overflowed` counts the finite values that a cast has made infinite."""

    def __enter__(self) -> Reader:
        return self

    def preload_spans(self, spans: Iterable[Span]) -> None:
        """Reads spans that several tensors will need, and keeps them until the next call.

        The spans of each store must come in order, and not overlap.
        """
        self._preloaded = {}
        for store, start, stop in spans:
            data = self._fetch_bytes(store, start, stop)
            self._preloaded.setdefault(store, []).append((start, data))

    def read_values(self, tensor: Tensor) -> Values:
        """Returns the tensor as an array of its own dtype, which must not be written to."""
        return self.read_bits(tensor).view(find_numpy_dtype(tensor.dtype))

    def read_bits(self, tensor: Tensor) -> Values:
        """Returns the tensor's bits. They may be a view of shared bytes, and must not change."""
        piece = tensor.plain_piece
        if piece is not None and not isinstance(piece.store, Computed):
            return self._read_piece_at_once(piece, piece.store)
        bits = np.empty(tensor.shape, _find_bits_dtype(tensor.dtype))
        self._fill_from_pieces(bits, tensor)
        return bits

    def fill(self, buffer: memoryview, tensor: Tensor) -> None:
        """Puts the tensor's bytes into a buffer of just their length."""
        piece = tensor.plain_piece
        if piece and not isinstance(piece.store, Computed):
            if piece.store in self._preloaded:
                buffer[:] = self._fetch_bytes(piece.store, piece.offset, piece.offset + len(buffer))
            else:  # For speed, bytes that need no rearranging go straight from file to buffer.
                self.read_into(piece.store, piece.offset, buffer)
        elif buffer:
            bits: Values = np.ndarray(tensor.shape, _find_bits_dtype(tensor.dtype), buffer)
            self._fill_from_pieces(bits, tensor)

    def _fill_from_pieces(self, out: Values, tensor: Tensor) -> None:
        """Writes the tensor's bits into `out`: first any means or zeros, then the other pieces."""
        copied_pieces = []
        copied_size = 0
        for piece in tensor.pieces:
            if piece.averaged == 1:
                copied_pieces.append(piece)
                copied_size += prod(piece.shape)
        if len(copied_pieces) < len(tensor.pieces):
            out[...] = self._compute_means(tensor)
        elif copied_size < out.size:
            out[...] = np.zeros((), out.dtype)

        for piece, bits in self._read_pieces(copied_pieces, tensor.dtype, out.size):
            if piece.dtype != tensor.dtype:
                stored_values = bits.view(find_numpy_dtype(piece.dtype))
                values = np.empty_like(stored_values, find_numpy_dtype(tensor.dtype))
                self.overflowed += cast_into(values, stored_values, tensor.dtype)
                bits = values.view(out.dtype)
            if piece.shape == tensor.shape:
                # An array without axes needs this: indexing it gives no view to write to.
                copy_into(out, bits)
            else:
                copy_into(out[_make_slices(piece)], bits)

    def _compute_means(self, tensor: Tensor) -> Values:
        """Returns the bits of the whole tensor as if it had only its averaged pieces.

        The other pieces are left out because a pass through float64 could change their bits.
        """
        total = np.zeros(tensor.shape, np.float64)
        averaged_pieces = [piece for piece in tensor.pieces if piece.averaged > 1]
        for piece, bits in self._read_pieces(averaged_pieces, "float64", tensor.size):
            with np.errstate(all="ignore"):
                values = bits.view(find_numpy_dtype(piece.dtype)).astype(np.float64)
                total[_make_slices(piece)] += values / piece.averaged
        with np.errstate(all="ignore"):
            return total.astype(find_numpy_dtype(tensor.dtype)).view(_find_bits_dtype(tensor.dtype))

    def _read_pieces(self, pieces: Iterable[Piece], final_dtype: str, size: int) -> _PiecesWithBits:
        """Yields each piece of a tensor of this size with its bits.

        A large piece may come as several strips, and a computed one as `final_dtype` already.
        """
        for piece in pieces:
            if isinstance(piece.store, Computed):
                yield from self._compute_in_strips(piece, piece.store, final_dtype)
            elif piece.span <= SPAN_BYTES:
                yield piece, self._read_piece_at_once(piece, piece.store)
            else:
                yield from self._gather_runs(piece, piece.store, size)

    def _read_piece_at_once(self, piece: Piece, store: Stored) -> Values:
        data = self._fetch_bytes(store, piece.offset, piece.end)
        return np.ndarray(piece.shape, _find_bits_dtype(piece.dtype), data, strides=piece.strides)

    def _compute_in_strips(
        self, piece: Piece, store: Computed, final_dtype: str
    ) -> _PiecesWithBits:
        piece_bytes = prod(piece.shape) * ITEM_SIZE[piece.dtype]
        strip_bytes = STRIP_BYTES if isinstance(store, WeightedMean) else SPAN_BYTES
        strips: Iterable[Piece] = [piece]
        if piece_bytes > strip_bytes:
            axis = find_slowest_axis(piece, store)
            strip_length = max(strip_bytes * piece.shape[axis] // piece_bytes, 1)
            strips = _cut_into_strips(piece, axis, strip_length)
        for strip in strips:
            computed = compute_piece(strip, store, self.read_values, final_dtype)
            self.overflowed += computed.overflow_count
            bits = computed.values.view(_find_bits_dtype(computed.dtype))
            yield replace(strip, dtype=computed.dtype), bits

    def _gather_runs(self, piece: Piece, store: Stored, tensor_size: int) -> _PiecesWithBits:
        """Reads a piece that is spread too widely for one read, such as a few columns of a weight.

        Each index along the axis with the longest stride has one run of bytes in the store.
        """
        long_axes = [axis for axis, length in enumerate(piece.shape) if length > 1]
        if not long_axes or piece.span <= SPAN_BYTES:
            yield piece, self._read_piece_at_once(piece, store)
            return
        run_axis = max(long_axes, key=lambda axis: piece.strides[axis])
        run_count = piece.shape[run_axis]
        stride = piece.strides[run_axis]
        run_bytes = piece.span - (run_count - 1) * stride
        if run_count * run_bytes > SPAN_BYTES:  # Each half of the piece is tried on its own.
            for half in _cut_into_strips(piece, run_axis, ceil(run_count / 2)):
                yield from self._gather_runs(half, store, tensor_size)
            return

        runs = Runs(store, piece.offset, stride, run_count, run_bytes)
        rows = self._panels.read_runs(self, runs, share=prod(piece.shape) / tensor_size)
        first_element = rows[0, : ITEM_SIZE[piece.dtype]].view(_find_bits_dtype(piece.dtype))
        strides_in_memory = replace_at_axis(piece.strides, run_axis, rows.strides[0])
        yield piece, as_strided(first_element, piece.shape, strides_in_memory)

    def _fetch_bytes(self, store: Stored, start: int, stop: int) -> memoryview:
        """Returns a range of a store's bytes, and reads it only if it is not in memory already."""
        if isinstance(store, InMemory):
            return memoryview(store.data)[start:stop]
        spans = self._preloaded.get(store, [])
        earlier_count = bisect_right(spans, start, key=_get_start)
        if earlier_count:
            span_start, span_data = spans[earlier_count - 1]
            if stop <= span_start + len(span_data):
                return span_data[start - span_start : stop - span_start]
        # Unlike a bytearray, this buffer is not zeroed before it is filled.
        data = np.empty(stop - start, np.uint8).data
        self.read_into(store, start, data)
        return data


@cache
def _find_bits_dtype(dtype: str) -> np.dtype[Any]:
    """Returns a NumPy type that moves the dtype's elements without interpreting them."""
    size = ITEM_SIZE[dtype]
    if size > _WIDEST_INTEGER_BYTES:
        # "V" is NumPy's code for raw bytes.
        return np.dtype(f"V{size}")
    return np.dtype(f"u{size}")


def _make_slices(piece: Piece) -> tuple[slice, ...]:
    """Returns the NumPy index that selects the piece's box in its tensor."""
    return tuple(slice(start, start + length) for start, length in zip(piece.corner, piece.shape))


def _cut_into_strips(piece: Piece, axis: int, strip_length: int) -> Iterator[Piece]:
    """Yields smaller pieces of the same tensor, each at most `strip_length` long on an axis."""
    length = piece.shape[axis]
    for start in range(0, length, strip_length):
        corner = replace_at_axis(piece.corner, axis, piece.corner[axis] + start)
        shape = replace_at_axis(piece.shape, axis, min(strip_length, length - start))
        yield piece.make_view(start * piece.strides[axis], piece.strides, corner, shape)
