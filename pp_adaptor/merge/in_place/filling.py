"""Makes the bytes of *chunks* that lie end to end in one file of the target.

A chunk is some literal bytes, called its head, and then a tensor's bytes.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from ...model.values import BLOCK_BYTES, Reader
from ..chunks import Chunk, cut_chunk, group_by_common_reads

_NARROW_FLOATS = ("float16", "float8")


def make_bytes(reader: Reader, chunks: Sequence[Chunk]) -> bytearray:
    """Returns the bytes of consecutive chunks. It reads in source order, to suit the read-ahead."""
    data = bytearray(sum(chunk.size for chunk in chunks))
    view = memoryview(data)
    for group in group_by_common_reads(chunks, BLOCK_BYTES):
        for chunk in group:
            head_start = chunk.offset - chunks[0].offset
            tensor_start = head_start + len(chunk.head)
            view[head_start:tensor_start] = chunk.head
            reader.fill(view[tensor_start : head_start + chunk.size], chunk.tensor)
    return data


def make_bytes_in_bands(
    reader: Reader, chunks: Iterable[Chunk]
) -> Iterator[tuple[Chunk, bytearray]]:
    """Yields the bytes in order, in *bands* of a few megabytes, each with its first chunk."""
    band: list[Chunk] = []
    band_size = 0
    for chunk in chunks:
        for small_chunk in cut_chunk(chunk, BLOCK_BYTES):
            band.append(small_chunk)
            band_size += small_chunk.size
            if band_size >= BLOCK_BYTES:
                yield band[0], make_bytes(reader, band)
                band = []
                band_size = 0
    if band:
        yield band[0], make_bytes(reader, band)


def may_overflow(chunks: Iterable[Chunk]) -> bool:
    """Tells whether a cast in these chunks could overflow to infinity. We report such values."""
    for chunk in chunks:
        tensor = chunk.tensor
        is_cast = any(piece.dtype != tensor.dtype for piece in tensor.pieces)
        if is_cast and tensor.dtype.startswith(_NARROW_FLOATS):
            return True
    return False
