"""Reads byte ranges of the stores that lazy tensors point into."""

from __future__ import annotations

import codecs
from bisect import bisect_right
from functools import lru_cache
from io import FileIO

from ..errors import InputError
from .tensor import InFile, InMemory, InText, Store

OPEN_FILES = 64
TEXT_BLOCK = 1 << 18


class Stores:
    """Keeps a few source files open. Reads are plain: mmap is slow on network file systems."""

    def __init__(self) -> None:
        self._files: dict[str, FileIO] = {}
        self._text_marks = lru_cache(maxsize=OPEN_FILES)(self._mark_text)

    def __enter__(self) -> Stores:
        return self

    def __exit__(self, *_: object) -> None:
        while self._files:
            self._files.popitem()[1].close()

    def file(self, path: str) -> FileIO:
        if path not in self._files:
            if len(self._files) >= OPEN_FILES:
                self._files.pop(next(iter(self._files))).close()
            self._files[path] = FileIO(path)
        return self._files[path]

    def read_into(self, store: Store, start: int, buffer: memoryview) -> None:
        if isinstance(store, InMemory):
            buffer[:] = memoryview(store.data)[start : start + len(buffer)]
        elif isinstance(store, InText):
            self._decode_into(store, start, buffer)
        else:
            file = self.file(store.path)
            file.seek(start)
            while buffer:
                count = file.readinto(buffer)
                if not count:
                    raise InputError(f"{store.path}: the file became shorter while it was read")
                buffer = buffer[count:]

    def _decode_into(self, text: InText, start: int, buffer: memoryview) -> None:
        sizes, positions = self._text_marks(text)
        block = bisect_right(sizes, start) - 1
        while buffer:
            data = self._decode(text, positions[block])[0][start - sizes[block] :][: len(buffer)]
            buffer[: len(data)] = data
            buffer, start, block = buffer[len(data) :], start + len(data), block + 1

    def _mark_text(self, text: InText) -> tuple[list[int], list[int]]:
        """Where each block starts, decoded and encoded, so that a later read can seek."""
        sizes, positions = [0], [0]
        while positions[-1] < text.length:
            data, used = self._decode(text, positions[-1])
            sizes.append(sizes[-1] + len(data))
            positions.append(positions[-1] + used)
        if sizes[-1] != text.size:
            raise InputError(
                f"{text.path}: the array at byte {text.start} holds {sizes[-1]} bytes, "
                f"but its shape needs {text.size}"
            )
        return sizes, positions

    def _decode(self, text: InText, position: int) -> tuple[bytes, int]:
        encoded = memoryview(bytearray(min(TEXT_BLOCK, text.length - position)))
        self.read_into(InFile(text.path), text.start + position, encoded)
        is_last = position + len(encoded) == text.length
        try:
            characters, used = codecs.utf_8_decode(encoded, "strict", is_last)
            return characters.encode("latin-1"), used
        except UnicodeError:
            raise InputError(f"{text.path}: the array at byte {text.start} is damaged") from None
