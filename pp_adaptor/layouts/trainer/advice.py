"""This module tells the user how a Trainer goes on from a target of per-rank files."""

from __future__ import annotations

from ...model.files import TrainerFiles
from ..common.advice import Advice
from ..common.layout import WriteContext
from ..common.trainer_advice import advise_on_resuming
from .writer import has_moe_suffix, is_sharded_model


def compose_advice(context: WriteContext) -> Advice:
    """Returns a Trainer's usual advice, with the switches that decide which files a rank opens.

    A switch that must be off is named only if the source's job had it on.
    """
    switches = []
    if has_moe_suffix(context):
        switches.append(f"use_expert_parallel=True, over {context.degrees.ep} data-parallel ranks")
    elif context.source_job.degrees.ep > 1:
        switches.append("use_expert_parallel=False")

    if is_sharded_model(context):
        switches.append("load_sharded_model=True")
    elif context.source_job.get_layout_files(TrainerFiles).is_sharded_model:
        switches.append("load_sharded_model=False")
    return advise_on_resuming(context, switches)
