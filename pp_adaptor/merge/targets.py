"""Gets a worker's bytes into the target's files, as fast as the disk takes them.

The files exist already at their full size, and several workers may write in one at the same time.
Large ranges are written with O_DIRECT, since the page cache would cost more CPU time than all the
worker's other work. A direct write blocks, so it runs in a background thread while the worker
prepares the next.
"""

from __future__ import annotations

import errno
import mmap
import os
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from ..errors import naming_file_in_errors
from ..formats.alignment import FileRange
from ..model.resources import cap_by_file_limit
from ..model.values import BLOCK_BYTES
from .sharing import try_sharing_blocks

MOST_OPEN_FILES = 128
_DESCRIPTOR_LIMIT_DIVISOR = 16
"""A worker keeps no more target files open than `ulimit -n` divided by this."""
LEAST_DIRECT_BYTES = 1 << 19
"""A range of at least this size bypasses the page cache."""

_PAGE_BYTES = mmap.PAGESIZE
_HUGE_PAGE_BYTES = 1 << 21
_BUFFER_BYTES = BLOCK_BYTES + 16 * _PAGE_BYTES
"""A buffer holds the largest single write (BLOCK_BYTES), and spare pages for aligning it."""
_ARRAY_ALIGNMENT = 16
"""Small ranges start at a multiple of this in the buffer, which suits an array of any dtype."""


class _OpenTargetFile:
    """This is one file, opened for buffered writes and, if possible, for direct ones."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.cached_descriptor = os.open(path, os.O_WRONLY)
        self.direct_descriptor: int | None = None
        self._partial_pages: list[tuple[int, bytes]] = []
        """`_partial_pages` has the offset and bytes of the unaligned ends of large ranges."""
        if hasattr(os, "O_DIRECT") and self._is_on_block_device():
            with suppress(OSError):
                self.direct_descriptor = os.open(path, os.O_WRONLY | os.O_DIRECT)

    def _is_on_block_device(self) -> bool:
        # A major device number of 0 means a network mount, FUSE, Btrfs or an overlay. Each caches
        # in ways of its own, so none of them gets direct writes.
        device = os.fstat(self.cached_descriptor).st_dev
        return os.major(device) != 0

    def write_through_cache(self, offset: int, data: memoryview) -> None:
        with naming_file_in_errors(self.path):
            while data:
                written_bytes = os.pwrite(self.cached_descriptor, data, offset)
                data = data[written_bytes:]
                offset += written_bytes

    def write_large_range(self, offset: int, data: memoryview) -> None:
        """Writes a range's whole pages directly, and defers the partial pages at its ends.

        A direct write needs aligned memory, so `data` must start as far into a page of memory as
        `offset` is into a page of the file. It takes only whole pages, so it never touches a page
        that is shared with a neighbouring range. The two ends wait for `finish_writing`, so that
        these small writes do not stall behind a large one.
        """
        start = -offset % _PAGE_BYTES  # This is the distance to the next page.
        stop = len(data) - (offset + len(data)) % _PAGE_BYTES
        self._partial_pages.append((offset, bytes(data[:start])))
        self._partial_pages.append((offset + stop, bytes(data[stop:])))
        start += self._try_writing_directly(offset + start, data[start:stop])
        # Any pages that the direct write did not take go through the cache.
        self.write_through_cache(offset + start, data[start:stop])

    def _try_writing_directly(self, offset: int, pages: memoryview) -> int:
        """Writes with O_DIRECT, and returns how many bytes were written, in whole pages."""
        if self.direct_descriptor is None:
            return 0
        try:
            with naming_file_in_errors(self.path):
                written_bytes = os.pwrite(self.direct_descriptor, pages, offset)
        except OSError as error:
            if error.errno == errno.EINVAL:  # The file system refuses this direct write.
                return 0
            raise
        return written_bytes - written_bytes % _PAGE_BYTES

    def finish_writing(self, must_flush: bool) -> None:
        """Writes the partial pages that were left for later, and starts sending the file to disk.

        With `must_flush` it also waits for the disk. A remote worker needs that, since no other
        machine can flush its writes.
        """
        for offset, data in self._partial_pages:
            self.write_through_cache(offset, memoryview(data))
        with naming_file_in_errors(self.path):
            if must_flush:
                os.fsync(self.cached_descriptor)
            if hasattr(os, "posix_fadvise"):
                # This starts writeback, and drops the pages that are on the disk already.
                os.posix_fadvise(self.cached_descriptor, 0, 0, os.POSIX_FADV_DONTNEED)

    def close(self) -> None:
        with naming_file_in_errors(self.path):
            if self.direct_descriptor is not None:
                os.close(self.direct_descriptor)
            os.close(self.cached_descriptor)


_QueuedWrite = tuple[int, Callable[[_OpenTargetFile], None]]
"""A queued write is a file's number, and the function that writes once that file is open."""


def _allocate_buffer() -> memoryview:
    """Returns page-aligned memory, in huge pages if possible: a disk takes those in fewer steps."""
    memory = mmap.mmap(-1, BLOCK_BYTES + _HUGE_PAGE_BYTES, mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # Not every system has huge pages.
        memory.madvise(mmap.MADV_HUGEPAGE, 0, BLOCK_BYTES)
    return memoryview(memory)[:_BUFFER_BYTES]


class TargetFiles:
    """These are the files that one task writes in, each known by its number.

    There are two buffers. The worker fills one and queues its writes, while a thread writes out
    the other. Every write is complete once the `with` block has ended without an error.
    """

    def __init__(self, paths: Mapping[int, str], must_flush: bool) -> None:
        self._paths = paths
        self._must_flush = must_flush
        self._open_files: dict[int, _OpenTargetFile] = {}
        self._buffer = _allocate_buffer()
        self._background_buffer = _allocate_buffer()
        self._used_bytes = 0
        self._queued_writes: list[_QueuedWrite] = []
        self._thread = ThreadPoolExecutor(max_workers=1)
        self._running_writes: Future[None] | None = None

    def __enter__(self) -> TargetFiles:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        try:
            if error_type is None:
                self._wait_for_thread()
                self._run_writes(self._queued_writes)
                while self._open_files:
                    self._finish_oldest_file()
        finally:
            # The thread ends first, since it may still be writing to one of the descriptors.
            self._thread.shutdown()
            for file in self._open_files.values():
                file.close()

    def write_bytes(self, file_number: int, offset: int, data: bytes) -> None:
        """Queues a write of literal bytes, which take no room in the buffer."""
        write = partial(_OpenTargetFile.write_through_cache, offset=offset, data=memoryview(data))
        self._queued_writes.append((file_number, write))

    def reserve_buffer(self, file_number: int, offset: int, size: int) -> memoryview:
        """Returns memory whose contents will be written at this offset of the file.

        The caller must fill it before reserving more, since that may start the write.
        """
        is_large = size >= LEAST_DIRECT_BYTES
        start = self._choose_buffer_start(offset, is_large)
        if start + size > _BUFFER_BYTES:
            self._pass_buffer_to_thread()
            start = self._choose_buffer_start(offset, is_large)
        self._used_bytes = start + size
        data = self._buffer[start : start + size]
        if is_large:
            write = partial(_OpenTargetFile.write_large_range, offset=offset, data=data)
        else:
            write = partial(_OpenTargetFile.write_through_cache, offset=offset, data=data)
        self._queued_writes.append((file_number, write))
        return data

    def try_sharing(
        self, file_number: int, offset: int, source_descriptor: int, blocks: FileRange
    ) -> bool:
        """Reflinks the source's disk blocks to this offset, and returns whether that worked."""
        self._wait_for_thread()  # The thread opens and closes files too.
        file = self._open_file(file_number)
        return try_sharing_blocks(source_descriptor, blocks, file.cached_descriptor, offset)

    def _choose_buffer_start(self, file_offset: int, is_large: bool) -> int:
        """Returns the first free place in the buffer that is aligned as the range needs."""
        if is_large:
            # A direct write needs the range as far into a page of memory as into one of the file.
            padding = (file_offset - self._used_bytes) % _PAGE_BYTES
        else:
            padding = -self._used_bytes % _ARRAY_ALIGNMENT
        return self._used_bytes + padding

    def _pass_buffer_to_thread(self) -> None:
        """Starts the queued writes, and takes the other buffer once the thread is done with it."""
        self._wait_for_thread()
        self._running_writes = self._thread.submit(self._run_writes, self._queued_writes)
        self._queued_writes = []
        self._used_bytes = 0
        self._buffer, self._background_buffer = self._background_buffer, self._buffer

    def _wait_for_thread(self) -> None:
        """Waits for the thread's writes to end, and raises any error that they met."""
        if self._running_writes:
            self._running_writes.result()

    def _run_writes(self, writes: list[_QueuedWrite]) -> None:
        for file_number, write in writes:
            write(self._open_file(file_number))

    def _open_file(self, file_number: int) -> _OpenTargetFile:
        """Returns the file, opened if it is not yet. At the limit, the oldest is closed."""
        if file_number not in self._open_files:
            most_open_files = cap_by_file_limit(MOST_OPEN_FILES, _DESCRIPTOR_LIMIT_DIVISOR)
            if len(self._open_files) >= most_open_files:
                self._finish_oldest_file()
            self._open_files[file_number] = _OpenTargetFile(self._paths[file_number])
        return self._open_files[file_number]

    def _finish_oldest_file(self) -> None:
        file_number = next(iter(self._open_files))
        file = self._open_files[file_number]
        # The file stays listed until it is finished, so that it is closed even after an error.
        file.finish_writing(self._must_flush)
        del self._open_files[file_number]
        file.close()
