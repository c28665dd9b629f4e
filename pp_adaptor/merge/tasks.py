"""Cuts the target files into tasks. A task is a stretch of the source, and all its destinations."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from msgspec import Struct

from ..formats.alignment import DISK_BLOCK
from ..formats.output import OutputFile
from ..model.tensor import Tensor
from .chunks import Chunk, by_common_reads
from .sharing import shareable

LEAST_TASK_BYTES, MOST_TASK_BYTES = 1 << 20, 1 << 25
MOST_TASKS, MOST_CHUNKS = 50_000, 2048

_NOTHING = Tensor("uint8", (0,))


class Task(Struct, frozen=True, array_like=True):
    number: int
    chunks: list[Chunk]

    @property
    def files(self) -> set[int]:
        return {chunk.file for chunk in self.chunks}

    @property
    def size(self) -> int:
        return sum(chunk.size for chunk in self.chunks)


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
    """Splits off the middle that can be shared, as raw bytes, so that it is cut only at blocks."""
    blocks = shareable(tensor, offset)
    if blocks is None:
        return [tensor]
    before = -offset % DISK_BLOCK
    whole = blocks._replace(start=blocks.start - before, size=tensor.nbytes).tensor
    return whole.cut(0, [before, blocks.size, tensor.nbytes - before - blocks.size])
