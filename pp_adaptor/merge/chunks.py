"""Ranges of target files, cut into bands of a bounded size and grouped by what they read."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from operator import itemgetter
from typing import NamedTuple

from msgspec import Struct

from ..model.arithmetic import stored_pieces
from ..model.tensor import InFile, InText, Tensor, strata


class Chunk(Struct, frozen=True, array_like=True, gc=False):
    """A range of a target file: literal bytes, then a tensor's."""

    file: int
    offset: int
    head: bytes
    tensor: Tensor

    @property
    def size(self) -> int:
        return len(self.head) + self.tensor.nbytes


class Stretch(NamedTuple):
    """A range of a store. These sort in the source's order."""

    store: tuple[str, int]
    """A path, and where in that file a text starts."""
    start: int
    stop: int


_NO_READ = Stretch(("", 0), 0, 0)


def by_common_reads(chunks: Iterable[Chunk], limit: int) -> Iterator[list[Chunk]]:
    """Bands of about `limit` bytes in the source's order, grouped where their reads overlap."""
    bands = [band for chunk in chunks for band in banded(chunk, limit)]
    group: list[Chunk] = []
    shared = _NO_READ
    for read, band in sorted(zip(map(first_read, bands), bands), key=itemgetter(0)):
        overlaps = read.store == shared.store and read.start < shared.stop
        if overlaps and read.stop - shared.start <= 2 * limit:
            group.append(band)
            shared = Stretch(shared.store, shared.start, max(shared.stop, read.stop))
            continue
        if group:
            yield group
        group, shared = [band], read
    if group:
        yield group


def first_read(chunk: Chunk) -> Stretch:
    for piece in stored_pieces(chunk.tensor):
        if isinstance(store := piece.store, InFile):
            return Stretch((store.path, 0), piece.offset, piece.end)
        if isinstance(store, InText):
            return Stretch((store.path, store.start), piece.offset, piece.end)
    return _NO_READ


def banded(chunk: Chunk, limit: int) -> Iterator[Chunk]:
    offset, head = chunk.offset, chunk.head
    for band in _bands(chunk.tensor, limit):
        yield chunk if band is chunk.tensor else Chunk(chunk.file, offset, head, band)
        offset, head = offset + len(head) + band.nbytes, b""


def _bands(tensor: Tensor, limit: int) -> Iterator[Tensor]:
    """Runs of rows that lie end to end in the target."""
    spanned = sum(piece.span for piece in tensor.pieces)
    if max(tensor.nbytes, spanned) <= limit or tensor.size <= 1:
        yield tensor
        return
    for stratum in strata(tensor):
        rows = stratum.shape[0]
        if rows == 1:
            yield from _bands(stratum.reshape(stratum.shape[1:]), limit)
            continue
        # By the source's rows, so that the column slices of one tensor are all cut alike.
        row_bytes = max([stratum.nbytes // rows, *(piece.strides[0] for piece in stratum.pieces)])
        step = max(limit // row_bytes, 1)
        for start in range(0, rows, step):
            band = stratum.slice(0, start, min(start + step, rows))
            yield from _bands(band, limit) if step == 1 else [band]
