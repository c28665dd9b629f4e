"""This module finds the folders of a flex checkpoint, and gathers the tensors of all of them.

Flex is the format of `paddle.distributed.save_state_dict`. A plain job saves one folder, with a
.metadata file, and a .distcp file for each rank. PaddleFormers' Trainer saves three such folders
beside its other files: model_state/, optimizer_state/ and master_weight/. Here a folder's name
includes its final slash, and "" is the top level, whose listing is `source.top_names`.
`source.roots` are the paths that the user gave.

To gather a tensor is to join the shards that the ranks have saved of it, without reading values.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from ...conventions.names import parse_counters
from ...storage.locations import is_folder, list_names
from ..common import trainer_files
from ..common.layout import ListedTensor
from ..common.optimizer_file import MASTERS
from ..common.source import Source
from .dialect import (
    EMA_FOLDER,
    MASTER_ENDING,
    MASTER_FOLDER,
    MODEL_FOLDER,
    STATE_FOLDER,
    TRAINER_FOLDERS,
)
from .ema import gather_averages
from .gather import METADATA_NAME, GatheredTensor, gather_folder, has_metadata
from .metadata import ChooseSkipped
from .one_rank import choose_unneeded_keys
from .skipping import choose_skipped_keys

_TRAINER_FILE = re.compile(r"training_args\.bin|trainer_state\.\w+|saved_signal_\d+")
"""A file of such a name shows that a Trainer has saved the checkpoint."""


class GatheredCheckpoint(NamedTuple):
    """A gathered checkpoint has the whole tensors of all folders, apart from moving averages."""

    tensors: dict[str, GatheredTensor]
    master_keys: set[str]
    """These keys lie in the folder of master weights, so they are known to be optimizer state.

    Generated tensor names are left out, since those are matched to their weights by name instead.
    """
    folders: list[str]
    """`folders` is empty for a checkpoint that is one folder."""
    rank_count: int
    skipped_keys: Collection[str]
    """These are the keys of optimizer state that was passed over."""


def is_flex_checkpoint(source: Source) -> bool:
    if source.lone_file:  # The user gave one file, and not a folder.
        return False
    for name in source.top_names:
        if METADATA_NAME.fullmatch(name) or name.endswith(".distcp"):
            return True
    for root in source.roots:
        folder = root / MODEL_FOLDER
        if is_folder(folder) and any(name.endswith(".metadata") for name in list_names(folder)):
            return True
    return False


def find_awaited_file(source: Source, wants_optimizer: bool) -> str:
    """Returns a file that a finished save has and this one lacks, or "" if there is none."""
    present_folders = _list_trainer_folders(source)
    has_trainer_files = any(_TRAINER_FILE.fullmatch(name) for name in source.top_names)
    is_saved_by_trainer = MODEL_FOLDER in present_folders and has_trainer_files
    if MODEL_FOLDER not in present_folders:
        expected_folders = [""]
    elif is_saved_by_trainer and wants_optimizer:
        expected_folders = list(TRAINER_FOLDERS)
    else:
        expected_folders = present_folders

    for folder in expected_folders:
        if not has_metadata(source, folder):
            return f"{folder}0.metadata"
    if not is_saved_by_trainer:
        return ""
    return trainer_files.find_awaited_file(source, wants_optimizer, _count_optimizer_files(source))


def gather_checkpoint(source: Source) -> GatheredCheckpoint:
    """Gathers the tensors at the top of the source, or else those of the Trainer's folders."""
    folders = []
    if not any(METADATA_NAME.fullmatch(name) for name in source.top_names):
        folders = _list_trainer_folders(source)

    choose_skipped = _choose_skipping(source, has_trainer_folders=bool(folders))

    tensors: dict[str, GatheredTensor] = {}
    master_keys = set()
    for folder in folders or [""]:
        folder_tensors, rank_count, skipped_keys = gather_folder(source, folder, choose_skipped)
        for key, gathered in folder_tensors.items():
            if folder == MASTER_FOLDER:
                if key in tensors:  # Some jobs save a master weight under its weight's very key.
                    key = f"{key}.{MASTER_ENDING}"
                    # `nested_keys` is the key's path in the nested state dict, and must match it.
                    gathered = replace(gathered, nested_keys=(key,))
                if not _is_tensor_name(key):
                    master_keys.add(key)
            if key in tensors:
                source.add_mismatch(f"{source}: {key} is in {folder} and in another folder too")
            else:
                tensors[key] = gathered
    return GatheredCheckpoint(tensors, master_keys, folders, rank_count, skipped_keys)


def _choose_skipping(source: Source, has_trainer_folders: bool) -> ChooseSkipped | None:
    """Returns the function that picks the keys to pass over, or None if all are wanted."""
    if source.hides_slots and not has_trainer_folders:
        return partial(choose_skipped_keys, with_masters=source.hides_masters)
    if source.is_partly_indexed:
        return partial(choose_unneeded_keys, own_blocks=source.own_blocks or ())
    return None


def list_whole_tensors(source: Source) -> Iterator[ListedTensor]:
    """Yields the tensors for the `peek` command: whole ones, and not each rank's shards."""
    tensors_by_folder = {"": gather_checkpoint(source).tensors, EMA_FOLDER: gather_averages(source)}
    for folder, tensors in tensors_by_folder.items():
        for key, gathered in tensors.items():
            yield folder, key, gathered.name, gathered.tensor


def _list_trainer_folders(source: Source) -> list[str]:
    """Returns those of the Trainer's three folders that the source has."""
    return [folder for folder in TRAINER_FOLDERS if folder.rstrip("/") in source.top_names]


def _count_optimizer_files(source: Source) -> int:
    """Returns how many ranks have saved a file of optimizer state so far."""
    state_files = [name for name in source.files if name.startswith(STATE_FOLDER)]
    return len([name for name in state_files if name.endswith(".distcp")])


def _is_tensor_name(master_key: str) -> bool:
    """Returns whether a master weight's key is a generated name, such as `linear_0.w_0`.

    The name may follow `master_weights.`. The other form of such a key is the weight's own key plus
    `.w_0`, as in `llama.norm.weight.w_0`, which looks similar but is not a generated name.
    """
    _, _, innermost_key = master_key.rpartition(f"{MASTERS}.")
    # Only a generated name has counters, such as the 0 of `linear_0`.
    return bool(parse_counters(innermost_key))
