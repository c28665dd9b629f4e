"""This module assembles whole tensors from the shards in one folder of a flex checkpoint.

Flex is Paddle's distributed checkpoint format. The data files are validated against the metadata.

A folder has one `<id>.metadata`, and for each rank a data file `<rank>_<id>.distcp`. A data file
holds shards, which are parts of tensors, under the keys of the whole tensors. Only the metadata
says where in its tensor a shard belongs. No values are read here.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from functools import partial
from typing import NamedTuple

from msgspec import Struct

from ...conventions.names import is_temporary
from ...errors import InputError, list_some
from ...formats.any_file import read_weights
from ...formats.paddle_file import NamedTensor
from ...model.dtypes import DTYPES
from ...model.model import Duplicate
from ...model.tensor import Tensor
from ...storage.locations import Location
from ..common.deferred import defer_tensor
from ..common.optimizer_file import refuse_fused_buffers
from ..common.source import Source
from .equal_files import EqualFiles, hash_small_file
from .metadata import ChooseSkipped, Metadata, Shard, read_metadata
from .one_rank import refuse_dist_tensors
from .tiling import join_shards

METADATA_NAME = re.compile(r"\d+\.metadata")
_DATA_NAME = re.compile(r"(?P<rank>\d{1,6})_\d+\.(distcp|safetensors)", re.ASCII)


class GatheredTensor(Struct, frozen=True, gc=False):
    """A gathered tensor is a whole tensor, with what the files tell of how it was saved."""

    tensor: Tensor
    name: str
    """`name` is the tensor name that Paddle gave it, such as `linear_0.w_0`. It may be empty."""
    nested_keys: tuple[str, ...]
    """These keys led to it in the job's nested dictionaries. Joined with dots they are its key."""
    shards: list[Shard]
    ranks: frozenset[int]
    """These are the ranks whose files hold some of it."""

    @property
    def group(self) -> str:
        """The group is the name of the dictionary that the tensor was nested in, if any."""
        return ".".join(self.nested_keys[:-1])


class GatheredFolder(NamedTuple):
    """A gathered folder has its whole tensors by key, and the number of ranks that saved them."""

    tensors: dict[str, GatheredTensor]
    rank_count: int
    skipped_keys: Collection[str]


def has_metadata(source: Source, folder: str) -> bool:
    """Returns whether a folder of the source has a .metadata file."""
    return any(METADATA_NAME.fullmatch(name) for name in _list_folder(source, folder))


def gather_folder(
    source: Source, folder: str, choose_skipped: ChooseSkipped | None = None
) -> GatheredFolder:
    """Indexes the files of one folder, and refuses them if they disagree with the metadata.

    `folder` ends in a slash, or is empty for the top of the source. `choose_skipped` picks keys
    that are to be passed over.
    """
    file_names = _list_folder(source, folder)
    metadata = _read_sole_metadata(source, folder, file_names, choose_skipped)
    # With tensor fusion, optimizer state is saved for flat buffers that span many parameters.
    refuse_fused_buffers(source.locate(folder), metadata.tensors)
    ranks_by_file = {}
    for file_name in file_names:
        if match := _DATA_NAME.fullmatch(file_name):
            ranks_by_file[file_name] = int(match["rank"])

    data_files = _DataFiles(source, metadata)
    for file_name, shards in _list_shards_by_file(metadata, ranks_by_file).items():
        if metadata.skipped_keys and not shards:  # The file has nothing that is wanted.
            source.claimed_files[folder + file_name] = None
        elif file_name in ranks_by_file and source.is_partly_indexed:
            data_files.defer_file(folder + file_name, shards, ranks_by_file[file_name])
        elif file_name in ranks_by_file:
            data_files.index_file(folder + file_name, shards, ranks_by_file[file_name])
        else:
            keys = list_some(shard.key for shard in shards)
            source.problems.add(
                f"{source.locate(folder)}: {file_name} is missing, and with it {keys}"
            )
    source.problems.raise_any()

    tensors = {key: data_files.gather_tensor(key) for key in metadata.tensors}
    source.problems.raise_any()
    last_rank = max(ranks_by_file.values(), default=0)
    return GatheredFolder(tensors, rank_count=last_rank + 1, skipped_keys=metadata.skipped_keys)


def _list_folder(source: Source, folder: str) -> list[str]:
    """Returns the names of the files under a folder, relative to it."""
    return [name.removeprefix(folder) for name in source.files if name.startswith(folder)]


def _read_sole_metadata(
    source: Source, folder: str, file_names: list[str], choose_skipped: ChooseSkipped | None
) -> Metadata:
    """Reads the folder's .metadata file, and refuses a folder that has none or several."""
    metadata_names = [name for name in file_names if METADATA_NAME.fullmatch(name)]
    if len(metadata_names) != 1:
        if metadata_names:
            problem = f"{list_some(metadata_names)} are from different saves"
        else:
            problem = "there is no .metadata file"
        raise InputError(f"{source.locate(folder)}: {problem}\nKeep one save in a folder.")
    read_file = partial(read_metadata, choose_skipped=choose_skipped)
    metadata = source.read(folder + metadata_names[0], read_file)
    source.problems.raise_any()
    assert metadata is not None  # A file that cannot be read is a problem, and has been raised.
    return metadata


def _list_shards_by_file(
    metadata: Metadata, ranks_by_file: Mapping[str, int]
) -> dict[str, list[Shard]]:
    """Returns the shards that each data file should hold, with the files in the ranks' order.

    Files that the metadata names and the folder lacks come last.
    """
    present_names = sorted(ranks_by_file, key=lambda name: ranks_by_file[name])
    shards_by_file: dict[str, list[Shard]] = {name: [] for name in present_names}
    for file_name, shards in metadata.shards_by_file.items():
        # The metadata says .distcp even of safetensors files.
        safetensors_name = file_name.replace(".distcp", ".safetensors")
        if file_name not in ranks_by_file and safetensors_name in ranks_by_file:
            file_name = safetensors_name
        shards_by_file.setdefault(file_name, []).extend(shards)
    return shards_by_file


class _StoredShard(Struct, frozen=True, gc=False):
    """A stored shard is a shard of the metadata, with the tensor that a rank's file has for it."""

    shard: Shard
    tensor: Tensor
    name: str
    rank: int


class _UnlistedTensor(NamedTuple):
    """This tensor was found in a file for which the metadata lists no shard of its key."""

    path: Location
    tensor: Tensor


class _DataFiles:
    """This index holds what the data files of one folder have under each key."""

    def __init__(self, source: Source, metadata: Metadata) -> None:
        self.source = source
        self.metadata = metadata
        self.stored_shards: dict[str, list[_StoredShard]] = defaultdict(list)
        self.unlisted_tensors: dict[str, list[_UnlistedTensor]] = defaultdict(list)
        self.equal_files = EqualFiles()

    def index_file(self, file_name: str, shards: list[Shard], rank: int) -> None:
        """Adds a rank's file, which should hold these shards, to the index."""
        # A small file that repeats another rank's is not parsed again. A large one has no digest.
        digest = self.source.read(file_name, hash_small_file, tensors=True)
        repeats_earlier_file = digest and self.equal_files.add_file(digest, shards, rank)
        if repeats_earlier_file:
            return
        contents = self.source.read(file_name, read_weights, tensors=True)
        if contents is None:
            return
        if skipped_keys := self.metadata.skipped_keys:
            contents = {key: saved for key, saved in contents.items() if key not in skipped_keys}

        path = self.source.locate(file_name)
        unknown_keys = [key for key in contents if key not in self.metadata.tensors]
        if unknown_keys:
            self._report_disagreement(
                path, f"it holds {list_some(unknown_keys)}, which the metadata lacks"
            )
            return
        for shard in shards:
            self._add_shard(path, shard, contents.get(shard.key), rank)
        self._add_unlisted_tensors(path, shards, contents)

    def defer_file(self, file_name: str, shards: list[Shard], rank: int) -> None:
        """Takes the metadata's word for what a file holds, until one of its shards is read."""
        self.source.claimed_files[file_name] = None
        self.source.deferred_files[file_name] = partial(
            _index_deferred_file, self.source, self.metadata, file_name, shards
        )
        for shard in shards:
            dtype = self.metadata.tensors[shard.key].dtype
            if dtype is None or dtype not in DTYPES:
                raise InputError(f"the metadata alone does not show the type of {shard.key}")
            tensor = defer_tensor(file_name, shard.key, dtype, shard.stored_shape)
            self.stored_shards[shard.key].append(_StoredShard(shard, tensor, "", rank))

    def gather_tensor(self, key: str) -> GatheredTensor:
        """Joins the shards of one key. Every file must have been indexed before."""
        stored_shards = self.stored_shards[key]
        parts = [(stored.shard, stored.tensor) for stored in stored_shards]
        tensor = join_shards(key, self.metadata.tensors[key].shape, parts, self.source)
        # Replicas repeat a shard. The dictionary drops the repeats and keeps the order.
        shards = list(dict.fromkeys(stored.shard for stored in stored_shards))
        self._check_unlisted_tensors(key, shards)

        nested_keys = self.metadata.nested_keys.get(key, ())
        # If the metadata has no nested keys that spell this key, treat the tensor as top-level.
        if ".".join(nested_keys) != key:
            nested_keys = (key,)
        indexed_ranks = frozenset(stored.rank for stored in stored_shards)
        ranks = self.equal_files.expand_ranks(indexed_ranks)
        return GatheredTensor(tensor, _choose_name(stored_shards), nested_keys, shards, ranks)

    def _add_shard(
        self, path: Location, shard: Shard, saved: NamedTensor | None, rank: int
    ) -> None:
        """Records what a file has saved for a shard, if that is what the metadata describes."""
        if saved is None:
            self._report_disagreement(path, f"it lacks {shard.key}, which the metadata puts there")
            return
        tensor = self._restore_dtype(shard.key, saved.tensor)
        dtype = self.metadata.tensors[shard.key].dtype
        # The metadata may have no dtype (Paddle 2.6) or an unknown one, which cannot be compared.
        has_other_dtype = dtype in DTYPES and dtype != tensor.dtype
        if tensor.shape != shard.stored_shape or has_other_dtype:
            expected = f"{dtype or ''}{list(shard.stored_shape)}"
            self._report_disagreement(
                path, f"{shard.key} is {tensor}, but the metadata says {expected}"
            )
            return
        self.stored_shards[shard.key].append(_StoredShard(shard, tensor, saved.name, rank))

    def _add_unlisted_tensors(
        self, path: Location, shards: list[Shard], contents: Mapping[str, NamedTensor]
    ) -> None:
        """Records what a file holds beyond its shards. Such a tensor may be a rank's replica."""
        listed_keys = {shard.key for shard in shards}
        for key, saved in contents.items():
            if key not in listed_keys:
                tensor = self._restore_dtype(key, saved.tensor)
                self.unlisted_tensors[key].append(_UnlistedTensor(path, tensor))

    def _restore_dtype(self, key: str, tensor: Tensor) -> Tensor:
        """Gives a tensor the dtype in the metadata, if a pickle stores the two dtypes alike.

        A pickle holds bfloat16 and float8 as integers, so only the metadata has their true type.
        """
        dtype = self.metadata.tensors[key].dtype
        if dtype is None or dtype == tensor.dtype or dtype not in DTYPES:
            return tensor
        if DTYPES[dtype].pickled != DTYPES[tensor.dtype].pickled:
            return tensor
        return tensor.reinterpret(dtype)

    def _check_unlisted_tensors(self, key: str, shards: list[Shard]) -> None:
        """Reports the unlisted tensors of a key that cannot be replicas of one of its shards."""
        if key not in self.unlisted_tensors:
            return
        shapes = {shard.stored_shape for shard in shards}
        for path, tensor in self.unlisted_tensors[key]:
            # A box is the metadata's record of one shard: its offset and shape.
            if tensor.shape not in shapes:
                self._report_disagreement(
                    path, f"it holds {key} as {tensor}, which the metadata has no box for"
                )
            elif len(shards) == 1:  # With several shards, it could be a replica of any of them.
                listed_tensor = self.stored_shards[key][0].tensor
                # `overlaps` collects the pairs of tensors whose values must later prove equal.
                self.source.overlaps.append(Duplicate(key, listed_tensor, tensor))

    def _report_disagreement(self, path: Location, problem: str) -> None:
        """Reports a file that differs from the metadata, with the likeliest cause.

        When Paddle saves into a folder again, it overwrites the data and keeps the old metadata.
        """
        self.source.add_mismatch(
            f"{path}: {problem}\n"
            "The metadata may be left from an earlier save into the same folder."
        )


def _index_deferred_file(
    source: Source, metadata: Metadata, file_name: str, shards: list[Shard]
) -> dict[str, Tensor]:
    """Returns a file's tensors by key, and refuses it if it disagrees with the metadata."""
    data_files = _DataFiles(source, metadata)
    data_files.index_file(file_name, shards, rank=0)
    source.problems.raise_any()
    stored_shards = [stored for (stored, *_) in data_files.stored_shards.values()]
    refuse_dist_tensors(stored.name for stored in stored_shards)
    return {stored.shard.key: stored.tensor for stored in stored_shards}


def _choose_name(stored_shards: list[_StoredShard]) -> str:
    """Returns the first tensor name that is not temporary, or failing that the first of all.

    A temporary name is one that Paddle gives to any tensor, and so identifies no parameter.
    """
    for stored in stored_shards:
        if not is_temporary(stored.name):
            return stored.name
    return stored_shards[0].name if stored_shards else ""
