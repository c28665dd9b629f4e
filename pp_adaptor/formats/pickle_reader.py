"""Indexes a pickle: runs its opcodes on stand-ins, and seeks past the arrays' bytes.

Nothing that the file names is imported or called.
"""

from __future__ import annotations

import os
import pickle as op
import struct
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from io import BufferedReader, BytesIO, FileIO
from pathlib import Path
from typing import IO, Any, NoReturn

from ..errors import InputError
from ..model.tensor import InFile
from .foreign import what_else
from .pickle_objects import (
    ElementType,
    Global,
    Instance,
    PendingArray,
    Refusal,
    Scalar,
    Unread,
    checked_key,
    find_global,
)

MAX_OPCODES = 100_000_000
MAX_NESTING = 100
MAX_STRING_BYTES = 1 << 26
MAX_INTEGER_BYTES = 1024
MAX_EXPANSION = 4
"""How many values an opcode may stand for, on average, through the memo."""

SHORT_BYTES, SHORT_TEXT = 64, 256
"""Anything longer may be an array, and is read only once it turns out not to be."""

_LEAVES = frozenset({str, int, float, bool, bytes, type(None), Scalar})
_DAMAGE = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, struct.error)


def read_pickle(path: Path) -> Any:
    """What the file holds, with a lazy Tensor for each array."""
    with BufferedReader(FileIO(path), 4096) as file:
        if other := what_else(file.peek(64)):
            raise InputError(f"{path}: {other}")
        return _Machine(file, os.fstat(file.fileno()).st_size, str(path)).load()


def parse_pickle(data: bytes) -> Any:
    """As read_pickle, for a pickle of plain values that is in memory."""
    return _Machine(BytesIO(data), len(data), "saved state").load()


class _Stop(Exception):
    pass


class _Machine:
    def __init__(self, file: IO[bytes], size: int, path: str) -> None:
        self.file, self.size, self.store = file, size, InFile(path)
        self.read = file.read
        self.stack: list[Any] = []
        self.push, self.pop = self.stack.append, self.stack.pop
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}

    def load(self) -> Any:
        try:
            opcodes = self._run()
            self.memo.clear()
            return _Resolver(self.file, MAX_EXPANSION * opcodes + 100_000).resolved(self.pop(), 0)
        except Refusal as refusal:
            cause = str(refusal)
        except EOFError:
            cause = f"the file is truncated: it ends after {self.size} bytes\nCopy it again."
        except _DAMAGE:
            cause = f"the pickle is damaged or truncated near byte {self.file.tell()}"
        finally:
            self.stack.clear()
        raise InputError(f"{self.store.path}: {cause}")

    def _run(self) -> int:
        actions, read = self._actions(), self.read
        count = 0
        try:
            for count in range(MAX_OPCODES):  # noqa: B007
                action = actions.get(code := read(1))
                if action is None:
                    self._refuse_opcode(code)
                action()
        except _Stop:
            return count
        raise Refusal(f"it has more than {MAX_OPCODES:,} opcodes")

    def _refuse_opcode(self, code: bytes) -> NoReturn:
        if not code:
            raise EOFError
        found = f"byte {self.file.tell() - 1} is 0x{code.hex()}"
        raise Refusal(f"it is damaged or was not written by paddle.save: {found}")

    def _actions(self) -> dict[bytes, Callable[[], object]]:
        stack, push, pop, memo = self.stack, self.push, self.pop, self.memo
        number, take, marked = self._number, self._take, self._marked
        return {
            op.PROTO: partial(take, 1),
            op.FRAME: partial(take, 8),
            op.STOP: self._stop,
            op.MARK: self._mark,
            op.POP: pop,
            op.NONE: partial(push, None),
            op.NEWTRUE: partial(push, True),
            op.NEWFALSE: partial(push, False),
            op.BININT1: lambda: push(take(1)[0]),
            op.BININT2: lambda: push(number(2)),
            op.BININT: lambda: push(self._integer(4)),
            op.LONG1: lambda: push(self._integer(number(1))),
            op.LONG4: lambda: push(self._integer(number(4))),
            op.BINFLOAT: lambda: push(struct.unpack(">d", take(8))[0]),
            op.SHORT_BINUNICODE: lambda: push(take(take(1)[0]).decode()),
            op.BINUNICODE: partial(self._text, 4),
            op.BINUNICODE8: partial(self._text, 8),
            op.SHORT_BINSTRING: partial(self._old_string, 1),
            op.BINSTRING: partial(self._old_string, 4),
            op.SHORT_BINBYTES: partial(self._bytes, 1),
            op.BINBYTES: partial(self._bytes, 4),
            op.BINBYTES8: partial(self._bytes, 8),
            op.EMPTY_TUPLE: partial(push, ()),
            op.TUPLE1: lambda: push((pop(),)),
            op.TUPLE2: lambda: push((pop(-2), pop())),
            op.TUPLE3: lambda: push((pop(-3), pop(-2), pop())),
            op.TUPLE: lambda: push(tuple(marked())),
            op.EMPTY_LIST: lambda: push([]),
            op.APPEND: lambda: list.append(stack[-2], pop()),
            op.APPENDS: lambda: self._extend(marked()),
            op.EMPTY_DICT: lambda: push({}),
            op.SETITEM: lambda: self._set_items([pop(-2), pop()]),
            op.SETITEMS: lambda: self._set_items(marked()),
            op.EMPTY_SET: lambda: push(set()),
            op.ADDITEMS: lambda: self._add_items(marked()),
            op.MEMOIZE: lambda: memo.__setitem__(len(memo), stack[-1]),
            op.BINPUT: lambda: memo.__setitem__(number(1), stack[-1]),
            op.LONG_BINPUT: lambda: memo.__setitem__(number(4), stack[-1]),
            op.BINGET: lambda: push(memo[take(1)[0]]),
            op.LONG_BINGET: lambda: push(memo[number(4)]),
            op.GLOBAL: lambda: push(find_global(self._line(), self._line())),
            op.STACK_GLOBAL: lambda: push(find_global(pop(-2), pop())),
            op.REDUCE: self._call,
            op.NEWOBJ: self._call,
            op.BUILD: self._build,
        }

    def _take(self, count: int) -> bytes:
        data = self.read(count)
        if len(data) < count:
            raise EOFError
        return data

    def _number(self, width: int) -> int:
        return int.from_bytes(self._take(width), "little")

    def _integer(self, width: int) -> int:
        if width > MAX_INTEGER_BYTES:
            raise Refusal(f"it claims an integer of {width} bytes")
        return int.from_bytes(self._take(width), "little", signed=True)

    def _line(self) -> str:
        line = self.file.readline(256)
        if self.file.tell() == self.size:
            raise EOFError
        return line.decode().removesuffix("\n")

    def _skip(self, length: int, *, is_utf8: bool, is_text: bool) -> None:
        start = self.file.tell()
        if start + length > self.size:
            raise Refusal(
                f"the file is truncated: it has {self.size} bytes, "
                f"and an array in it ends at byte {start + length}\nCopy it again."
            )
        self.file.seek(start + length)
        self.push(Unread(self.store, start, length, is_utf8, is_text))

    def _bytes(self, width: int) -> None:
        if (length := self._number(width)) > SHORT_BYTES:
            self._skip(length, is_utf8=False, is_text=False)
        else:
            self.push(self._take(length))

    def _text(self, width: int) -> None:
        if (length := self._number(width)) > SHORT_TEXT:
            self._skip(length, is_utf8=True, is_text=True)
        else:
            self.push(self._take(length).decode())

    def _old_string(self, width: int) -> None:
        if (length := self._number(width)) > SHORT_TEXT:
            self._skip(length, is_utf8=False, is_text=True)
        else:
            self.push(self._take(length).decode("latin-1"))

    def _stop(self) -> None:
        if self.marks or len(self.stack) != 1:
            raise ValueError
        raise _Stop

    def _mark(self) -> None:
        if len(self.marks) > MAX_NESTING:
            raise Refusal(f"it is nested more than {MAX_NESTING} deep")
        self.marks.append(len(self.stack))

    def _marked(self) -> list[Any]:
        mark = self.marks.pop()
        items = self.stack[mark:]
        del self.stack[mark:]
        return items

    def _extend(self, items: list[Any]) -> None:
        list.extend(self.stack[-1], items)

    def _add_items(self, items: list[Any]) -> None:
        set.update(self.stack[-1], map(checked_key, items))

    def _set_items(self, items: list[Any]) -> None:
        table = self.stack[-1]
        if not isinstance(table, dict):
            raise TypeError
        table.update(zip(map(checked_key, items[::2]), items[1::2], strict=True))

    def _call(self) -> None:
        arguments, function = self.pop(), self.pop()
        if type(function) is not Global or type(arguments) is not tuple:
            raise TypeError
        self.push(function.call(*arguments))

    def _build(self) -> None:
        state, built = self.pop(), self.stack[-1]
        if isinstance(built, PendingArray | ElementType):
            built.build(state)
        elif isinstance(built, Instance):
            built.state = state
        elif not isinstance(built, OrderedDict):  # whose attributes hold no training state
            raise TypeError


class _Resolver:
    """Turns stand-ins into a tree of values. The limits stop cycles, and memos that multiply."""

    def __init__(self, file: IO[bytes], most_values: int) -> None:
        self.file, self.values_left = file, most_values
        self.strings: dict[int, str | bytes] = {}

    def resolved(self, value: Any, depth: int) -> Any:
        self.values_left -= 1
        kind = type(value)
        if kind in _LEAVES:
            return value
        if depth > MAX_NESTING:
            raise Refusal(f"it is nested more than {MAX_NESTING} deep")
        if self.values_left < 0:
            raise Refusal("it repeats its own parts far more often than a checkpoint does")
        depth, resolved = depth + 1, self.resolved
        if kind is PendingArray and value.tensor is not None:
            return value.tensor
        if kind in (tuple, list, set):
            return kind([resolved(item, depth) for item in value])
        if kind in (dict, OrderedDict):
            return kind([(resolved(k, depth), resolved(v, depth)) for k, v in value.items()])
        if kind is Instance:
            return Instance(value.module, value.name, resolved(value.state, depth))
        if kind is Unread:
            return self._long_string(value)
        if kind is Global:
            raise Refusal(f"it holds {value.module}.{value.name} as a value")
        raise TypeError

    def _long_string(self, unread: Unread) -> str | bytes:
        if unread.length > MAX_STRING_BYTES:
            raise Refusal(f"it claims a string of {unread.length} bytes")
        if unread.start in self.strings:
            self.values_left -= unread.length // SHORT_TEXT
        else:
            self.file.seek(unread.start)
            self.strings[unread.start] = unread.decoded(self.file.read(unread.length))
        return self.strings[unread.start]
