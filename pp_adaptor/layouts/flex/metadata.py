"""The .metadata file: which box of which tensor lies in which file."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from math import prod
from operator import add, gt
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import InputError, some
from ...formats.output import OutputFile
from ...formats.pickle_objects import Instance, Scalar, is_shape
from ...formats.pickle_reader import read_pickle
from ...formats.pickle_writer import lay_out
from ...model.boxes import Shape

_MODULE = "paddle.distributed.flex_checkpoint.dcp.metadata"

_INDEX_FIELDS = ("tensor_key", "global_offset", "local_shape", "is_flattened", "flattened_range")
_Place = tuple[str, Shape, tuple[int, int] | None]
"""A key, a corner and a flat range."""


class Shard(NamedTuple):
    """A box of a tensor, or a row-major range within that box."""

    key: str
    corner: Shape
    extent: Shape
    flat_range: tuple[int, int] | None

    @property
    def stored_shape(self) -> Shape:
        return (self.flat_range[1] - self.flat_range[0],) if self.flat_range else self.extent


class Whole(NamedTuple):
    dtype: str | None
    """Paddle 2.6 does not record it."""
    shape: Shape


class Metadata(NamedTuple):
    tensors: dict[str, Whole]
    shards: dict[str, list[Shard]]
    """By the name of their file. Replicas repeat a shard."""
    nesting: dict[str, tuple[str, ...]]


def read_metadata(path: Path) -> Metadata:
    saved = read_pickle(path)
    try:
        return _parsed(_fields(saved, "Metadata"))
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        cause = error if type(error) is ValueError else "it is no flex metadata, or is damaged"
        raise InputError(f"{path}: {cause}") from None


def _fields(instance: Any, name: str) -> dict[str, Any]:
    if not isinstance(instance, Instance) or instance.name != name:
        raise TypeError
    state: dict[str, Any] = instance.state
    return state


def _numbers(items: Any) -> Shape:
    numbers = tuple([item.value if type(item) is Scalar else item for item in items])
    if not is_shape(numbers):
        raise TypeError
    return numbers


def _flat_range(fields: dict[str, Any]) -> tuple[int, int] | None:
    if not fields.get("is_flattened"):
        return None
    start, stop = _numbers(fields["flattened_range"])
    return start, stop


def _parsed(saved: dict[str, Any]) -> Metadata:
    tensors: dict[str, Whole] = {}
    described: dict[_Place, dict[Shape, Shard]] = defaultdict(dict)
    for key, listed in saved["state_dict_metadata"].items():
        if not isinstance(key, str):
            raise TypeError
        boxes = [_fields(box, "LocalTensorMetadata") for box in listed]
        distinct = list(dict.fromkeys(_shard(key, box) for box in boxes))
        tensors[key] = _whole(key, boxes, distinct)
        for shard in distinct:
            described[key, shard.corner, shard.flat_range][shard.extent] = shard
    shards = _by_file(saved["storage_metadata"], described)
    paths = saved.get("flat_mapping") or {}
    return Metadata(tensors, shards, {key: tuple(map(str, path)) for key, path in paths.items()})


def _by_file(
    storage: dict[Any, Any], described: Mapping[_Place, dict[Shape, Shard]]
) -> dict[str, list[Shard]]:
    known: dict[tuple[Any, ...], Shard] = {}  # Every replica repeats its shard's entry.
    shards = defaultdict(list)
    for instance, name in storage.items():
        index = _fields(instance, "LocalTensorIndex")
        entry = tuple(map(index.get, _INDEX_FIELDS))
        try:
            shard = known[entry]
        except KeyError:
            shard = known[entry] = _indexed(index, described)
        except TypeError:  # It has a list for a shape.
            shard = _indexed(index, described)
        shards[str(name)].append(shard)
    return shards


def _shard(key: str, box: dict[str, Any]) -> Shard:
    extent, flat_range = _numbers(box["local_shape"]), _flat_range(box)
    corner = _numbers(box["global_offset"]) if extent else ()  # a scalar's may be (0,)
    start, stop = flat_range or (0, 0)
    if len(corner) != len(extent) or not start <= stop <= prod(extent):
        raise ValueError(f"a box of {key} is damaged")
    return Shard(key, corner, extent, flat_range)


def _whole(key: str, boxes: list[dict[str, Any]], shards: list[Shard]) -> Whole:
    """Paddle 2.6 and 3.0 record no global shape, so there it is where the boxes end."""
    if not boxes:
        raise ValueError(f"it has no box of {key}")
    dtypes = {str(box["dtype"]) for box in boxes if box.get("dtype")}
    shapes = {_numbers(box["global_shape"]) for box in boxes if box.get("global_shape") is not None}
    if len(dtypes) > 1 or len(shapes) > 1:
        raise ValueError(f"the ranks disagree on {key}: {some([*sorted(dtypes), *sorted(shapes)])}")
    ends = [tuple(map(add, shard.corner, shard.extent)) for shard in shards]
    shape = shapes.pop() if shapes else tuple(map(max, zip(*ends)))
    for end in ends:
        if len(end) != len(shape) or any(map(gt, end, shape)):
            raise ValueError(f"a box of {key} ends at {list(end)}, outside {list(shape)}")
    return Whole(min(dtypes, default=None), shape)


def _indexed(index: dict[str, Any], described: Mapping[_Place, dict[Shape, Shard]]) -> Shard:
    """The shard that an entry of storage_metadata means. Before 3.3 it gives only the corner."""
    key, corner = index["tensor_key"], _numbers(index["global_offset"])
    there = described.get((key, corner, _flat_range(index))) or described.get((key, (), None), {})
    extent = index.get("local_shape")
    # An empty box may share its corner with the one that holds the data.
    shard = there.get(max(there, key=prod, default=()) if extent is None else _numbers(extent))
    if shard is None:
        raise ValueError(f"it stores a box of {key} at {corner} that it does not describe")
    return shard


def metadata_file(
    path: str,
    tensors: Mapping[str, Whole],
    shards: Iterable[tuple[Shard, str]],
    nesting: Mapping[str, tuple[str, ...]],
) -> OutputFile:
    """As Paddle 3.3 writes it."""
    boxes: dict[str, list[Instance]] = {key: [] for key in tensors}
    storage = {}
    for shard, name in shards:
        whole = tensors[shard.key]
        place = {
            "global_offset": shard.corner,
            "local_shape": shard.extent,
            "is_flattened": shard.flat_range is not None,
            "flattened_range": shard.flat_range,
        }
        box = place | {"dtype": whole.dtype, "global_shape": whole.shape}
        boxes[shard.key].append(Instance(_MODULE, "LocalTensorMetadata", box))
        index = place | {"tensor_key": shard.key, "replica_id": None}
        storage[Instance(_MODULE, "LocalTensorIndex", index)] = name
    fields = {"state_dict_metadata": boxes, "storage_metadata": storage, "flat_mapping": nesting}
    return OutputFile(path, lay_out(Instance(_MODULE, "Metadata", fields)))
