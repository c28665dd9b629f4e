"""The Trainer's per-rank layout: model_state.tp00_pp01.pdparams, optimizer.tp00_pp01.pdopt."""

from __future__ import annotations

from msgspec.structs import replace

from ...errors import InputError
from ...families.catalog import family_of, libraries
from ...model.files import TrainerFiles
from ...model.job import Job
from ...model.model import Adapter, Model
from ...model.notes import Notes
from ...model.request import Request
from ..common.capacity import Capacity, assign_trainer
from ..common.layout import Layout
from ..common.trainer_files import RANK_FILES
from . import advice, reader, writer


class Trainer(Layout):
    name = "trainer"
    capacity = Capacity(TrainerFiles, ("pp", "vp", "mp", "sharding", "ep"), ("v1", "v2", "stage2"))
    _tensor_files = (
        r"((lora_)?model_state|optimizer)(\.\w+)?\.pd(params|opt)|model_meta\.json"
        r"|model\.((tp|pp|shard|moe|moe_sharding)\d+_?)+\.safetensors"
    )
    _own_files = RANK_FILES + r"|shard_meta\..*\.json|static_name_to_dyg_name\.json"
    _file_options = ("save_sharded_model", "reset_rng")

    recognises_source = staticmethod(reader.recognises)
    read_checkpoint = staticmethod(reader.read)
    find_awaited_file = staticmethod(reader.awaited)
    lay_out_files = staticmethod(writer.write)
    compose_advice = staticmethod(advice.compose_advice)

    def plan_target_job(self, model: Model, pattern: Job, request: Request, notes: Notes) -> Job:
        job = self.capacity.rank_by_rank(model, pattern, request, notes)
        job = assign_trainer(model, job, request)
        job = replace(job, key_style=self.capacity.model_keys(request))
        _refuse_expert_groups(model, job)
        return replace(job, files=replace(job.files, has_adapter_files=isinstance(model, Adapter)))


def _refuse_expert_groups(model: Model, job: Job) -> None:
    """Only moeNN files are written, which few of such a library's models can load."""
    family, library = family_of(model, job), libraries()[job.library.value]
    has_moe_suffix = job.get_layout_files(TrainerFiles).has_moe_suffix
    has_moe_files = has_moe_suffix or family is None or family.build.old_imports
    if job.ep.value > 1 and library.has_expert_degree and not has_moe_files:
        raise InputError(
            f"{library.title}'s per-rank files with ep={job.ep.value} are read, but not written\n"
            "Pass --dst_layout flex or unified, which it resumes from at any ep, or --dst_ep 1."
        )
