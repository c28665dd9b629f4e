"""Gives indexed checkpoints as lazy whole tensors, by key and role, whatever their layouts.

A *whole* tensor is one whose tensor-parallel (mp) parts are joined. A *role* says what a tensor is
to its parameter: the weight, the master weight, or a *slot* of the optimizer such as `moment1_0`.
A model's *form* is its keys and shapes, which differ between libraries.

The converter's own planner and steps do the work. Only the steps that change the form are run, so
every dtype and every role stays as it was saved. Tensors are read only to compare their copies.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from ..changes.dequantising import dequantise_weights
from ..changes.optimizer_state import drop_uncuttable_slots
from ..conventions.block_scales import read_block_size
from ..errors import InputError, list_some
from ..extract import Extraction
from ..families.catalog import TRANSFORMERS
from ..model import steps
from ..model.facts import assumed, proved
from ..model.files import PeftFiles, SingleFiles
from ..model.job import Job
from ..model.model import WEIGHT, Model, Parameter
from ..model.notes import Notes
from ..model.request import Request
from ..model.tensor import Tensor
from ..model.values import Reader
from ..segment import ties
from ..segment.example import Example
from ..segment.example_form import orient_head_like_example
from ..segment.pairing import list_tensors, pair_with_whole_example
from ..segment.plan import plan_conversion
from ..segment.replicas import Replicas
from ..segment.run import run_steps, start_work
from ..segment.work import Checkpoint, Work

_FORM_STEPS = (
    steps.ChooseCopies,
    steps.CheckSplits,
    steps.JoinTensorParallel,
    steps.SpellKeys,
    steps.FromTransformers,
    steps.ToTransformers,
    steps.FromPeft,
    steps.ToPeft,
    steps.ChangeLibrary,
    steps.MatchFusions,
)

TensorsByRole = dict[str, Tensor]


@dataclass(frozen=True)
class WholeModel:
    """A whole model is a checkpoint in which no tensor is split."""

    name: str
    """`name` is what a message calls the checkpoint."""
    checkpoint: Checkpoint
    """This is the model with its job, at mp=1. It lists a tied weight under each of its keys."""
    tensors: dict[str, TensorsByRole]
    """These are in the model's order. A tied weight or a shared layer has only its first key."""


def make_whole(
    source: Extraction, reader: Reader, notes: Notes, replicas: str | None = None
) -> WholeModel:
    """Returns a checkpoint in its own library's form, with the unpipelined model's keys if known.

    `replicas` is the value of --replicas. Without it, copies that are far apart are refused.
    """
    name = str(source.storage)
    checkpoint = Checkpoint(source.model, source.job)
    if source.job.mp.value > 1:
        checkpoint = checkpoint._replace(model=_leave_out_uncuttable_slots(source.model, notes))
    if not _is_pytorch(source.job):
        target = Job(
            files=SingleFiles(), library=source.job.library, key_style=assumed("model if known")
        )
        work = _run_form_steps(checkpoint, target, None, Request(replicas=replicas), reader, notes)
        job = work.source.replace_parallelism(mp=proved(1))
        checkpoint = Checkpoint(merge_ties(work.model, work.replicas, notes), job)
    return WholeModel(name, checkpoint, _collect_tensors(checkpoint.model))


def bring_to_one_form(
    models: Sequence[WholeModel], pattern: WholeModel, reader: Reader, notes: Notes
) -> list[WholeModel]:
    """Returns the models with `tensors` that have the pattern's keys, order and shapes.

    FP8 weights are multiplied by their scales, and so become float32. It refuses a model that is
    not the pattern's, and names the first key that differs.
    """
    pattern = _dequantise(pattern)
    return [_take_form(_dequantise(model), pattern, reader, notes) for model in models]


def _leave_out_uncuttable_slots(model: Model, notes: Notes) -> Model:
    """Drops the slots that describe one mp rank's part and cannot be joined into a whole tensor."""
    roles = {role for _, p in model.parameters() for role in p.list_uncuttable_slots()}
    if not roles:
        return model
    notes.add_notice(f"left out, as the mp ranks' cannot be joined: {list_some(sorted(roles))}")
    return drop_uncuttable_slots(model)


def _is_pytorch(job: Job) -> bool:
    return job.library.value == TRANSFORMERS


def _run_form_steps(
    source: Checkpoint,
    target: Job,
    example: Example | None,
    request: Request,
    reader: Reader,
    notes: Notes,
) -> Work:
    plan = plan_conversion(source, target, request, example)
    work = start_work(plan, source, request, reader, notes)
    run_steps([step for step in plan.steps if isinstance(step, _FORM_STEPS)], work)
    return work


def merge_ties(model: Model, replicas: Replicas, notes: Notes) -> Model:
    """Gives all uses of a tensor the state of the copy that was trained, whatever their stages."""
    model = ties.merge_shared_layers(model, replicas, notes, across_stages=True)
    # `merge_tied_weights` merges only within a stage, so it is shown all layers on stage 0.
    on_one_stage = model.replace_layers(replace(layer, stage=0) for layer in model.layers)
    merged_model = ties.merge_tied_weights(on_one_stage, replicas, notes)
    return model.replace_layers(
        layer.replace_parameters(merged_layer.parameters)
        for layer, merged_layer in zip(model.layers, merged_model.layers)
    )


def _collect_tensors(model: Model) -> dict[str, TensorsByRole]:
    return {
        tensor.key: _get_tensors_by_role(tensor.first_use.parameter)
        for tensor in list_tensors(model)
    }


def _get_tensors_by_role(parameter: Parameter) -> TensorsByRole:
    # At mp=1 a value is one tensor. Only scalar state may still have a copy for each rank.
    return {role: value[0] for role, value in parameter.state.items()}


def _dequantise(whole: WholeModel) -> WholeModel:
    model, job = whole.checkpoint
    if not _is_pytorch(job) or not read_block_size(model.config):
        return whole
    model = dequantise_weights(model, "float32", Notes())  # In float32 there is no loss to note.
    return WholeModel(whole.name, Checkpoint(model, job), _collect_tensors(model))


def _take_form(whole: WholeModel, pattern: WholeModel, reader: Reader, notes: Notes) -> WholeModel:
    try:
        if not _is_pytorch(pattern.checkpoint.job):
            whole = _take_paddle_form(whole, pattern, reader, notes)
        elif not _is_pytorch(whole.checkpoint.job):
            whole = _take_pytorch_form(whole, pattern, reader, notes)
    except InputError:
        # If the models are of different families, that is the real cause of the error, so we report
        # the first key that differs instead.
        families = {model.checkpoint.model.family.value for model in (whole, pattern)}
        if len(families - {""}) > 1:
            _refuse_other_model(whole, pattern)
        raise
    _refuse_other_model(whole, pattern)
    tensors = {key: whole.tensors[key] for key in pattern.tensors}
    return WholeModel(whole.name, whole.checkpoint, tensors)


def _take_paddle_form(
    whole: WholeModel, pattern: WholeModel, reader: Reader, notes: Notes
) -> WholeModel:
    """Converts a model as --like would. A tensor that the pattern lacks keeps its own key."""
    example = Example(*pattern.checkpoint)
    target = Job(files=SingleFiles(), library=example.job.library)
    work = _run_form_steps(whole.checkpoint, target, example, Request(), reader, notes)
    model = work.model
    if work.is_rebuilt:
        model = orient_head_like_example(model, work.family, example)
    pairing = pair_with_whole_example(model, work.source, example)
    tensors = {
        tensor.key: _get_tensors_by_role(tensor.first_use.parameter)
        for tensor in pairing.only_in_source
    }
    for pair in pairing.pairs:
        tensors[pair.example.key] = _get_tensors_by_role(pair.source.first_use.parameter)
    return WholeModel(whole.name, Checkpoint(model, work.source), tensors)


def _take_pytorch_form(
    whole: WholeModel, pattern: WholeModel, reader: Reader, notes: Notes
) -> WholeModel:
    """Converts a model as an export to transformers or to PEFT would."""
    pattern_job = pattern.checkpoint.job
    files = pattern_job.files if isinstance(pattern_job.files, PeftFiles) else SingleFiles()
    target = Job(files=files, library=pattern_job.library)
    work = _run_form_steps(whole.checkpoint, target, None, Request(), reader, notes)
    return WholeModel(whole.name, Checkpoint(work.model, pattern_job), _collect_tensors(work.model))


def _refuse_other_model(whole: WholeModel, pattern: WholeModel) -> None:
    difference = _find_first_difference(whole, pattern)
    if difference:
        raise InputError(
            f"the checkpoints are not of one model: {difference}\n"
            "Pass saves of one model. `pp-adapt peek --tensors` lists what each holds."
        )


def _find_first_difference(whole: WholeModel, pattern: WholeModel) -> str:
    """Describes the first key in which two models of one form differ, or returns ""."""
    for key, pattern_tensors in pattern.tensors.items():
        if key not in whole.tensors:
            return f"{key} is in {pattern.name}, but not in {whole.name}"
        shape = _find_shape(whole.tensors[key])
        pattern_shape = _find_shape(pattern_tensors)
        if shape != pattern_shape:
            return f"{key} is {pattern_shape} in {pattern.name}, but {shape} in {whole.name}"
    for key in whole.tensors:
        if key not in pattern.tensors:
            return f"{key} is in {whole.name}, but not in {pattern.name}"
    return ""


def _find_shape(tensors: TensorsByRole) -> list[int]:
    """Returns a parameter's shape, which is that of its weight or else of its largest slot."""
    if WEIGHT in tensors:
        return list(tensors[WEIGHT].shape)
    return list(max(tensors.values(), key=lambda tensor: tensor.size).shape)
