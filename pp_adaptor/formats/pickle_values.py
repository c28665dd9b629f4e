"""This module turns what running a pickle has left into a tree of plain values and lazy tensors.

The reader leaves containers with the stand-ins of pickle_objects.py in them. Through the pickle's
memo, one container may occur in many places, or even inside itself. So the depth of the tree and
the number of its values are both limited.
"""

from __future__ import annotations

from collections import OrderedDict
from typing import IO, Any

from .pickle_long_opcodes import SHORT_TEXT
from .pickle_objects import (
    MAX_DIMENSIONS,
    Global,
    Instance,
    PendingArray,
    PickleRefusal,
    Scalar,
    UnreadString,
)

MAX_NESTING = 100
MAX_STRING_BYTES = 1 << 26

_MAX_RECORD_FIELDS = 16
_PLAIN_TYPES = frozenset({str, int, float, bool, bytes, type(None), Scalar})


class StandInResolver:
    """A resolver replaces one pickle's stand-ins, and refuses more than `max_values` values."""

    def __init__(self, file: IO[bytes], max_values: int, keeps_globals: bool = False) -> None:
        """With `keeps_globals`, a class or function may be a value, and is kept by its name."""
        self._keeps_globals = keeps_globals
        self._file = file
        self._values_left = max_values
        self._strings_by_offset: dict[int, str | bytes] = {}

    def resolve(self, value: Any, depth: int) -> Any:
        """Returns the value with its arrays as lazy tensors, and with its long strings read."""
        self._values_left -= 1
        # This runs once for each value, and comparing exact types is faster than isinstance.
        value_type = type(value)
        if value_type in _PLAIN_TYPES:
            return value
        if value_type is Instance and _is_plain_record(value.state):
            return value
        if depth > MAX_NESTING:
            raise PickleRefusal(f"it is nested more than {MAX_NESTING} deep")
        if self._values_left < 0:
            raise PickleRefusal("it repeats its own parts far more often than a checkpoint does")
        if value_type is PendingArray and value.tensor is not None:
            return value.tensor
        if value_type is UnreadString:
            return self._read_long_string(value)
        return self._resolve_container(value, depth + 1)

    def _resolve_container(self, container: Any, item_depth: int) -> Any:
        """Returns a copy of a container with its items resolved, and refuses any other value."""
        container_type = type(container)
        if container_type is tuple and _PLAIN_TYPES.issuperset(map(type, container)):
            self._values_left -= len(container)
            return container
        if container_type in (tuple, list, set):
            items = [self.resolve(item, item_depth) for item in container]
            return container_type(items)
        if container_type in (dict, OrderedDict):
            table = container_type()
            for key, item in container.items():
                resolved_key = self.resolve(key, item_depth)
                table[resolved_key] = self.resolve(item, item_depth)
            return table
        if container_type is Instance:
            state = self.resolve(container.state, item_depth)
            return Instance(container.module, container.name, state)
        if container_type is Global and self._keeps_globals:
            return Instance(container.module, container.name)
        if container_type is Global:
            raise PickleRefusal(f"it holds {container.module}.{container.name} as a value")
        raise TypeError("a dtype or an unfinished array stands where a value should")

    def _read_long_string(self, string: UnreadString) -> str | bytes:
        """Reads a string that the reader skipped, and that has turned out to be no array."""
        if string.length > MAX_STRING_BYTES:
            raise PickleRefusal(f"it claims a string of {string.length} bytes")
        if string.start in self._strings_by_offset:
            # A repeat costs nothing here, but it does when it is printed or written. So it counts
            # as the short strings that it could be cut into.
            self._values_left -= string.length // SHORT_TEXT
        else:
            self._file.seek(string.start)
            data = self._file.read(string.length)
            self._strings_by_offset[string.start] = string.decode(data)
        return self._strings_by_offset[string.start]


def _is_plain_record(state: Any) -> bool:
    """Tells whether an object's state is a small dict of plain values and short tuples of them.

    Such an object needs no resolving. The test is there for speed and memory: the index of a
    distributed checkpoint can hold a million of them, and they are then not copied.
    """
    if type(state) is not dict or len(state) > _MAX_RECORD_FIELDS:
        return False
    for value in state.values():
        if type(value) is tuple:
            if len(value) > MAX_DIMENSIONS or not _PLAIN_TYPES.issuperset(map(type, value)):
                return False
        elif type(value) not in _PLAIN_TYPES:
            return False
    return _PLAIN_TYPES.issuperset(map(type, state.keys()))
