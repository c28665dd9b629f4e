"""This module reads and lays out safetensors files that an index holds together.

A set of such files shares a stem, such as `model`. The files, called shards, are named like
model-00001-of-00002.safetensors. The index, model.safetensors.index.json, has a `weight_map` from
each key to its file. A small model may have one model.safetensors instead, and no index.
To *lay out* a file is to describe its bytes without writing them.

Errors are collected in `source.problems`, so that they are all reported at once.
`source.top_names` lists the source's top-level files and folders, and `source.files` has the
files at any depth. `source.notes.add_loss` tells the user of data that the target will lack.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from math import prod
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any

from ...errors import list_some
from ...formats.json_file import lay_out_json_file, read_json
from ...formats.output import OutputFile
from ...formats.safetensors import Safetensors, lay_out_safetensors_file, read_safetensors
from ...model.tensor import Tensor, concatenate
from ...storage.locations import Location
from .source import Source

# A safetensors file has a format tag in its metadata, which says what it was saved for.
PYTORCH_TAG = "pt"
NUMPY_TAG = "np"
"""PaddleNLP saves through NumPy, so its files have this tag."""

_MOST_PADDING_PER_RANK = 4096
"""Sharding V2 pads a flat tensor by fewer elements than this for each rank, on any device."""


def format_index_name(stem: str) -> str:
    return f"{stem}.safetensors.index.json"


def has_shards(source: Source, stem: str) -> bool:
    """Returns whether the source has an index of this stem, or the one file that needs none."""
    return format_index_name(stem) in source.top_names or f"{stem}.safetensors" in source.top_names


def read_format_tag(source: Source, stem: str) -> str | None:
    """Returns the format tag of the first file of this stem, if it has one."""
    for name in source.top_names:
        if name.startswith(stem) and name.endswith(".safetensors"):
            file = source.preview(name, read_safetensors)
            return file.metadata.get("format") if file else None
    return None


def read_shards(source: Source, stem: str) -> dict[str, Tensor]:
    """Returns the tensors that the index lists, or those of the one file if there is no index."""
    if format_index_name(stem) not in source.files:
        file = source.read(f"{stem}.safetensors", read_safetensors, tensors=True)
        return file.tensors if file else {}

    index_path = source.locate(format_index_name(stem))
    weight_map = _read_weight_map(source, stem)
    shards = _read_listed_shards(source, weight_map, index_path)
    tensors = {}
    for key, name in weight_map.items():
        if name not in shards:
            continue  # The file is missing or bad, which has been reported.
        if key in shards[name]:
            tensors[key] = shards[name][key]
        else:
            source.add_mismatch(f"{index_path}: it lists {key} in {name}, which does not hold it")
    return tensors


def _read_weight_map(source: Source, stem: str) -> dict[str, str]:
    """Returns the index's file name for each key. The map is empty if the index is invalid."""
    index = source.read(format_index_name(stem), read_json)
    if index is None:
        return {}
    index_path = source.locate(format_index_name(stem))
    weight_map = index.get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(n, str) for n in weight_map.values()):
        source.problems.add(f"{index_path}: it has no weight_map from keys to file names")
        return {}
    lone_name = f"{stem}.safetensors"
    if lone_name in source.files and lone_name not in weight_map.values():
        source.problems.add(
            f"{index_path}: it does not name {lone_name}, which loaders prefer\nRemove one."
        )
    return weight_map


def _read_listed_shards(
    source: Source, weight_map: dict[str, str], index_path: Location
) -> dict[str, dict[str, Tensor]]:
    """Returns the tensors of each readable file that the index names, by the file's name."""
    shards = {}
    names_in_order = dict.fromkeys(weight_map.values())  # This keeps each name once.
    for name in names_in_order:
        file = _read_listed_file(source, name, index_path)
        if file is None:
            continue
        shards[name] = file.tensors
        if unlisted_keys := [key for key in file.tensors if key not in weight_map]:
            source.notes.add_loss(
                f"{name} holds {list_some(unlisted_keys)}, which its index does not list"
            )
    return shards


def _read_listed_file(source: Source, name: str, index_path: Location) -> Safetensors | None:
    """Reads a file that an index names, unless it is missing or lies outside the source."""
    for path in (PurePosixPath(name), PureWindowsPath(name)):
        if path.anchor or ".." in path.parts:
            source.problems.add(f"{index_path}: it names {name}, a path outside the folder")
            return None
    normal_name = PurePosixPath(name).as_posix()
    if normal_name not in source.files:
        source.problems.add(f"{index_path}: it names {name}, which is missing")
        return None
    return source.read(normal_name, read_safetensors, tensors=True)


def read_state_shards(
    source: Source, stem: str, weights: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Returns master weights or optimizer slots as `read_shards` does, but joins flat ranges.

    Under sharding V2, each rank's file may hold a flat range of a tensor under the tensor's key.
    The ranges are padded, and follow each other in the order of the files. A slot is one of the
    optimizer's tensors for a weight, such as an Adam moment.
    """
    tensors = read_shards(source, stem)
    whole_shapes = _find_flat_tensors(tensors, weights)
    if not whole_shapes:
        return tensors
    shards = _read_numbered_shards(source, stem)
    if len(shards) <= 1:
        return tensors

    for key, shape in whole_shapes.items():
        ranges = [shard[key] for shard in shards if key in shard]
        size = prod(shape)
        padding = sum(flat_range.size for flat_range in ranges) - size
        # Any other total size means that these are not the ranges of one tensor.
        if 0 <= padding < _MOST_PADDING_PER_RANK * len(shards):
            padded = concatenate(ranges, axis=0)
            tensors[key] = padded.resize(axis=0, length=size).reshape(shape)
    return tensors


def _find_flat_tensors(
    tensors: Mapping[str, Tensor], weights: Mapping[str, Tensor]
) -> dict[str, tuple[int, ...]]:
    """Returns the key of each tensor that looks like a flat range, with its weight's shape."""
    whole_shapes = {}
    for key, tensor in tensors.items():
        weight_key, _, _ = key.partition("/")  # A slot's key is <its weight's key>/<slot>.
        weight = weights.get(weight_key)
        # Adam's beta1_pow_acc and beta2_pow_acc are one number each, whatever the weight's shape.
        if weight is None or "pow_acc" in key:
            continue
        if len(tensor.shape) == 1 and tensor.shape != weight.shape:
            whole_shapes[key] = weight.shape
    return whole_shapes


def _read_numbered_shards(source: Source, stem: str) -> list[dict[str, Tensor]]:
    """Returns the tensors of every numbered file of a stem, in order, whatever the index says.

    Several files may hold ranges under one key, but the index names only the last of them. So a
    file whose keys all recur in later files is not in the index at all.
    """
    shard_name = re.compile(rf"{stem}-\d+-of-(?P<count>\d+)\.safetensors")
    stated_counts = {}
    for name in source.top_names:
        if match := shard_name.fullmatch(name):
            stated_counts[name] = int(match["count"])
    if any(count != len(stated_counts) for count in stated_counts.values()):
        source.problems.add(f"{source}: some of the {stem}-*.safetensors files are missing")

    shards = []
    for name in sorted(stated_counts):
        if file := source.read(name, read_safetensors, tensors=True):
            shards.append(file.tensors)
    return shards


def lay_out_shards(
    stem: str,
    tensors: Mapping[str, Tensor],
    format_tag: str,
    *,
    most_bytes: int | None = None,
    index_fields: Mapping[str, Any] = {},
) -> list[OutputFile]:
    """Returns numbered files that hold the tensors, and their index.

    Without `most_bytes` there is one file. `index_fields` are added to the index.
    """
    # PaddleNLP reads through NumPy, which has no bfloat16.
    bfloat16_name = "U16" if format_tag == NUMPY_TAG else "BF16"
    shards = _pack_shards(tensors, most_bytes)
    files = []
    weight_map = {}
    for number, shard in enumerate(shards, start=1):
        name = f"{stem}-{number:05d}-of-{len(shards):05d}.safetensors"
        files.append(lay_out_safetensors_file(name, shard, format_tag, bfloat16_name))
        for key in shard:
            weight_map[key] = name

    total_size = sum(tensor.nbytes for tensor in tensors.values())
    index = {"metadata": {"total_size": total_size}, "weight_map": weight_map, **index_fields}
    return [*files, lay_out_json_file(format_index_name(stem), index)]


def _pack_shards(tensors: Mapping[str, Tensor], most_bytes: int | None) -> list[dict[str, Tensor]]:
    """Groups the tensors into files, in order. A tensor over the limit gets a file to itself."""
    shards: list[dict[str, Tensor]] = [{}]
    filled_bytes = 0
    for key, tensor in tensors.items():
        would_overflow = most_bytes and filled_bytes + tensor.nbytes > most_bytes
        if would_overflow and shards[-1]:
            shards.append({})
            filled_bytes = 0
        shards[-1][key] = tensor
        filled_bytes += tensor.nbytes
    return shards
