"""This module joins the shards of one tensor, and accounts for every element.

Paddle's own loader accepts a tensor with holes silently, so holes are looked for here. Shards may
also overlap, as replicas do. An element is then taken from one shard, and the other copy is noted
in `source.overlaps`, so that the two can be compared later. A box is a rectangular part of a
tensor, given by its corner (the index of its first element) and its extent (its shape).
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from math import prod
from operator import add, sub

from ...model.boxes import Box, Shape, cover_flat_range, intersect_boxes, subtract_box
from ...model.model import Duplicate
from ...model.tensor import Tensor, assemble
from ..common.source import Source
from .metadata import Shard


def join_shards(
    key: str, shape: Shape, stored_shards: Sequence[tuple[Shard, Tensor]], source: Source
) -> Tensor:
    """Returns the whole tensor, and tells `source` of gaps and of overlaps.

    Where the shards cannot be joined, it returns a tensor without data. `add_mismatch` does not
    raise: it records the problem in `source`, to be reported later.
    """
    if len(stored_shards) == 1:
        [(shard, tensor)] = stored_shards
        if shard.flat_range is None and shard.extent == shape:  # The one shard is the whole.
            return tensor
    dtypes = {tensor.dtype for _, tensor in stored_shards}
    if not dtypes:
        source.add_mismatch(f"{source}: no file holds any of {key}")
        return Tensor("float32", shape)
    if len(dtypes) > 1:
        source.add_mismatch(f"{source}: the parts of {key} differ in type")
        return Tensor("float32", shape)

    parts_by_box = _drop_replicas(key, stored_shards, source.overlaps)
    parts = list(_trim_overlaps(key, parts_by_box, source.overlaps))
    stored_size = sum(part.size for _, part in parts)
    if stored_size != prod(shape):
        source.add_mismatch(
            f"{source}: {key} has a gap: the files hold {stored_size} of its {prod(shape)} elements"
        )
    return assemble(dtypes.pop(), shape, parts)


def count_pieces_by_axis(corners: Collection[Shape]) -> list[int]:
    """Returns into how many pieces the boxes with these corners cut each axis of their tensor.

    The corners (0, 0) and (0, 8) give [1, 2].
    """
    return [len(set(starts)) for starts in zip(*corners)]


def _drop_replicas(
    key: str, stored_shards: Sequence[tuple[Shard, Tensor]], overlaps: list[Duplicate]
) -> dict[Box, Tensor]:
    """Returns the first tensor of each box that is not empty, and adds later ones to `overlaps`."""
    parts_by_box: dict[Box, Tensor] = {}
    for shard, tensor in stored_shards:
        for box, part in _split_into_boxes(shard, tensor):
            if not part.size:
                continue
            first_part = parts_by_box.setdefault(box, part)
            if first_part is not part:
                overlaps.append(Duplicate(key, first_part, part))
    return parts_by_box


def _split_into_boxes(shard: Shard, tensor: Tensor) -> Iterator[tuple[Box, Tensor]]:
    """Yields the boxes of the whole tensor that a shard fills, each with its part of the data.

    A shard with a `flat_range` holds only elements start:stop of its flattened box. That range may
    begin or end in the middle of a row, and then fills several boxes.
    """
    if shard.flat_range is None:
        yield (shard.corner, shard.extent), tensor
        return
    start = 0
    for corner_in_shard, extent in cover_flat_range(shard.extent, *shard.flat_range):
        stop = start + prod(extent)
        corner = tuple(map(add, shard.corner, corner_in_shard))
        yield (corner, extent), tensor.slice(0, start, stop).reshape(extent)
        start = stop


def _trim_overlaps(
    key: str, parts_by_box: Mapping[Box, Tensor], overlaps: list[Duplicate]
) -> Iterator[tuple[Shape, Tensor]]:
    """Yields parts that do not overlap, with their corners, and adds the rest to `overlaps`.

    It sweeps along the axis that is cut most, so that each box is compared with only a few others.
    """
    if len(parts_by_box) < 2:
        for (corner, _), part in parts_by_box.items():
            yield corner, part
        return

    def slice_part(box: Box, inner_box: Box) -> Tensor:
        """Returns the data that the part at `box` has for a box which lies inside it."""
        corner, _ = box
        inner_corner, inner_extent = inner_box
        corner_in_part = tuple(map(sub, inner_corner, corner))
        return parts_by_box[box].slice_box((corner_in_part, inner_extent))

    piece_counts = count_pieces_by_axis([corner for corner, _ in parts_by_box])
    axis = piece_counts.index(max(piece_counts))
    open_boxes: list[Box] = []  # These earlier boxes extend past the sweep's current position.
    for box in sorted(parts_by_box, key=lambda box: _get_start(box, axis)):
        start = _get_start(box, axis)
        open_boxes = [
            (corner, extent) for corner, extent in open_boxes if corner[axis] + extent[axis] > start
        ]
        remainders = [box]
        for earlier_box in open_boxes:
            if common_box := intersect_boxes(box, earlier_box):
                used_part = slice_part(earlier_box, common_box)
                overlaps.append(Duplicate(key, used_part, slice_part(box, common_box)))
                remainders = _cut_out(remainders, common_box)
        open_boxes.append(box)
        for corner, extent in remainders:
            yield corner, slice_part(box, (corner, extent))


def _get_start(box: Box, axis: int) -> int:
    corner, _ = box
    return corner[axis]


def _cut_out(boxes: list[Box], hole: Box) -> list[Box]:
    """Returns boxes that cover what these do, apart from the hole."""
    remainders: list[Box] = []
    for box in boxes:
        if common_box := intersect_boxes(box, hole):
            remainders += subtract_box(box, common_box)
        else:
            remainders.append(box)
    return remainders
