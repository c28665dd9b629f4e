"""Lays a tensor's shards side by side, and accounts for every element."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from math import prod
from operator import add, sub

from ...model import boxes
from ...model.boxes import Box, Shape
from ...model.model import Duplicate
from ...model.tensor import Tensor, assemble
from ..common.source import Source
from .metadata import Shard


def tiled(key: str, shape: Shape, stored: Sequence[tuple[Shard, Tensor]], source: Source) -> Tensor:
    """Tells `source` of gaps, and of the overlaps that must agree."""
    dtypes = {tensor.dtype for _, tensor in stored}
    if len(dtypes) != 1:
        problem = f"the parts of {key} differ in type" if dtypes else f"no file holds any of {key}"
        source.add_mismatch(f"{source}: {problem}")
        return Tensor("float32", shape)
    distinct: dict[Box, Tensor] = {}
    for shard, tensor in stored:
        for box, part in _boxes_of(shard, tensor):
            if part.size and (first := distinct.setdefault(box, part)) is not part:
                source.overlaps.append(Duplicate(key, first, part))
    parts = list(_without_overlaps(key, distinct, source.overlaps))
    if (held := sum(part.size for _, part in parts)) != (size := prod(shape)):
        source.add_mismatch(
            f"{source}: {key} has a gap: the files hold {held} of its {size} elements"
        )
    return assemble(dtypes.pop(), shape, parts)


def _boxes_of(shard: Shard, stored: Tensor) -> Iterator[tuple[Box, Tensor]]:
    if shard.flat_range is None:
        yield (shard.corner, shard.extent), stored
        return
    start = 0
    for corner, extent in boxes.flat_boxes(shard.extent, *shard.flat_range):
        stop = start + prod(extent)
        box = tuple(map(add, shard.corner, corner)), extent
        yield box, stored.slice(0, start, stop).reshape(extent)
        start = stop


def _without_overlaps(
    key: str, parts: Mapping[Box, Tensor], overlaps: list[Duplicate]
) -> Iterator[tuple[Shape, Tensor]]:
    """Sweeps along the axis that is cut most, so that each box meets only a few others."""

    def within(box: Box, inner: Box) -> Tensor:
        return parts[box].box((tuple(map(sub, inner[0], box[0])), inner[1]))

    if len(parts) < 2:
        yield from ((corner, part) for (corner, _), part in parts.items())
        return
    cuts = [len(set(starts)) for starts in zip(*(corner for corner, _ in parts))]
    axis = cuts.index(max(cuts))
    near: list[Box] = []
    for box in sorted(parts, key=lambda box: box[0][axis]):
        near = [(at, extent) for at, extent in near if at[axis] + extent[axis] > box[0][axis]]
        left = [box]
        for earlier in near:
            if common := boxes.overlap(box, earlier):
                overlaps.append(Duplicate(key, within(earlier, common), within(box, common)))
                left = [rest for part in left for rest in _minus(part, common)]
        near.append(box)
        yield from ((part[0], within(box, part)) for part in left)


def _minus(box: Box, other: Box) -> Iterator[Box]:
    common = boxes.overlap(box, other)
    return boxes.without(box, common) if common else iter([box])
