"""This module finds and reads the optimizer files that `ignore_merge_optimizer` leaves unmerged.

With that option a Trainer saves whole weights, as in any unified checkpoint, but each rank saves
its own optimizer state. A file's name has the rank on each axis whose degree is above 1:

    optimizer.tp00_shard01.safetensors                the slots, under <the weight's key>/<slot>
    master_weights.tp00_shard01.safetensors           the master weights, under the weight's key
    optimizer.tp00_shard01.safetensors_shard_0002     with optim_shard_num, some of a rank's keys

A *role* is the name of a slot, such as `moment1_0`, or MASTER for the master weight.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, product
from typing import Any, NamedTuple

from ...arguments.saved import SAVED_ARGUMENTS, read_saved_arguments
from ...errors import InputError, list_some
from ...formats.safetensors import read_safetensors
from ...model.model import MASTER
from ...model.tensor import Tensor
from ..common.optimizer_file import refuse_fused_buffers
from ..common.source import Source
from ..trainer.file_names import RankPosition

_SLOTS_STEM = "optimizer"
_AXES = ("tp", "pp", "shard", "moe")
_FILE_NAME = re.compile(
    r"""
    (?P<stem> optimizer | master_weights )
    (?: \. (?=\w)
        (?: tp    (?P<tp>    \d{2,4} ) _? )?
        (?: pp    (?P<pp>    \d{2,4} ) _? )?
        (?: shard (?P<shard> \d{2,4} ) _? )?
        (?: moe   (?P<moe>   \d{2,4} )    )?
    )?
    \.safetensors
    (?: _shard_ (?P<number> \d{4} ) )?
    """,
    re.ASCII | re.VERBOSE,
)
_DEGREE_NAMES = {"tp": "mp", "pp": "pp", "shard": "sharding", "moe": "ep"}
_MOST_NAMED_FILES = 4
_FIND_THE_FILES = "Give --src_path once for each node that has saved, or pass --weights_only."

TensorsByRank = dict[RankPosition, Tensor]
"""These are the tensors that the ranks have saved for one role of one parameter."""


class RankFile(NamedTuple):
    """This is the parsed name of one of a rank's files."""

    name: str
    stem: str
    ranks: dict[str, int]
    """`ranks` has the rank on each axis that the name has."""
    number: int
    """optim_shard_num numbers a rank's files from 1. This is 0 for a rank's only file."""


@dataclass(frozen=True)
class UnmergedState:
    """This is the optimizer state of all ranks, as they have saved it."""

    degrees: dict[str, int]
    """`degrees` has the number of ranks on each axis, by the axis's name in the files."""
    tensors: dict[tuple[str, str], TensorsByRank]
    """`tensors` is keyed by (the weight's key, the role)."""


def list_rank_files(source: Source) -> list[RankFile]:
    """Returns the source's files that have the name of a rank's slots or master weights."""
    files = []
    for name in source.top_names:
        if match := _FILE_NAME.fullmatch(name):
            ranks = {axis: int(match[axis]) for axis in _AXES if match[axis]}
            files.append(RankFile(name, match["stem"], ranks, int(match["number"] or 0)))
    return files


def read_unmerged_state(source: Source, index: Mapping[str, Any]) -> UnmergedState:
    """Indexes every rank's state. `index` is the optimizer's index, which lists no tensors."""
    files = list_rank_files(source)
    degrees = _find_degrees(files, source)
    _refuse_missing_files(files, degrees, index, source)

    tensors: dict[tuple[str, str], TensorsByRank] = defaultdict(dict)
    for file in files:
        content = source.read(file.name, read_safetensors, tensors=True)
        if content is None:
            continue
        refuse_fused_buffers(source.locate(file.name), content.tensors)
        position = RankPosition(**file.ranks)
        for saved_key, tensor in content.tensors.items():
            key, role = saved_key, MASTER
            if file.stem == _SLOTS_STEM:
                key, _, role = saved_key.rpartition("/")
            if position in tensors[key, role]:
                source.add_mismatch(
                    f"{source.locate(file.name)}: another file of this rank has {saved_key} too\n"
                    "Keep one save in a folder."
                )
            tensors[key, role][position] = tensor
    source.problems.raise_any()
    return UnmergedState(degrees, dict(tensors))


def _find_degrees(files: list[RankFile], source: Source) -> dict[str, int]:
    """Returns the degree of each axis, and refuses names that are not of one job."""
    first = files[0]
    for file in files:
        if file.ranks.keys() != first.ranks.keys():
            raise InputError(
                f"{source}: {first.name} and {file.name} are of jobs with different degrees\n"
                "Keep one save in a folder."
            )
    degrees = dict.fromkeys(_AXES, 1)
    for axis in first.ranks:
        # A file's name mentions an axis only at a degree above 1, except for `moe`.
        least_degree = 1 if axis == "moe" else 2
        degrees[axis] = max(least_degree, *(file.ranks[axis] + 1 for file in files))
    return degrees


def _refuse_missing_files(
    files: list[RankFile], degrees: Mapping[str, int], index: Mapping[str, Any], source: Source
) -> None:
    """Refuses a save that lacks a file of slots. Master weights are checked key by key, later."""
    file_count = max(file.number for file in files)
    stated_count = index.get("optim_shard_num")
    if isinstance(stated_count, int) and stated_count > 1:
        file_count = max(file_count, stated_count)

    named_degrees = {axis: degrees[axis] for axis in files[0].ranks}
    present_names = {file.name for file in files}
    expected_names = _list_slot_files(named_degrees, file_count)
    missing_names = (name for name in expected_names if name not in present_names)
    for name in islice(missing_names, _MOST_NAMED_FILES):
        source.problems.add(f"{source.locate(name)}: the file is missing\n{_FIND_THE_FILES}")
    source.problems.raise_any()


def _list_slot_files(degrees: Mapping[str, int], file_count: int) -> Iterator[str]:
    """Yields the names of all ranks' files. A `file_count` of 0 means one without a number."""
    for ranks in product(*map(range, degrees.values())):
        suffix = "_".join(f"{axis}{rank:02d}" for axis, rank in zip(degrees, ranks))
        name = ".".join(filter(None, (_SLOTS_STEM, suffix, "safetensors")))
        if file_count == 0:
            yield name
        for number in range(1, file_count + 1):
            yield f"{name}_shard_{number:04d}"


def check_stateless_weights(keys: Iterable[str], state: UnmergedState, source: Source) -> bool:
    """Refuses weights without optimizer state if the job had more ranks than there are files for.

    File names cannot show that the last ranks are missing, so we compare with the degrees from the
    flags and the job's arguments. Returns whether those confirm that no rank is missing.
    """
    job_degrees: dict[str, int] = {}
    if SAVED_ARGUMENTS in source.files:
        with suppress(InputError, OSError):  # Other readers of the arguments report these errors.
            job_degrees |= read_saved_arguments(source.files[SAVED_ARGUMENTS]).degrees.as_dict()
    hints = source.hints
    flags = {"mp": hints.src_mp, "pp": hints.src_pp, "sharding": hints.sharding}
    job_degrees |= {name: degree for name, degree in flags.items() if degree}

    divided_axes = [axis for axis in _AXES if state.degrees[axis] > 1]
    for axis in divided_axes:
        name = _DEGREE_NAMES[axis]
        if job_degrees.get(name, 1) > state.degrees[axis]:
            raise InputError(
                f"{source}: its job had {name}={job_degrees[name]}, but only "
                f"{state.degrees[axis]} such ranks' optimizer files are here, and none has "
                f"{list_some(keys)}\n"
                f"{_FIND_THE_FILES}"
            )
    return all(_DEGREE_NAMES[axis] in job_degrees for axis in divided_axes)
