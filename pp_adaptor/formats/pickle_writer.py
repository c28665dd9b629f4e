"""This module lays out a pickle as literal bytes and lazy tensors, without reading the tensors.

The pickle is of protocol 4, without frames and without a memo. So every offset is known beforehand,
and the opcodes of a value are the same wherever it stands. Tensors load as NumPy arrays. Python's
`pickletools` documents the opcodes.
"""

from __future__ import annotations

import pickle
import struct
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from io import BytesIO
from itertools import chain
from typing import Any

from msgspec import Struct

from ..model.boxes import Shape
from ..model.dtypes import DTYPES
from ..model.tensor import Array, FlatRange, InMemory, Tensor
from .output import Part
from .pickle_objects import Instance, Scalar

_PICKLE_START = pickle.PROTO + b"\x04"
# NumPy 1 and NumPy 2 both load this module's name. Only NumPy 2 loads numpy._core.
_MULTIARRAY = "numpy.core.multiarray"

# NumPy starts the state of a dtype, and that of an array, with the version of its format.
_DTYPE_STATE_VERSION = 3
_ARRAY_STATE_VERSION = 1

_ONE_BYTE_LIMIT = 256
_INT32_LIMIT = 1 << 31


@dataclass(frozen=True)
class Pickled:
    """This is a whole pickle from `dump_pickle`, whose value is to be set inside another pickle."""

    data: bytes

    @property
    def is_plain_dict(self) -> bool:
        """A plain dict is a dict that has no array in it, at any depth."""
        is_dict = self.data.startswith(_PICKLE_START + pickle.EMPTY_DICT)
        # Every array is made by a call of this NumPy function.
        has_array = b"_reconstruct" in self.data
        return is_dict and not has_array


class PickleTemplate:
    """A template has the opcodes of a value with one hole, for many that differ only there."""

    HOLE = "\0the hole of a template\0"

    def __init__(self, value_with_hole: Any) -> None:
        self.before, self.after = _encode_value(value_with_hole).split(_encode_text(self.HOLE))


class FilledTemplate(Struct, frozen=True, gc=False):
    """This is pickled as its template's value would be, with `value` in the hole."""

    template: PickleTemplate
    value: Any


def lay_out_pickle(value: Any) -> list[Part]:
    """Returns the parts that, end to end, are the value's pickle."""
    writer = _PickleWriter()
    writer.write_value(value)
    return writer.finish()


def dump_pickle(value: Any) -> bytes:
    """Returns the value's pickle as bytes. Any tensors in it are read, so it is for small state."""
    chunks = []
    for part in lay_out_pickle(value):
        if isinstance(part, bytes):
            chunks.append(part)
        else:
            chunks.append(_read_tensor_bytes(part))
    return b"".join(chunks)


class _PickleWriter:
    """A writer gathers opcodes, and ends a part of literal bytes wherever a lazy tensor comes."""

    def __init__(self) -> None:
        self._parts: list[Part] = []
        self._opcodes = BytesIO()
        """`_opcodes` has what was written since the last lazy tensor."""
        self._opcodes.write(_PICKLE_START)

    def finish(self) -> list[Part]:
        """Ends the pickle and returns all of its parts."""
        self._opcodes.write(pickle.STOP)
        return [*self._parts, self._opcodes.getvalue()]

    def write_value(self, value: Any) -> None:
        # For speed, the kinds of value that a state dict is full of come first.
        match value:
            case str():
                self._opcodes.write(_encode_text(value))
            case Pickled():
                self._opcodes.write(_strip_start_and_stop(value.data))
            case Tensor() | FlatRange():
                self._write_array(value)
            case tuple():
                self._write_items(value, pickle.TUPLE)
            case list():
                self._opcodes.write(pickle.EMPTY_LIST)
                self._write_items(value, pickle.APPENDS)
            case set():
                self._opcodes.write(pickle.EMPTY_SET)
                # Sorting makes the bytes the same in every run.
                self._write_items(sorted(value, key=repr), pickle.ADDITEMS)
            case dict():
                self._write_dict(value)
            case Instance():
                self._write_instance(value)
            case FilledTemplate():
                self._opcodes.write(value.template.before)
                self.write_value(value.value)
                self._opcodes.write(value.template.after)
            case _:
                self._opcodes.write(_encode_leaf(value))

    def _write_items(self, items: Iterable[Any], closing_opcode: bytes) -> None:
        """Writes a mark, the items, and the opcode that collects everything since the mark."""
        self._opcodes.write(pickle.MARK)
        for item in items:
            self.write_value(item)
        self._opcodes.write(closing_opcode)

    def _write_dict(self, table: dict[Any, Any]) -> None:
        if isinstance(table, OrderedDict):
            self._opcodes.write(_encode_call("collections", "OrderedDict", pickle.EMPTY_TUPLE))
        else:
            self._opcodes.write(pickle.EMPTY_DICT)
        keys_and_values = chain.from_iterable(table.items())
        self._write_items(keys_and_values, pickle.SETITEMS)

    def _write_instance(self, instance: Instance) -> None:
        self._opcodes.write(_encode_global(instance.module, instance.name))
        self._opcodes.write(pickle.EMPTY_TUPLE + pickle.NEWOBJ)
        self.write_value(instance.state)
        self._opcodes.write(pickle.BUILD)

    def _write_array(self, array: Array) -> None:
        self._opcodes.write(_encode_array_head(array.dtype, array.shape, array.nbytes))
        if isinstance(array, FlatRange):
            for tensor in array.split_into_tensors():
                self._write_tensor_bytes(tensor)
        else:
            self._write_tensor_bytes(array)
        # This closes the state that the head has opened, and gives it to the array.
        self._opcodes.write(pickle.TUPLE + pickle.BUILD)

    def _write_tensor_bytes(self, tensor: Tensor) -> None:
        piece = tensor.plain_piece
        if piece is not None and isinstance(piece.store, InMemory):
            # Bytes that are at hand join the opcodes, so that tiny tensors make no parts to copy.
            self._opcodes.write(piece.store.data[piece.offset : piece.end])
        elif tensor.size > 0:
            self._parts.append(self._opcodes.getvalue())
            self._parts.append(tensor)
            self._opcodes = BytesIO()


def _read_tensor_bytes(tensor: Tensor) -> bytes:
    # The import waits until here, because it loads NumPy, which laying out a file does not need.
    from ..model.values import Reader

    with Reader() as reader:
        return reader.read_bits(tensor).tobytes()


def _encode_value(value: Any) -> bytes:
    """Returns the opcodes that push any value."""
    return _strip_start_and_stop(dump_pickle(value))


def _strip_start_and_stop(whole_pickle: bytes) -> bytes:
    return whole_pickle[len(_PICKLE_START) : -len(pickle.STOP)]


def _encode_leaf(value: Any) -> bytes:
    """Returns the opcodes that push a value that is neither text, an array nor a container."""
    match value:
        case None:
            return pickle.NONE
        case True:
            return pickle.NEWTRUE
        case False:
            return pickle.NEWFALSE
        case int():
            return _encode_integer(value)
        case float():
            return pickle.BINFLOAT + struct.pack(">d", value)
        case bytes():
            return _encode_bytes_head(len(value)) + value
        case Scalar(code, data):
            arguments = _encode_dtype(code) + _encode_value(data) + pickle.TUPLE2
            return _encode_call(_MULTIARRAY, "scalar", arguments)
    raise TypeError(f"cannot pickle {type(value).__name__}")


def _encode_integer(number: int) -> bytes:
    if 0 <= number < _ONE_BYTE_LIMIT:
        return pickle.BININT1 + bytes([number])
    if abs(number) < _INT32_LIMIT:
        return pickle.BININT + struct.pack("<i", number)
    # The one more byte leaves room for the sign.
    length = number.bit_length() // 8 + 1
    return pickle.LONG4 + struct.pack("<i", length) + number.to_bytes(length, "little", signed=True)


def _encode_text(text: str) -> bytes:
    data = text.encode()
    return _encode_string_head(pickle.SHORT_BINUNICODE, pickle.BINUNICODE8, len(data)) + data


def _encode_bytes_head(length: int) -> bytes:
    return _encode_string_head(pickle.SHORT_BINBYTES, pickle.BINBYTES8, length)


@lru_cache(maxsize=1024)
def _encode_string_head(short_opcode: bytes, long_opcode: bytes, length: int) -> bytes:
    """Returns the opcode and the length that go before a string's bytes."""
    if length < _ONE_BYTE_LIMIT:
        return short_opcode + bytes([length])
    return long_opcode + struct.pack("<Q", length)


def _encode_global(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _encode_call(module: str, name: str, arguments: bytes) -> bytes:
    """Returns the opcodes that call a function. `arguments` are opcodes that push a tuple."""
    return _encode_global(module, name) + arguments + pickle.REDUCE


@lru_cache
def _encode_dtype(code: str) -> bytes:
    """Returns the opcodes that push the numpy.dtype of a code such as f4, as NumPy writes them."""
    # The arguments are those of numpy.dtype(code, align=False, copy=True).
    new_dtype = _encode_call("numpy", "dtype", _encode_value((code, False, True)))
    is_one_byte = code[1:] == "1"
    # To NumPy, "|" means that the byte order does not apply, and "<" means little-endian.
    byte_order = "|" if is_one_byte else "<"
    # A type of numbers has no subarray, names or fields, no size or alignment to set, and no flags.
    state = (_DTYPE_STATE_VERSION, byte_order, None, None, None, -1, -1, 0)
    return new_dtype + _encode_value(state) + pickle.BUILD


@lru_cache(maxsize=4096)
def _encode_array_head(dtype: str, shape: Shape, nbytes: int) -> bytes:
    """Returns all the opcodes before an array's bytes. It is cached, since shapes repeat.

    NumPy pickles an array as the call _reconstruct(ndarray, (0,), b"b"), which makes an empty one,
    and then the state (version, shape, dtype, is column-major, bytes).
    """
    array_class = _encode_global("numpy", "ndarray")
    arguments = array_class + _encode_value((0,)) + _encode_value(b"b") + pickle.TUPLE3
    opcodes = [
        _encode_call(_MULTIARRAY, "_reconstruct", arguments),
        pickle.MARK,
        _encode_value(_ARRAY_STATE_VERSION),
        _encode_value(shape),
        _encode_dtype(DTYPES[dtype].pickled),
        pickle.NEWFALSE,
        _encode_bytes_head(nbytes),
    ]
    return b"".join(opcodes)
