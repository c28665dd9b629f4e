"""This package is the layout in which a library's Trainer saves files for each rank.

The files have names such as `model_state.tp00_pp01.pdparams` and `optimizer.tp00_pp01.pdopt`.
Each rank loads only its own, so a target must fit the job's degrees exactly.

A layout is a format of checkpoint files. A library is the code base that builds the model, such as
PaddleNLP, and a family is the description of an architecture. To lay out a file is to describe its
bytes without writing them. A job's inferred fields keep their result in `.value`.
"""

from __future__ import annotations

from msgspec.structs import replace

from ...errors import InputError
from ...families.catalog import load_job_family, load_libraries
from ...model.files import TrainerFiles
from ...model.job import Job
from ...model.model import Adapter, Model
from ...model.notes import Notes
from ...model.request import Request
from ..common.capacity import Capacity, assign_trainer
from ..common.layout import Layout
from ..common.trainer_files import RANK_FILES
from . import advice, rank_files, reader, writer


class Trainer(Layout):
    """This is the per-rank layout of PaddleNLP's and PaddleFormers' Trainers."""

    name = "trainer"
    # These are the degrees that may exceed 1, and the kinds of sharding that the files can hold.
    capacity = Capacity(
        TrainerFiles,
        degrees=("pp", "vp", "mp", "sharding", "ep"),
        sharding_kinds=("v1", "v2", "stage2"),
    )
    # These two regexes match the names of the layout's files.
    _tensor_files = (
        r"((lora_)?model_state|optimizer)(\.\w+)?\.pd(params|opt)"  # pickles, with any rank suffix
        r"|model\.((tp|pp|shard|moe|moe_sharding)\d+_?)+\.safetensors"  # only with a rank suffix
        r"|model_meta\.json"
    )
    _layout_specific_files = RANK_FILES + r"|shard_meta\..*\.json|static_name_to_dyg_name\.json"
    # These are the output options that this layout supports.
    _file_options = ("save_sharded_model", "reset_rng")

    recognises_source = staticmethod(rank_files.is_trainer_checkpoint)
    find_awaited_file = staticmethod(rank_files.find_awaited_file)
    read_checkpoint = staticmethod(reader.read_checkpoint)
    lay_out_files = staticmethod(writer.lay_out_files)
    compose_advice = staticmethod(advice.compose_advice)

    def plan_target_job(self, model: Model, pattern: Job, request: Request, notes: Notes) -> Job:
        """Returns the target's job, which runs a Trainer and so saves the unpipelined keys.

        Settings that the request leaves out default to those of `pattern`, which is the job of the
        --like checkpoint or else that of the source.
        """
        job = self.capacity.plan_per_rank_job(model, pattern, request, notes)
        job = assign_trainer(model, job, request)
        job = replace(job, key_style=self.capacity.require_model_keys(request))
        _refuse_expert_groups(model, job)
        files = replace(job.files, has_adapter_files=isinstance(model, Adapter))
        return replace(job, files=files)


def _refuse_expert_groups(model: Model, job: Job) -> None:
    """Refuses ep for a library that divides the experts among its tp and sharding ranks.

    This tool writes experts only into files with a rank suffix such as `moe01` (moeNN files), which
    few models of that library can load. `has_expert_degree` marks such a library.
    """
    family = load_job_family(model, job)
    library = load_libraries()[job.library.value]
    if job.ep.value == 1 or not library.has_expert_degree:
        return
    if job.get_layout_files(TrainerFiles).has_moe_suffix:  # The job has saved such files itself.
        return
    # Earlier releases wrote moeNN files for a model with no family, or with this flag in its
    # family, and those conversions must keep working.
    if family is None or family.build.imports_as_in_0_1_0:
        return
    raise InputError(
        f"{library.title}'s per-rank files with ep={job.ep.value} are read, but not written\n"
        "Pass --dst_layout flex or unified, which it resumes from at any ep, or --dst_ep 1."
    )
