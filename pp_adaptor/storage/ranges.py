"""Reads ranges of remote objects through a cache, so that small reads need few round trips.

Objects are fetched and cached in *blocks* of one size. While an object is read sequentially, more
and more blocks are fetched ahead. After a jump, only the requested blocks are fetched.
"""

from __future__ import annotations

import io
import os
from collections import OrderedDict
from typing import Any, NamedTuple

from .urls import Url

MOST_BYTES_AHEAD = 1 << 22
MOST_BYTES_OF_A_REQUEST = 1 << 23

_BLOCK_BYTES_OF_A_FILE = 1 << 14
"""Indexing a pickle reads a little after each tensor, so a file's blocks are small."""


class _Fetch(NamedTuple):
    """This is the last request for an object. Its end and its length are counted in blocks."""

    stop: int
    length: int


class RangeCache:
    """A cache keeps the blocks that were used last. It is for one thread, and one command."""

    def __init__(self, block_bytes: int, most_bytes: int) -> None:
        self._block_bytes = block_bytes
        self._most_blocks = most_bytes // block_bytes
        self._blocks: OrderedDict[tuple[str, int], bytes] = OrderedDict()
        self._last_fetches: dict[str, _Fetch] = {}

    def read_into(self, url: str, start: int, buffer: memoryview) -> int:
        """Reads from `start` until the buffer is full or the object ends. Returns the count."""
        last_number = (start + len(buffer) - 1) // self._block_bytes
        filled_bytes = 0
        while filled_bytes < len(buffer):
            number, start_in_block = divmod(start + filled_bytes, self._block_bytes)
            if (url, number) not in self._blocks:
                self._fetch_blocks(url, number, last_number - number + 1)
            self._blocks.move_to_end((url, number))
            block = memoryview(self._blocks[url, number])
            data = block[start_in_block : start_in_block + len(buffer) - filled_bytes]
            if not data:
                break
            buffer[filled_bytes : filled_bytes + len(data)] = data
            filled_bytes += len(data)
        return filled_bytes

    def _fetch_blocks(self, url: str, first_number: int, needed_count: int) -> None:
        count = self._choose_block_count(url, first_number, needed_count)
        self._last_fetches[url] = _Fetch(first_number + count, count)
        while len(self._blocks) + count > self._most_blocks:
            self._blocks.popitem(last=False)

        remote_object = Url.from_text(url)
        size = self._block_bytes
        start = first_number * size
        data = remote_object.storage.read_range(remote_object.key, start, start + count * size)
        for place in range(count):
            self._blocks[url, first_number + place] = data[place * size : (place + 1) * size]

    def _choose_block_count(self, url: str, first_number: int, needed_count: int) -> int:
        count = needed_count
        last_fetch = self._last_fetches.get(url)
        # A read that starts soon after the last fetch is sequential, so the read-ahead doubles.
        if last_fetch and 0 <= first_number - last_fetch.stop < last_fetch.length:
            count = max(count, min(2 * last_fetch.length, MOST_BYTES_AHEAD // self._block_bytes))
        count = min(count, MOST_BYTES_OF_A_REQUEST // self._block_bytes, self._most_blocks)
        for place in range(1, count):  # The request stops before the first cached block.
            if (url, first_number + place) in self._blocks:
                return place
        return count


class RemoteFile(io.RawIOBase):
    """This is an object that is open for reading. It has the size at which it was listed."""

    def __init__(self, url: Url) -> None:
        self.name = str(url)
        self._size = url.stat().st_size
        self._position = 0
        self._cache = RangeCache(_BLOCK_BYTES_OF_A_FILE, MOST_BYTES_OF_A_REQUEST)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        bytes_left = max(self._size - self._position, 0)
        view = memoryview(buffer).cast("B")[:bytes_left]
        count = self._cache.read_into(self.name, self._position, view)
        self._position += count
        return count
