"""The fleet layout: a folder mp_XX_sharding_XX_pp_XX for each rank."""

from __future__ import annotations

from msgspec.structs import replace

from ...errors import InputError
from ...model.facts import Fact, assumed
from ...model.files import FleetFiles
from ...model.job import Job, KeyStyle
from ...model.model import Model
from ...model.notes import Notes
from ...model.request import Request
from ...model.sharding import Stage2
from ..common.capacity import Capacity
from ..common.layout import Layout
from ..common.source import Source
from . import advice, reader, writer
from .folders import FOLDER, META, OPTIMIZER, WEIGHTS, wrapper


class Fleet(Layout):
    name = "fleet"
    capacity = Capacity(FleetFiles, ("pp", "vp", "mp", "sharding"), ("v1", "v2", "stage2"))
    _tensor_files = rf"{FOLDER.pattern}|({FOLDER.pattern}/)?(model\.pdparams|model_state\.pdopt)"
    _own_files = rf"{FOLDER.pattern}/.*|meta_state\.pdopt|auto_infer/.*"
    _file_options = ("no_rank_folder", "reset_rng")

    read_checkpoint = staticmethod(reader.read)
    lay_out_files = staticmethod(writer.write)
    compose_advice = staticmethod(advice.compose_advice)

    def recognises_source(self, source: Source) -> bool:
        is_flat = WEIGHTS in source.top_names and (
            OPTIMIZER in source.top_names or META in source.top_names
        )
        return is_flat or any(map(FOLDER.fullmatch, source.top_names))

    def plan_target_job(self, model: Model, pattern: Job, request: Request, notes: Notes) -> Job:
        job = self.capacity.rank_by_rank(model, pattern, request, notes)
        degrees = job.degrees
        if request.no_rank_folder and degrees.world_size > 1:
            raise InputError(f"--no_rank_folder is for a job of one process, not for {degrees}")
        if isinstance(job.sharding_plan.value, Stage2) and degrees.sharding > 1 and degrees.pp > 1:
            raise InputError(
                "a job with stage 2 sharding has no pipeline\n"
                "Pass --dst_pp 1, or --dst_sharding_kind v1."
            )
        return job if request.dst_keys else replace(job, key_style=self._usual_keys(pattern, job))

    def _usual_keys(self, pattern: Job, job: Job) -> Fact[KeyStyle]:
        # A pipeline that saved the model's keys in this layout maps them itself.
        if job.key_style.value == "pipeline" or (
            pattern.layout == self.name and pattern.pp.value > 1
        ):
            return job.key_style
        if job.pp.value > 1:
            return assumed("pipeline")
        return assumed(
            "model",
            "the job builds the unpipelined model",
            "If it builds a PipelineLayer, pass --dst_keys pipeline.",
        )

    def find_awaited_file(self, source: Source, wants_optimizer: bool) -> str:
        """Each rank writes its meta state last."""
        if not wants_optimizer and not any(name.endswith(".pdopt") for name in source.files):
            return ""
        folders = [f"{name}/" for name in source.top_names if FOLDER.fullmatch(name)] or [""]
        listed = source.files.keys() | source.irregular_files.keys()
        return next((folder + META for folder in folders if folder + META not in listed), "")

    def may_lack_ranks(self, model: Model, job: Job) -> bool:
        is_one_rank = job.degrees.world_size == 1 and model.has_pipeline_keys
        return is_one_rank or model.layers[-1].index in job.pipeline.blocks.value

    def spell_stored_key(self, key: str, model: Model, job: Job) -> str:
        return wrapper(model, job) + key
