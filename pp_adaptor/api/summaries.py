"""Describes a model's stages, for reports."""

from __future__ import annotations

from ..conventions.keys import each_tensor_once, stage_keys
from ..model.job import Job
from ..model.model import LOSS_INDEX, WEIGHT, Model
from .reports import StageSummary


def stage_summaries(model: Model, job: Job) -> list[StageSummary]:
    blocks = {entry: number for number, entry in enumerate(job.pipeline.blocks.value)}

    def summary(stage: int) -> StageSummary:
        own = {e.index for e in model.layers if e.stage == stage and e.index != LOSS_INDEX}
        held = [parameter for _, parameter in each_tensor_once(stage_keys(model, job, stage))]
        elements = sum(tensor.size for p in held for tensor in p.state.get(WEIGHT, ()))
        layers = sorted(blocks[entry] for entry in own & blocks.keys())
        size = sum(parameter.nbytes for parameter in held)
        return StageSummary(stage, sorted(own), len(layers), elements, size, layers)

    return [summary(stage) for stage in range(job.pp.value)]
