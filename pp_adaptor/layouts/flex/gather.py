"""Makes whole tensors of one flex folder's boxes, and accounts for every element."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from operator import add, sub
from pathlib import Path

from ...errors import InputError, some
from ...formats.paddle_file import Named, read_tensors
from ...formats.safetensors import read_safetensors
from ...model import boxes
from ...model.boxes import Box, Shape
from ...model.checkpoint import Twin
from ...model.dtypes import DTYPES, ITEM_SIZE
from ...model.tensor import Tensor, assemble
from ...rules.names import is_temporary
from ..optimizer_file import refuse_fused_buffers
from ..source import Source
from .metadata import Metadata, Shard, Whole, read_metadata

METADATA_NAME = re.compile(r"\d+\.metadata")
_DATA_NAME = re.compile(r"(\d{1,6})_\d+\.(distcp|safetensors)", re.ASCII)
_STALE = "The metadata may be left from an earlier save into the same folder."


@dataclass(frozen=True)
class Gathered:
    tensor: Tensor
    name: str
    nesting: tuple[str, ...]
    shards: list[Shard]
    ranks: frozenset[int]


def _read_data(path: Path) -> dict[str, Named]:
    if path.suffix == ".safetensors":
        return {key: Named("", tensor) for key, tensor in read_safetensors(path).tensors.items()}
    return read_tensors(path)


def gather_folder(source: Source, folder: str) -> tuple[dict[str, Gathered], int]:
    """Its tensors, and how many ranks saved them."""
    names = [name.removeprefix(folder) for name in source.files if name.startswith(folder)]
    metadata = _metadata(source, folder, [name for name in names if METADATA_NAME.fullmatch(name)])
    refuse_fused_buffers(source.where(folder), metadata.tensors)
    ranks = {name: int(parsed[1]) for name in names if (parsed := _DATA_NAME.fullmatch(name))}
    listed: dict[str, list[Shard]] = {name: [] for name in sorted(ranks, key=ranks.__getitem__)}
    for shard, name in metadata.shards:
        other = name.removesuffix(".distcp") + ".safetensors"
        listed.setdefault(other if name not in ranks and other in ranks else name, []).append(shard)
    found: dict[str, list[tuple[Shard, Named, int]]] = defaultdict(list)
    for name, shards in listed.items():
        if name not in ranks:
            keys = some(shard.key for shard in shards)
            source.problems.add(
                f"{source.where(folder)}: {name} is missing, and with it parts of {keys}"
            )
        elif (data := source.read(folder + name, _read_data, tensors=True)) is not None:
            for shard, named in _checked(
                data, shards, metadata, source, source.where(folder + name)
            ):
                found[shard.key].append((shard, named, ranks[name]))
    source.problems.raise_any()
    gathered = {}
    for key, whole in metadata.tensors.items():
        held = found[key]
        tensor = _whole(key, whole, [(shard, named.tensor) for shard, named, _ in held], source)
        name = min((named.name for _, named, _ in held), key=is_temporary, default="")
        shards = list(dict.fromkeys(shard for shard, _, _ in held))
        path = metadata.nesting.get(key, ())
        nesting = path if ".".join(path) == key else (key,)
        gathered[key] = Gathered(tensor, name, nesting, shards, frozenset(r for *_, r in held))
    source.problems.raise_any()
    return gathered, max(ranks.values(), default=0) + 1


def _metadata(source: Source, folder: str, names: list[str]) -> Metadata:
    if len(names) != 1:
        found = f"{some(names)} are from different saves" if names else "there is no .metadata file"
        raise InputError(f"{source.where(folder)}: {found}\nKeep one save in a folder.")
    metadata = source.read(folder + names[0], read_metadata)
    source.problems.raise_any()
    return metadata or Metadata({}, [], {})


def _checked(
    data: dict[str, Named], shards: list[Shard], metadata: Metadata, source: Source, path: Path
) -> Iterator[tuple[Shard, Named]]:
    if unknown := [key for key in data if key not in metadata.tensors]:
        source.mismatch(f"{path}: it holds {some(unknown)}, which the metadata lacks\n{_STALE}")
    for shard in shards:
        named, dtype = data.get(shard.key), metadata.tensors[shard.key].dtype
        if named is None:
            source.mismatch(
                f"{path}: it lacks {shard.key}, which the metadata puts there\n{_STALE}"
            )
            continue
        tensor = named.tensor
        if dtype in DTYPES and DTYPES[dtype].pickled == DTYPES[tensor.dtype].pickled:
            tensor = tensor if dtype == tensor.dtype else tensor.reinterpret(dtype)
        if tensor.shape != shard.stored_shape or (dtype in ITEM_SIZE and dtype != tensor.dtype):
            source.mismatch(
                f"{path}: {shard.key} is {tensor}, "
                f"but the metadata says {dtype or ''}{list(shard.stored_shape)}\n{_STALE}"
            )
        else:
            yield shard, named if tensor is named.tensor else Named(named.name, tensor)


def _placed(shard: Shard, stored: Tensor) -> Iterator[tuple[Box, Tensor]]:
    if shard.flat_range is None:
        yield (shard.corner, shard.extent), stored
        return
    done = 0
    for corner, extent in boxes.flat_boxes(shard.extent, *shard.flat_range):
        part = stored.slice(0, done, done := done + prod(extent)).reshape(extent)
        yield (tuple(map(add, shard.corner, corner)), extent), part


def _within(tensor: Tensor, at: Shape, box: Box) -> Tensor:
    return tensor.box((tuple(map(sub, box[0], at)), box[1]))


def _whole(key: str, whole: Whole, stored: list[tuple[Shard, Tensor]], source: Source) -> Tensor:
    kinds = {(len(shard.extent), tensor.dtype) for shard, tensor in stored}
    if len(kinds) != 1:
        source.mismatch(
            f"{source}: {'its parts differ in type' if kinds else 'no file holds any'}: {key}"
        )
        return Tensor("float32", ())
    distinct: dict[Box, Tensor] = {}
    for box, part in (placed for pair in stored for placed in _placed(*pair)):
        if part.size and (first := distinct.setdefault(box, part)) is not part:
            source.overlaps.append(Twin(key, first, part))
    ends = tuple(map(max, zip(*(map(add, s.corner, s.extent) for s, _ in stored))))
    shape = ends if whole.shape is None else whole.shape
    parts = list(_without_overlaps(key, distinct, source))
    if len(ends) != len(shape) or any(end > length for end, length in zip(ends, shape)):
        source.mismatch(f"{source}: a box of {key} ends at {list(ends)}, outside {list(shape)}")
    elif (held := sum(part.size for _, part in parts)) != prod(shape):
        source.mismatch(
            f"{source}: {key} has a gap: the files hold {held} of its {prod(shape)} elements"
        )
    return assemble(stored[0][1].dtype, shape, parts)


def _without_overlaps(
    key: str, parts: dict[Box, Tensor], source: Source
) -> Iterator[tuple[Shape, Tensor]]:
    """Sweeps along the first axis, so that many row ranges cost no more than a few each."""
    near: list[tuple[Box, Tensor]] = []
    for box, tensor in sorted(parts.items(), key=lambda part: part[0]):
        near = [(b, t) for b, t in near if b[0][0] + b[1][0] > box[0][0]]
        left = [box]
        for earlier, theirs in near:
            if common := boxes.overlap(box, earlier):
                twin = Twin(
                    key, _within(theirs, earlier[0], common), _within(tensor, box[0], common)
                )
                source.overlaps.append(twin)
                left = [rest for part in left for rest in _minus(part, common)]
        near.append((box, tensor))
        yield from ((part[0], _within(tensor, box[0], part)) for part in left)


def _minus(box: Box, other: Box) -> Iterator[Box]:
    common = boxes.overlap(box, other)
    return boxes.without(box, common) if common else iter([box])
