"""The allow-list of a pickle's globals, and the inert stand-ins that calling them gives."""

from __future__ import annotations

import re
import struct
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, replace
from math import prod
from typing import Any

from ..model.dtypes import FROM_PICKLE, ITEM_SIZE
from ..model.tensor import InFile, InMemory, InText, Stored, Tensor

MAX_DIMENSIONS = 32


class Refusal(Exception):
    """Why a pickle is not read. The reader adds the file's name."""


@dataclass(eq=False, slots=True)
class Unread:
    """Bytes or text that were too long to read while indexing."""

    file: InFile
    start: int
    length: int
    is_utf8: bool
    """How the file has it. Otherwise each of its bytes is one byte or character."""
    is_text: bool
    """What Python would make of it: str, or else bytes."""

    def decoded(self, data: bytes) -> str | bytes:
        text = data.decode("utf-8" if self.is_utf8 else "latin-1")
        return text if self.is_text else text.encode("latin-1")


@dataclass(frozen=True, slots=True)
class Scalar:
    """A NumPy scalar, kept as its bytes so that it is written back as it was."""

    code: str
    data: bytes

    @property
    def value(self) -> Any:
        if self.code[0] in "iub":
            return int.from_bytes(self.data, "little", signed=self.code[0] == "i")
        formats = {"f2": "<e", "f4": "<f", "f8": "<d", "c8": "<2f", "c16": "<2d"}
        numbers = struct.unpack(formats[self.code], self.data)
        return numbers[0] if len(numbers) == 1 else complex(*numbers)


@dataclass(eq=False, slots=True)
class Instance:
    """An object of one of Paddle's classes: its class's name and its state."""

    module: str
    name: str
    state: Any = None


@dataclass(eq=False, slots=True)
class ElementType:
    code: str

    def build(self, state: Any) -> None:
        if state[1] == ">":
            raise Refusal("it holds a big-endian array")


@dataclass(eq=False, slots=True)
class PendingArray:
    tensor: Tensor | None = None

    def build(self, state: Any) -> None:
        _, shape, element, is_fortran, payload = state
        if not is_shape(shape) or not isinstance(element, ElementType):
            raise Refusal("an array's shape or type is damaged")
        dtype = FROM_PICKLE[element.code]
        store, offset = _locate(payload, prod(shape) * ITEM_SIZE[dtype])
        if is_fortran:
            self.tensor = Tensor.stored(store, offset, dtype, shape[::-1]).transpose()
        else:
            self.tensor = Tensor.stored(store, offset, dtype, shape)


@dataclass(frozen=True, slots=True)
class Global:
    module: str
    name: str
    call: Callable[..., Any]


def is_shape(shape: Any) -> bool:
    return (
        type(shape) is tuple
        and len(shape) <= MAX_DIMENSIONS
        and all(type(length) is int and 0 <= length < 1 << 48 for length in shape)
        and prod(filter(None, shape)) < 1 << 56
    )


def _locate(payload: Any, size: int) -> tuple[Stored, int]:
    """Where an array's `size` bytes lie."""
    if not isinstance(payload, Unread):
        data = _as_bytes(payload)
        _check_size(len(data), size)
        return InMemory(data), 0
    if not payload.is_utf8:
        _check_size(payload.length, size)
        return payload.file, payload.start
    # A byte takes one or two in UTF-8, so the exact size is known only when it is read.
    if not size <= payload.length <= 2 * size:
        raise Refusal(f"an array holds {payload.length} bytes of text, but its shape needs {size}")
    return InText(payload.file.path, payload.start, payload.length, size), 0


def _check_size(found: int, needed: int) -> None:
    if found != needed:
        raise Refusal(f"an array holds {found} bytes, but its shape needs {needed}")


def _as_bytes(value: Any) -> bytes:
    """Python 2 wrote bytes as strings."""
    if isinstance(value, bytes):
        return value
    return str.encode(value, "latin-1")


def _element_type(code: Any, *_: Any) -> ElementType:
    if not isinstance(code, str) or code not in FROM_PICKLE:
        kind = repr(code[:20]) if isinstance(code, str) else "an unknown type"
        raise Refusal(f"it holds an array of {kind}, which is no tensor type")
    return ElementType(code)


def _scalar(element: ElementType, payload: Any) -> Scalar:
    data = _as_bytes(payload)
    if len(data) != ITEM_SIZE[FROM_PICKLE[element.code]]:
        raise Refusal("a NumPy scalar is damaged")
    return Scalar(element.code, data)


def _encode(text: Any, encoding: Any) -> Unread | bytes:
    if encoding not in ("latin1", "latin-1"):
        raise Refusal("it calls _codecs.encode for something else than bytes")
    return replace(text, is_text=False) if isinstance(text, Unread) else _as_bytes(text)


def _tuple(items: Any) -> tuple[Any, ...]:
    if type(items) is not tuple:
        raise Refusal("it calls builtins.tuple for something else than a tensor")
    return items


def _dense_tensor(*arguments: Any) -> PendingArray:
    """Paddle writes a bare DenseTensor as eval("data", {"data": array})."""
    match arguments:
        case ("data", {"data": PendingArray() as array, **rest}) if not rest:
            return array
    raise Refusal("it calls builtins.eval, which is not on the allow-list")


def _ordered_dict(pairs: Any = None) -> OrderedDict[Any, Any]:
    """Python 2 passed the items as a list. It is used up, so the memo cannot repeat the work."""
    if pairs is None:
        return OrderedDict()
    table = OrderedDict((_checked_key(key), value) for key, value in pairs)
    list.clear(pairs)
    return table


def _not_callable(*_: Any) -> None:
    raise Refusal("it calls numpy.ndarray, which is allowed only as an argument")


_PLAIN_KEYS = frozenset({str, int, float, bool, bytes, type(None), Scalar, Instance, Unread})


def checked_keys(keys: list[Any]) -> list[Any]:
    return keys if _PLAIN_KEYS.issuperset(map(type, keys)) else list(map(_checked_key, keys))


def _checked_key(key: Any) -> Any:
    """Hashing a nested tuple can overflow the C stack, or take for ever."""
    if type(key) in _PLAIN_KEYS:
        return key
    if type(key) is tuple and len(key) <= MAX_DIMENSIONS and _PLAIN_KEYS.issuperset(map(type, key)):
        return key
    raise Refusal("a dictionary has a key that is neither a plain value nor a flat tuple")


_CALLS: dict[str, Callable[..., Any]] = {
    "numpy.core.multiarray._reconstruct": lambda *_: PendingArray(),
    "numpy.core.multiarray.scalar": _scalar,
    "numpy.ndarray": _not_callable,
    "numpy.dtype": _element_type,
    "_codecs.encode": _encode,
    "collections.OrderedDict": _ordered_dict,
    "builtins.tuple": _tuple,
    "builtins.bytes": lambda: b"",
    "builtins.eval": _dense_tensor,
}
_CLASSES = re.compile(
    r"paddle\.distributed\.(checkpoint|flex_checkpoint\.dcp)\.metadata"
    r"\.(Metadata|LocalTensorMetadata|LocalTensorIndex)"
    r"|paddle\.(base|fluid)\.(libpaddle|core_avx|core_noavx)\.GeneratorState"
    r"|paddleformers\.trainer\.trainer_callback\.TrainerState"
)
_OTHER_SPELLINGS = {"numpy._core.multiarray": "numpy.core.multiarray", "__builtin__": "builtins"}


def find_global(module: Any, name: Any) -> Global:
    if not isinstance(module, str) or not isinstance(name, str):
        raise Refusal("it is damaged: a global has no name")
    full_name = f"{_OTHER_SPELLINGS.get(module, module)}.{name}"
    if "." not in name and full_name in _CALLS:
        return Global(module, name, _CALLS[full_name])
    if "." not in name and _CLASSES.fullmatch(full_name):
        return Global(module, name, lambda: Instance(module, name))
    shown = ascii(full_name[:200])[1:-1]
    raise Refusal(f"it calls {shown}, which is not on the allow-list")
