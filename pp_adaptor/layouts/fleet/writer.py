"""Writes each rank's folder."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product

from ...conventions import cuts
from ...errors import some
from ...formats.output import OutputFile
from ...formats.paddle_file import read_state_dict, unnamed
from ...formats.pickle_writer import lay_out
from ...model.job import Job
from ..common.layout import Writing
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


def write(writing: Writing) -> Iterator[OutputFile]:
    model, degrees, prefix = writing.model, writing.degrees, wrapper(writing.model, writing.job)
    carried: set[str] = set()
    for stage in range(degrees.pp):
        writer = StageWriter(writing, [(prefix + key, p) for key, p in writing.keys_of(stage)])
        for mp, sharding in product(range(degrees.mp), range(degrees.sharding)):
            folder = rank_folder(mp, sharding, stage, writing.request.no_rank_folder)
            yield writer.weights(folder + WEIGHTS, mp, sharding)
            if model.has_optimizer:
                yield writer.optimizer(folder + OPTIMIZER, mp, sharding)
            inherited = _inherited(writing, mp, sharding, stage)
            carried.update(inherited.values())
            yield from _side_files(writing, folder, inherited)
    _note_carried(writing, carried)
    if "config" in writing.source_job.dialect or model.config is None:
        yield from config_files(writing, tp=degrees.mp)


def _inherited(writing: Writing, mp: int, sharding: int, stage: int) -> dict[str, str]:
    """The side files of the source rank that is nearest to a target rank."""
    old = writing.source_job.degrees
    if writing.source_job.dialect.get("folders") == "no":
        return {META: META} if META in writing.own_files else {}
    stage = old.pp - 1 if stage == writing.degrees.pp - 1 > 0 else min(stage, old.pp - 1)
    folder = rank_folder(mp % old.mp, sharding % old.sharding, stage)
    return {
        name.removeprefix(folder): name for name in writing.own_files if name.startswith(folder)
    }


def _side_files(writing: Writing, folder: str, inherited: dict[str, str]) -> Iterator[OutputFile]:
    for name, own in inherited.items():
        if name == META and writing.request.reset_rng:
            meta = unnamed(read_state_dict(writing.own_files[own]))
            yield OutputFile(folder + name, lay_out(meta | {RNG: NO_RNG}))
        else:
            yield writing.copy(own, folder + name)
    if not writing.is_same_layout:
        meta = {"epoch": writing.model.epoch or 0, "step": writing.model.step or 0, RNG: NO_RNG}
        yield OutputFile(folder + META, lay_out(meta))


def _note_carried(writing: Writing, carried: set[str]) -> None:
    unconverted = {name.partition("/")[2] for name in carried if not name.endswith(META)}
    if unconverted and writing.degrees != writing.source_job.degrees:
        writing.notes.notice(
            f"each rank has its own {some(sorted(unconverted))}, which cannot be converted: "
            "a new rank gets the copy of the nearest old one"
        )
    for name in [name for name in writing.own_files if name in carried or name.endswith(META)]:
        del writing.own_files[name]


def _seg_method(job: Job) -> str:
    bounds = job.cuts.value
    if bounds == cuts.by_layer(job.blocks.value, bounds[-1], len(bounds) - 1):
        return 'seg_method="layer:<the class of your blocks>"'
    is_uniform = bounds == cuts.uniform(bounds[-1], job.pp.value)
    return f"seg_method={list(bounds[:-1])}" + ', which is "uniform"' * is_uniform


def advise(writing: Writing) -> list[str]:
    model, lines = writing.model, [degrees_advice(writing, _ARGUMENTS)]
    is_the_jobs_own = any(parameter.listing for _, parameter in model.parameters())
    if writing.degrees.pp > 1 and not is_the_jobs_own:
        lines.append(f"Cut the pipeline with {_seg_method(writing.job)}.")
    if model.step is None and model.has_optimizer:
        lines.append(f"The source records no step, so {META} says 0.")
    may_be_lost = model.has_optimizer and not model.optimizer_extras
    if may_be_lost and writing.source_job.saves == "whole tensors":
        lines.append(
            f"The source has no LR scheduler. If the job has one, save its state as {SCHEDULER} "
            "in the source, and convert again."
        )
    if not (model.has_optimizer or writing.is_same_layout):
        return lines
    if writing.request.reset_rng or not writing.is_same_layout:
        return [*lines, KEEP_BATCH, "Random state is reset: the job starts it from its seed."]
    return [
        *lines,
        KEEP_BATCH,
        "Random state is copied, not converted: dropout masks will differ from the old job's.",
        "On nodes with another number of GPUs, convert with --reset_rng.",
    ]
