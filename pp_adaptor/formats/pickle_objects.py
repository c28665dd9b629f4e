"""This module has the allow-list of what a pickle may call, and the stand-ins that the calls give.

A pickle makes an object by naming a global, which is a function or a class, and calling it. It may
then give the object a state with the opcode BUILD. Python's loader would import and call whatever
is named. Here each allowed name leads to a function of this module, which returns an inert
stand-in, and any other name is refused.

A damaged pickle may pass anything to these functions. They may then raise TypeError or the like,
which the reader reports as damage.
"""

from __future__ import annotations

import re
import struct
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, replace
from math import prod
from typing import Any

from ..model.boxes import share_shape
from ..model.dtypes import FROM_PICKLE, ITEM_SIZE
from ..model.tensor import InFile, InMemory, InText, Stored, Tensor

MAX_DIMENSIONS = 32
_AXIS_LENGTH_LIMIT = 1 << 48
_ELEMENT_COUNT_LIMIT = 1 << 56

# A message quotes at most this many characters of what the file says.
_MAX_QUOTED_TYPE_CODE = 20
_MAX_QUOTED_GLOBAL = 200

# This maps NumPy's codes for floats and complex numbers to the formats of the struct module.
_STRUCT_FORMATS = {"f2": "<e", "f4": "<f", "f8": "<d", "c8": "<2f", "c16": "<2d"}
# The state of a pickled numpy.dtype is a tuple that starts with a version and the byte order.
_BYTE_ORDER_IN_DTYPE_STATE = 1


class PickleRefusal(Exception):
    """A refusal says why a pickle is not read. The reader adds the file's name."""


@dataclass(eq=False, slots=True)
class UnreadString:
    """This stands for long bytes or text that the reader has skipped, since it may be an array."""

    file: InFile
    start: int
    length: int
    is_utf8: bool
    """`is_utf8` says how the file has it. If false, a byte of the file is a byte or a character."""
    is_text: bool
    """`is_text` says whether Python's loader would make a str of it, and not bytes."""

    def decode(self, data: bytes) -> str | bytes:
        """Returns the string's value, given the bytes that the file has for it."""
        encoding = "utf-8" if self.is_utf8 else "latin-1"
        text = data.decode(encoding)
        if self.is_text:
            return text
        return text.encode("latin-1")


@dataclass(frozen=True, slots=True)
class Scalar:
    """This stands for a NumPy scalar. It keeps the bytes, so that it is written back as it was."""

    code: str
    """`code` is NumPy's code for the type: a letter for the kind and a size in bytes, as in f4."""
    data: bytes

    @property
    def value(self) -> Any:
        """The value is the scalar as a Python number. A bool gives 0 or 1."""
        if self.code.startswith("i"):
            return int.from_bytes(self.data, "little", signed=True)
        if self.code.startswith(("u", "b")):
            return int.from_bytes(self.data, "little")
        numbers = struct.unpack(_STRUCT_FORMATS[self.code], self.data)
        if self.code.startswith("c"):
            return complex(*numbers)
        return numbers[0]


@dataclass(eq=False, slots=True)
class Instance:
    """This stands for an object of one of Paddle's classes, by the class's name and the state."""

    module: str
    name: str
    state: Any = None


@dataclass(eq=False, slots=True)
class ElementType:
    """This stands for a numpy.dtype, by its code, such as f4."""

    code: str

    def set_state(self, state: Any) -> None:
        """Refuses a big-endian type. Nothing else in a dtype's state matters for a tensor."""
        byte_order = state[_BYTE_ORDER_IN_DTYPE_STATE]
        if byte_order == ">":
            raise PickleRefusal("it holds a big-endian array")


@dataclass(eq=False, slots=True)
class PendingArray:
    """This stands for a NumPy array, which a pickle first makes empty and then gives a state."""

    tensor: Tensor | None = None

    def set_state(self, state: Any) -> None:
        """Sets `tensor` to a lazy tensor that points at the array's bytes."""
        _version, shape, element_type, is_column_major, contents = state
        if not is_shape(shape) or not isinstance(element_type, ElementType):
            raise PickleRefusal("an array's shape or type is damaged")
        shape = share_shape(shape)
        dtype = FROM_PICKLE[element_type.code]
        store, offset = _locate_array_bytes(contents, prod(shape) * ITEM_SIZE[dtype])
        if is_column_major:
            self.tensor = Tensor.from_store(store, offset, dtype, shape[::-1]).transpose()
        else:
            self.tensor = Tensor.from_store(store, offset, dtype, shape)


@dataclass(frozen=True, slots=True)
class Global:
    """This stands for an allowed function or class. `call` is what runs in its place."""

    module: str
    name: str
    call: Callable[..., Any]


def is_shape(shape: Any) -> bool:
    """Tells whether a value from a file is a tuple of lengths that an array could really have."""
    if type(shape) is not tuple or len(shape) > MAX_DIMENSIONS:
        return False
    element_count = 1
    for length in shape:
        # The exact type is tested because a bool is an instance of int.
        if type(length) is not int or not 0 <= length < _AXIS_LENGTH_LIMIT:
            return False
        # An empty axis must not hide the others, which NumPy would still find too large.
        if length != 0:
            element_count *= length
    return element_count < _ELEMENT_COUNT_LIMIT


def _locate_array_bytes(contents: Any, size: int) -> tuple[Stored, int]:
    """Returns the store and the offset of an array's bytes, and checks that there are `size`."""
    if not isinstance(contents, UnreadString):
        data = _convert_to_bytes(contents)
        _check_array_size(len(data), size)
        return InMemory(data), 0
    if not contents.is_utf8:
        _check_array_size(contents.length, size)
        return contents.file, contents.start
    # Protocol 2 writes each byte as a character, which takes one or two bytes of UTF-8. The exact
    # size is checked when the text is read.
    if not size <= contents.length <= 2 * size:
        raise PickleRefusal(
            f"an array holds {contents.length} bytes of text, but its shape needs {size}"
        )
    return InText(contents.file.path, contents.start, contents.length, size), 0


def _check_array_size(size: int, expected_size: int) -> None:
    if size != expected_size:
        raise PickleRefusal(f"an array holds {size} bytes, but its shape needs {expected_size}")


def _convert_to_bytes(value: Any) -> bytes:
    """Returns bytes as they are, and turns text into bytes, since Python 2 wrote bytes as text."""
    if isinstance(value, bytes):
        return value
    # Calling the method through the class raises TypeError for anything that is not text.
    return str.encode(value, "latin-1")


_PLAIN_KEY_TYPES = frozenset(
    {str, int, float, bool, bytes, type(None), Scalar, Instance, UnreadString}
)


def check_keys(keys: list[Any]) -> None:
    """Refuses keys of a dict, or items of a set, that are not safe to hash."""
    # For speed, the usual case is settled by one pass in C.
    if _PLAIN_KEY_TYPES.issuperset(map(type, keys)):
        return
    for key in keys:
        _check_key(key)


def _check_key(key: Any) -> None:
    """Refuses a nested tuple above all: hashing one can overflow the C stack, or take for ever."""
    if type(key) in _PLAIN_KEY_TYPES:
        return
    is_short_tuple = type(key) is tuple and len(key) <= MAX_DIMENSIONS
    if is_short_tuple and _PLAIN_KEY_TYPES.issuperset(map(type, key)):
        return
    raise PickleRefusal("a dictionary has a key that is neither a plain value nor a flat tuple")


def _make_pending_array(*_arguments: Any) -> PendingArray:
    """Stands in for NumPy's _reconstruct, whose arguments only describe an empty array."""
    return PendingArray()


def _make_scalar(element_type: ElementType, contents: Any) -> Scalar:
    data = _convert_to_bytes(contents)
    dtype = FROM_PICKLE[element_type.code]
    if len(data) != ITEM_SIZE[dtype]:
        raise PickleRefusal("a NumPy scalar is damaged")
    return Scalar(element_type.code, data)


def _refuse_ndarray_call(*_arguments: Any) -> None:
    """Refuses a call of numpy.ndarray, which a real pickle only passes to _reconstruct."""
    raise PickleRefusal("it calls numpy.ndarray, which is allowed only as an argument")


def _make_element_type(code: Any, *_flags: Any) -> ElementType:
    if not isinstance(code, str):
        raise PickleRefusal("it holds an array of an unknown type, which is no tensor type")
    if code not in FROM_PICKLE:
        quoted_code = repr(code[:_MAX_QUOTED_TYPE_CODE])
        raise PickleRefusal(f"it holds an array of {quoted_code}, which is no tensor type")
    return ElementType(code)


def _encode_text(text: Any, encoding: Any) -> UnreadString | bytes:
    """Stands in for _codecs.encode, with which protocol 2 makes bytes out of text."""
    if encoding not in ("latin1", "latin-1"):
        raise PickleRefusal("it calls _codecs.encode for something else than bytes")
    if isinstance(text, UnreadString):
        return replace(text, is_text=False)
    return _convert_to_bytes(text)


def _make_ordered_dict(pairs: Any = None) -> OrderedDict[Any, Any]:
    """Stands in for OrderedDict. Python 3 passes it nothing, and Python 2 a list of pairs."""
    table: OrderedDict[Any, Any] = OrderedDict()
    if pairs is None:
        return table
    for key, value in pairs:
        _check_key(key)
        table[key] = value
    # The list is emptied, so that a small pickle cannot have one long list copied over and over.
    # Calling the method through the class raises TypeError for anything that is not a list.
    list.clear(pairs)
    return table


def _pass_on_tuple(items: Any) -> tuple[Any, ...]:
    """Stands in for tuple, since Paddle pickles a tensor as the call tuple((name, array))."""
    if type(items) is not tuple:
        raise PickleRefusal("it calls builtins.tuple for something else than a tensor")
    return items


def _make_empty_bytes() -> bytes:
    """Stands in for bytes, which protocol 2 calls without arguments for an empty array."""
    return b""


def _unwrap_dense_tensor(*arguments: Any) -> PendingArray:
    """Stands in for eval in one call only: Paddle's eval("data", {"data": array}).

    That is how Paddle pickles a DenseTensor, which has no name. Nothing is evaluated here.
    """
    match arguments:
        case ("data", {"data": PendingArray() as array, **other_names}) if not other_names:
            return array
    raise PickleRefusal("it calls builtins.eval, which is not on the allow-list")


_ALLOWED_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "numpy.core.multiarray._reconstruct": _make_pending_array,
    "numpy.core.multiarray.scalar": _make_scalar,
    "numpy.ndarray": _refuse_ndarray_call,
    "numpy.dtype": _make_element_type,
    "_codecs.encode": _encode_text,
    "collections.OrderedDict": _make_ordered_dict,
    "builtins.tuple": _pass_on_tuple,
    "builtins.bytes": _make_empty_bytes,
    "builtins.eval": _unwrap_dense_tensor,
}
_ALLOWED_CLASSES = re.compile(
    r"""
    # These make up the index of a distributed checkpoint, in its old and its new module.
      paddle\.distributed\.(checkpoint|flex_checkpoint\.dcp)\.metadata
        \.(Metadata|LocalTensorMetadata|LocalTensorIndex)
    # This is the state of a random number generator, wherever a Paddle version keeps it.
    | paddle\.(base|fluid)\.(libpaddle|core_avx|core_noavx)\.GeneratorState
    # This is the progress of PaddleFormers' Trainer.
    | paddleformers\.trainer\.trainer_callback\.TrainerState
    """,
    re.VERBOSE,
)
# NumPy 2 and Python 2 have other names for two of the modules above.
_MODULE_ALIASES = {"numpy._core.multiarray": "numpy.core.multiarray", "__builtin__": "builtins"}


def find_global(module: Any, name: Any) -> Global:
    """Returns the stand-in for a function or class, and refuses one that is not allowed."""
    if not isinstance(module, str) or not isinstance(name, str):
        raise PickleRefusal("it is damaged: a global has no name")
    full_name = f"{_MODULE_ALIASES.get(module, module)}.{name}"
    # A dot in the name would let another module and its attributes spell an allowed full name.
    if "." not in name:
        if full_name in _ALLOWED_FUNCTIONS:
            return Global(module, name, _ALLOWED_FUNCTIONS[full_name])
        if _ALLOWED_CLASSES.fullmatch(full_name):
            return Global(module, name, lambda: Instance(module, name))
    # The name comes from the file, so it is escaped. The slice drops the quotes that ascii() adds.
    escaped_name = ascii(full_name[:_MAX_QUOTED_GLOBAL])[1:-1]
    raise PickleRefusal(f"it calls {escaped_name}, which is not on the allow-list")


def find_global_of_record(module: Any, name: Any) -> Global:
    """Returns a stand-in for any function or class. A call of it only records its arguments."""
    if not isinstance(module, str) or not isinstance(name, str):
        raise PickleRefusal("it is damaged: a global has no name")
    return Global(module, name, lambda *arguments: Instance(module, name, arguments))
