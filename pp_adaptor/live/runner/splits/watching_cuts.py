"""Watches where a model's code cuts and joins its tensors, which suggests the orders to try.

A *partition* is the lengths of the sections of one axis. What is seen here only decides what is
tried first. It proves nothing. The watcher also sees which tensors are tables, whose rows are
looked up by index.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import paddle

from .orders import Partitions

_MOST_SECTIONS = 64
_BOUNDARIES_ATTRIBUTE = "_pp_adapt_boundaries"


class CutWatcher:
    """A watcher patches Paddle's operations for good, and adds what they do to `seen`."""

    def __init__(self) -> None:
        self.seen = Partitions()
        self.table_shapes: set[tuple[int, ...]] = set()
        operations = paddle._C_ops
        _watch(operations, "embedding", lambda _, ids, table, *__: self._note_table(table))
        for name in ("c_embedding", "gather", "gather_nd", "index_select"):
            _watch(operations, name, lambda _, table, *__: self._note_table(table))
        for name in ("split", "split_with_num"):
            _watch(operations, name, lambda parts, whole, *_: self._note_cut(whole, parts))
        _watch(operations, "concat", lambda whole, parts, *_: self._note_cut(whole, parts))
        for name in ("reshape", "reshape_", "flatten", "view_shape"):
            _watch(operations, name, self._note_reshape)
        _watch(operations, "slice", self._note_slice)
        _watch(paddle.Tensor, "__getitem__", self._note_indexing)

    def forget(self) -> None:
        self.seen = Partitions()

    def _note_table(self, table: Any) -> None:
        self.table_shapes.add(tuple(table.shape))

    def _note_cut(self, whole: Any, parts: Sequence[Any]) -> None:
        for axis, length in enumerate(whole.shape):
            sections = [part.shape[axis] for part in parts if len(part.shape) == len(whole.shape)]
            if sum(sections) == length:
                self._add_cut(sections)

    def _add_cut(self, sections: Sequence[int]) -> None:
        partition = tuple(length for length in sections if length > 0)
        if 1 < len(partition) <= _MOST_SECTIONS:
            self.seen.of_cuts.add(partition)

    def _note_reshape(self, result: Any, tensor: Any, *_: Any) -> None:
        self._note_subdivisions(tensor.shape, result.shape)
        self._note_subdivisions(result.shape, tensor.shape)

    def _note_subdivisions(self, coarse_shape: list[int], fine_shape: list[int]) -> None:
        """Notes each axis of one shape that is several axes of the other, as equal sections."""
        fine_strides = [math.prod(fine_shape[axis:]) for axis in range(len(fine_shape))]
        for axis, length in enumerate(coarse_shape):
            extent = math.prod(coarse_shape[axis:])
            for stride in filter(None, fine_strides):
                count, remainder = divmod(extent, stride)
                if remainder == 0 and 1 < count <= _MOST_SECTIONS and length % count == 0:
                    self.seen.of_reshapes.add((length // count,) * count)

    def _note_slice(self, _: Any, tensor: Any, axes: Any, starts: Any, ends: Any, *__: Any) -> None:
        for axis, start, end in zip(axes, starts, ends):
            self._note_boundaries(tensor, axis, slice(int(start), int(end)))

    def _note_indexing(self, _: Any, tensor: Any, index: Any) -> None:
        items = index if isinstance(index, tuple) else (index,)
        items = tuple(item for item in items if item is not None)  # None only adds an axis.
        if items and isinstance(items[0], paddle.Tensor):
            self._note_table(tensor)
        axis_offset = 0
        for place, item in enumerate(items):
            if item is Ellipsis:  # The items after it refer to the last axes.
                axis_offset = len(tensor.shape) - len(items)
            elif isinstance(item, slice) and item.step is None:
                self._note_boundaries(tensor, axis_offset + place, item)

    def _note_boundaries(self, tensor: Any, axis: int, span: slice) -> None:
        """Notes the partition that all the slices of this tensor make together."""
        length = tensor.shape[axis]
        start, stop, _ = span.indices(length)
        boundaries_by_axis = vars(tensor).setdefault(_BOUNDARIES_ATTRIBUTE, {})
        boundaries = boundaries_by_axis.setdefault(axis % len(tensor.shape), {0, length})
        boundaries.update((start, stop))
        self._add_cut([end - start for start, end in itertools.pairwise(sorted(boundaries))])


def _watch(owner: Any, name: str, note: Callable[..., None]) -> None:
    """Patches an operation so that each call passes its result and its arguments to `note`."""
    operation = getattr(owner, name, None)
    if operation is None:
        return

    def run_and_note(*arguments: Any, **keywords: Any) -> Any:
        result = operation(*arguments, **keywords)
        try:
            note(result, *arguments)
        except (TypeError, ValueError, IndexError):
            # Paddle takes more forms of argument than are known here. Only a hint is lost.
            return result
        return result

    setattr(owner, name, run_and_note)
