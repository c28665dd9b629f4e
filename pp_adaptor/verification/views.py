"""Arrays that are read a box at a time, and the few NumPy operations that verify applies to them.

The converter computes byte offsets, whereas the verify command computes on the values, so that the
two cannot have the same bug. A box is one slice for each axis, as in `array[0:4, 8:16]`. Views are
lazy, so comparing a tensor of any size takes only the memory of a few boxes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from math import ceil
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from ..model.boxes import Shape, split_into_boxes
from ..model.tensor import Tensor
from ..model.values import find_numpy_dtype
from .threads import Threads

Slices = tuple[slice, ...]
NumpyArray = NDArray[Any]

_MAX_BOX_ELEMENTS = 1 << 20
"""A box has at most this many elements."""
_MAX_READ_AMPLIFICATION = 4
"""`take` reads one span, gaps included, if that is at most this many times the indices it needs."""
_STRIP_COLUMNS = 256
"""This many columns of a transposed box fit the processor's cache."""
_CACHE_LINE_BYTES = 64
_MOST_ELEMENTS_AS_BYTES = 1 << 12
"""Arrays up to this size are compared as bytes, which takes fewer calls of NumPy."""
_EXPONENT_MASKS = {"bfloat16": 0x7F80, "float16": 0x7C00}
"""A value with all of these bits set is NaN or infinite."""
_SIGN_BIT = 0x8000


class View(Struct, frozen=True):
    """A view is an array whose values `read` fetches or computes, for any box of it."""

    dtype: str
    shape: Shape
    read: Callable[[Slices], NumpyArray]
    unrounded: View | None = None
    """If the view is the rounding of a wider one, a cast starts from that, and so rounds once."""

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"

    def boxes(self) -> list[Slices]:
        """Returns boxes of a bounded size that cover the view."""
        return _list_boxes(self.shape, _MAX_BOX_ELEMENTS)


@lru_cache(maxsize=256)
def _list_boxes(shape: Shape, max_elements: int) -> list[Slices]:
    boxes = []
    for corner, extent in split_into_boxes(shape, max_elements):
        boxes.append(tuple(slice(start, start + length) for start, length in zip(corner, extent)))
    return boxes


def view_tensor(threads: Threads, tensor: Tensor) -> View:
    """Returns a view of a stored tensor. `threads` has the open files from which it is read."""
    return View(tensor.dtype, tensor.shape, _StoredTensor(threads, tensor))


class _StoredTensor(Struct, frozen=True, gc=False):
    """This reads boxes of a tensor. It takes a tenth of the memory that a closure would."""

    threads: Threads
    tensor: Tensor

    def __call__(self, box: Slices) -> NumpyArray:
        part = self.tensor
        for axis, span in enumerate(box):
            part = part.slice(axis, span.start, span.stop)
        return self.threads.read_values(part)


def make_zeros(dtype: str, shape: Shape) -> View:
    def read(box: Slices) -> NumpyArray:
        return np.zeros(_compute_box_shape(box), find_numpy_dtype(dtype))

    return View(dtype, shape, read)


def concatenate(parts: Sequence[View], axis: int) -> View:
    ends = np.cumsum([part.shape[axis] for part in parts]).tolist()

    def read(box: Slices) -> NumpyArray:
        pieces = []
        for part, end in zip(parts, ends):
            start = end - part.shape[axis]
            low = max(box[axis].start, start)
            high = min(box[axis].stop, end)
            if low < high:
                span_in_part = slice(low - start, high - start)
                pieces.append(part.read(_replace_at(box, axis, span_in_part)))
        return _join_pieces(pieces, axis)

    return View(parts[0].dtype, _replace_at(parts[0].shape, axis, ends[-1]), read)


def join_last_axes(parts: Sequence[View]) -> View:
    return concatenate(parts, len(parts[0].shape) - 1)


def stack(matrices: Sequence[View]) -> View:
    """Returns the views stacked along a new first axis."""

    def read(box: Slices) -> NumpyArray:
        return np.stack([matrix.read(box[1:]) for matrix in matrices[box[0]]])

    return View(matrices[0].dtype, (len(matrices), *matrices[0].shape), read)


def select(view: View, index: int) -> View:
    """Returns what `view[index]` would, which lacks the first axis."""

    def read(box: Slices) -> NumpyArray:
        stack_of_one = view.read((slice(index, index + 1), *box))
        return np.asarray(stack_of_one[0])

    return View(view.dtype, view.shape[1:], read)


def take(view: View, axis: int, indices: NumpyArray) -> View:
    """Returns what `np.take` would.

    Indices that lie close together are read as one span, and others as runs of consecutive indices.
    """

    def read(box: Slices) -> NumpyArray:
        pieces = []
        for run in _split_into_runs(indices[box[axis]]):
            span = slice(int(run.min()), int(run.max()) + 1)
            values = view.read(_replace_at(box, axis, span))
            pieces.append(values.take(run - span.start, axis))
        return _join_pieces(pieces, axis)

    return View(view.dtype, _replace_at(view.shape, axis, len(indices)), read)


def resize_axis(view: View, axis: int, length: int) -> View:
    """Returns the view trimmed to this length along an axis, or padded to it with zeros."""
    if length <= view.shape[axis]:
        return View(view.dtype, _replace_at(view.shape, axis, length), view.read)
    padding_shape = _replace_at(view.shape, axis, length - view.shape[axis])
    return concatenate([view, make_zeros(view.dtype, padding_shape)], axis)


def transpose(view: View) -> View:
    """Returns the view with its last two axes swapped. A vector stays as it is."""
    if len(view.shape) < 2:
        return view
    return View(view.dtype, _swap_last_two(view.shape), _Transposed(view))


class _Transposed(Struct, frozen=True, gc=False):
    view: View

    def __call__(self, box: Slices) -> NumpyArray:
        return self.view.read(_swap_last_two(box)).swapaxes(-1, -2)


def merge_last_axes(view: View) -> View:
    """Returns the view with its last two axes flattened into one. A vector stays as it is."""
    if len(view.shape) < 2:
        return view
    *outer_shape, row_count, width = view.shape

    def read(box: Slices) -> NumpyArray:
        span = box[-1]
        first_row = span.start // width
        last_row = (span.stop - 1) // width
        rows = view.read((*box[:-1], slice(first_row, last_row + 1), slice(0, width)))
        flat_rows = rows.reshape(*rows.shape[:-2], -1)
        skipped = first_row * width
        return flat_rows[..., span.start - skipped : span.stop - skipped]

    return View(view.dtype, (*outer_shape, row_count * width), read)


def cast(view: View, dtype: str) -> View:
    if view.dtype == dtype:
        return view
    exact = view.unrounded or view

    def read(box: Slices) -> NumpyArray:
        with np.errstate(all="ignore"):
            return exact.read(box).astype(find_numpy_dtype(dtype))

    return View(dtype, view.shape, read)


def average(views: Sequence[View]) -> View:
    """Returns the elementwise mean, which is worked out in float64 and rounded once."""

    def read(box: Slices) -> NumpyArray:
        return np.asarray(sum(view.read(box).astype(np.float64) / len(views) for view in views))

    return cast(View("float64", views[0].shape, read), views[0].dtype)


def are_equal(first: View, second: View) -> bool:
    """Tells whether two views have the same type, shape and bits."""
    if first is second:
        return True
    if first.dtype != second.dtype or first.shape != second.shape:
        return False
    return all(have_same_bits(first.read(box), second.read(box)) for box in first.boxes())


def is_zero(view: View) -> bool:
    return not any(view.read(box).any() for box in view.boxes())


def is_constant(view: View) -> bool:
    first_element = tuple(slice(0, 1) for _ in view.shape)
    return all((view.read(box) == view.read(first_element)).all() for box in view.boxes())


def view_as_bits(values: NumpyArray) -> NumpyArray:
    """Returns the values as unsigned integers, under which NaN equals itself and -0 is not 0."""
    size = values.dtype.itemsize
    if size > 8:  # NumPy has no integer this wide.
        return values.view(f"V{size}")
    return values.view(f"u{size}")


def have_same_bits(first: NumpyArray, second: NumpyArray) -> bool:
    if first.shape != second.shape or first.itemsize != second.itemsize:
        return False
    if first.size <= _MOST_ELEMENTS_AS_BYTES:
        return first.tobytes() == second.tobytes()
    first = view_as_bits(first)
    second = view_as_bits(second)
    if first.strides[-1] != second.strides[-1]:
        first = _make_row_major(first)
        second = _make_row_major(second)
    are_contiguous = first.flags.c_contiguous and second.flags.c_contiguous
    if are_contiguous and first.nbytes % 8 == 0:  # Eight bytes at a time are quicker.
        first = first.reshape(-1).view(np.uint64)
        second = second.reshape(-1).view(np.uint64)
    return np.array_equal(first, second)


def _make_row_major(values: NumpyArray) -> NumpyArray:
    """Does what `np.ascontiguousarray` does, but is quicker for a transposed matrix.

    It copies a strip of columns at a time. The columns are first put an odd number of cache lines
    apart, since at an even number they would compete for the same places in the cache.
    model/transposing.py does the like, but the converter uses that, and verify must not trust it.
    """
    if values.ndim != 2 or values.flags.c_contiguous:
        return np.ascontiguousarray(values)
    row_count, column_count = values.shape
    line_length = _CACHE_LINE_BYTES // values.itemsize
    line_count = ceil(row_count / line_length)
    if line_count % 2 == 0:
        line_count += 1
    strip_width = min(column_count, _STRIP_COLUMNS)
    spaced_columns = np.empty((line_count * line_length, strip_width), values.dtype, order="F")

    row_major = np.empty(values.shape, values.dtype)
    for start in range(0, column_count, _STRIP_COLUMNS):
        stop = min(start + _STRIP_COLUMNS, column_count)
        strip = spaced_columns[:row_count, : stop - start]
        strip[...] = values[:, start:stop]
        row_major[:, start:stop] = strip
    return row_major


def find_non_finite(values: NumpyArray, dtype: str) -> set[str]:
    """Returns which of "NaN" and "infinity" occur among the values."""
    if "float" not in dtype:
        return set()
    mask = _EXPONENT_MASKS.get(dtype)
    if mask:  # The bits of a half type are far quicker to test than its values.
        largest_positive = values.view(np.int16).max(initial=0)
        largest_negative = values.view(np.uint16).max(initial=0)
        if largest_positive < mask and largest_negative < (mask | _SIGN_BIT):
            return set()
    elif dtype in ("float32", "float64") and np.isfinite(values).all():
        return set()
    kinds = set()
    with np.errstate(all="ignore"):
        if np.isnan(values).any():
            kinds.add("NaN")
        if np.isinf(values).any():
            kinds.add("infinity")
    return kinds


def scan_for_non_finite(views: Iterable[View]) -> set[str]:
    """Reads the views in full, and returns which of "NaN" and "infinity" occur in them."""
    kinds = set()
    for view in views:
        for box in view.boxes():
            kinds |= find_non_finite(view.read(box), view.dtype)
    return kinds


def _split_into_runs(indices: NumpyArray) -> list[NumpyArray]:
    """Groups the indices into reads: one if they are dense, else one per consecutive run."""
    if indices.max() - indices.min() < _MAX_READ_AMPLIFICATION * len(indices):
        return [indices]
    run_starts = np.flatnonzero(np.diff(indices) != 1) + 1
    return np.split(indices, run_starts)


def _join_pieces(pieces: list[NumpyArray], axis: int) -> NumpyArray:
    if len(pieces) == 1:  # np.concatenate would copy it.
        return pieces[0]
    return np.concatenate(pieces, axis)


def _compute_box_shape(box: Slices) -> Shape:
    return tuple(span.stop - span.start for span in box)


def _replace_at(items: Sequence[Any], axis: int, item: Any) -> tuple[Any, ...]:
    return (*items[:axis], item, *items[axis + 1 :])


def _swap_last_two(items: Sequence[Any]) -> tuple[Any, ...]:
    return (*items[:-2], items[-1], items[-2])
