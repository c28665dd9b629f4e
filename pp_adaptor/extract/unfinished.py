"""Finds the signs that a training job is still writing a save, or was killed while it did.

Only absent files count as signs. An unreadable file means that the save is damaged, not unfinished.
A save's *neighbours* are other saves of the same run, which show what a whole one holds.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

from ..arguments.saved import SAVED_ARGUMENTS
from ..conventions.save_names import TRAINER_SERIES
from ..errors import list_some
from ..formats.file_kinds import is_of_one_rank
from ..formats.listing import measure_files
from ..formats.manifest import MANIFEST
from ..layouts import find_layout, recognise_layout
from ..layouts.common.side_files import PICKLED_STATE, TRAINER_STATE
from ..layouts.common.source import Source
from ..storage.locations import Location

_OPTIMIZER_STATE = re.compile(
    r"(?!.*meta_state\.pdopt).*\.pdopt|optimizer(_state/.*|.*\.(safetensors.*|pt))"
)
_NUMBERED_SHARD = re.compile(r".+-\d+-of-\d+\.safetensors")
_SHARD_INDEX = re.compile(r".+\.index\..*json")
_END_MARK_OF_RANK = re.compile(r"saved_signal_\d+|.*/meta_state\.pdopt")
"""A rank writes such a file once it has saved its tensors."""

# From one step to the next, a rank's file grows only by the digits of some counters and names.
_MOST_DRIFT_BYTES = 256
_MOST_DRIFT_FRACTION = 0.001


def find_awaited_file(source: Source, wants_optimizer: bool) -> str:
    """Names a file that a finished save of this layout has and this one lacks, or returns ""."""
    if MANIFEST in source.top_names:  # pp-adapt wrote it, so it appeared whole.
        return ""
    return find_layout(source).find_awaited_file(source, wants_optimizer)


def has_optimizer_files(names: Iterable[str]) -> bool:
    """Tells whether any of a save's files is named like one of optimizer state."""
    return any(_OPTIMIZER_STATE.fullmatch(name) for name in names)


def find_missing_part(source: Source, series: str, wants_optimizer: bool) -> str:
    """Names something that a finished save has and this one lacks, or returns "".

    A save that has only begun can look like a whole checkpoint of a simpler layout, in which
    `find_awaited_file` misses nothing. So this function makes further checks.
    """
    names = source.top_names
    if source.is_unfinished_target:
        return "end to the conversion that writes it"
    if recognise_layout(source) is None:
        return "weights"
    if awaited_file := find_awaited_file(source, wants_optimizer):
        return awaited_file
    if MANIFEST in names:
        return ""
    has_shards = any(_NUMBERED_SHARD.fullmatch(name) for name in names)
    if has_shards and not any(_SHARD_INDEX.fullmatch(name) for name in names):
        return "index of its safetensors files"
    is_saved_by_trainer = series == TRAINER_SERIES and SAVED_ARGUMENTS in names
    if is_saved_by_trainer and TRAINER_STATE not in names and PICKLED_STATE not in names:
        return TRAINER_STATE
    if wants_optimizer and not has_optimizer_files(source.files):
        return "optimizer state"
    return ""


def find_missing_ranks(
    files: Mapping[str, Location], neighbour_files: Mapping[str, Location]
) -> str:
    """Names the rank files that a neighbouring save has and this save lacks, or returns "".

    A rank that has not begun to save leaves no trace. A job that was restarted on fewer ranks also
    has fewer files, but those files are larger than the neighbour's, and then "" is returned.
    """
    rank_files = _select_rank_files(files)
    neighbour_rank_files = _select_rank_files(neighbour_files)
    has_only_some_of_them = rank_files.keys() < neighbour_rank_files.keys()
    if not rank_files or not has_only_some_of_them:
        return ""

    end_marks = {name for name in neighbour_files if _END_MARK_OF_RANK.fullmatch(name)}
    if end_marks and end_marks <= files.keys():
        return ""  # Every rank has finished, so the save is damaged and not unfinished.

    neighbour_sizes = measure_files(neighbour_rank_files)
    for name, size in measure_files(rank_files).items():
        growth = size - neighbour_sizes.get(name, size)
        if growth > max(_MOST_DRIFT_BYTES, _MOST_DRIFT_FRACTION * size):
            return ""
    return list_some(sorted(neighbour_rank_files.keys() - rank_files.keys()), most=1)


def _select_rank_files(files: Mapping[str, Location]) -> dict[str, Location]:
    """Returns the per-rank pickles. Other tensor files have an index that reveals a missing one."""
    return {
        name: path
        for name, path in files.items()
        if name.endswith((".pdparams", ".pdopt")) and is_of_one_rank(name)
    }
