"""Cuts lazy tensors of the same shape into matching blocks, and reads a block with few calls.

A lazy tensor is filled by *pieces*, each a strided view of a file. No figure depends on the order
of a tensor's elements, so they may be taken in whichever order the files have them.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ..model.boxes import split_into_boxes
from ..model.tensor import InFile, Tensor
from ..model.values import SPAN_BYTES, Reader, Span, Values

BLOCK_LENGTH = 1 << 20
"""A block has at most this many elements."""


def cut_alike(tensors: Sequence[Tensor], length: int) -> Iterator[Sequence[Tensor]]:
    """Yields lists with the same slice of each tensor. A slice has at most `length` elements."""
    if tensors[0].size <= length:
        yield tensors
        return
    if all(_is_transposed(tensor) for tensor in tensors):
        tensors = [tensor.transpose() for tensor in tensors]
    for box in split_into_boxes(tensors[0].shape, length):
        yield [tensor.slice_box(box) for tensor in tensors]


def _is_transposed(tensor: Tensor) -> bool:
    if len(tensor.shape) != 2 or not tensor.pieces:
        return False
    row_stride, column_stride = tensor.pieces[0].strides
    return row_stride < column_stride


def read_block(reader: Reader, block: Tensor) -> Values:
    """Returns a block's values as a flat array."""
    if len(block.pieces) < 2:
        return reader.read_values(block).reshape(-1)
    # The pieces of a fused weight are interleaved in the file, so each piece's read would cover the
    # other pieces' bytes too. We load the shared ranges once instead.
    reader.preload_spans(_merge_overlapping_spans(block))
    values = reader.read_values(block).reshape(-1)
    reader.preload_spans(())  # This frees the preloaded bytes.
    return values


def _merge_overlapping_spans(block: Tensor) -> list[Span]:
    """Returns the ranges of files that several of the block's pieces lie in."""
    ranges = sorted(
        (piece.store.path, piece.offset, piece.end)
        for piece in block.pieces
        if isinstance(piece.store, InFile) and piece.span <= SPAN_BYTES
    )
    merged_ranges: list[tuple[str, int, int]] = []
    for path, start, stop in ranges:
        if merged_ranges:
            last_path, last_start, last_stop = merged_ranges[-1]
            if path == last_path and start < last_stop:
                merged_ranges[-1] = (path, last_start, max(stop, last_stop))
                continue
        merged_ranges.append((path, start, stop))
    lone_ranges = set(ranges)
    return [
        (InFile(path), start, stop)
        for path, start, stop in merged_ranges
        if (path, start, stop) not in lone_ranges and stop - start <= SPAN_BYTES
    ]
