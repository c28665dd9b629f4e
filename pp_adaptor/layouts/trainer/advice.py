"""This module tells the user how to resume a Trainer from a converted per-rank checkpoint."""

from __future__ import annotations

from ...model.files import TrainerFiles
from ..common.advice import Advice
from ..common.layout import WriteContext
from ..common.trainer_advice import advise_on_resuming
from .writer import has_moe_suffix, is_sharded_model


def compose_advice(context: WriteContext) -> Advice:
    """Returns the usual advice on resuming, plus the switches that decide which files a rank opens.

    A switch is a boolean Trainer argument. One that must be False is listed only if the source's
    job had it on. `context.degrees` are the target's, and ep is the expert-parallel degree.
    """
    switches = []
    if has_moe_suffix(context):  # The target's file names contain `moe00`, `moe01` and so on.
        switches.append(f"use_expert_parallel=True, over {context.degrees.ep} data-parallel ranks")
    elif context.source_job.degrees.ep > 1:
        switches.append("use_expert_parallel=False")

    if is_sharded_model(context):  # The weights too are spread over the sharding ranks.
        switches.append("load_sharded_model=True")
    elif context.source_job.get_layout_files(TrainerFiles).is_sharded_model:
        switches.append("load_sharded_model=False")
    return advise_on_resuming(context, switches)
