"""This module reads ranges of bytes from the stores that lazy tensors point into.

A store is a file, some bytes in memory, or an array that pickle protocol 2 has written as text. In
such text each byte of the array is a character, which takes one or two bytes of UTF-8. So an offset
into the array does not tell where to seek, and the text is indexed in blocks before it is read.

Files are read with plain calls, because mmap is slow on network file systems. A file may also be
an object in remote storage, whose path is then a URL.
"""

from __future__ import annotations

import codecs
import os
from bisect import bisect_right
from functools import lru_cache
from io import FileIO
from itertools import repeat
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..errors import InputError, naming_file_in_errors
from ..storage.locations import is_url, locate
from ..storage.ranges import RangeCache
from .fingerprints import take_fingerprints
from .resources import cap_by_file_limit
from .tensor import InFile, InMemory, InText, Stored

OPEN_FILES = 64
"""A reader keeps at most this many files open."""
TEXT_BLOCK = 1 << 18
"""This many bytes of UTF-8 are decoded at a time."""
REMOTE_CACHE_BYTES = 48 << 20
"""A reader keeps this much of what it has fetched, since each rank's columns need the same rows."""

_REMOTE_BLOCK_BYTES = 1 << 16

# One reader may take an eighth of the files that the process may have open.
_FILE_LIMIT_DIVISOR = 8


class _TextBlock(NamedTuple):
    """A text block is the array's bytes that the UTF-8 from `start` to `stop` decodes to."""

    text: InText
    start: int
    stop: int
    data: bytes


class _TextIndex(NamedTuple):
    """A text index says where each block starts, in the array's bytes and in the UTF-8."""

    decoded_starts: list[int]
    encoded_starts: list[int]


class StoreReader:
    """A store reader reads bytes, and keeps a few files open until its `with` block ends."""

    def __init__(self) -> None:
        self._open_files: dict[str, FileIO] = {}
        self._last_text_block: _TextBlock | None = None
        self._remote_cache = RangeCache(_REMOTE_BLOCK_BYTES, REMOTE_CACHE_BYTES)
        self._remote_stamps: dict[str, int] = {}

    def __enter__(self) -> StoreReader:
        return self

    def __exit__(self, *_: object) -> None:
        while self._open_files:
            _path, file = self._open_files.popitem()
            file.close()

    def open_file(self, path: str) -> FileIO:
        """Returns the open file. The reader owns it, and may close it when it opens another."""
        if path not in self._open_files:
            if len(self._open_files) >= cap_by_file_limit(OPEN_FILES, _FILE_LIMIT_DIVISOR):
                oldest_path = next(iter(self._open_files))
                self._open_files.pop(oldest_path).close()
            self._open_files[path] = FileIO(path)
        return self._open_files[path]

    def read_into(self, store: Stored, start: int, buffer: memoryview) -> None:
        """Fills the whole buffer with the store's bytes from `start` on."""
        if isinstance(store, InMemory):
            buffer[:] = memoryview(store.data)[start : start + len(buffer)]
        elif isinstance(store, InText):
            self._read_text_into(store, start, buffer)
        else:
            self._read_exactly(store.path, start, buffer)

    def _read_exactly(self, path: str, start: int, buffer: memoryview) -> None:
        if is_url(path):
            count = self._remote_cache.read_into(path, start, buffer)
        else:
            count = _read_local_file(self.open_file(path), start, buffer)
        if count < len(buffer):
            raise InputError(f"{path}: the file became shorter while it was read")

    def read_runs_into(self, store: Stored, starts: range, runs: NDArray[np.uint8]) -> None:
        """Fills each row of `runs` with the store's bytes from the start that goes with it."""
        if isinstance(store, InFile) and not is_url(store.path):
            # A transposed weight has thousands of runs. For speed, `map` loops over them in C.
            descriptor = self.open_file(store.path).fileno()
            with naming_file_in_errors(store.path):
                byte_count = sum(map(os.preadv, repeat(descriptor), zip(runs), starts))
            # If a read came back short, the loop below completes it or reports the short file.
            if byte_count == runs.size:
                return
        for start, run in zip(starts, runs):
            self.read_into(store, start, run.data)

    def measure_store(self, store: Stored) -> int:
        """Returns the size of a store that is no remote object."""
        if isinstance(store, InMemory):
            return len(store.data)
        if isinstance(store, InText):
            return store.size
        return os.fstat(self.open_file(store.path).fileno()).st_size

    def _find_version(self, path: str) -> int:
        """Returns a number that changes whenever the file is written."""
        if not is_url(path):
            return os.fstat(self.open_file(path).fileno()).st_mtime_ns
        if path not in self._remote_stamps:
            _size, self._remote_stamps[path] = take_fingerprints([locate(path)])[path]
        return self._remote_stamps[path]

    def _read_text_into(self, text: InText, start: int, buffer: memoryview) -> None:
        index = _index_text(text, self._find_version(text.path))
        while buffer:
            block_number = bisect_right(index.decoded_starts, start) - 1
            block = self._fetch_text_block(text, index.encoded_starts[block_number])
            start_in_block = start - index.decoded_starts[block_number]
            data = block.data[start_in_block : start_in_block + len(buffer)]
            buffer[: len(data)] = data
            buffer = buffer[len(data) :]
            start += len(data)

    def _fetch_text_block(self, text: InText, encoded_start: int) -> _TextBlock:
        """Decodes a block and keeps it, since a transposed tensor reads each one many times."""
        block = self._last_text_block
        if block is None or block.text != text or block.start != encoded_start:
            block = _decode_text_block(self, text, encoded_start)
            self._last_text_block = block
        return block


def _read_local_file(file: FileIO, start: int, buffer: memoryview) -> int:
    """Fills the buffer as far as the file goes, which may take several reads. Returns the count."""
    filled_bytes = 0
    with naming_file_in_errors(file.name):
        file.seek(start)
        while filled_bytes < len(buffer):
            count = file.readinto(buffer[filled_bytes:])
            if not count:
                break
            filled_bytes += count
    return filled_bytes


@lru_cache(maxsize=OPEN_FILES)
def _index_text(text: InText, version: int) -> _TextIndex:
    """Finds where each block of the text starts, and refuses text of the wrong size.

    This takes a pass over the whole text, so the result is cached. `version` is there only as
    part of the cache's key, so that a file that is written again is indexed again.
    """
    index = _TextIndex(decoded_starts=[0], encoded_starts=[0])
    decoded_size = 0
    encoded_start = 0
    with StoreReader() as reader:
        while encoded_start < text.length:
            block = _decode_text_block(reader, text, encoded_start)
            decoded_size += len(block.data)
            encoded_start = block.stop
            index.decoded_starts.append(decoded_size)
            index.encoded_starts.append(encoded_start)
    if decoded_size != text.size:
        raise InputError(
            f"{text.path}: the array at byte {text.start} holds {decoded_size} bytes, "
            f"but its shape needs {text.size}"
        )
    return index


def _decode_text_block(reader: StoreReader, text: InText, start: int) -> _TextBlock:
    """Decodes the block at `start` of the UTF-8. A character cut in two is left for the next."""
    length = min(TEXT_BLOCK, text.length - start)
    encoded = memoryview(bytearray(length))
    reader.read_into(InFile(text.path), text.start + start, encoded)
    is_last_block = start + length == text.length
    try:
        characters, used_length = codecs.utf_8_decode(encoded, "strict", is_last_block)
        # Latin-1 turns each character back into the byte of the same number.
        data = characters.encode("latin-1")
    except UnicodeError:
        raise InputError(f"{text.path}: the array at byte {text.start} is damaged") from None
    return _TextBlock(text, start, start + used_length, data)
