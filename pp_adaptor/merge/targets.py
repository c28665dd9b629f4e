"""The target files of one order, and the ways in which bytes get into them.

Large ranges bypass the page cache, which would cost more processor time than all else that a
worker does. Such a write waits for the disk, so a thread makes it while the next is prepared.
"""

from __future__ import annotations

import errno
import mmap
import os
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from ..errors import with_filename
from ..formats.alignment import FileRange
from ..model.resources import share_of_limit
from ..model.values import BLOCK_BYTES
from .sharing import share

OPEN_FILES = 128
LEAST_DIRECT_BYTES = 1 << 19
_PAGE = mmap.PAGESIZE
"""A write that bypasses the cache takes whole pages, so no other write has a part of one."""
_HUGE_PAGE = 1 << 21


class _File:
    def __init__(self, path: str) -> None:
        self.path, self.cached = path, os.open(path, os.O_WRONLY)
        self._ends: list[tuple[int, bytes]] = []
        """Partial pages. They are written last, so that none stalls behind a large write."""
        self.direct: int | None = None
        # Major 0 is a network mount, FUSE, Btrfs or an overlay. Each caches in ways of its own.
        if hasattr(os, "O_DIRECT") and os.major(os.fstat(self.cached).st_dev):
            with suppress(OSError):
                self.direct = os.open(path, os.O_WRONLY | os.O_DIRECT)

    def write(self, offset: int, data: memoryview) -> None:
        with with_filename(self.path):
            while data:
                count = os.pwrite(self.cached, data, offset)
                data, offset = data[count:], offset + count

    def write_large(self, offset: int, data: memoryview) -> None:
        """`data` starts as far into a page of memory as `offset` is into a page of the file."""
        start, stop = -offset % _PAGE, len(data) - (offset + len(data)) % _PAGE
        self._ends += [(offset, bytes(data[:start])), (offset + stop, bytes(data[stop:]))]
        if self.direct is not None:
            try:
                with with_filename(self.path):
                    written = os.pwrite(self.direct, data[start:stop], offset + start)
                start += written // _PAGE * _PAGE
            except OSError as error:
                if error.errno != errno.EINVAL:  # which only says that it cannot be done this way
                    raise
        self.write(offset + start, data[start:stop])

    def finish(self, sync: bool) -> None:
        for offset, data in self._ends:
            self.write(offset, memoryview(data))
        with with_filename(self.path):
            if sync:
                os.fsync(self.cached)
            if hasattr(os, "posix_fadvise"):
                # Starts writeback, and drops the pages that are on the disk already.
                os.posix_fadvise(self.cached, 0, 0, os.POSIX_FADV_DONTNEED)

    def close(self) -> None:
        with with_filename(self.path):
            if self.direct is not None:
                os.close(self.direct)
            os.close(self.cached)


def _buffer() -> memoryview:
    """In huge pages where the system has them: a disk takes those in far fewer pieces."""
    memory = mmap.mmap(-1, BLOCK_BYTES + _HUGE_PAGE, mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE, 0, BLOCK_BYTES)
    return memoryview(memory)[: BLOCK_BYTES + 16 * _PAGE]


class Targets:
    """Writes are gathered in one buffer while those in the other are made."""

    def __init__(self, paths: Mapping[int, str], sync: bool) -> None:
        self._paths, self._sync = paths, sync
        self._open: dict[int, _File] = {}
        self._buffers, self._used = [_buffer(), _buffer()], 0
        self._gathered: list[tuple[int, Callable[[_File], None]]] = []
        self._thread = ThreadPoolExecutor(1)
        self._running: Future[None] | None = None

    def __enter__(self) -> Targets:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        try:
            if failure is None:
                self._wait()
                self._make(self._gathered)
                while self._open:
                    self._finish(next(iter(self._open)))
        finally:
            self._thread.shutdown()
            for file in self._open.values():
                file.close()

    def write(self, file: int, offset: int, data: bytes) -> None:
        self._gathered.append((file, partial(_File.write, offset=offset, data=memoryview(data))))

    def room(self, file: int, offset: int, size: int) -> memoryview:
        """To be filled before the next call. What it then holds is written at this offset."""
        is_large = size >= LEAST_DIRECT_BYTES
        start = self._used + ((offset - self._used) % _PAGE if is_large else -self._used % 16)
        if start + size > len(self._buffers[0]):
            self._hand_over()
            start = offset % _PAGE if is_large else 0
        self._used, data = start + size, self._buffers[0][start : start + size]
        write = _File.write_large if is_large else _File.write
        self._gathered.append((file, partial(write, offset=offset, data=data)))
        return data

    def share(self, file: int, offset: int, source: int, blocks: FileRange) -> bool:
        self._wait()  # The thread opens and closes files too.
        return share(source, blocks, self._file(file).cached, offset)

    def _hand_over(self) -> None:
        self._wait()
        self._running = self._thread.submit(self._make, self._gathered)
        self._gathered, self._used = [], 0
        self._buffers.reverse()

    def _wait(self) -> None:
        if self._running:
            self._running.result()

    def _make(self, writes: list[tuple[int, Callable[[_File], None]]]) -> None:
        for file, write in writes:
            write(self._file(file))

    def _file(self, number: int) -> _File:
        if number not in self._open:
            if len(self._open) >= share_of_limit(OPEN_FILES, 16):
                self._finish(next(iter(self._open)))
            self._open[number] = _File(self._paths[number])
        return self._open[number]

    def _finish(self, number: int) -> None:
        self._open[number].finish(self._sync)
        self._open.pop(number).close()
