"""What a merge worker does with a task.

Plain reads and writes, because copy_file_range measured slower between offsets that differ
within a page, as those of two pickles do.
"""

from __future__ import annotations

import errno
import os
import traceback
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import msgspec
from msgspec import Struct
from zlib_ng import zlib_ng

from ..errors import InputError
from ..model.arithmetic import stored_pieces
from ..model.open_files import share_of_limit
from ..model.stores import naming
from ..model.tensor import InFile, InText, Stored
from ..model.values import BLOCK_BYTES, SPAN_BYTES, Reader, Span, as_bytes
from .tasks import Chunk, Task, sharing_reads

OPEN_FILES = 128
HELD_BYTES = 3 * SPAN_BYTES


class Order(Struct, frozen=True):
    """A task, with all that a worker on any machine needs to know for it."""

    task: Task
    files: dict[int, tuple[str, int]]
    """Path and size, by number. The files exist already."""
    checksum: bool
    sync: bool
    """The worker flushes its own writes, because no other machine can."""


class Receipt(Struct, frozen=True):
    task: int
    size: int = 0
    crcs: dict[int, int] = {}
    """For each file, a share of its CRC-32. The XOR of all shares is that of the file."""
    overflowed: int = 0
    problems: tuple[str, ...] = ()
    os_error: tuple[int | None, str | None, str | None] | None = None
    traceback: str = ""

    def raise_failure(self) -> None:
        if self.problems:
            raise InputError(*self.problems)
        if self.os_error:
            raise OSError(*self.os_error)
        if self.traceback:
            raise RuntimeError(f"a merge worker failed:\n{self.traceback}")


def carry_out(encoded_order: bytes) -> bytes:
    """Bytes in and bytes out, so that any transport will do."""
    order = msgspec.msgpack.decode(encoded_order, type=Order)
    try:
        receipt = _carry_out(order)
    except InputError as error:
        receipt = Receipt(order.task.number, problems=error.problems)
    except OSError as error:
        receipt = Receipt(order.task.number, os_error=(error.errno, error.strerror, error.filename))
    except MemoryError:
        receipt = Receipt(order.task.number, os_error=(errno.ENOMEM, "memory ran out", None))
    except Exception:  # As text, since the parent may be on another machine.
        receipt = Receipt(order.task.number, traceback=traceback.format_exc())
    return msgspec.msgpack.encode(receipt)


def _carry_out(order: Order) -> Receipt:
    with Reader() as reader, _Targets(order) as targets:
        for group in sharing_reads(order.task.chunks, BLOCK_BYTES):
            reader.hold(_spans(group))
            for chunk in group:
                targets.write(chunk.file, chunk.offset, memoryview(chunk.head))
                data = as_bytes(reader.bits(chunk.tensor))
                targets.write(chunk.file, chunk.offset + len(chunk.head), data)
    return Receipt(order.task.number, order.task.size, targets.crcs, reader.overflowed)


def _spans(chunks: Sequence[Chunk]) -> Iterator[Span]:
    """What the chunks read, with the ranges that touch merged, as far as memory allows."""
    ranges: dict[Stored, list[tuple[int, int]]] = defaultdict(list)
    for chunk in chunks:
        for piece in stored_pieces(chunk.tensor):
            if isinstance(piece.store, InFile | InText) and piece.span <= SPAN_BYTES:
                ranges[piece.store].append((piece.offset, piece.end))
    room = HELD_BYTES
    for store, found in ranges.items():
        for start, stop in _merged(found):
            if stop - start <= room:
                room -= stop - start
                yield store, start, stop


def _merged(ranges: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for start, stop in sorted(ranges):
        if merged and start <= merged[-1][1]:
            start, previous_stop = merged.pop()
            stop = max(stop, previous_stop)
        merged.append((start, stop))
    return merged


class _Targets:
    """The files of one order, a few of them open at a time."""

    def __init__(self, order: Order) -> None:
        self.order = order
        self.crcs = dict.fromkeys(order.files, 0)
        self._open: dict[int, int] = {}

    def __enter__(self) -> _Targets:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        try:
            while self._open and failure is None:
                self._finish(next(iter(self._open)))
        finally:
            for descriptor in self._open.values():
                os.close(descriptor)

    def _descriptor(self, file: int) -> int:
        if file not in self._open:
            if len(self._open) >= share_of_limit(OPEN_FILES, 8):
                self._finish(next(iter(self._open)))
            self._open[file] = os.open(self.order.files[file][0], os.O_WRONLY)
        return self._open[file]

    def _finish(self, file: int) -> None:
        with naming(self.order.files[file][0]):
            if self.order.sync:
                os.fsync(self._open[file])
            if hasattr(os, "posix_fadvise"):
                # Starts the disk on what is new, and frees the cache of what it has taken.
                os.posix_fadvise(self._open[file], 0, 0, os.POSIX_FADV_DONTNEED)
            os.close(self._open.pop(file))

    def write(self, file: int, offset: int, data: memoryview) -> None:
        path, size = self.order.files[file]
        if self.order.checksum and data:
            following = size - offset - len(data)
            self.crcs[file] ^= zlib_ng.crc32_combine(zlib_ng.crc32(data), 0, following)
        with naming(path):
            while data:
                count = os.pwrite(self._descriptor(file), data, offset)
                data, offset = data[count:], offset + count
