"""Lays out a pickle. With protocol 4 and no frames, every offset is known beforehand."""

from __future__ import annotations

import pickle as op
import struct
from collections import OrderedDict
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from ..model.boxes import Shape
from ..model.dtypes import DTYPES
from ..model.tensor import Array, FlatRange, InMemory, Tensor
from .output import Part, payload
from .pickle_objects import Instance, Scalar

_START = op.PROTO + b"\x04"
# NumPy 1 and NumPy 2 both load this spelling. Only NumPy 2 loads numpy._core.
_MULTIARRAY = "numpy.core.multiarray"


@dataclass(frozen=True)
class Pickled:
    """A whole pickle from `dumps`, to be set inside another."""

    data: bytes

    @property
    def is_plain_dict(self) -> bool:
        """Whether it is a dictionary with no array in it."""
        return self.data.startswith(_START + op.EMPTY_DICT) and b"_reconstruct" not in self.data


def lay_out(value: Any) -> list[Part]:
    writer = _Writer()
    writer.value(value)
    return [*writer.parts, bytes(writer.pending + op.STOP)]


def dumps(value: Any) -> bytes:
    """The pickle as bytes. Any tensors in it are read."""
    return b"".join(part if isinstance(part, bytes) else _read(part) for part in lay_out(value))


def _read(tensor: Tensor) -> bytes:
    from ..model.values import Reader

    with Reader() as reader:
        return reader.bits(tensor).tobytes()


def _sized(short: bytes, long: bytes, length: int) -> bytes:
    return short + bytes([length]) if length < 256 else long + length.to_bytes(8, "little")


def _text(text: str) -> bytes:
    data = text.encode()
    return _sized(op.SHORT_BINUNICODE, op.BINUNICODE8, len(data)) + data


def _bytes_head(length: int) -> bytes:
    return _sized(op.SHORT_BINBYTES, op.BINBYTES8, length)


def _global(module: str, name: str) -> bytes:
    return op.GLOBAL + f"{module}\n{name}\n".encode()


def _opcodes(value: Any) -> bytes:
    return dumps(value)[len(_START) : -len(op.STOP)]


@lru_cache
def _element_type(code: str) -> bytes:
    state = (3, "|" if code[1:] == "1" else "<", None, None, None, -1, -1, 0)
    made = _global("numpy", "dtype") + _opcodes((code, False, True)) + op.REDUCE
    return made + _opcodes(state) + op.BUILD


@lru_cache(maxsize=4096)
def _array_head(dtype: str, shape: Shape, nbytes: int) -> bytes:
    arguments = _global("numpy", "ndarray") + _opcodes((0,)) + _opcodes(b"b") + op.TUPLE3
    empty = _global(_MULTIARRAY, "_reconstruct") + arguments + op.REDUCE
    state = _opcodes(1) + _opcodes(shape) + _element_type(DTYPES[dtype].pickled) + op.NEWFALSE
    return empty + op.MARK + state + _bytes_head(nbytes)


class _Writer:
    def __init__(self) -> None:
        self.parts: list[Part] = []
        self.pending = bytearray(_START)
        self.put = self.pending.extend

    def value(self, value: Any) -> None:
        put = self.put
        match value:
            case str():
                put(_text(value))
            case Tensor() | FlatRange():
                self._array(value)
            case tuple():
                self._items(b"", value, op.TUPLE)
            case list():
                self._items(op.EMPTY_LIST, value, op.APPENDS)
            case set():
                self._items(op.EMPTY_SET, sorted(value, key=repr), op.ADDITEMS)
            case dict():
                self._dict(value)
            case Scalar(code, data):
                arguments = _element_type(code) + _opcodes(data) + op.TUPLE2
                put(_global(_MULTIARRAY, "scalar") + arguments + op.REDUCE)
            case Instance(module, name, state):
                put(_global(module, name) + op.EMPTY_TUPLE + op.NEWOBJ)
                self.value(state)
                put(op.BUILD)
            case Pickled(data):
                put(data[len(_START) : -len(op.STOP)])
            case _:
                self._plain(value)

    def _plain(self, value: Any) -> None:
        match value:
            case None:
                self.put(op.NONE)
            case bool():
                self.put(op.NEWTRUE if value else op.NEWFALSE)
            case int():
                self._integer(value)
            case float():
                self.put(op.BINFLOAT + struct.pack(">d", value))
            case bytes():
                self.put(_bytes_head(len(value)) + value)
            case _:
                raise TypeError(f"cannot pickle {type(value).__name__}")

    def _integer(self, number: int) -> None:
        if 0 <= number < 256:
            self.put(op.BININT1 + bytes([number]))
        elif abs(number) < 1 << 31:
            self.put(op.BININT + struct.pack("<i", number))
        else:
            data = number.to_bytes(number.bit_length() // 8 + 1, "little", signed=True)
            self.put(op.LONG4 + struct.pack("<i", len(data)) + data)

    def _items(self, start: bytes, items: Any, end: bytes) -> None:
        self.put(start + op.MARK)
        for item in items:
            self.value(item)
        self.put(end)

    def _dict(self, table: dict[Any, Any]) -> None:
        start = op.EMPTY_DICT
        if isinstance(table, OrderedDict):
            start = _global("collections", "OrderedDict") + op.EMPTY_TUPLE + op.REDUCE
        self._items(start, (item for pair in table.items() for item in pair), op.SETITEMS)

    def _array(self, array: Array) -> None:
        self.put(_array_head(array.dtype, array.shape, array.nbytes))
        for tensor in payload(array):
            piece = tensor.plain_piece
            if piece and isinstance(piece.store, InMemory):
                self.put(piece.store.data[piece.offset : piece.end])
            elif tensor.size:
                self.parts += (bytes(self.pending), tensor)
                self.pending.clear()
        self.put(op.TUPLE + op.BUILD)
