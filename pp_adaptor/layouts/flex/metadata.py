"""The .metadata file: which box of which tensor lies in which file."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import InputError
from ...formats.output import OutputFile
from ...formats.pickle_objects import Instance, Scalar, is_shape
from ...formats.pickle_reader import read_pickle
from ...formats.pickle_writer import lay_out
from ...model.boxes import Shape

_MODULE = "paddle.distributed.flex_checkpoint.dcp.metadata"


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
    """Paddle 2.6 records neither of these, and 3.0 only the dtype."""

    dtype: str | None
    shape: Shape | None


class Metadata(NamedTuple):
    tensors: dict[str, Whole]
    shards: list[tuple[Shard, str]]
    """Each with the name of its file. Replicas repeat a shard."""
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
    described: dict[tuple[str, Shape, tuple[int, int] | None], dict[Shape, Shard]] = {}
    for key, boxes in saved["state_dict_metadata"].items():
        for box in (_fields(box, "LocalTensorMetadata") for box in boxes):
            extent, flat_range, size = (
                _numbers(box["local_shape"]),
                _flat_range(box),
                box.get("global_shape"),
            )
            shard = Shard(
                str.__str__(key), _numbers(box["global_offset"])[: len(extent)], extent, flat_range
            )
            whole = Whole(
                box.get("dtype") and str(box["dtype"]), None if size is None else _numbers(size)
            )
            if tensors.setdefault(key, whole) != whole:
                raise ValueError(f"the ranks disagree on {key}: {tensors[key]} and {whole}")
            if len(shard.corner) != len(extent) or (
                flat_range and not flat_range[0] <= flat_range[1] <= prod(extent)
            ):
                raise ValueError(f"a box of {key} is damaged")
            described.setdefault((key, shard.corner, flat_range), {})[extent] = shard
    shards = []
    for index, name in saved["storage_metadata"].items():
        fields = _fields(index, "LocalTensorIndex")
        key, corner, given = (
            fields["tensor_key"],
            _numbers(fields["global_offset"]),
            fields.get("local_shape"),
        )
        boxes = described.get((key, corner, _flat_range(fields))) or described.get(
            (key, (), None), {}
        )
        found = next(iter(boxes.values()), None) if given is None else boxes.get(_numbers(given))
        if found is None:
            raise ValueError(f"it stores a box of {key} at {corner} that it does not describe")
        shards.append((found, str(name)))
    nesting = {
        key: tuple(map(str, path)) for key, path in (saved.get("flat_mapping") or {}).items()
    }
    return Metadata(tensors, shards, nesting)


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
