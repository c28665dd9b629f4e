"""The ways of cutting a pipeline that would have given the source's own stages."""

from __future__ import annotations

from typing import NamedTuple

from ..conventions import cuts
from ..model.job import Blocks, Cuts, Job, Method
from ..model.model import Model
from .blocks import are_cut_by, explains, usual_blocks

MOST_UNSEEN = 3
"""How many functions are reckoned with after the last entry that has keys."""


class Cutting(NamedTuple):
    """What a job gives to Paddle, whatever its degrees."""

    method: Method
    entries: int
    blocks: Blocks = ()

    def at(self, pp: int, vp: int) -> Cuts | None:
        """None where Paddle would refuse these degrees."""
        if self.method == "layer":
            return cuts.by_layer(self.blocks, self.entries, pp * vp)
        return cuts.uniform(self.entries, pp) if vp == 1 and self.entries >= pp else None


def by_layer(job: Job) -> list[Cutting]:
    blocks = job.pipeline.blocks.value, *job.pipeline.blocks.alternatives
    return [Cutting("layer", job.pipeline.entry_count.value, chosen) for chosen in blocks]


def uniformly(job: Job) -> list[Cutting]:
    """Functions at the end of a pipeline leave no trace, so its length is open."""
    unseen = range(MOST_UNSEEN + 1) if job.pipeline.entry_count.doubt else [0]
    return [Cutting("uniform", job.pipeline.entry_count.value + more) for more in unseen]


def is_usual(cutting: Cutting, model: Model, job: Job) -> bool:
    return cutting.blocks in (job.pipeline.blocks.value, *usual_blocks(model))


def explanations(model: Model, job: Job) -> list[Cutting]:
    """The likeliest first. `model` is on the source's stages."""
    pp, vp = job.pp.value, job.vp.value
    layered = [c for c in by_layer(job) if are_cut_by(model, job, c.blocks)]
    uniform = [c for c in uniformly(job) if explains(model, job, c.at(pp, vp))]
    usual = [c for c in layered if is_usual(c, model, job)]
    found = [*usual, *uniform, *(c for c in layered if c not in usual)]
    remembered = [c for c in found if c.method == job.pipeline.method.value]
    if job.pipeline.method.is_recorded and remembered:
        return remembered
    return [*uniform, *layered] if job.pipeline.method.value == "uniform" else found
