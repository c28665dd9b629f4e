"""The unified layout is a Trainer's checkpoint of whole tensors, which loads at any degrees.

It has up to three sets of safetensors files: the weights, their float32 master weights, and the
optimizer's slots, such as Adam's moments, under <the weight's key>/<slot>. A LoRA is the exception:
its tp ranks' parts lie side by side, so it loads only at the tensor degree it was saved at.

This module plans such a target, and lays out its files, which means describing their bytes without
writing them. `reader` reads one. Both mp and tp mean the tensor-parallel degree. A role
says which of a parameter's tensors is meant: the weight, the master weight or a slot.
"""

from __future__ import annotations

from collections.abc import Iterator

from msgspec.structs import replace

from ...errors import InputError
from ...families.catalog import load_libraries
from ...formats.output import OutputFile
from ...model.facts import assumed, given_or
from ...model.files import UnifiedFiles
from ...model.job import Job
from ...model.model import MASTER, WEIGHT, Adapter, Model, Parameter
from ...model.notes import Notes
from ...model.request import Request
from ...model.tensor import Tensor, concatenate
from ..common import trainer_files
from ..common.advice import Advice, spell_arguments
from ..common.capacity import Capacity, assign_trainer
from ..common.layout import Layout, WriteContext
from ..common.shards import NUMPY_TAG, PYTORCH_TAG, lay_out_shards
from ..common.side_files import lay_out_config_files
from ..common.source import Source
from ..common.trainer_advice import choose_format_arguments, list_resuming_remarks
from ..common.turned_weights import list_transposed_sublayers, transpose_weights
from .reader import (
    HAS_MASTERS_FIELD,
    LORA_STEM,
    MASTERS_STEM,
    MODEL_STEM,
    OPTIMIZER_STEM,
    UnifiedTensors,
    is_unified_checkpoint,
    read_unified_checkpoint,
)


class Unified(Layout):
    name = "unified"
    # The capacity is the parallelism that the layout can hold: only mp, and that only for a LoRA.
    # With `keeps_degrees=False`, a degree defaults to 1 and not to the source's.
    capacity = Capacity(UnifiedFiles, degrees=("mp",), keeps_degrees=False)
    _tensor_files = (
        r"(model|peft_model|optimizer|master_weights)(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
        r"|(optimizer|master_weights)(\.\w+)?\.safetensors(_shard_\d+)?"
    )
    _layout_specific_files = trainer_files.RANK_FILES
    _file_options = ("reset_rng",)

    def recognises_source(self, source: Source) -> bool:
        return is_unified_checkpoint(source)

    def read_checkpoint(self, source: Source) -> tuple[Model, Job]:
        return read_unified_checkpoint(source)

    def find_awaited_file(self, source: Source, wants_optimizer: bool) -> str:
        # This names a file that an unfinished save still lacks. No saved_signal_* files are needed.
        return trainer_files.find_awaited_file(source, wants_optimizer, expected_signals=0)

    def plan_target_job(self, model: Model, pattern: Job, request: Request, notes: Notes) -> Job:
        """Returns the target's job. `pattern` is the job of --like, or else the source's."""
        job = self.capacity.plan_job(model, pattern, request, notes)
        is_lora = isinstance(model, Adapter)
        if is_lora:
            # A flex checkpoint (Paddle's distributed format) loads at any tp, and PaddleFormers
            # loads an adapter that was converted from one only at tp=1.
            default_mp = 1 if pattern.layout == "flex" else pattern.mp.value
            mp = given_or(request.degrees.get("mp"), assumed(default_mp))
            job = job.replace_parallelism(mp=mp)
        elif job.mp.value > 1:
            raise InputError(
                "the unified layout holds whole tensors, and a job resumes from it at any degrees\n"
                "Leave out --dst_mp, or pass --dst_layout trainer for one file per rank."
            )
        self.capacity.check_rank_count(job, job.mp.value, request)
        # The caveat is any doubt left from reading the source, such as a guessed dtype. It is
        # reported as an assumption, or raised as an error if the files contradict it.
        notes.assume(model.caveat)
        job = assign_trainer(model, job, request)  # It ensures a library that has a Trainer.
        files = replace(job.files, has_adapter_files=is_lora)
        return replace(job, files=files, key_style=self.capacity.require_model_keys(request))

    def lay_out_files(self, context: WriteContext) -> Iterator[OutputFile]:
        # Each set of tensors goes into one file, since a job of one process reads no second one.
        tensors = _collect_whole_tensors(context)
        yield from _lay_out_weights(tensors.weights, context)
        if context.model.has_optimizer:
            fields = {HAS_MASTERS_FIELD: bool(tensors.masters)}
            yield from lay_out_shards(OPTIMIZER_STEM, tensors.slots, NUMPY_TAG, index_fields=fields)
        if tensors.masters:
            yield from lay_out_shards(MASTERS_STEM, tensors.masters, NUMPY_TAG)
        yield from lay_out_config_files(context, tp=1, pipe=False)
        yield from trainer_files.lay_out_progress_files(context)  # The LR scheduler and the step.
        yield from trainer_files.lay_out_random_state(context)

    def compose_advice(self, context: WriteContext) -> Advice:
        library = load_libraries()[context.job.library.value]
        resume = f"Resume with {spell_arguments(choose_format_arguments(context))}"
        remarks = list_resuming_remarks(context)
        if isinstance(context.model, Adapter):
            step = f"{resume}, at {library.arguments['mp']}={context.degrees.mp}."
            return Advice.from_steps([step], remarks)

        # Only resuming loads optimizer state. Some libraries load even bare weights that way.
        if context.model.has_optimizer or library.loads_unified_by_resuming:
            steps = [f"{resume}, at any degrees."]
        else:
            steps = ["Load with from_pretrained, at any degrees."]
        if library.saves_as_pytorch and not _choose_transposed_sublayers(context):
            steps.append("Set convert_from_hf=False, since no weight is saved transposed.")
        return Advice.from_steps(steps, remarks)


def _collect_whole_tensors(context: WriteContext) -> UnifiedTensors:
    tensors = UnifiedTensors()
    has_masters = any(MASTER in parameter.state for _, parameter in context.model.parameters())
    # A tied parameter is listed under each of its keys, where a job of several ranks looks for it.
    # The target has no pipeline, so stage 0 is the whole model.
    for key, parameter in context.list_stage_keys(stage=0):
        state = _concatenate_tp_parts(parameter)
        weight = state.pop(WEIGHT)
        tensors.weights[key] = weight
        has_optimizer_state = bool(state)
        if has_masters and has_optimizer_state:
            # A float32 weight has no master weight, so the Trainer saves the weight in its place.
            tensors.masters[key] = state.pop(MASTER, weight)
        for slot, tensor in state.items():
            tensors.slots[f"{key}/{slot}"] = tensor
    return tensors


def _concatenate_tp_parts(parameter: Parameter) -> dict[str, Tensor]:
    """Returns a parameter's tensors by role, with the parts of a LoRA's tp ranks side by side."""
    state = {}
    for role, parts in parameter.state.items():
        if parameter.is_elementwise(role):
            state[role] = concatenate(parts, parameter.axis or 0)
        else:
            state[role] = parts[0]  # It is a scalar, and is the same on all ranks.
    return state


def _lay_out_weights(weights: dict[str, Tensor], context: WriteContext) -> list[OutputFile]:
    if isinstance(context.model, Adapter):
        return lay_out_shards(LORA_STEM, weights, NUMPY_TAG, index_fields={"type": "lora"})
    if sublayers := _choose_transposed_sublayers(context):
        return lay_out_shards(MODEL_STEM, transpose_weights(weights, sublayers), PYTORCH_TAG)
    return lay_out_shards(MODEL_STEM, weights, NUMPY_TAG)


def _choose_transposed_sublayers(context: WriteContext) -> list[str]:
    """Returns the sublayers whose weights a full model's job expects in PyTorch's orientation.

    A job expects the orientation that it saves. So if the library is unchanged, we infer it from
    the format tag in the source's safetensors headers. Otherwise the library's default applies.
    """
    library_name = context.job.library.value
    saved_tag = context.job.get_layout_files(UnifiedFiles).weights_format
    if saved_tag and library_name == context.source_job.library.value:
        is_transposed = saved_tag == PYTORCH_TAG
    else:
        is_transposed = load_libraries()[library_name].saves_as_pytorch
    return list_transposed_sublayers(context.family) if is_transposed else []
