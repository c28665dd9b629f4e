"""This package is the fleet layout, which has a folder mp_XX_sharding_XX_pp_XX for each rank.

Jobs that use Paddle's fleet API without a Trainer save it. Each rank loads only its own folder, so
a target must fit the job's degrees exactly. A job's keys are of one of two styles: a PipelineLayer
numbers its entries ("pipeline"), and any other model has names of its own ("model").

An entry is one item of a PipelineLayer's list, and a block is an entry that is a transformer layer.
`pattern` is the job that supplies a target's defaults: the source's, or that of --like.
"""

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
from .folders import META_FILE, OPTIMIZER_FILE, RANK_FOLDER, WEIGHTS_FILE, choose_key_prefix

_FOLDER = RANK_FOLDER.pattern


class Fleet(Layout):
    """A fleet checkpoint has a folder for each rank, or the bare files of a job of one process."""

    name = "fleet"
    capacity = Capacity(
        FleetFiles, degrees=("pp", "vp", "mp", "sharding"), sharding_kinds=("v1", "v2", "stage2")
    )
    # `_tensor_files` matches the files of weights and optimizer state. `_layout_specific_files`
    # matches the side files that mean nothing in another layout.
    _tensor_files = rf"{_FOLDER}|({_FOLDER}/)?(model\.pdparams|model_state\.pdopt)"
    # PaddleFleetX's auto_infer/ describes the old degrees, and so is stale after a conversion.
    _layout_specific_files = rf"{_FOLDER}/.*|meta_state\.pdopt|auto_infer/.*"
    # These are the output options that this layout supports.
    _file_options = ("no_rank_folder", "reset_rng")

    read_checkpoint = staticmethod(reader.read_checkpoint)
    lay_out_files = staticmethod(writer.lay_out_files)
    compose_advice = staticmethod(advice.compose_advice)

    def recognises_source(self, source: Source) -> bool:
        names = source.top_names
        if any(RANK_FOLDER.fullmatch(name) for name in names):
            return True
        # A file of weights with no optimizer file or meta file beside it may be of any job.
        return WEIGHTS_FILE in names and (OPTIMIZER_FILE in names or META_FILE in names)

    def plan_target_job(self, model: Model, pattern: Job, request: Request, notes: Notes) -> Job:
        """Returns the requested job, with defaults from `pattern`."""
        job = self.capacity.plan_per_rank_job(model, pattern, request, notes)
        degrees = job.degrees
        if request.no_rank_folder and degrees.world_size > 1:
            raise InputError(f"--no_rank_folder is for a job of one process, not for {degrees}")
        has_stage2_sharding = isinstance(job.sharding_plan.value, Stage2) and degrees.sharding > 1
        if has_stage2_sharding and degrees.pp > 1:
            raise InputError(
                "a job with stage 2 sharding has no pipeline\n"
                "Pass --dst_pp 1, or --dst_sharding_kind v1."
            )
        if request.dst_keys:
            return job
        return replace(job, key_style=self._choose_default_key_style(pattern, job))

    def _choose_default_key_style(self, pattern: Job, job: Job) -> Fact[KeyStyle]:
        """Returns the style of keys for a target job, when --dst_keys is not given."""
        # A fleet pipeline that has saved "model" keys translates them itself, so it keeps them.
        is_pattern_a_fleet_pipeline = pattern.layout == self.name and pattern.pp.value > 1
        if job.key_style.value == "pipeline" or is_pattern_a_fleet_pipeline:
            return job.key_style
        if job.pp.value > 1:
            return assumed("pipeline")
        if pattern.key_style.is_given:  # An earlier conversion was told, and its manifest says so.
            return pattern.key_style
        return assumed(  # The two texts are the assumption and the remedy that the user is shown.
            "model",
            "the job builds the unpipelined model",
            "If so, pass --dst_keys model. If it builds a PipelineLayer, pass --dst_keys pipeline.",
        )

    def find_awaited_file(self, source: Source, wants_optimizer: bool) -> str:
        """Returns a file whose absence shows that the save is unfinished, or "" if there is none.

        It looks for meta_state.pdopt, which each rank writes last.
        """
        has_optimizer_files = any(name.endswith(".pdopt") for name in source.files)
        # A save of weights alone may lack the meta file. One with optimizer files needs it, even
        # if only its weights are wanted.
        if not wants_optimizer and not has_optimizer_files:
            return ""
        folders = [f"{name}/" for name in source.top_names if RANK_FOLDER.fullmatch(name)]
        for folder in folders or [""]:
            name = folder + META_FILE
            # An irregular file, such as a broken link, counts as present.
            if name not in source.files and name not in source.irregular_files:
                return name
        return ""

    def may_lack_ranks(self, model: Model, job: Job) -> bool:
        """Returns whether the save looks as if its last stages had not begun to write.

        It does if a lone rank has a pipeline's keys, or if the model ends with a block, and so
        has no final norm or head.
        """
        if job.degrees.world_size == 1 and model.has_pipeline_keys:
            return True
        block_entries = job.pipeline.blocks.value
        return model.layers[-1].index in block_entries

    def spell_stored_key(self, key: str, model: Model, job: Job) -> str:
        """Returns the key as the files have it, with the prefix that a model wrapper adds."""
        return choose_key_prefix(model, job) + key
