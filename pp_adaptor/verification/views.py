"""Arrays that are read a block at a time, and the few NumPy steps that verify applies to them.

The converter works out where bytes lie. This computes on the values themselves.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..model.boxes import Shape, bounded_boxes
from ..model.tensor import Tensor
from ..model.values import numpy_dtype
from .threads import Threads

BLOCK_ELEMENTS = 1 << 20
Slices = tuple[slice, ...]
NumpyArray = NDArray[Any]


@dataclass(frozen=True)
class View:
    dtype: str
    shape: Shape
    read: Callable[[Slices], NumpyArray]

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"

    def boxes(self) -> Iterator[Slices]:
        for corner, extent in bounded_boxes(self.shape, BLOCK_ELEMENTS):
            yield tuple(slice(start, start + length) for start, length in zip(corner, extent))


def _with(items: Sequence[Any], axis: int, item: Any) -> tuple[Any, ...]:
    return *items[:axis], item, *items[axis + 1 :]


def stored(reader: Threads, tensor: Tensor) -> View:
    def read(box: Slices) -> NumpyArray:
        corner, extent = tuple(s.start for s in box), tuple(s.stop - s.start for s in box)
        return reader.values(tensor.box((corner, extent)))

    return View(tensor.dtype, tensor.shape, read)


def joined(parts: Sequence[View], axis: int) -> View:
    ends = np.cumsum([part.shape[axis] for part in parts]).tolist()

    def read(box: Slices) -> NumpyArray:
        found = []
        for part, end in zip(parts, ends):
            start = end - part.shape[axis]
            low, high = max(box[axis].start, start), min(box[axis].stop, end)
            if low < high:
                found.append(part.read(_with(box, axis, slice(low - start, high - start))))
        return found[0] if len(found) == 1 else np.concatenate(found, axis)

    return View(parts[0].dtype, _with(parts[0].shape, axis, ends[-1]), read)


def picked(view: View, axis: int, indices: NumpyArray) -> View:
    """As np.take. Reads only the runs that it needs, unless they lie close together."""

    def read(box: Slices) -> NumpyArray:
        wanted = indices[box[axis]]
        is_dense = wanted.max() - wanted.min() < 4 * len(wanted)
        runs = [wanted] if is_dense else np.split(wanted, np.flatnonzero(np.diff(wanted) != 1) + 1)
        spans = ((run, slice(int(run.min()), int(run.max()) + 1)) for run in runs)
        found = [view.read(_with(box, axis, s)).take(run - s.start, axis) for run, s in spans]
        return found[0] if len(found) == 1 else np.concatenate(found, axis)

    return View(view.dtype, _with(view.shape, axis, len(indices)), read)


def resized(view: View, axis: int, length: int) -> View:
    if length <= view.shape[axis]:
        return View(view.dtype, _with(view.shape, axis, length), view.read)

    padding = zeros(view.dtype, _with(view.shape, axis, length - view.shape[axis]))
    return joined([view, padding], axis)


def turned(view: View) -> View:
    """With its last two axes swapped. A vector stays as it is."""
    if len(view.shape) < 2:
        return view
    shape = (*view.shape[:-2], view.shape[-1], view.shape[-2])
    return View(view.dtype, shape, lambda b: view.read((*b[:-2], b[-1], b[-2])).swapaxes(-1, -2))


def with_last_axes_merged(view: View) -> View:
    if len(view.shape) < 2:
        return view
    width = view.shape[-1]

    def read(box: Slices) -> NumpyArray:
        first, last = box[-1].start // width, (box[-1].stop - 1) // width
        rows = view.read((*box[:-1], slice(first, last + 1), slice(0, width)))
        flat = rows.reshape(*rows.shape[:-2], -1)
        return flat[..., box[-1].start - first * width : box[-1].stop - first * width]

    return View(view.dtype, (*view.shape[:-2], view.shape[-2] * width), read)


def item(view: View, index: int) -> View:
    """As view[index]."""
    return View(view.dtype, view.shape[1:], lambda b: view.read((slice(index, index + 1), *b))[0])


def zeros(dtype: str, shape: Shape) -> View:
    return View(dtype, shape, lambda b: np.zeros([s.stop - s.start for s in b], numpy_dtype(dtype)))


def stacked(matrices: Sequence[View]) -> View:
    def read(box: Slices) -> NumpyArray:
        return np.stack([matrix.read(box[1:]) for matrix in matrices[box[0]]])

    return View(matrices[0].dtype, (len(matrices), *matrices[0].shape), read)


def cast(view: View, dtype: str) -> View:
    def read(box: Slices) -> NumpyArray:
        with np.errstate(all="ignore"):
            return view.read(box).astype(numpy_dtype(dtype))

    return view if view.dtype == dtype else View(dtype, view.shape, read)


def mean(views: Sequence[View]) -> View:
    def read(box: Slices) -> NumpyArray:
        return np.asarray(sum(view.read(box).astype(np.float64) / len(views) for view in views))

    return cast(View("float64", views[0].shape, read), views[0].dtype)


def bits(values: NumpyArray) -> NumpyArray:
    size = values.dtype.itemsize
    return values.view(f"u{size}" if size <= 8 else f"V{size}")


def have_same_bits(first: NumpyArray, second: NumpyArray) -> bool:
    if (first.shape, first.itemsize) != (second.shape, second.itemsize):
        return False
    first, second = bits(first), bits(second)
    if first.flags.c_contiguous and second.flags.c_contiguous and first.nbytes % 8 == 0:
        first, second = (side.reshape(-1).view(np.uint64) for side in (first, second))
    if first.ndim < 2 or first.strides[-1] == second.strides[-1]:
        return np.array_equal(first, second)
    # One of them is turned, and only a narrow strip of it fits the processor's cache.
    strips = (slice(start, start + 256) for start in range(0, first.shape[-1], 256))
    return all(np.array_equal(first[..., strip], second[..., strip]) for strip in strips)


def are_equal(first: View, second: View) -> bool:
    if first is second:
        return True
    return str(first) == str(second) and all(
        have_same_bits(first.read(box), second.read(box)) for box in first.boxes()
    )


def is_zero(view: View) -> bool:
    return not any(view.read(box).any() for box in view.boxes())


def is_constant(view: View) -> bool:
    corner = tuple(slice(0, 1) for _ in view.shape)
    return all((view.read(box) == view.read(corner)).all() for box in view.boxes())


def odd_values(values: NumpyArray, dtype: str) -> set[str]:
    """Which of NaN and infinity occur."""
    exponent = {"bfloat16": 0x7F80, "float16": 0x7C00}.get(dtype)
    if "float" not in dtype or (exponent and not (bits(values) & exponent == exponent).any()):
        return set()  # The bits of a half type are far quicker to test than its values.
    with np.errstate(all="ignore"):
        if np.isfinite(values).all():
            return set()
        return {
            name for name, test in (("NaN", np.isnan), ("infinity", np.isinf)) if test(values).any()
        }
