"""Reads byte ranges of the stores that lazy tensors point into."""

from __future__ import annotations

import codecs
import os
from bisect import bisect_right
from functools import lru_cache
from io import FileIO
from itertools import repeat

from ..errors import InputError, with_filename
from .resources import share_of_limit
from .tensor import InFile, InMemory, InText, Stored

OPEN_FILES = 64
TEXT_BLOCK = 1 << 18


class Stores:
    """Keeps a few source files open. Reads are plain: mmap is slow on network file systems."""

    def __init__(self) -> None:
        self._files: dict[str, FileIO] = {}
        self._last_block: tuple[InText, int, bytes] | None = None

    def __enter__(self) -> Stores:
        return self

    def __exit__(self, *_: object) -> None:
        while self._files:
            self._files.popitem()[1].close()

    def file(self, path: str) -> FileIO:
        if path not in self._files:
            if len(self._files) >= share_of_limit(OPEN_FILES, 8):
                self._files.pop(next(iter(self._files))).close()
            self._files[path] = FileIO(path)
        return self._files[path]

    def read_into(self, store: Stored, start: int, buffer: memoryview) -> None:
        if isinstance(store, InMemory):
            buffer[:] = memoryview(store.data)[start : start + len(buffer)]
        elif isinstance(store, InText):
            self._decode_into(store, start, buffer)
        else:
            _fill(self.file(store.path), start, buffer)

    def read_runs(self, store: Stored, starts: range, length: int, gap: int) -> memoryview:
        """Many short ranges of one length, with `gap` idle bytes between them."""
        pitch = length + gap
        if isinstance(
            store, InFile
        ):  # A transposed weight has thousands, so no Python runs for each.
            descriptors = repeat(self.file(store.path).fileno())
            with with_filename(store.path):
                runs = bytes(gap).join(map(os.pread, descriptors, repeat(length), starts))
            if len(runs) + gap == len(starts) * pitch:
                return memoryview(runs)
        buffer = memoryview(bytearray(len(starts) * pitch))
        for number, start in enumerate(starts):
            self.read_into(store, start, buffer[number * pitch :][:length])
        return buffer

    def _decode_into(self, text: InText, start: int, buffer: memoryview) -> None:
        modified = os.fstat(self.file(text.path).fileno()).st_mtime_ns
        decoded_starts, encoded_starts = _block_starts(text, modified)
        while buffer:
            block = bisect_right(decoded_starts, start) - 1
            skip = start - decoded_starts[block]
            data = self._block(text, encoded_starts[block])[skip : skip + len(buffer)]
            buffer[: len(data)] = data
            buffer, start = buffer[len(data) :], start + len(data)

    def _block(self, text: InText, position: int) -> bytes:
        """Keeps the last, because a transposed tensor makes many short reads of each."""
        if self._last_block is None or self._last_block[:2] != (text, position):
            data, _ = _decode(self.file(text.path), text, position)
            self._last_block = text, position, data
        return self._last_block[2]


def _fill(file: FileIO, start: int, buffer: memoryview) -> None:
    with with_filename(file.name):
        file.seek(start)
        while buffer and (count := file.readinto(buffer)):
            buffer = buffer[count:]
    if buffer:
        raise InputError(f"{file.name}: the file became shorter while it was read")


@lru_cache(maxsize=OPEN_FILES)
def _block_starts(text: InText, modified: int) -> tuple[list[int], list[int]]:
    """Where each block starts, decoded and encoded, so that a read can seek.

    It takes a pass over the text, so a worker keeps it until the file is `modified` again.
    """
    decoded, encoded = [0], [0]
    with FileIO(text.path) as file:
        while encoded[-1] < text.length:
            data, used = _decode(file, text, encoded[-1])
            decoded.append(decoded[-1] + len(data))
            encoded.append(encoded[-1] + used)
    if decoded[-1] != text.size:
        raise InputError(
            f"{text.path}: the array at byte {text.start} holds {decoded[-1]} bytes, "
            f"but its shape needs {text.size}"
        )
    return decoded, encoded


def _decode(file: FileIO, text: InText, position: int) -> tuple[bytes, int]:
    """The block at a position of the text, and how much of the text it took."""
    encoded = memoryview(bytearray(min(TEXT_BLOCK, text.length - position)))
    _fill(file, text.start + position, encoded)
    is_last = position + len(encoded) == text.length
    try:
        characters, used = codecs.utf_8_decode(encoded, "strict", is_last)
        return characters.encode("latin-1"), used
    except UnicodeError:
        raise InputError(f"{text.path}: the array at byte {text.start} is damaged") from None
