"""Safetensors files that an index names."""

from __future__ import annotations

import re
from collections.abc import Mapping
from math import prod
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from ...errors import some
from ...formats.json_file import json_file, read_json
from ...formats.output import OutputFile
from ...formats.safetensors import Safetensors, read_safetensors, safetensors_file
from ...model.tensor import Tensor, concatenate
from .source import Source

_MOST_PADDING = 4096
"""For each rank, in elements. It is the alignment of the devices that align most widely."""


def index_name(stem: str) -> str:
    return f"{stem}.safetensors.index.json"


def has_shards(source: Source, stem: str) -> bool:
    return index_name(stem) in source.top_names or f"{stem}.safetensors" in source.top_names


def framework(source: Source, stem: str) -> str | None:
    """What the first file says it was saved by: pt for PyTorch, np for PaddleNLP."""
    names = (n for n in source.top_names if n.startswith(stem) and n.endswith(".safetensors"))
    first = source.read_if_present(next(names, ""), read_safetensors)
    return first.metadata.get("format") if first else None


def read_shards(source: Source, stem: str) -> dict[str, Tensor]:
    """The tensors that the index lists, or those of the one file where there is no index."""
    if index_name(stem) not in source.files:
        file = source.read(f"{stem}.safetensors", read_safetensors, tensors=True)
        return file.tensors if file else {}
    weight_map, place = _weight_map(source, stem), source.locate(index_name(stem))
    files = {}
    for name in dict.fromkeys(weight_map.values()):
        if file := _read_listed(source, name, place):
            files[name] = file.tensors
            if unlisted := [key for key in file.tensors if key not in weight_map]:
                source.notes.add_loss(
                    f"{name} holds {some(unlisted)}, which its index does not list"
                )
    for key, name in weight_map.items():
        if name in files and key not in files[name]:
            source.add_mismatch(f"{place}: it lists {key} in {name}, which does not hold it")
    return {key: files[name][key] for key, name in weight_map.items() if key in files.get(name, ())}


def read_ranges(source: Source, stem: str, like: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """As read_shards, where sharding V2 may have saved each rank's flat range of a tensor.

    The ranges are padded, and follow each other in the order of the files. `like` has the weights.
    """
    tensors = read_shards(source, stem)
    shapes = {key: like[k].shape for key in tensors if (k := key.partition("/")[0]) in like}
    flat = [
        key
        for key, shape in shapes.items()
        if len(tensors[key].shape) == 1 and tensors[key].shape != shape and "pow_acc" not in key
    ]
    files = _numbered_files(source, stem) if flat else []
    for key in flat if len(files) > 1 else ():
        parts, size = [file[key] for file in files if key in file], prod(shapes[key])
        if size <= sum(part.size for part in parts) < size + _MOST_PADDING * len(files):
            tensors[key] = concatenate(parts, 0).resize(0, size).reshape(shapes[key])
    return tensors


def _numbered_files(source: Source, stem: str) -> list[dict[str, Tensor]]:
    """The index leaves out a file whose keys are all in later ones too."""
    pattern = re.compile(rf"{stem}-\d+-of-(\d+)\.safetensors")
    names = {name: int(found[1]) for name in source.top_names if (found := pattern.fullmatch(name))}
    if set(names.values()) - {len(names)}:
        source.problems.add(f"{source}: some of the {stem}-*.safetensors files are missing")
    files = (source.read(name, read_safetensors, tensors=True) for name in sorted(names))
    return [file.tensors for file in files if file]


def _weight_map(source: Source, stem: str) -> dict[str, str]:
    index, place = source.read(index_name(stem), read_json), source.locate(index_name(stem))
    if index is None:
        return {}
    weight_map = index.get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(n, str) for n in weight_map.values()):
        source.problems.add(f"{place}: it has no weight_map from keys to file names")
        return {}
    if (lone := f"{stem}.safetensors") in source.files and lone not in weight_map.values():
        source.problems.add(f"{place}: it does not name {lone}, which loaders prefer\nRemove one.")
    return weight_map


def _read_listed(source: Source, name: str, index: Path) -> Safetensors | None:
    paths = PurePosixPath(name), PureWindowsPath(name)
    if any(path.anchor or ".." in path.parts for path in paths):
        source.problems.add(f"{index}: it names {name}, a path outside the folder")
    elif paths[0].as_posix() not in source.files:
        source.problems.add(f"{index}: it names {name}, which is missing")
    else:
        return source.read(paths[0].as_posix(), read_safetensors, tensors=True)
    return None


def shard_files(
    stem: str,
    tensors: Mapping[str, Tensor],
    most_bytes: int | None,
    framework: str,
    index_fields: Mapping[str, Any] = {},
) -> list[OutputFile]:
    """The files and their index. A tensor over the limit gets a file to itself."""
    shards: list[dict[str, Tensor]] = [{}]
    filled = 0
    for key, tensor in tensors.items():
        if most_bytes and shards[-1] and filled + tensor.nbytes > most_bytes:
            shards.append({})
            filled = 0
        shards[-1][key] = tensor
        filled += tensor.nbytes
    names = [f"{stem}-{n + 1:05d}-of-{len(shards):05d}.safetensors" for n in range(len(shards))]
    index = {
        "metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values())},
        "weight_map": {key: name for name, shard in zip(names, shards) for key in shard},
        **index_fields,
    }
    # PaddleNLP reads through NumPy, which has no bfloat16.
    tag = "U16" if framework == "np" else "BF16"
    files = [safetensors_file(name, shard, framework, tag) for name, shard in zip(names, shards)]
    return [*files, json_file(index_name(stem), index)]
