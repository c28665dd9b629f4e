"""Writes each rank's folder."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product

from ...conventions import cuts
from ...errors import some
from ...formats.output import OutputFile
from ...formats.paddle_file import read_state_dict, unnamed
from ...formats.pickle_writer import lay_out
from ...model.files import FleetFiles
from ...model.job import Job
from ..common.layout import WriteContext
from ..common.rank_writer import KEEP_BATCH, StageWriter, degrees_advice
from ..common.side_files import SCHEDULER, config_files
from .folders import META, OPTIMIZER, WEIGHTS, rank_folder, wrapper

RNG, NO_RNG = "cuda_rng_state", -1
_ARGUMENTS = {
    "pp": "pp_degree",
    "vp": "virtual_pp_degree",
    "mp": "mp_degree",
    "sharding": "sharding_degree",
}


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


def _seg_method(job: Job) -> str:
    bounds = job.pipeline.cuts.value
    if bounds == cuts.by_layer(job.pipeline.blocks.value, bounds[-1], len(bounds) - 1):
        return 'seg_method="layer:<the class of your blocks>"'
    is_uniform = bounds == cuts.uniform(bounds[-1], job.pp.value)
    return f"seg_method={list(bounds[:-1])}" + ', which is "uniform"' * is_uniform


def advise(context: WriteContext) -> list[str]:
    model, lines = context.model, [degrees_advice(context, _ARGUMENTS)]
    is_the_jobs_own = any(parameter.optimizer_entry for _, parameter in model.parameters())
    if context.degrees.pp > 1 and not is_the_jobs_own:
        lines.append(f"Cut the pipeline with {_seg_method(context.job)}.")
    if model.step is None and model.has_optimizer:
        lines.append(f"The source records no step, so {META} says 0.")
    may_be_lost = model.optimizer is not None and not model.optimizer.extras
    if may_be_lost and context.source_job.files.has_whole_tensors:
        lines.append(
            f"The source has no LR scheduler. If the job has one, save its state as {SCHEDULER} "
            "in the source, and convert again."
        )
    if not (model.has_optimizer or context.is_same_layout):
        return lines
    if context.request.reset_rng or not context.is_same_layout:
        return [*lines, KEEP_BATCH, "Random state is reset: the job starts it from its seed."]
    return [
        *lines,
        KEEP_BATCH,
        "Random state is copied, not converted: dropout masks will differ from the old job's.",
        "On nodes with another number of GPUs, convert with --reset_rng.",
    ]
