"""Turns what running a pickle has left into a tree of plain values and lazy tensors."""

from __future__ import annotations

from collections import OrderedDict
from typing import IO, Any

from .pickle_objects import MAX_DIMENSIONS, Global, Instance, PendingArray, Refusal, Scalar, Unread

MAX_NESTING = 100
MAX_STRING_BYTES = 1 << 26
SHORT_TEXT = 256
_MOST_FIELDS = 16
_LEAVES = frozenset({str, int, float, bool, bytes, type(None), Scalar})


def _is_record(state: Any) -> bool:
    """Whether it has only a few plain values and shapes, as the million in a metadata file do."""
    if type(state) is not dict or len(state) > _MOST_FIELDS:
        return False
    for value in state.values():
        kind = type(value)
        is_shape = kind is tuple and len(value) <= MAX_DIMENSIONS
        if not (_LEAVES.issuperset(map(type, value)) if is_shape else kind in _LEAVES):
            return False
    return _LEAVES.issuperset(map(type, state))


class Resolver:
    """Turns stand-ins into a tree of values. The limits stop cycles, and memos that multiply."""

    def __init__(self, file: IO[bytes], most_values: int) -> None:
        self.file, self.values_left = file, most_values
        self.strings: dict[int, str | bytes] = {}

    def resolved(self, value: Any, depth: int) -> Any:
        self.values_left -= 1
        kind = type(value)
        if kind in _LEAVES or (kind is Instance and _is_record(value.state)):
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
            return kind((resolved(k, depth), resolved(v, depth)) for k, v in value.items())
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
