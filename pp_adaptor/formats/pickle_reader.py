"""Indexes a pickle: runs its opcodes on stand-ins, and seeks past the arrays' bytes.

Nothing that the file names is imported or called.
"""

from __future__ import annotations

import os
import pickle as op
import struct
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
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
    Unread,
    checked_keys,
    find_global,
)
from .pickle_tokens import STARTS_A_TOKEN, WINDOW, tokens_of
from .pickle_values import MAX_NESTING, SHORT_TEXT, Resolver

MAX_OPCODES = 100_000_000
MAX_INTEGER_BYTES = 1024
MAX_EXPANSION = 4
"""How many values an opcode may stand for, on average, through the memo."""
SHORT_BYTES = 64
"""Anything longer may be an array, and is read only once it turns out not to be."""
_MOST_STEPS = 1 << 16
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


_Step = Callable[[], object]


class _Steps(dict[bytes, _Step]):
    """What each token does. A pickle repeats few tokens very often, so each is decoded once."""

    def __init__(self, decode: Callable[[bytes], _Step]) -> None:
        self.decode = decode

    def __missing__(self, token: bytes) -> _Step:
        if len(self) >= _MOST_STEPS:
            self.clear()
        step = self[token] = self.decode(token)
        return step


def _constant(code: bytes, argument: bytes) -> Any:
    match code:
        case op.SHORT_BINUNICODE:
            return argument[1:].decode()
        case op.SHORT_BINBYTES:
            return argument[1:]
        case op.BINFLOAT:
            return struct.unpack(">d", argument)[0]
        case op.GLOBAL:
            return find_global(*argument.decode().split("\n")[:2])
    return int.from_bytes(argument, "little", signed=code == op.BININT)


class _Machine:
    def __init__(self, file: IO[bytes], size: int, path: str) -> None:
        self.file, self.size, self.store = file, size, InFile(path)
        self.stack: list[Any] = []
        self.push, self.pop = self.stack.append, self.stack.pop
        self.marks: list[int] = []
        # Protocol 4 appends to the memo, and older ones give an index. No pickle mixes the two.
        self.counted: list[Any] = []
        self.numbered: dict[int, Any] = {}

    def load(self) -> Any:
        try:
            opcodes = self._run()
            self.counted.clear()
            self.numbered.clear()
            return Resolver(self.file, MAX_EXPANSION * opcodes + 100_000).resolved(self.pop(), 0)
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
        steps, long_steps = _Steps(partial(self._decoded, self._bare_steps())), self._long_steps()
        count = 0
        with suppress(_Stop):
            while True:
                start, window = self.file.tell(), self.file.read(WINDOW)
                tokens = tokens_of(window)
                length, count = sum(map(len, tokens)), count + len(tokens) + 1
                if count > MAX_OPCODES:
                    raise Refusal(f"it has more than {MAX_OPCODES:,} opcodes")
                self.file.seek(start + length)
                for step in map(steps.__getitem__, tokens):
                    step()
                if long_step := long_steps.get(window[length : length + 1]):
                    self.file.read(1)
                    long_step()
                elif not tokens:
                    self._refuse_opcode(window)
        return count

    def _refuse_opcode(self, window: bytes) -> NoReturn:
        if not window or (STARTS_A_TOKEN.match(window) and len(window) < WINDOW):
            raise EOFError
        found = f"byte {self.file.tell()} is 0x{window[:1].hex()}"
        raise Refusal(f"it is damaged or was not written by paddle.save: {found}")

    def _decoded(self, bare_steps: dict[bytes, _Step], token: bytes) -> _Step:
        code, argument = token[:1], token[1:]
        number = int.from_bytes(argument, "little")
        stack, push, counted, numbered = self.stack, self.push, self.counted, self.numbered
        if code in (op.BINGET, op.LONG_BINGET):
            return lambda: push((numbered or counted)[number])
        if code in (op.BINPUT, op.LONG_BINPUT):
            return lambda: numbered.__setitem__(number, stack[-1])
        return bare_steps.get(code) or partial(push, _constant(code, argument))

    def _bare_steps(self) -> dict[bytes, _Step]:
        stack, push, pop, marked = self.stack, self.push, self.pop, self._marked
        remember = self.counted.append
        return {
            op.PROTO: lambda: None,
            op.FRAME: lambda: None,
            op.STOP: self._stop,
            op.MARK: self._mark,
            op.POP: self._drop,
            op.NONE: partial(push, None),
            op.NEWTRUE: partial(push, True),
            op.NEWFALSE: partial(push, False),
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
            op.MEMOIZE: lambda: remember(stack[-1]),
            op.STACK_GLOBAL: lambda: push(find_global(pop(-2), pop())),
            op.REDUCE: self._call,
            op.NEWOBJ: self._call,
            op.BUILD: self._build,
        }

    def _long_steps(self) -> dict[bytes, _Step]:
        """These read their arguments from the file, or seek past them."""
        return {
            op.LONG1: lambda: self.push(self._integer(self._number(1))),
            op.LONG4: lambda: self.push(self._integer(self._number(4))),
            op.SHORT_BINUNICODE: partial(self._text, 1),
            op.BINUNICODE: partial(self._text, 4),
            op.BINUNICODE8: partial(self._text, 8),
            op.SHORT_BINSTRING: partial(self._old_string, 1),
            op.BINSTRING: partial(self._old_string, 4),
            op.SHORT_BINBYTES: partial(self._bytes, 1),
            op.BINBYTES: partial(self._bytes, 4),
            op.BINBYTES8: partial(self._bytes, 8),
        }

    def _take(self, count: int) -> bytes:
        data = self.file.read(count)
        if len(data) < count:
            raise EOFError
        return data

    def _number(self, width: int) -> int:
        return int.from_bytes(self._take(width), "little")

    def _integer(self, width: int) -> int:
        if width > MAX_INTEGER_BYTES:
            raise Refusal(f"it claims an integer of {width} bytes")
        return int.from_bytes(self._take(width), "little", signed=True)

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
        if self.marks or len(self.stack) != 1 or (self.counted and self.numbered):
            raise ValueError
        raise _Stop

    def _drop(self) -> None:
        if self.marks and self.marks[-1] >= len(self.stack):  # Python's loader would drop the mark.
            raise ValueError
        self.pop()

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
        set.update(self.stack[-1], checked_keys(items))

    def _set_items(self, items: list[Any]) -> None:
        table = self.stack[-1]
        if not isinstance(table, dict):
            raise TypeError
        table.update(zip(checked_keys(items[::2]), items[1::2], strict=True))

    def _call(self) -> None:
        arguments, function = self.pop(), self.pop()
        if type(function) is not Global or type(arguments) is not tuple:
            raise TypeError
        self.push(function.call(*arguments))

    def _build(self) -> None:
        state, built = self.pop(), self.stack[-1]
        if isinstance(built, Instance):
            built.state = state
        elif isinstance(built, PendingArray | ElementType):
            built.build(state)
        elif not isinstance(built, OrderedDict):  # whose attributes hold no training state
            raise TypeError
