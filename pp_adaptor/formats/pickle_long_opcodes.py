"""This module reads the opcodes of a pickle whose arguments can be long: strings and big integers.

Each of these opcodes is followed by a length, and then by that many bytes. An array's contents are
such a string. So a long string is not read at all: the reader notes where it lies, and seeks past
it. That is why indexing a file takes no longer when its tensors are larger.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable
from functools import partial
from typing import IO

from ..model.tensor import InFile
from .pickle_objects import PickleRefusal, UnreadString

MAX_INTEGER_BYTES = 1024

# Strings up to these lengths are read at once. A longer one is read only if it is no array.
SHORT_BYTES = 64
SHORT_TEXT = 256


class LongArgumentReader:
    """This reads the argument at the file's position, or raises EOFError if the file ends first."""

    def __init__(self, file: IO[bytes], file_size: int, path: str) -> None:
        self._file = file
        self._file_size = file_size
        self._store = InFile(path)

    def build_opcode_table(self) -> dict[bytes, Callable[[], object]]:
        """Returns, for each opcode, the function that reads its argument and returns its value."""
        # Each number is how many bytes the opcode uses for the length of its argument.
        return {
            pickle.LONG1: partial(self._read_integer, 1),
            pickle.LONG4: partial(self._read_integer, 4),
            pickle.SHORT_BINUNICODE: partial(self._read_text, 1),
            pickle.BINUNICODE: partial(self._read_text, 4),
            pickle.BINUNICODE8: partial(self._read_text, 8),
            pickle.SHORT_BINSTRING: partial(self._read_python2_string, 1),
            pickle.BINSTRING: partial(self._read_python2_string, 4),
            pickle.SHORT_BINBYTES: partial(self._read_bytes, 1),
            pickle.BINBYTES: partial(self._read_bytes, 4),
            pickle.BINBYTES8: partial(self._read_bytes, 8),
        }

    def _read_integer(self, length_width: int) -> int:
        length = self._read_length(length_width)
        if length > MAX_INTEGER_BYTES:
            raise PickleRefusal(f"it claims an integer of {length} bytes")
        return int.from_bytes(self._read_exactly(length), "little", signed=True)

    def _read_text(self, length_width: int) -> str | UnreadString:
        length = self._read_length(length_width)
        if length > SHORT_TEXT:
            return self._skip_string(length, is_utf8=True, is_text=True)
        return self._read_exactly(length).decode()

    def _read_python2_string(self, length_width: int) -> str | UnreadString:
        """Reads a string that may be text or bytes. Latin-1 loses nothing of either."""
        length = self._read_length(length_width)
        if length > SHORT_TEXT:
            return self._skip_string(length, is_utf8=False, is_text=True)
        return self._read_exactly(length).decode("latin-1")

    def _read_bytes(self, length_width: int) -> bytes | UnreadString:
        length = self._read_length(length_width)
        if length > SHORT_BYTES:
            return self._skip_string(length, is_utf8=False, is_text=False)
        return self._read_exactly(length)

    def _skip_string(self, length: int, *, is_utf8: bool, is_text: bool) -> UnreadString:
        start = self._file.tell()
        stop = start + length
        if stop > self._file_size:
            raise PickleRefusal(
                f"the file is truncated: it has {self._file_size} bytes, "
                f"and an array in it ends at byte {stop}\nCopy it again."
            )
        self._file.seek(stop)
        return UnreadString(self._store, start, length, is_utf8, is_text)

    def _read_length(self, width: int) -> int:
        return int.from_bytes(self._read_exactly(width), "little")

    def _read_exactly(self, count: int) -> bytes:
        data = self._file.read(count)
        if len(data) < count:
            raise EOFError
        return data
