"""This module reads and writes the .metadata file, which says where each shard of a tensor lies.

The file is the index of a flex checkpoint, Paddle's distributed checkpoint format. A *box* is a
rectangular part of a tensor, and its *replicas* are the copies that several ranks hold. To *lay
out* a file is to describe its bytes without writing them.

The file is a pickle of Paddle's dataclass `Metadata`, which has three dictionaries:

- `state_dict_metadata` has, for each key, a `LocalTensorMetadata` for each box of the tensor.
- `storage_metadata` maps a `LocalTensorIndex`, which names a box, to the file that holds it.
- `flat_mapping` has, for each key, the nested keys that it was joined from: `opt.w` may have
  come from `state["opt"]["w"]`.

Paddle 2.6, 3.0 and 3.3 each record more fields than the release before. All three are read, and
the form of 3.3 is written. Each replica of a box has entries of its own, so a large job's file
has hundreds of thousands, and the loops over them must stay lean.

The pickle is read without importing Paddle. An `Instance` stands in for each pickled dataclass,
and a `Scalar` for each NumPy scalar.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import lru_cache
from math import prod
from operator import add
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from ...errors import InputError, list_some
from ...formats.output import OutputFile
from ...formats.pickle_objects import Instance, Scalar, is_shape
from ...formats.pickle_reader import read_pickle
from ...formats.pickle_writer import (
    FilledTemplate,
    Pickled,
    PickleTemplate,
    dump_pickle,
    lay_out_pickle,
)
from ...model.boxes import Shape
from ...storage.locations import Location

_PADDLE_MODULE = "paddle.distributed.flex_checkpoint.dcp.metadata"

_INDEX_FIELDS = ("tensor_key", "global_offset", "local_shape", "is_flattened", "flattened_range")
"""These fields of a `LocalTensorIndex` are the same in all replicas of a shard."""

ElementRange = tuple[int, int]
"""An element range is a start and a stop among the elements of a box, in row-major order."""

_Fields = dict[str, Any]
"""These are the fields of one of Paddle's pickled dataclasses, by name."""

_ShardsByPosition = dict[tuple[str, Shape, ElementRange | None], dict[Shape, "Shard"]]
"""This table finds a shard by its key, corner and flat range, and then by its extent."""


class Shard(Struct, frozen=True, gc=False):
    """A shard is a box of a tensor, or a range of the elements in that box."""

    key: str
    corner: Shape
    """`corner` is the position of the box's first element in the whole tensor."""
    extent: Shape
    """`extent` is the shape of the box."""
    flat_range: ElementRange | None
    """`flat_range` is None when the shard is the whole box."""

    @property
    def stored_shape(self) -> Shape:
        """This is the shape of the shard in its data file, where a flat range has one axis."""
        if self.flat_range is None:
            return self.extent
        start, stop = self.flat_range
        return (stop - start,)


class GlobalTensor(Struct, frozen=True, gc=False):
    """A global tensor is the whole that the shards of one key make up."""

    dtype: str | None
    """`dtype` is None in the files of Paddle 2.6, which does not record it."""
    shape: Shape


class Metadata(NamedTuple):
    """This is what a .metadata file says, whichever release of Paddle has written it."""

    tensors: dict[str, GlobalTensor]
    shards_by_file: dict[str, list[Shard]]
    """A shard that has replicas may be listed under several files."""
    nested_keys: dict[str, tuple[str, ...]]
    """These are, for each key, the keys of the nested dictionaries that it was joined from."""
    skipped_keys: Collection[str] = ()
    """The file has these keys too, but they were passed over."""


ChooseSkipped = Callable[[Mapping[str, tuple[str, ...]]], Collection[str]]
"""Such a function is given the nested keys of each key, and returns the keys to pass over."""


def read_metadata(path: Location, choose_skipped: ChooseSkipped | None = None) -> Metadata:
    """Reads a .metadata file, and refuses one that is damaged or contradicts itself.

    The pickle may hold anything. The functions below raise exactly ValueError (no subclass) with
    a message for the user. Any other error means that the structure is not Paddle's.
    """
    pickled = read_pickle(path)
    try:
        return _parse_metadata(_get_fields(pickled, "Metadata"), choose_skipped)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        if type(error) is ValueError:
            raise InputError(f"{path}: {error}") from None
        raise InputError(f"{path}: it is no flex metadata, or is damaged") from None


def _parse_metadata(fields: _Fields, choose_skipped: ChooseSkipped | None) -> Metadata:
    flat_mapping = fields.get("flat_mapping") or {}
    nested_keys = {key: tuple(map(str, parts)) for key, parts in flat_mapping.items()}
    skipped_keys: Collection[str] = ()
    if choose_skipped:
        keys = fields["state_dict_metadata"]
        skipped_keys = choose_skipped({key: nested_keys.get(key) or (key,) for key in keys})
        fields = _drop_keys(fields, skipped_keys)

    tensors = {}
    described_shards: _ShardsByPosition = defaultdict(dict)
    box_parser = _BoxParser()
    for key, instances in fields["state_dict_metadata"].items():
        if not isinstance(key, str):
            raise TypeError
        boxes = [_get_fields(instance, "LocalTensorMetadata") for instance in instances]
        tensors[key], shards = box_parser.parse_boxes(key, boxes)
        for shard in shards:
            described_shards[key, shard.corner, shard.flat_range][shard.extent] = shard

    shards_by_file = _group_shards_by_file(fields["storage_metadata"], described_shards)
    return Metadata(tensors, shards_by_file, nested_keys, skipped_keys)


def _drop_keys(fields: _Fields, keys: Collection[str]) -> _Fields:
    """Returns the fields of a `Metadata` without the boxes of these keys."""
    boxes = {key: value for key, value in fields["state_dict_metadata"].items() if key not in keys}
    file_names = {}
    for instance, file_name in fields["storage_metadata"].items():
        if _get_fields(instance, "LocalTensorIndex")["tensor_key"] not in keys:
            file_names[instance] = file_name
    return fields | {"state_dict_metadata": boxes, "storage_metadata": file_names}


class _BoxParser:
    """A box parser checks each way of cutting a tensor once, since like layers are cut alike."""

    def __init__(self) -> None:
        self._results: dict[object, tuple[GlobalTensor, list[Shard]]] = {}

    def parse_boxes(self, key: str, boxes: list[_Fields]) -> tuple[GlobalTensor, list[Shard]]:
        """Returns the whole tensor that the boxes of a key describe, and its shards."""
        all_fields = tuple([(*box.keys(), *box.values()) for box in boxes])
        try:
            tensor, shards = self._results[all_fields]
        except KeyError:
            self._results[all_fields] = _parse_boxes(key, boxes)
            return self._results[all_fields]
        except TypeError:  # A shape that was saved as a list cannot be hashed.
            return _parse_boxes(key, boxes)
        return tensor, [replace(shard, key=key) for shard in shards]


def _parse_boxes(key: str, boxes: list[_Fields]) -> tuple[GlobalTensor, list[Shard]]:
    # Replicas repeat a shard. The dictionary drops the repeats and keeps the order.
    shards = list(dict.fromkeys(_parse_shard(key, box) for box in boxes))
    return _describe_global_tensor(key, boxes, shards), shards


def _get_fields(instance: Any, class_name: str) -> _Fields:
    """Returns the fields of a pickled dataclass, which must be of the named class."""
    if not isinstance(instance, Instance) or instance.name != class_name:
        raise TypeError
    fields: _Fields = instance.state
    return fields


def _parse_numbers(items: Any) -> Shape:
    """Returns a pickled shape, corner or range as integers. Some may be NumPy scalars."""
    numbers = []
    for item in items:
        if type(item) is Scalar:
            item = item.value
        numbers.append(item)
    shape = tuple(numbers)
    if not is_shape(shape):
        raise TypeError
    return shape


def _parse_flat_range(fields: _Fields) -> ElementRange | None:
    if not fields.get("is_flattened"):
        return None
    start, stop = _parse_numbers(fields["flattened_range"])
    return start, stop


def _parse_shard(key: str, box: _Fields) -> Shard:
    """Returns the shard that a `LocalTensorMetadata` describes."""
    extent = _parse_numbers(box["local_shape"])
    flat_range = _parse_flat_range(box)
    # A scalar has no axes, but Paddle may record its offset as (0,).
    corner = _parse_numbers(box["global_offset"]) if extent else ()
    is_valid = len(corner) == len(extent)
    if is_valid and flat_range:
        start, stop = flat_range
        is_valid = start <= stop <= prod(extent)
    if not is_valid:
        raise ValueError(f"a box of {key} is damaged")
    return Shard(key, corner, extent, flat_range)


def _describe_global_tensor(key: str, boxes: list[_Fields], shards: list[Shard]) -> GlobalTensor:
    """Returns the dtype and the whole shape of a key, on which all of its boxes must agree."""
    if not boxes:
        raise ValueError(f"it has no box of {key}")
    dtypes = {str(box["dtype"]) for box in boxes if box.get("dtype")}
    recorded_shapes = [box.get("global_shape") for box in boxes]
    shapes = {_parse_numbers(shape) for shape in recorded_shapes if shape is not None}
    if len(dtypes) > 1 or len(shapes) > 1:
        claims = list_some([*sorted(dtypes), *sorted(shapes)])
        raise ValueError(f"the ranks disagree on {key}: {claims}")
    dtype = next(iter(dtypes), None)
    recorded_shape = next(iter(shapes), None)
    return GlobalTensor(dtype, _find_global_shape(key, shards, recorded_shape))


def _find_global_shape(key: str, shards: list[Shard], recorded_shape: Shape | None) -> Shape:
    """Returns the shape of the whole tensor, and refuses a box that lies outside it.

    Paddle 2.6 and 3.0 record no such shape, so there the tensor ends where its boxes do.
    """
    box_ends = [tuple(map(add, shard.corner, shard.extent)) for shard in shards]
    shape = recorded_shape
    if shape is None:
        shape = tuple(max(ends_on_axis) for ends_on_axis in zip(*box_ends))
    for box_end in box_ends:
        is_outside = any(end > length for end, length in zip(box_end, shape))
        if is_outside or len(box_end) != len(shape):
            raise ValueError(f"a box of {key} ends at {list(box_end)}, outside {list(shape)}")
    return shape


def _group_shards_by_file(
    storage_metadata: dict[Any, Any], described_shards: _ShardsByPosition
) -> dict[str, list[Shard]]:
    """Returns the shards that `storage_metadata` puts into each file."""
    # Every replica repeats the fields of its shard, which are worth parsing only once.
    cached_shards: dict[tuple[Any, ...], Shard] = {}
    shards_by_file = defaultdict(list)
    for instance, file_name in storage_metadata.items():
        index = _get_fields(instance, "LocalTensorIndex")
        cache_key = tuple(map(index.get, _INDEX_FIELDS))
        try:
            shard = cached_shards[cache_key]
        except KeyError:
            shard = _find_indexed_shard(index, described_shards)
            cached_shards[cache_key] = shard
        except TypeError:  # A shape that was saved as a list cannot be hashed.
            shard = _find_indexed_shard(index, described_shards)
        shards_by_file[str(file_name)].append(shard)
    return shards_by_file


def _find_indexed_shard(index: _Fields, described_shards: _ShardsByPosition) -> Shard:
    """Returns the shard that a `LocalTensorIndex` names."""
    key = index["tensor_key"]
    corner = _parse_numbers(index["global_offset"])
    shards_by_extent = described_shards.get((key, corner, _parse_flat_range(index)))
    if not shards_by_extent:  # A scalar is listed without a corner, whatever its offset.
        shards_by_extent = described_shards.get((key, (), None), {})

    if index.get("local_shape") is None:
        # Before Paddle 3.3 an index has only the corner. An empty box may have the same corner
        # as the box that holds the data, so we take the largest.
        extent = max(shards_by_extent, key=prod, default=())
    else:
        extent = _parse_numbers(index["local_shape"])
    if extent not in shards_by_extent:
        raise ValueError(f"it stores a box of {key} at {corner} that it does not describe")
    return shards_by_extent[extent]


def lay_out_metadata_file(
    path: str,
    tensors: Mapping[str, GlobalTensor],
    shards_with_files: Iterable[tuple[Shard, str]],
    nested_keys: Mapping[str, tuple[str, ...]],
) -> OutputFile:
    """Returns a .metadata file as Paddle 3.3 writes it. Each shard comes with its file's name."""
    state_dict_metadata: dict[str, list[Pickled]] = {key: [] for key in tensors}
    storage_metadata = {}
    for shard, file_name in shards_with_files:
        tensor = tensors[shard.key]
        box, index_template = _pickle_records(shard.corner, shard.extent, shard.flat_range, tensor)
        state_dict_metadata[shard.key].append(box)
        storage_metadata[FilledTemplate(index_template, shard.key)] = file_name
    fields = {
        "state_dict_metadata": state_dict_metadata,
        "storage_metadata": storage_metadata,
        "flat_mapping": nested_keys,
    }
    return OutputFile(path, lay_out_pickle(Instance(_PADDLE_MODULE, "Metadata", fields)))


@lru_cache(maxsize=4096)
def _pickle_records(
    corner: Shape, extent: Shape, flat_range: ElementRange | None, tensor: GlobalTensor
) -> tuple[Pickled, PickleTemplate]:
    """Returns a shard's `LocalTensorMetadata`, and its `LocalTensorIndex` with a hole for the key.

    They are cached, since the shards of like layers differ only in their keys.
    """
    position = {
        "global_offset": corner,
        "local_shape": extent,
        "is_flattened": flat_range is not None,
        "flattened_range": flat_range,
    }
    box_fields = position | {"dtype": tensor.dtype, "global_shape": tensor.shape}
    box = Instance(_PADDLE_MODULE, "LocalTensorMetadata", box_fields)
    index_fields = position | {"tensor_key": PickleTemplate.HOLE, "replica_id": None}
    index = Instance(_PADDLE_MODULE, "LocalTensorIndex", index_fields)
    return Pickled(dump_pickle(box)), PickleTemplate(index)
