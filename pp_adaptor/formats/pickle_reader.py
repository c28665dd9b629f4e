"""This module indexes a pickle without reading its arrays, and without running any code it names.

A pickle is a program for a stack machine, whose opcodes Python's `pickletools` documents. Besides
the stack, the machine has marks, which say where a run of items on the stack begins, and a memo,
from which a value that occurs again is fetched.

This module is that machine. It takes its opcodes from pickle_tokens.py and pickle_long_opcodes.py.
Calls give the inert stand-ins of pickle_objects.py, and pickle_values.py finally turns those into
plain values and lazy tensors. Only the opcodes that checkpoints use are known.
"""

from __future__ import annotations

import pickle
import struct
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from io import BytesIO
from typing import IO, Any, NoReturn

from ..errors import InputError
from ..storage.locations import Location, measure_open_file, open_for_reading
from .foreign import HEAD_BYTES, describe_foreign_file
from .pickle_long_opcodes import LongArgumentReader
from .pickle_objects import (
    ElementType,
    Global,
    Instance,
    PendingArray,
    PickleRefusal,
    check_keys,
    find_global,
    find_global_of_record,
)
from .pickle_tokens import WINDOW_BYTES, needs_token_argument, split_phrase, split_window
from .pickle_values import MAX_NESTING, StandInResolver

MAX_OPCODES = 100_000_000

# Through the memo, a few opcodes can stand for a huge tree of values. So a pickle may give only
# this many values for each of its opcodes, and a fixed allowance on top.
MAX_VALUES_PER_OPCODE = 4
_EXTRA_VALUES = 100_000

_MAX_CACHED_ACTIONS = 1 << 16

# For speed, opcodes do not check what they take from the stack or the memo. In a damaged pickle
# they fail with one of these errors.
_DAMAGE_ERRORS = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, struct.error)

_Action = Callable[[], object]
"""An action does to the machine what one token or phrase says."""


def read_pickle(path: Location, *, as_records: bool = False) -> Any:
    """Returns what a pickle file holds, with a lazy Tensor in the place of each array.

    With `as_records`, an object of any class is read as an `Instance`, which only records the
    class's name and the object's fields. Otherwise a class that checkpoints do not use is refused.
    """
    # A larger buffer would only read more of each array before the reader seeks past it.
    with open_for_reading(path, WINDOW_BYTES) as file:
        file_size = measure_open_file(file)
        message = describe_foreign_file(file.peek(HEAD_BYTES))
        if message:
            raise InputError(f"{path}: {message}")
        return _PickleMachine(file, file_size, str(path), as_records).load()


def parse_pickle(data: bytes) -> Any:
    """Returns what a pickle in memory holds. This is for plain values, such as a scheduler's."""
    return _PickleMachine(BytesIO(data), len(data), "saved state").load()


class _EndOfPickle(Exception):
    """The opcode STOP raises this, which spares the main loop a test after every opcode."""


class _ActionCache(dict[bytes, _Action]):
    """This maps tokens to their actions, and makes an action when its token is first looked up.

    It is there for speed: a pickle repeats a few tokens very often, and each is decoded only once.
    """

    def __init__(self, make_action: Callable[[bytes], _Action]) -> None:
        self._make_action = make_action

    def __missing__(self, token: bytes) -> _Action:
        if len(self) >= _MAX_CACHED_ACTIONS:
            self.clear()
        action = self._make_action(token)
        self[token] = action
        return action


class _PickleMachine:
    """A machine runs one pickle. Its actions refer to its lists, so those are changed in place."""

    def __init__(
        self, file: IO[bytes], file_size: int, path: str, as_records: bool = False
    ) -> None:
        self._as_records = as_records
        self._find_global = find_global_of_record if as_records else find_global
        self._file = file
        self._file_size = file_size
        self._path = path
        self._stack: list[Any] = []
        self._marks: list[int] = []
        """Each mark is the height that the stack had when the mark was set."""
        # Protocol 4 appends to the memo, and older protocols give an index. No pickle does both.
        self._appended_memo: list[Any] = []
        self._indexed_memo: dict[int, Any] = {}
        self._opcode_count = 0
        self._fixed_actions = self._build_fixed_actions()
        self._actions = _ActionCache(self._make_action)

    def load(self) -> Any:
        """Runs the pickle and returns its value, or raises an InputError that gives the cause."""
        try:
            self._run_opcodes()
            # The memo is freed first, because resolving builds a second copy of every container.
            self._appended_memo.clear()
            self._indexed_memo.clear()
            max_values = MAX_VALUES_PER_OPCODE * self._opcode_count + _EXTRA_VALUES
            resolver = StandInResolver(self._file, max_values, self._as_records)
            return resolver.resolve(self._stack.pop(), depth=0)
        except PickleRefusal as refusal:
            cause = str(refusal)
        except EOFError:
            cause = f"the file is truncated: it ends after {self._file_size} bytes\nCopy it again."
        except _DAMAGE_ERRORS:
            cause = f"the pickle is damaged or truncated near byte {self._file.tell()}"
        finally:
            # The actions refer to the machine, so it would otherwise wait for the collector.
            self._stack.clear()
            self._actions.clear()
        raise InputError(f"{self._path}: {cause}")

    def _run_opcodes(self) -> None:
        """Runs the pickle to its end, a window at a time."""
        file = self._file
        long_opcodes = LongArgumentReader(file, self._file_size, self._path).build_opcode_table()
        with suppress(_EndOfPickle):
            while True:
                window_start = file.tell()
                window = file.read(WINDOW_BYTES)
                tokens = split_window(window)
                # The one more is for the long opcode that may follow the tokens.
                self._opcode_count += len(tokens) + 1
                self._check_opcode_count()

                tokens_length = sum(map(len, tokens))
                file.seek(window_start + tokens_length)
                # This loop runs once for each opcode. For speed, `map` does the look-ups in C.
                for action in map(self._actions.__getitem__, tokens):
                    action()

                next_opcode = window[tokens_length : tokens_length + 1]
                if next_opcode in long_opcodes:
                    file.read(len(next_opcode))
                    read_argument = long_opcodes[next_opcode]
                    self._stack.append(read_argument())
                elif not tokens:
                    self._refuse_window(window)

    def _check_opcode_count(self) -> None:
        if self._opcode_count > MAX_OPCODES:
            raise PickleRefusal(f"it has more than {MAX_OPCODES:,} opcodes")

    def _refuse_window(self, window: bytes) -> NoReturn:
        """Raises the error for a window that starts with neither a token nor a long opcode."""
        opcode = window[:1]
        is_last_window = len(window) < WINDOW_BYTES
        is_argument_cut_short = is_last_window and needs_token_argument(opcode)
        if not window or is_argument_cut_short:
            raise EOFError
        raise PickleRefusal(
            "it is damaged or was not written by paddle.save: "
            f"byte {self._file.tell()} is 0x{opcode.hex()}"
        )

    def _make_action(self, token_or_phrase: bytes) -> _Action:
        opcode = token_or_phrase[:1]
        argument = token_or_phrase[1:]
        # Keys and fetches of them are nearly all that is new, so they are told apart first.
        if opcode == pickle.SHORT_BINUNICODE and argument[0] == len(argument) - 1:
            return partial(self._stack.append, argument[1:].decode())
        if opcode != pickle.LONG_BINGET:
            tokens = split_phrase(token_or_phrase)
            if len(tokens) > 1:
                return self._make_phrase_action(tokens)
        if opcode in self._fixed_actions:
            return self._fixed_actions[opcode]
        if opcode in (pickle.BINGET, pickle.LONG_BINGET):
            return self._make_memo_fetch(int.from_bytes(argument, "little"))
        if opcode in (pickle.BINPUT, pickle.LONG_BINPUT):
            return self._make_memo_store(int.from_bytes(argument, "little"))
        if opcode == pickle.GLOBAL:
            module, name = argument.decode().removesuffix("\n").split("\n")
            return partial(self._stack.append, self._find_global(module, name))
        return partial(self._stack.append, _decode_constant(opcode, argument))

    def _make_phrase_action(self, tokens: list[bytes]) -> _Action:
        """Runs a phrase and takes its effects back. Returns an action that has just those."""
        stack = self._stack
        memo = self._appended_memo
        stack_height = len(stack)
        memo_length = len(memo)
        for token in tokens:
            self._actions[token]()
        pushed_values = stack[stack_height:]
        memoized_values = memo[memo_length:]
        del stack[stack_height:]
        del memo[memo_length:]
        further_opcodes = len(tokens) - 1

        def repeat_phrase() -> None:
            stack.extend(pushed_values)
            memo.extend(memoized_values)
            self._opcode_count += further_opcodes

        return repeat_phrase

    def _make_memo_fetch(self, index: int) -> _Action:
        def fetch_from_memo() -> None:
            if self._indexed_memo:
                self._stack.append(self._indexed_memo[index])
            else:
                self._stack.append(self._appended_memo[index])

        return fetch_from_memo

    def _make_memo_store(self, index: int) -> _Action:
        def store_in_memo() -> None:
            if index in self._indexed_memo:  # A phrase may have fetched the value that goes now.
                self._actions.clear()
            self._indexed_memo[index] = self._stack[-1]

        return store_in_memo

    def _build_fixed_actions(self) -> dict[bytes, _Action]:
        """Returns the actions that depend on the opcode alone, and not on an argument."""
        # For speed, the short actions are lambdas over these locals, and not methods.
        stack = self._stack
        push = stack.append
        pop = stack.pop
        memoize = self._appended_memo.append
        pop_to_mark = self._pop_to_mark
        # `pop(-2), pop()` takes the top two values in the order in which they were pushed.
        return {
            # The protocol's number and the frames' lengths tell nothing that is needed here.
            pickle.PROTO: lambda: None,
            pickle.FRAME: lambda: None,
            pickle.STOP: self._stop,
            pickle.MARK: self._set_mark,
            pickle.POP: self._drop_top_value,
            pickle.NONE: partial(push, None),
            pickle.NEWTRUE: partial(push, True),
            pickle.NEWFALSE: partial(push, False),
            pickle.EMPTY_TUPLE: partial(push, ()),
            pickle.TUPLE1: lambda: push((pop(),)),
            pickle.TUPLE2: lambda: push((pop(-2), pop())),
            pickle.TUPLE3: lambda: push((pop(-3), pop(-2), pop())),
            pickle.TUPLE: lambda: push(tuple(pop_to_mark())),
            pickle.EMPTY_LIST: lambda: push([]),
            pickle.APPEND: lambda: self._add_to_list([pop()]),
            pickle.APPENDS: lambda: self._add_to_list(pop_to_mark()),
            pickle.EMPTY_DICT: lambda: push({}),
            pickle.SETITEM: lambda: self._add_to_dict([pop(-2), pop()]),
            pickle.SETITEMS: lambda: self._add_to_dict(pop_to_mark()),
            pickle.EMPTY_SET: lambda: push(set()),
            pickle.ADDITEMS: lambda: self._add_to_set(pop_to_mark()),
            pickle.MEMOIZE: lambda: memoize(stack[-1]),
            pickle.STACK_GLOBAL: lambda: push(self._find_global(pop(-2), pop())),
            pickle.REDUCE: self._call_global,
            pickle.NEWOBJ: self._call_global,
            pickle.BUILD: self._set_object_state,
        }

    def _stop(self) -> None:
        self._check_opcode_count()  # The phrases of the last window have added to it.
        if self._marks or len(self._stack) != 1:
            raise ValueError("the pickle does not end with exactly one value")
        if self._appended_memo and self._indexed_memo:
            raise ValueError("the pickle uses both kinds of memo")
        raise _EndOfPickle

    def _set_mark(self) -> None:
        if len(self._marks) > MAX_NESTING:
            raise PickleRefusal(f"it is nested more than {MAX_NESTING} deep")
        self._marks.append(len(self._stack))

    def _pop_to_mark(self) -> list[Any]:
        """Removes the last mark and the values that were pushed since, and returns those values."""
        mark = self._marks.pop()
        items = self._stack[mark:]
        del self._stack[mark:]
        return items

    def _drop_top_value(self) -> None:
        if self._marks and self._marks[-1] >= len(self._stack):
            # Python's loader would drop the mark, and so read another value than this machine.
            raise ValueError("there is no value above the mark")
        self._stack.pop()

    def _add_to_list(self, items: list[Any]) -> None:
        container = self._stack[-1]
        if not isinstance(container, list):
            raise TypeError("items are appended to something that is no list")
        container.extend(items)

    def _add_to_set(self, items: list[Any]) -> None:
        container = self._stack[-1]
        check_keys(items)
        if not isinstance(container, set):
            raise TypeError("items are added to something that is no set")
        container.update(items)

    def _add_to_dict(self, keys_and_values: list[Any]) -> None:
        container = self._stack[-1]
        if not isinstance(container, dict):
            raise TypeError("items are set in something that is no dict")
        if len(keys_and_values) % 2:
            raise ValueError("a key has no value")
        keys = keys_and_values[0::2]
        check_keys(keys)
        container.update(zip(keys, keys_and_values[1::2]))

    def _call_global(self) -> None:
        """Calls the stand-in for an allowed function or class. Nothing else can be called."""
        arguments = self._stack.pop()
        function = self._stack.pop()
        if type(function) is not Global or type(arguments) is not tuple:
            raise TypeError("a call lacks a global or a tuple of arguments")
        self._stack.append(function.call(*arguments))

    def _set_object_state(self) -> None:
        state = self._stack.pop()
        target = self._stack[-1]
        if isinstance(target, Instance):
            target.state = state
        elif isinstance(target, PendingArray | ElementType):
            target.set_state(state)
        elif isinstance(target, OrderedDict):
            # The state would be the dict's attributes, which hold nothing that training needs.
            pass
        else:
            raise TypeError("a state is given to something that takes none")


def _decode_constant(opcode: bytes, argument: bytes) -> Any:
    """Returns the value that a token of bytes or of a number pushes."""
    match opcode:
        case pickle.SHORT_BINBYTES:  # The argument starts with a byte for its length.
            return argument[1:]
        case pickle.BINFLOAT:
            (number,) = struct.unpack(">d", argument)
            return number
        case pickle.BININT:
            return int.from_bytes(argument, "little", signed=True)
        case _:
            # Only BININT1 and BININT2 are left, which have no sign.
            return int.from_bytes(argument, "little")
