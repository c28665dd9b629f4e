"""The Trainer's per-rank layout: model_state.tp00_pp01.pdparams, optimizer.tp00_pp01.pdopt."""

from __future__ import annotations

from msgspec.structs import replace

from ...model.job import Job
from ...model.model import Model
from ...model.notes import Notes
from ..common.capacity import Capacity, of_a_trainer
from ..common.layout import Layout
from ..common.trainer_files import RANK_FILES
from ..common.wishes import FileStyle, Wishes
from . import reader, writer


class Trainer(Layout):
    name = "trainer"
    _tensor_files = (
        r"((lora_)?model_state|optimizer)(\.\w+)?\.pd(params|opt)|model_meta\.json"
        r"|model\.((tp|pp|shard|moe|moe_sharding)\d+_?)+\.safetensors"
    )
    _own_files = RANK_FILES + r"|shard_meta\..*\.json|static_name_to_dyg_name\.json"
    _styles = ("sharded_model", "reset_rng")

    recognises = staticmethod(reader.recognises)
    read = staticmethod(reader.read)
    awaited = staticmethod(reader.awaited)
    write = staticmethod(writer.write)
    advise = staticmethod(writer.advise)

    def target(
        self, model: Model, pattern: Job, wishes: Wishes, style: FileStyle, notes: Notes
    ) -> Job:
        capacity = Capacity(self.name, ("pp", "vp", "mp", "sharding", "ep"), ("v1", "v2", "stage2"))
        job = capacity.rank_by_rank(model, pattern, wishes, notes)
        return replace(
            job, library=of_a_trainer(model, job, wishes), keys=capacity.model_keys(wishes)
        )
