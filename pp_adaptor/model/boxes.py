"""The geometry of boxes inside a row-major array."""

from collections.abc import Iterator
from functools import lru_cache
from math import prod

Shape = tuple[int, ...]
Box = tuple[Shape, Shape]
"""A corner and an extent."""


def with_item(items: Shape, position: int, item: int) -> Shape:
    return (*items[:position], item, *items[position + 1 :])


@lru_cache(maxsize=4096)
def origin(dimensions: int) -> Shape:
    return (0,) * dimensions


@lru_cache(maxsize=4096)
def row_major_strides(shape: Shape, item_size: int = 1) -> Shape:
    return tuple(item_size * prod(shape[axis + 1 :]) for axis in range(len(shape)))


def distance(position: Shape, strides: Shape) -> int:
    return sum(index * stride for index, stride in zip(position, strides))


def flat_boxes(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """The fewest boxes that make up the row-major range [start, stop), in order."""
    if start >= stop:
        return
    if not shape:
        yield (), ()
        return
    inner = shape[1:]
    row = prod(inner)
    while start < stop:
        index, into = divmod(start, row)
        if into == 0 and (rows := (stop - start) // row):
            yield (index, *origin(len(inner))), (rows, *inner)
            start += rows * row
            continue
        end = min(row, into + stop - start)
        for corner, extent in flat_boxes(inner, into, end):
            yield (index, *corner), (1, *extent)
        start += end - into


def bounded_boxes(shape: Shape, most: int) -> Iterator[Box]:
    """Boxes of at most `most` elements that cover the array in row-major order."""
    size = prod(shape)
    if size:
        unit = next((stride for stride in row_major_strides(shape) if stride <= most), 1)
        step = most // unit * unit
        for start in range(0, size, step):
            yield from flat_boxes(shape, start, min(start + step, size))


def overlap(first: Box, second: Box) -> Box | None:
    corner = tuple(map(max, first[0], second[0]))
    ends = (min(a + m, b + n) for a, m, b, n in zip(*first, *second))
    extent = tuple(end - start for start, end in zip(corner, ends))
    return (corner, extent) if all(length > 0 for length in extent) else None


def without(box: Box, hole: Box) -> Iterator[Box]:
    """What is left of a box once `hole`, which lies inside it, is cut out."""
    corner, extent = box
    for axis, (start, length) in enumerate(zip(*hole)):
        if before := start - corner[axis]:
            yield corner, with_item(extent, axis, before)
        if after := corner[axis] + extent[axis] - start - length:
            yield with_item(corner, axis, start + length), with_item(extent, axis, after)
        corner, extent = with_item(corner, axis, start), with_item(extent, axis, length)
