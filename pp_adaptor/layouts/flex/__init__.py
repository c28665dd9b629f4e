"""This package is the flex layout, which paddle.distributed.save_state_dict writes.

Each rank saves a file of shards, which are parts of tensors, and one .metadata file says where in
its tensor each shard belongs. A job of any degrees can load the shards that it needs. `reader` and
`writer` are the entry points, and `target_job` plans the job that a target is written for.
"""

from __future__ import annotations

from ...model.files import FlexFiles
from ...model.job import Job
from ...model.model import Model
from ...model.notes import Notes
from ...model.request import Request
from ..common.capacity import Capacity
from ..common.layout import Layout
from ..common.trainer_files import RANK_FILES
from . import advice, folders, reader, target_job, writer


class Flex(Layout):
    """A flex checkpoint is one folder of shards and metadata. A Trainer saves several of them."""

    name = "flex"
    # The capacity says which kinds of parallelism this layout can store.
    capacity = Capacity(
        FlexFiles,
        degrees=("pp", "vp", "mp", "sharding", "dp", "ep"),
        sharding_kinds=("v1", "v2", "stage2", "stage3"),
        keeps_degrees=False,  # A degree that no flag gives is 1, whatever the source has.
    )
    # These are the data and metadata files in any folder, and the optimizer's folders themselves.
    # A conversion writes such files anew, and does not copy the source's as side files.
    _tensor_files = (
        r"((model_state|optimizer_state|master_weight|ema_state)/)?"
        r"(\d+_\d+\.(distcp|safetensors)|\d+\.metadata)|optimizer_state|master_weight"
    )
    # The ranks' RNG states and save markers mean nothing in another layout, so they are left out of
    # a target in one. For a flex target, the writer decides what becomes of them.
    _layout_specific_files = RANK_FILES
    _file_options = ("reset_rng",)  # The writer supports --reset_rng.

    recognises_source = staticmethod(folders.is_flex_checkpoint)
    find_awaited_file = staticmethod(folders.find_awaited_file)
    list_stored_tensors = staticmethod(folders.list_whole_tensors)
    read_checkpoint = staticmethod(reader.read_checkpoint)
    lay_out_files = staticmethod(writer.lay_out_files)
    compose_advice = staticmethod(advice.compose_advice)

    def plan_target_job(self, model: Model, pattern: Job, request: Request, notes: Notes) -> Job:
        """Returns the target's job, with the degrees that the user's `request` asks for.

        `pattern` is the job to imitate: that of the --like checkpoint, or else the source's.
        """
        return target_job.plan_flex_job(self.capacity, model, pattern, request, notes)
