"""This module reads the rank folders of a fleet job as a model and the job that saved it.

Nothing records the job's degrees but the names of the folders. A job of one process may also save
its three files without a rank folder. A pipeline is a list of entries, of which each stage holds
some. A shared layer is one that several entries use, as a tied embedding and head do.

A `Layer` has the parameters of one entry, and a block is an entry that is a transformer layer. The
meta file holds a rank's step, epoch and RNG state.

`source.hints` are the command-line options that describe the source. A job's fields, such as `pp`,
pair a `.value` with how that value is known.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from itertools import chain, islice, product
from typing import Any, NamedTuple

from msgspec.structs import replace

from ...conventions.keys import WRAPPER_PREFIX, remove_wrapper_prefix
from ...errors import InputError, Mismatch, list_some
from ...evidence import infer_model_and_job
from ...evidence.blocks import list_unshared_layers
from ...formats.paddle_file import read_state_dict, read_tensors
from ...formats.pickle_objects import Scalar
from ...model.facts import MODEL_FLAG_HINT
from ...model.files import FleetFiles
from ...model.job import Degrees, Job
from ...model.model import Model
from ..common.rank_reader import Grid, RankReader, SavedRank
from ..common.side_files import read_side_files, record_degrees
from ..common.source import Source
from .folders import (
    META_FILE,
    OPTIMIZER_FILE,
    RANK_FOLDER,
    WEIGHTS_FILE,
    classify_wrapping,
    name_rank_folder,
)

_MOST_FOLDERS_NAMED = 4
"""A message names this many missing folders, and counts the rest."""
_COUNT_LIMIT = 2**62
"""No real step or epoch is this large, and a larger one might not fit into 64 bits."""


class _FleetRank(NamedTuple):
    """These are the three numbers in the name of a rank's folder."""

    mp: int
    sharding: int
    pp: int


def read_checkpoint(source: Source) -> tuple[Model, Job]:
    """Indexes the source's tensors, and returns the model with the job that has saved it."""
    ranks = _find_ranks(source)
    degrees = _infer_degrees(ranks, source)
    source.check_degree_flags(degrees)
    model, job = read_side_files(source, FleetFiles(has_rank_folders=bool(ranks)))
    if ranks:
        folders = _map_ranks_to_folders(degrees, source)
    else:
        folders = {_FleetRank(mp=0, sharding=0, pp=0): ""}

    reader = RankReader(source, degrees.sharding)
    stages = [reader.read_stage(grid) for grid in _read_grids(folders, degrees, source)]
    progress = _read_progress(source, folders.values())
    model = replace(model, step=progress.get("step"), epoch=progress.get("epoch"))
    model, job = reader.finish_reading(model, record_degrees(job, degrees))

    # fleet's model wrappers put `_layers.` before every key. It is stripped here, and recorded
    # under the job's kind of wrapping ("wrapped by fleet", "lone pipeline" or "lone model"), since
    # jobs of one kind have the same prefix.
    key_prefix = ""
    if all(parameter.key.startswith(WRAPPER_PREFIX) for parameter in chain(*stages)):
        key_prefix = WRAPPER_PREFIX
        stages = [remove_wrapper_prefix(stage) for stage in stages]
    model, job = infer_model_and_job(model, job, stages, source.hints, source.duplicates)
    _refuse_lost_last_stage(model, job, source)
    key_prefixes = {classify_wrapping(model, job): key_prefix}
    files = replace(job.get_layout_files(FleetFiles), key_prefixes=key_prefixes)
    return model, replace(job, files=files)


def _find_ranks(source: Source) -> set[_FleetRank]:
    """Returns the ranks that have a folder, and refuses a source that is itself such a folder."""
    ranks = set()
    for name in source.top_names:
        if match := RANK_FOLDER.fullmatch(name):
            mp, sharding, pp = map(int, match.groups())
            ranks.add(_FleetRank(mp, sharding, pp))
    if not ranks and RANK_FOLDER.fullmatch(source.roots[0].name):
        raise InputError(f"{source}: this is one rank's folder\nPass the folder above it.")
    return ranks


def _iterate_ranks(degrees: Degrees) -> Iterator[_FleetRank]:
    """Yields every rank of a job, in the order of the folders' names."""
    for numbers in product(range(degrees.mp), range(degrees.sharding), range(degrees.pp)):
        yield _FleetRank(*numbers)


def _infer_degrees(ranks: Collection[_FleetRank], source: Source) -> Degrees:
    """Returns the smallest degrees that account for the ranks, and reports any that is missing."""
    if not ranks:
        return Degrees()
    degrees = Degrees(
        pp=max(rank.pp for rank in ranks) + 1,
        mp=max(rank.mp for rank in ranks) + 1,
        sharding=max(rank.sharding for rank in ranks) + 1,
    )
    missing_count = degrees.world_size - len(ranks)
    if missing_count:
        source.problems.add(f"{source}: {_describe_missing_folders(ranks, degrees)}")
    # Reading usually goes on to find other problems, but a stray name can imply a million ranks.
    if missing_count > len(ranks):
        source.problems.raise_any()
    return degrees


def _describe_missing_folders(ranks: Collection[_FleetRank], degrees: Degrees) -> str:
    missing_count = degrees.world_size - len(ranks)
    missing_ranks = (rank for rank in _iterate_ranks(degrees) if rank not in ranks)
    first_missing_ranks = islice(missing_ranks, _MOST_FOLDERS_NAMED)
    names = list_some(name_rank_folder(*rank).rstrip("/") for rank in first_missing_ranks)
    if missing_count > _MOST_FOLDERS_NAMED:
        names += f" and {missing_count - _MOST_FOLDERS_NAMED} more"
    verb = "is" if missing_count == 1 else "are"
    return (
        f"of mp={degrees.mp} × sharding={degrees.sharding} × pp={degrees.pp} rank folders, "
        f"{names} {verb} missing\n"
        "If each node saved to its own disk, give --src_path once for each."
    )


def _map_ranks_to_folders(degrees: Degrees, source: Source) -> dict[_FleetRank, str]:
    """Returns the folder of each rank that has one."""
    folders = {}
    for rank in _iterate_ranks(degrees):
        folder = name_rank_folder(*rank)
        if folder.rstrip("/") in source.top_names:
            folders[rank] = folder
    return folders


def _read_grids(
    folders: Mapping[_FleetRank, str], degrees: Degrees, source: Source
) -> Iterator[Grid]:
    """Yields each stage's ranks as a nested list, `grid[mp_rank][sharding_rank]`."""
    has_optimizer = any(folder + OPTIMIZER_FILE in source.files for folder in folders.values())
    for stage in range(degrees.pp):
        grid = []
        for mp in range(degrees.mp):
            ranks = [_FleetRank(mp, sharding, stage) for sharding in range(degrees.sharding)]
            grid.append([_read_rank(folders.get(rank), has_optimizer, source) for rank in ranks])
        yield grid


def _read_rank(folder: str | None, has_optimizer: bool, source: Source) -> SavedRank:
    """Indexes a rank's weights. `folder` is None for a rank that has been reported missing."""
    if folder is None:
        return SavedRank(source.roots[0], weights={}, optimizer=None, is_readable=False)
    weights = source.read(folder + WEIGHTS_FILE, read_tensors, tensors=True)
    optimizer_file = folder + OPTIMIZER_FILE if has_optimizer else None
    path = source.locate(folder + WEIGHTS_FILE)
    return SavedRank(path, weights or {}, optimizer_file, is_readable=weights is not None)


def _read_progress(source: Source, folders: Collection[str]) -> dict[str, int | None]:
    """Returns the `step` and the `epoch`, and reports ranks that disagree on them.

    The result is empty if no rank has a meta file. If any rank has one, every rank must.
    """
    names = [folder + META_FILE for folder in folders]
    if not any(name in source.files for name in names):
        return {}
    first_name = ""
    first_progress: dict[str, int | None] = {}
    for name in names:
        if name not in source.files:
            source.problems.add(f"{source.locate(name)}: the file is missing")
            continue
        meta = source.read_if_present(name, read_state_dict)
        if meta is None:
            continue
        progress = {key: _parse_count(meta.get(key)) for key in ("step", "epoch")}
        if not first_name:
            first_name = name
            first_progress = progress
        elif progress != first_progress:
            source.add_mismatch(
                f"{source.locate(name)} is of {progress}, {first_name} of {first_progress}"
            )
    return first_progress


def _parse_count(value: Any) -> int | None:
    """Returns a pickled step or epoch as an integer, or None if it is no sensible one."""
    if isinstance(value, Scalar):
        value = value.value
    if isinstance(value, int) and abs(value) < _COUNT_LIMIT:
        return value
    return None


def _refuse_lost_last_stage(model: Model, job: Job, source: Source) -> None:
    """Refuses a pipeline whose first stage shares a layer with a stage that is not there.

    Without the folders of its last stage, a checkpoint looks like a whole one of a smaller job.
    """
    pp = job.pp.value
    # A live model is the job's own, built for --model. It would reveal a missing stage.
    is_pp_confirmed = source.hints.src_pp is not None or source.has_live_model
    stages_with_shared_layers = {layer.stage for layer in model.layers if layer.shared_name}
    if pp == 1 or is_pp_confirmed or stages_with_shared_layers != {0}:
        return
    if not _may_share_within_first_stage(model, job):
        raise Mismatch(
            f"{source}: the first stage has a shared layer that no other has: "
            f"the rank folder {name_rank_folder(0, 0, pp).rstrip('/')} seems to be missing\n"
            f"If the job had {pp} stages, pass --src_pp {pp}. {MODEL_FLAG_HINT}"
        )


def _may_share_within_first_stage(model: Model, job: Job) -> bool:
    """Returns whether the model may be whole, with both uses of a shared layer on the first stage.

    A use of a shared layer has no keys under its entry's number, so the first stage needs two
    entries without keys. And a whole model ends with a norm or a head, not with a block.
    """
    keyed_layers = list_unshared_layers(model)
    later_layers = [layer for layer in keyed_layers if layer.stage > 0]
    if not later_layers:
        return False
    # A layer's index is its entry's number. If the later stages' keys start at entry 5, then the
    # first stage has at most 5 entries.
    first_stage_entry_count = later_layers[0].index
    first_stage_keyed_count = len(keyed_layers) - len(later_layers)
    if first_stage_entry_count - first_stage_keyed_count < 2:
        return False
    ends_with_block = keyed_layers[-1].index in job.pipeline.blocks.value
    return not ends_with_block
