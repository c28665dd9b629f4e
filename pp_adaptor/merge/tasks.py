"""Cuts the target files into tasks. A task is a stretch of the source, and all its destinations."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter
from typing import NamedTuple

from msgspec import Struct

from ..formats.alignment import DISK_BLOCK
from ..formats.output import OutputFile
from ..model.arithmetic import stored_pieces
from ..model.tensor import InFile, InText, Tensor, strata
from .sharing import shareable

LEAST_TASK_BYTES, MOST_TASK_BYTES = 1 << 20, 1 << 25
MOST_TASKS, MOST_CHUNKS = 50_000, 2048

_NOTHING = Tensor("uint8", (0,))


class Chunk(Struct, frozen=True, array_like=True, gc=False):
    """A range of a target file: literal bytes, then a tensor's."""

    file: int
    offset: int
    head: bytes
    tensor: Tensor

    @property
    def size(self) -> int:
        return len(self.head) + self.tensor.nbytes


class Task(Struct, frozen=True, array_like=True):
    number: int
    chunks: list[Chunk]

    @property
    def files(self) -> set[int]:
        return {chunk.file for chunk in self.chunks}

    @property
    def size(self) -> int:
        return sum(chunk.size for chunk in self.chunks)


class Stretch(NamedTuple):
    """A range of a store. These sort in the source's order."""

    store: tuple[str, int]
    """A path, and where in that file a text starts."""
    start: int
    stop: int


_NO_READ = Stretch(("", 0), 0, 0)


def plan_tasks(files: Sequence[OutputFile]) -> list[Task]:
    """The tasks depend on the files alone, so any number of workers can resume any other's."""
    total = sum(file.size for file in files)
    wanted = max(min(total // 128, MOST_TASK_BYTES), LEAST_TASK_BYTES, total // MOST_TASKS)
    limit = 1 << (wanted - 1).bit_length()  # A power of two, so that it is whole blocks.
    chunks = (chunk for number, file in enumerate(files) for chunk in _chunks(number, file))
    tasks, filled = [Task(0, [])], 0
    for group in by_common_reads(chunks, limit):
        if filled >= limit or len(tasks[-1].chunks) >= MOST_CHUNKS:
            tasks.append(Task(len(tasks), []))
            filled = 0
        tasks[-1].chunks.extend(group)
        filled += sum(chunk.size for chunk in group)
    return tasks


def _chunks(number: int, file: OutputFile) -> Iterator[Chunk]:
    offset, head = 0, b""
    for part in file.parts:
        if isinstance(part, bytes):
            head += part
        else:
            for tensor in _cut_at_blocks(part, offset + len(head)):
                yield Chunk(number, offset, head, tensor)
                offset, head = offset + len(head) + tensor.nbytes, b""
    if head:
        yield Chunk(number, offset, head, _NOTHING)


def _cut_at_blocks(tensor: Tensor, offset: int) -> list[Tensor]:
    """What can be shared stands apart, as bytes, so that its bands too are whole blocks."""
    blocks = shareable(tensor, offset)
    if blocks is None:
        return [tensor]
    before = -offset % DISK_BLOCK
    whole = blocks._replace(start=blocks.start - before, size=tensor.nbytes).tensor
    return whole.cut(0, [before, blocks.size, tensor.nbytes - before - blocks.size])


def by_common_reads(chunks: Iterable[Chunk], limit: int) -> Iterator[list[Chunk]]:
    """Bands of about `limit` bytes in the source's order, grouped where their reads overlap."""
    bands = [band for chunk in chunks for band in _banded(chunk, limit)]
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


def _banded(chunk: Chunk, limit: int) -> Iterator[Chunk]:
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
