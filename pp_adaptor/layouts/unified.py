"""The Trainer's unified layout: whole tensors in safetensors, with slots as <key>/<slot>."""

from __future__ import annotations

import re
from collections.abc import Iterator

from msgspec.structs import replace

from ..conventions.config import dtype_of
from ..errors import NAME_THE_FAMILY, InputError, some
from ..evidence import settle
from ..evidence.family import has_paddles_keys
from ..families.catalog import family_of, libraries
from ..families.splits import Splits
from ..formats.json_file import read_json
from ..formats.manifest import MANIFEST, read_manifest
from ..formats.output import OutputFile
from ..model.dtypes import HALF
from ..model.facts import Doubt, Fact, assumed, given_or, recorded
from ..model.files import UnifiedFiles
from ..model.job import Job
from ..model.model import (
    MASTER,
    WEIGHT,
    Adapter,
    Model,
    Optimizer,
    Parameter,
    Value,
    get_lora_settings,
)
from ..model.notes import Notes
from ..model.request import Request
from ..model.tensor import Tensor, concatenate
from .common import trainer_files
from .common.advice import Advice, spell_arguments
from .common.capacity import Capacity, assign_trainer
from .common.layout import Layout, WriteContext
from .common.shards import framework, has_shards, index_name, read_ranges, read_shards, shard_files
from .common.side_files import (
    CONFIG,
    add_scheduler,
    config_files,
    read_scheduler,
    read_side_files,
    recorded_tp,
)
from .common.source import Source
from .common.trainer_advice import choose_format_arguments, list_resuming_remarks
from .common.turned_weights import PYTORCH, listed_by, listed_for, turned

MODEL, LORA, OPTIMIZER, MASTERS = "model", "peft_model", "optimizer", "master_weights"
_Tensors = dict[str, Tensor]
_PER_RANK = re.compile(r"optimizer\.((tp|pp|shard|moe)\d+_?)+\.safetensors")


class Unified(Layout):
    name = "unified"
    capacity = Capacity(UnifiedFiles, ("mp",), keeps_degrees=False)
    _tensor_files = (
        r"(model|peft_model|optimizer|master_weights)(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
    )
    _own_files = trainer_files.RANK_FILES
    _file_options = ("reset_rng",)

    def recognises_source(self, source: Source) -> bool:
        has_state = any(index_name(stem) in source.top_names for stem in (OPTIMIZER, MASTERS))
        if has_state or (has_shards(source, LORA) and not source.lone_file):
            return True
        if index_name(MODEL) not in source.top_names:
            return False
        return framework(source, MODEL) == "np" or _only_looks_like_pytorchs(source)

    def read_checkpoint(self, source: Source) -> tuple[Model, Job]:
        model, job = read_side_files(
            source, UnifiedFiles(), has_adapter_files=has_shards(source, LORA)
        )
        index = _optimizer_index(source)
        job = replace(job, runs_trainer=True)
        saved, tag = _read_weights(source, model, job)
        masters = read_ranges(source, MASTERS, saved or {}) if has_shards(source, MASTERS) else {}
        weights = masters if saved is None else saved
        slots = read_ranges(source, OPTIMIZER, weights) if index is not None else {}
        source.problems.raise_any()
        parameters = _parameters(weights, masters, slots, source)
        is_half = any(tensor.dtype in HALF for tensor in weights.values())
        trains_masters = bool(index and index.get(MASTERS))
        if trains_masters and is_half and not masters:
            source.problems.add(f"{source.locate(index_name(MASTERS))}: the file is missing")
        model = replace(model, has_key_order=False)
        if index is not None:
            optimizer = Optimizer(omits_masters=is_half and not trains_masters)
            model = replace(model, optimizer=optimizer)
        model = add_scheduler(model, read_scheduler(source), source)
        source.problems.raise_any()
        has_adapter_files = isinstance(model, Adapter)
        files = replace(job.files, weights_format=tag or None, has_adapter_files=has_adapter_files)
        job = replace(job, files=files).replace_parallelism(mp=_lora_tp(model, source))
        model, job = settle(model, job, [parameters], source.hints, source.duplicates)
        if job.mp.value > 1:
            model = _in_parts(model, job, source)
        return _weights_from_masters(model, job) if trains_masters and not is_half else model, job

    def plan_target_job(self, model: Model, pattern: Job, request: Request, notes: Notes) -> Job:
        job = self.capacity.job(model, pattern, request, notes)
        if isinstance(model, Adapter):  # Its tp parts are saved side by side, unmerged.
            # A flex job is bound to no tp, and PaddleFormers loads such an adapter only at tp=1.
            usual_mp = 1 if pattern.layout == "flex" else pattern.mp.value
            job = job.replace_parallelism(mp=given_or(request.degrees.get("mp"), assumed(usual_mp)))
        elif job.mp.value > 1:
            raise InputError(
                "the unified layout holds whole tensors, and a job resumes from it at any degrees\n"
                "Leave out --dst_mp, or pass --dst_layout trainer for one file per rank."
            )
        self.capacity.check_ranks(job, job.mp.value, request)
        notes.assume(model.caveat)
        return replace(
            assign_trainer(model, job, request),
            key_style=self.capacity.model_keys(request),
            files=replace(job.files, has_adapter_files=isinstance(model, Adapter)),
        )

    def lay_out_files(self, context: WriteContext) -> Iterator[OutputFile]:
        weights, masters, slots = _whole_tensors(context)
        # One file to an index: a job of one process reads no other.
        if listed := _turned_in(context):
            yield from shard_files(MODEL, turned(weights, listed), None, PYTORCH)
        elif not isinstance(context.model, Adapter):
            yield from shard_files(MODEL, weights, None, "np")
        else:
            yield from shard_files(LORA, weights, None, "np", {"type": "lora"})
        if context.model.has_optimizer:
            yield from shard_files(OPTIMIZER, slots, None, "np", {MASTERS: bool(masters)})
        if masters:
            yield from shard_files(MASTERS, masters, None, "np")
        yield from config_files(context, tp=1, pipe=False)
        yield from trainer_files.progress_files(context)
        yield from trainer_files.random_state_files(context)

    def compose_advice(self, context: WriteContext) -> Advice:
        library = libraries()[context.job.library.value]
        at = (
            f"{library.arguments['mp']}={context.degrees.mp}"
            if isinstance(context.model, Adapter)
            else "any degrees"
        )
        is_lora = isinstance(context.model, Adapter)
        is_plain_model = not (
            context.model.has_optimizer or library.loads_unified_by_resuming or is_lora
        )
        how = (
            "Load with from_pretrained"
            if is_plain_model
            else f"Resume with {spell_arguments(choose_format_arguments(context))}"
        )
        lines = [f"{how}, at {at}."]
        if (
            library.saves_as_pytorch
            and not isinstance(context.model, Adapter)
            and not _turned_in(context)
        ):
            lines.append("Set convert_from_hf=False, since no weight is saved transposed.")
        return Advice.from_steps(lines, list_resuming_remarks(context))

    def find_awaited_file(self, source: Source, wants_optimizer: bool) -> str:
        return trainer_files.awaited(source, wants_optimizer, 0)


def _only_looks_like_pytorchs(source: Source) -> bool:
    """PaddleFormers tags its own weights `pt`, even under keys that transformers lacks."""
    if (source.read_if_present(MANIFEST, read_json) or {}).get("layout") == Unified.name:
        return True
    keys = (source.read_if_present(index_name(MODEL), read_json) or {}).get("weight_map")
    config = source.read_if_present(CONFIG, read_json)
    return isinstance(keys, dict) and has_paddles_keys(keys, config)


def _turned_in(context: WriteContext) -> list[str]:
    """A job that has saved its weights as they are will load them so."""
    is_same_job = context.job.library.value == context.source_job.library.value
    tag = context.job.get_layout_files(UnifiedFiles).weights_format if is_same_job else None
    is_turned = tag == PYTORCH if tag else libraries()[context.job.library.value].saves_as_pytorch
    return listed_by(context.family) if is_turned and not isinstance(context.model, Adapter) else []


def _optimizer_index(source: Source) -> dict[str, object] | None:
    place = source.locate(index_name(OPTIMIZER))
    index = source.read_if_present(index_name(OPTIMIZER), read_json)
    if index and (stage := index.get("ckpt_quant_stage", "O0")) != "O0":
        raise InputError(
            f"{place}: the optimizer state is quantised (ckpt_quant_stage {stage}), "
            "and cannot be re-laid exactly\nSave with ckpt_quant_stage O0."
        )
    if per_rank := list(filter(_PER_RANK.fullmatch, source.top_names)):
        raise InputError(
            f"{source}: {some(per_rank, 2)} were saved with ignore_merge_optimizer, "
            "which does not say how they are split\nSave without that option."
        )
    if index is None and any(n.startswith("optimizer-") for n in source.top_names):
        source.problems.add(f"{place}: the file is missing")
    return index


def _read_weights(source: Source, model: Model, job: Job) -> tuple[_Tensors | None, str | None]:
    """The weights, if any were saved, and their files' tag."""
    stem = LORA if has_shards(source, LORA) else MODEL
    if not has_shards(source, stem) and has_shards(source, MASTERS):
        return None, None
    weights, tag = read_shards(source, stem), framework(source, stem) if stem == MODEL else None
    source.problems.raise_any()
    return turned(
        weights, listed_for(weights, model, job, source)
    ) if tag == PYTORCH else weights, tag


def _lora_tp(model: Model, source: Source) -> Fact[int]:
    if has_shards(source, LORA) and not get_lora_settings(model):
        manifest = source.read_if_present(MANIFEST, read_manifest)
        if manifest and manifest.layout == Unified.name and not source.hints.src_mp:
            return recorded(manifest.degrees.get("mp", 1))
        text = (
            "the LoRA, which has no config, was saved at tp=1, which decides the order in its "
            "fused tensors"
        )
        return given_or(source.hints.src_mp, assumed(1, text, "If not, pass --src_mp."))
    degree = recorded_tp(get_lora_settings(model))
    return recorded(degree) if degree > 1 else assumed(1)


def _in_parts(lora: Model, job: Job, source: Source) -> Model:
    """A LoRA's tp parts lie side by side, even those of a fused gate and up."""
    splits, tp = Splits(lora, family_of(lora, job)), job.mp.value

    def parted(key: str, parameter: Parameter) -> Parameter:
        if (split := splits.find(key, parameter)) is None:
            raise InputError(f"{source}: no family tells how tp split {key}\n{NAME_THE_FAMILY}")
        if split.axis is not None and parameter.shape[split.axis] % tp:
            raise InputError(f"{key} is {parameter.main_tensor}, which is not {tp} equal parts")
        return replace(parameter, axis=split.axis).split_into_parts(tp)

    return lora.map_parameters(parted)


def _parameters(
    weights: _Tensors, masters: _Tensors, slots: _Tensors, source: Source
) -> list[Parameter]:
    states: dict[str, dict[str, Value]] = {key: {WEIGHT: (t,)} for key, t in weights.items()}
    for full_key, tensor in (slots | {f"{k}/{MASTER}": t for k, t in masters.items()}).items():
        key, _, role = full_key.rpartition("/")
        weight = weights.get(key)
        if weight is None or (tensor.shape != weight.shape and "pow_acc" not in role):
            found = weight or "missing"
            source.add_mismatch(f"{source}: {full_key} is {tensor}, but its weight is {found}")
        elif role == MASTER and weight.dtype not in HALF:
            source.add_duplicate(f"the master weight of {key}", weight, tensor)
        else:
            states[key][role] = (tensor,)
    parameters = [Parameter(key, "", state) for key, state in states.items()]
    _check_complete(parameters, source)
    return parameters


def _check_complete(parameters: list[Parameter], source: Source) -> None:
    """In the other layouts, a job would silently restart a missing slot or master weight."""
    roles = {role for parameter in parameters for role in parameter.state}
    for parameter in parameters:
        needed = roles if parameter.main_tensor.dtype in HALF else roles - {MASTER}
        if parameter.slots and (lacking := needed - parameter.state.keys()):
            source.add_mismatch(f"{source}: {parameter.key} lacks {some(sorted(lacking))}")


def _weights_from_masters(model: Model, job: Job) -> Model:
    """With skip_save_model_weight, the master weights stand in for the weights."""
    dtype, family = dtype_of(model.config or {}), family_of(model, job)
    if dtype not in HALF:
        text = "the checkpoint holds master weights but no weights"
        return replace(
            model, caveat=Doubt(text, "Pass --config with their dtype.", is_contradicted=True)
        )

    def narrowed(key: str, parameter: Parameter) -> Parameter:
        found = family.match(key) if family else None
        (master,) = parameter.state[WEIGHT]
        if master.dtype != "float32" or (found and found.rule.float32):
            return parameter
        masters = {MASTER: (master,)} if parameter.is_trained else {}
        return replace(parameter, state=parameter.state | {WEIGHT: (master.cast(dtype),)} | masters)

    caveat = Doubt(
        f"the weights are the master weights as {dtype}, routers apart",
        "If not, pass --config with their dtype.",
    )
    return replace(model.map_parameters(narrowed), caveat=caveat)


def _whole_tensors(context: WriteContext) -> tuple[_Tensors, _Tensors, _Tensors]:
    """The weights, the master weights and the slots."""
    weights, masters, slots = _Tensors(), _Tensors(), _Tensors()
    has_masters = any(MASTER in parameter.state for _, parameter in context.model.parameters())
    # A job of several ranks looks for a tied tensor's state under each of its keys.
    for key, parameter in context.list_stage_keys(0):
        axis = parameter.axis or 0
        state = {
            role: concatenate(value, axis) if parameter.is_elementwise(role) else value[0]
            for role, value in parameter.state.items()
        }
        weights[key] = state.pop(WEIGHT)
        if has_masters and state:
            masters[key] = state.pop(MASTER, weights[key])
        slots |= {f"{key}/{role}": tensor for role, tensor in state.items()}
    return weights, masters, slots
