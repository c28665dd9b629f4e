"""Makes whole tensors of one flex folder's files, which must agree with its metadata."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from ...conventions.names import is_temporary
from ...errors import InputError, some
from ...formats.any_file import read_weights
from ...formats.paddle_file import Named
from ...model.dtypes import DTYPES
from ...model.model import Duplicate
from ...model.tensor import Tensor
from ..common.optimizer_file import refuse_fused_buffers
from ..common.source import Source
from .equal_files import EqualFiles, digest_if_small
from .metadata import Metadata, Shard, read_metadata
from .tiling import tiled

METADATA_NAME = re.compile(r"\d+\.metadata")
_DATA_NAME = re.compile(r"(\d{1,6})_\d+\.(distcp|safetensors)", re.ASCII)
_STALE = "The metadata may be left from an earlier save into the same folder."


class Gathered(NamedTuple):
    tensor: Tensor
    name: str
    nesting: tuple[str, ...]
    shards: list[Shard]
    ranks: frozenset[int]

    @property
    def group(self) -> str:
        """The dictionary that it was nested in."""
        return ".".join(self.nesting[:-1])


class _Stored(NamedTuple):
    shard: Shard
    tensor: Tensor
    name: str
    rank: int


def gather_folder(source: Source, folder: str) -> tuple[dict[str, Gathered], int]:
    """Its tensors, and how many ranks saved them."""
    names = [name.removeprefix(folder) for name in source.files if name.startswith(folder)]
    metadata = _metadata(source, folder, [name for name in names if METADATA_NAME.fullmatch(name)])
    refuse_fused_buffers(source.locate(folder), metadata.tensors)
    ranks = {name: int(found[1]) for name in names if (found := _DATA_NAME.fullmatch(name))}
    files = _DataFiles(source, metadata)
    for name, shards in _shards_by_file(metadata, ranks).items():
        if name in ranks:
            files.read(folder + name, shards, ranks[name])
        else:
            keys = some(shard.key for shard in shards)
            source.problems.add(f"{source.locate(folder)}: {name} is missing, and with it {keys}")
    source.problems.raise_any()
    gathered = {key: files.gathered(key) for key in metadata.tensors}
    source.problems.raise_any()
    return gathered, max(ranks.values(), default=0) + 1


def _metadata(source: Source, folder: str, names: list[str]) -> Metadata:
    if len(names) != 1:
        found = f"{some(names)} are from different saves" if names else "there is no .metadata file"
        raise InputError(f"{source.locate(folder)}: {found}\nKeep one save in a folder.")
    metadata = source.read(folder + names[0], read_metadata)
    source.problems.raise_any()
    return metadata or Metadata({}, {}, {})


def _shards_by_file(metadata: Metadata, ranks: Mapping[str, int]) -> dict[str, list[Shard]]:
    """In the order of the ranks. The metadata says .distcp even of safetensors files."""
    listed: dict[str, list[Shard]] = {name: [] for name in sorted(ranks, key=ranks.__getitem__)}
    for name, shards in metadata.shards.items():
        if name not in ranks and (other := name.replace(".distcp", ".safetensors")) in ranks:
            name = other
        listed.setdefault(name, []).extend(shards)
    return listed


class _DataFiles:
    def __init__(self, source: Source, metadata: Metadata) -> None:
        self.source, self.metadata = source, metadata
        self.stored: dict[str, list[_Stored]] = defaultdict(list)
        self.unlisted: dict[str, list[tuple[Path, Tensor]]] = defaultdict(list)
        self.replicas = EqualFiles()

    def read(self, name: str, shards: list[Shard], rank: int) -> None:
        digest = self.source.read(name, digest_if_small, tensors=True)
        if digest and self.replicas.add(digest, shards, rank):
            return
        data, path = self.source.read(name, read_weights, tensors=True), self.source.locate(name)
        if data is None:
            return
        if unknown := [key for key in data if key not in self.metadata.tensors]:
            self._stale(path, f"it holds {some(unknown)}, which the metadata lacks")
            return
        for shard in shards:
            if shard.key in data:
                self._take(path, shard, data[shard.key], rank)
            else:
                self._stale(path, f"it lacks {shard.key}, which the metadata puts there")
        listed = {shard.key for shard in shards}
        for key in (key for key in data if key not in listed):
            self.unlisted[key].append((path, self._typed(key, data[key].tensor)))

    def gathered(self, key: str) -> Gathered:
        stored = self.stored[key]
        parts = [(held.shard, held.tensor) for held in stored]
        tensor = tiled(key, self.metadata.tensors[key].shape, parts, self.source)
        shards = list(dict.fromkeys(held.shard for held in stored))
        self._check_unlisted(key, shards)
        name = min((held.name for held in stored), key=is_temporary, default="")
        path = self.metadata.nesting.get(key, ())
        nesting = path if ".".join(path) == key else (key,)
        ranks = self.replicas.holders(frozenset(held.rank for held in stored))
        return Gathered(tensor, name, nesting, shards, ranks)

    def _take(self, path: Path, shard: Shard, named: Named, rank: int) -> None:
        tensor = self._typed(shard.key, named.tensor)
        dtype = self.metadata.tensors[shard.key].dtype
        if tensor.shape == shard.stored_shape and (dtype == tensor.dtype or dtype not in DTYPES):
            self.stored[shard.key].append(_Stored(shard, tensor, named.name, rank))
        else:
            listed = f"{dtype or ''}{list(shard.stored_shape)}"
            self._stale(path, f"{shard.key} is {tensor}, but the metadata says {listed}")

    def _typed(self, key: str, tensor: Tensor) -> Tensor:
        """A pickle holds bfloat16 and float8 as integers. Only the metadata has their type."""
        dtype = self.metadata.tensors[key].dtype
        if dtype is None or dtype == tensor.dtype or dtype not in DTYPES:
            return tensor
        is_same = DTYPES[dtype].pickled == DTYPES[tensor.dtype].pickled
        return tensor.reinterpret(dtype) if is_same else tensor

    def _check_unlisted(self, key: str, shards: list[Shard]) -> None:
        """Ranks may save replicas that the metadata does not list. Anything else is stale."""
        shapes = {shard.stored_shape for shard in shards}
        for path, tensor in self.unlisted[key]:
            if tensor.shape not in shapes:
                self._stale(path, f"it holds {key} as {tensor}, which the metadata has no box for")
            elif len(shards) == 1:
                self.source.overlaps.append(Duplicate(key, self.stored[key][0].tensor, tensor))

    def _stale(self, path: Path, problem: str) -> None:
        self.source.add_mismatch(f"{path}: {problem}\n{_STALE}")
