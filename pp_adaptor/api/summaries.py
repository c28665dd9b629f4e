"""Summarises each pipeline stage of a model, for the reports of the commands adapt and peek.

A pipeline is a list of *entries*, which are layers or functions. A *block* is an entry that is a
transformer layer. Each of `model.layers` holds one entry's parameters, and has that entry's index.
"""

from __future__ import annotations

from ..conventions.keys import group_keys_by_tensor, list_state_dict_items
from ..model.job import Job
from ..model.model import LOSS_INDEX, WEIGHT, Model
from .reports import StageSummary


def summarise_stages(model: Model, job: Job) -> list[StageSummary]:
    block_entries = job.pipeline.blocks.value  # `.value` drops the record of how it is known.
    block_number_by_entry = {entry: number for number, entry in enumerate(block_entries)}
    return [
        _summarise_stage(model, job, stage, block_number_by_entry) for stage in range(job.pp.value)
    ]


def _summarise_stage(
    model: Model, job: Job, stage: int, block_number_by_entry: dict[int, int]
) -> StageSummary:
    """Summarises one stage. A tensor that the stage has under several keys counts once."""
    entries = {layer.index for layer in model.layers if layer.stage == stage}
    entries.discard(LOSS_INDEX)  # The loss layer is no entry of the pipeline.
    block_numbers = sorted(
        block_number_by_entry[entry] for entry in entries if entry in block_number_by_entry
    )
    element_count = 0
    byte_count = 0
    state_dict_items = list_state_dict_items(model, job, stage)
    for _tied_keys, parameter in group_keys_by_tensor(state_dict_items):
        weight_parts = parameter.state.get(WEIGHT, ())  # Tensor parallelism splits it into parts.
        element_count += sum(part.size for part in weight_parts)
        byte_count += parameter.nbytes  # This includes its optimizer state.
    return StageSummary(
        stage=stage,
        entries=sorted(entries),
        blocks=len(block_numbers),
        parameters=element_count,
        bytes=byte_count,
        layers=block_numbers,  # In the report, "layers" means transformer layers.
    )
