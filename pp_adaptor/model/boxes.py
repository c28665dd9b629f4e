"""This module does the geometry of boxes, which are the rectangular parts of an array.

Arrays are in row-major order: the last axis varies fastest. A stride is the distance between two
neighbours along an axis.
"""

from collections.abc import Iterator
from functools import lru_cache
from math import prod

Shape = tuple[int, ...]
"""A shape has one number for each axis. Positions and strides have this type too."""

Box = tuple[Shape, Shape]
"""A box is a corner, which is the position of its first element, and an extent along each axis."""

# A checkpoint has many tensors but few shapes, so the caches save both time and memory.
_CACHED_SHAPES = 4096


def replace_at_axis(numbers: Shape, axis: int, number: int) -> Shape:
    """Returns a copy of a shape, a position or strides, with another number for one axis."""
    return (*numbers[:axis], number, *numbers[axis + 1 :])


@lru_cache(maxsize=_CACHED_SHAPES)
def share_shape(shape: Shape) -> Shape:
    """Returns an equal shape that other tensors have too, so that memory holds it only once."""
    return shape


@lru_cache(maxsize=_CACHED_SHAPES)
def make_origin(axis_count: int) -> Shape:
    """Returns the position of an array's first element."""
    return (0,) * axis_count


@lru_cache(maxsize=_CACHED_SHAPES)
def compute_row_major_strides(shape: Shape, item_size: int = 1) -> Shape:
    """Returns the strides of an array whose elements lie end to end, `item_size` apart."""
    return tuple(item_size * prod(shape[axis + 1 :]) for axis in range(len(shape)))


def compute_offset(position: Shape, strides: Shape) -> int:
    """Returns how far the element at a position lies from the array's first element."""
    return sum(index * stride for index, stride in zip(position, strides))


@lru_cache(maxsize=_CACHED_SHAPES)
def compute_last_offset(shape: Shape, strides: Shape) -> int:
    """Returns how far an array's last element lies from its first."""
    # The last element is one step short of `shape` along every axis.
    return compute_offset(shape, strides) - sum(strides)


@lru_cache(maxsize=_CACHED_SHAPES)
def reorder_axes(numbers: Shape, order: Shape | None) -> Shape:
    """Returns a shape, a position or strides with the axes in this order, or else reversed."""
    if order is None:
        return numbers[::-1]
    return tuple(numbers[axis] for axis in order)


def cover_flat_range(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """Yields, in order, the fewest boxes that hold elements [start, stop) of the flattened array.

    In a matrix these are at most three: the end of one row, some whole rows, and the start of
    another. With more axes, a "row" is all that shares one index on the first axis.
    """
    if start >= stop:
        return
    if not shape:
        yield (), ()
        return
    row_shape = shape[1:]
    row_size = prod(row_shape)
    while start < stop:
        row, start_in_row = divmod(start, row_size)
        whole_rows = (stop - start) // row_size
        if start_in_row == 0 and whole_rows:
            yield (row, *make_origin(len(row_shape))), (whole_rows, *row_shape)
            start += whole_rows * row_size
        else:
            stop_in_row = min(row_size, start_in_row + stop - start)
            for corner, extent in cover_flat_range(row_shape, start_in_row, stop_in_row):
                yield (row, *corner), (1, *extent)
            start += stop_in_row - start_in_row


def split_into_boxes(shape: Shape, max_elements: int) -> Iterator[Box]:
    """Yields boxes of at most `max_elements` elements that cover the array in row-major order."""
    size = prod(shape)
    if size == 0:
        return
    # A step over whole rows, of the largest kind that fits, keeps the boxes few.
    row_sizes = [stride for stride in compute_row_major_strides(shape) if stride <= max_elements]
    row_size = max(row_sizes, default=1)
    step = max_elements // row_size * row_size
    for start in range(0, size, step):
        yield from cover_flat_range(shape, start, min(start + step, size))


def intersect_boxes(first: Box, second: Box) -> Box | None:
    """Returns the box that lies in both, or None if they share no element."""
    first_corner, first_extent = first
    second_corner, second_extent = second
    corner = []
    extent = []
    for axis in range(len(first_corner)):
        first_stop = first_corner[axis] + first_extent[axis]
        second_stop = second_corner[axis] + second_extent[axis]
        start = max(first_corner[axis], second_corner[axis])
        stop = min(first_stop, second_stop)
        if start >= stop:
            return None
        corner.append(start)
        extent.append(stop - start)
    return tuple(corner), tuple(extent)


def subtract_box(box: Box, hole: Box) -> Iterator[Box]:
    """Yields the boxes that are left of `box` once `hole`, which lies inside it, is cut out."""
    corner, extent = box
    hole_corner, hole_extent = hole
    for axis, hole_start in enumerate(hole_corner):
        hole_stop = hole_start + hole_extent[axis]
        length_before = hole_start - corner[axis]
        length_after = corner[axis] + extent[axis] - hole_stop
        if length_before:
            yield corner, replace_at_axis(extent, axis, length_before)
        if length_after:
            corner_after = replace_at_axis(corner, axis, hole_stop)
            yield corner_after, replace_at_axis(extent, axis, length_after)
        # Only the slab that is level with the hole is left for the later axes to cut.
        corner = replace_at_axis(corner, axis, hole_start)
        extent = replace_at_axis(extent, axis, hole_extent[axis])
