"""This module lays out the folder of each rank of a job that uses Paddle's fleet API.

A folder has the rank's weights, its optimizer state and its meta file, which holds the step and
the RNG state. The meta file and any other side file (a file without the model's tensors) cannot
be converted. So each rank of the target inherits them from the nearest rank of a fleet source.

To lay out a file is to describe its bytes without writing them. A *layout* is a checkpoint format,
such as this one. `context.layout_specific_files` has the source's side files that belong to it.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product

from ...errors import list_some
from ...formats.output import OutputFile
from ...formats.paddle_file import read_state_dict, unwrap_tensors
from ...formats.pickle_writer import lay_out_pickle
from ...model.files import FleetFiles
from ..common.layout import WriteContext
from ..common.rank_writer import StageWriter
from ..common.side_files import lay_out_config_files
from .folders import META_FILE, OPTIMIZER_FILE, WEIGHTS_FILE, choose_key_prefix, name_rank_folder

_NO_RNG_STATE = {"cuda_rng_state": -1}
"""With this in its meta file, PaddleFleetX does not try to restore the RNG state."""


def lay_out_files(context: WriteContext) -> Iterator[OutputFile]:
    """Yields every file of the target."""
    model = context.model
    degrees = context.degrees
    prefix = choose_key_prefix(model, context.job)
    inherited_names: set[str] = set()
    for stage in range(degrees.pp):
        keys = [(prefix + key, parameter) for key, parameter in context.list_stage_keys(stage)]
        writer = StageWriter(context, keys)
        for mp, sharding in product(range(degrees.mp), range(degrees.sharding)):
            folder = "" if context.request.no_rank_folder else name_rank_folder(mp, sharding, stage)
            yield writer.lay_out_weights(folder + WEIGHTS_FILE, mp, sharding)
            if model.has_optimizer:
                yield writer.lay_out_optimizer(folder + OPTIMIZER_FILE, mp, sharding)
            inherited_files = _find_inherited_files(context, mp, sharding, stage)
            inherited_names.update(inherited_files.values())
            yield from _lay_out_side_files(context, folder, inherited_files)

    _warn_of_unconverted_files(context, inherited_names)
    _remove_handled_side_files(context, inherited_names)
    # A fleet job needs no config.json, so one that only --config has supplied is not written.
    is_config_only_from_option = (
        model.config is not None and not context.source_job.files.has_config
    )
    if not is_config_only_from_option:
        yield from lay_out_config_files(context, tp=degrees.mp)


def _find_inherited_files(
    context: WriteContext, mp: int, sharding: int, stage: int
) -> dict[str, str]:
    """Returns the side files of the source rank that is nearest to a target rank.

    That is the rank with the same mp and sharding numbers, modulo the source's degrees, and the
    same stage. A stage that the source lacks uses the source's last stage, and so does the last
    stage of a target with pp > 1.

    The result maps a file's name within the rank's folder to its name in the source.
    """
    if not context.source_job.get_layout_files(FleetFiles).has_rank_folders:
        if META_FILE in context.layout_specific_files:
            return {META_FILE: META_FILE}
        return {}

    source_degrees = context.source_job.degrees
    last_source_stage = source_degrees.pp - 1
    is_last_of_several = stage > 0 and stage == context.degrees.pp - 1
    if is_last_of_several:
        source_stage = last_source_stage
    else:
        source_stage = min(stage, last_source_stage)
    source_folder = name_rank_folder(
        mp % source_degrees.mp, sharding % source_degrees.sharding, source_stage
    )
    names = [name for name in context.layout_specific_files if name.startswith(source_folder)]
    return {name.removeprefix(source_folder): name for name in names}


def _lay_out_side_files(
    context: WriteContext, folder: str, inherited_files: dict[str, str]
) -> Iterator[OutputFile]:
    """Yields a rank's inherited files, or a new meta file if the source is of another layout."""
    for name, source_name in inherited_files.items():
        if name == META_FILE and context.request.reset_rng:
            meta = unwrap_tensors(read_state_dict(context.layout_specific_files[source_name]))
            yield OutputFile(folder + name, lay_out_pickle(meta | _NO_RNG_STATE))
        else:
            yield context.copy_source_file(source_name, folder + name)
    if not context.is_same_layout:
        progress = {"epoch": context.model.epoch or 0, "step": context.model.step or 0}
        yield OutputFile(folder + META_FILE, lay_out_pickle(progress | _NO_RNG_STATE))


def _warn_of_unconverted_files(context: WriteContext, inherited_names: set[str]) -> None:
    """Tells the user of the job's own per-rank files, which may not suit the new degrees."""
    names_in_folders = set()
    for name in inherited_names:
        if not name.endswith(META_FILE):
            _, _, name_in_folder = name.partition("/")
            names_in_folders.add(name_in_folder)
    if names_in_folders and context.degrees != context.source_job.degrees:
        context.notes.add_notice(
            f"each rank has its own {list_some(sorted(names_in_folders))}, which cannot be "
            "converted: a new rank gets the copy of the nearest old one"
        )


def _remove_handled_side_files(context: WriteContext, inherited_names: set[str]) -> None:
    """Removes the inherited files from `layout_specific_files`. The rest are reported as left out.

    A meta file that no target rank inherits is no loss, so it is removed too.
    """
    for name in list(context.layout_specific_files):
        if name in inherited_names or name.endswith(META_FILE):
            del context.layout_specific_files[name]
