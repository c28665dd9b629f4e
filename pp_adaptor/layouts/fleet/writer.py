"""Writes each rank's folder."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product

from ...errors import some
from ...formats.output import OutputFile
from ...formats.paddle_file import read_state_dict, unnamed
from ...formats.pickle_writer import lay_out
from ...model.files import FleetFiles
from ..common.layout import WriteContext
from ..common.rank_writer import StageWriter
from ..common.side_files import config_files
from .folders import META, OPTIMIZER, WEIGHTS, rank_folder, wrapper

RNG, NO_RNG = "cuda_rng_state", -1


def write(context: WriteContext) -> Iterator[OutputFile]:
    model, degrees, prefix = context.model, context.degrees, wrapper(context.model, context.job)
    carried: set[str] = set()
    for stage in range(degrees.pp):
        writer = StageWriter(
            context, [(prefix + key, p) for key, p in context.list_stage_keys(stage)]
        )
        for mp, sharding in product(range(degrees.mp), range(degrees.sharding)):
            folder = rank_folder(mp, sharding, stage, context.request.no_rank_folder)
            yield writer.weights(folder + WEIGHTS, mp, sharding)
            if model.has_optimizer:
                yield writer.optimizer(folder + OPTIMIZER, mp, sharding)
            inherited = _inherited(context, mp, sharding, stage)
            carried.update(inherited.values())
            yield from _side_files(context, folder, inherited)
    _note_carried(context, carried)
    if context.source_job.files.has_config or model.config is None:
        yield from config_files(context, tp=degrees.mp)


def _inherited(context: WriteContext, mp: int, sharding: int, stage: int) -> dict[str, str]:
    """The side files of the source rank that is nearest to a target rank."""
    old = context.source_job.degrees
    if not context.source_job.get_layout_files(FleetFiles).has_rank_folders:
        return {META: META} if META in context.layout_side_files else {}
    stage = old.pp - 1 if stage == context.degrees.pp - 1 > 0 else min(stage, old.pp - 1)
    folder = rank_folder(mp % old.mp, sharding % old.sharding, stage)
    return {
        name.removeprefix(folder): name
        for name in context.layout_side_files
        if name.startswith(folder)
    }


def _side_files(
    context: WriteContext, folder: str, inherited: dict[str, str]
) -> Iterator[OutputFile]:
    for name, own in inherited.items():
        if name == META and context.request.reset_rng:
            meta = unnamed(read_state_dict(context.layout_side_files[own]))
            yield OutputFile(folder + name, lay_out(meta | {RNG: NO_RNG}))
        else:
            yield context.copy_source_file(own, folder + name)
    if not context.is_same_layout:
        meta = {"epoch": context.model.epoch or 0, "step": context.model.step or 0, RNG: NO_RNG}
        yield OutputFile(folder + META, lay_out(meta))


def _note_carried(context: WriteContext, carried: set[str]) -> None:
    unconverted = {name.partition("/")[2] for name in carried if not name.endswith(META)}
    if unconverted and context.degrees != context.source_job.degrees:
        context.notes.add_notice(
            f"each rank has its own {some(sorted(unconverted))}, which cannot be converted: "
            "a new rank gets the copy of the nearest old one"
        )
    for name in [
        name for name in context.layout_side_files if name in carried or name.endswith(META)
    ]:
        del context.layout_side_files[name]
