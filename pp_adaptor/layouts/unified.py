"""The Trainer's unified layout: whole tensors in safetensors, with slots as <key>/<slot>."""

from __future__ import annotations

import re
from collections.abc import Iterator

from msgspec.structs import replace

from ..errors import InputError, some
from ..families.catalog import family_of
from ..families.splits import Splits
from ..formats.json_file import read_json
from ..formats.output import OutputFile
from ..model.checkpoint import MASTER, WEIGHT, Checkpoint, Degrees, Parameter, Value
from ..model.dtypes import HALF
from ..model.notes import Guess
from ..model.tensor import Tensor, concatenate
from ..rules.stages import arrange, stage_keys
from . import trainer_files
from .layout import Layout, Writing
from .rank_writer import KEEP_BATCH
from .shards import framework, has_shards, index_name, read_shards, shard_files
from .side_files import config_files, read_base, with_scheduler
from .source import Source

MODEL, LORA, OPTIMIZER, MASTERS = "model", "peft_model", "optimizer", "master_weights"
_Tensors = dict[str, Tensor]
_PER_RANK = re.compile(r"optimizer\.((tp|pp|shard|moe)\d+_?)+\.safetensors")


def _recognises(source: Source) -> bool:
    if any(index_name(stem) in source.names for stem in (LORA, OPTIMIZER, MASTERS)):
        return True
    return index_name(MODEL) in source.names and framework(source, MODEL) == "np"


def _optimizer_index(source: Source) -> dict[str, object] | None:
    place = source.where(index_name(OPTIMIZER))
    index = source.look(index_name(OPTIMIZER), read_json)
    if index and (stage := index.get("ckpt_quant_stage", "O0")) != "O0":
        raise InputError(
            f"{place}: the optimizer state is quantised (ckpt_quant_stage {stage}), "
            "and cannot be re-laid exactly\nSave with ckpt_quant_stage O0."
        )
    if per_rank := list(filter(_PER_RANK.fullmatch, source.names)):
        raise InputError(
            f"{source}: {some(per_rank, 2)} were saved with ignore_merge_optimizer, "
            "which does not say how they are split\nSave without that option."
        )
    if index is None and any(n.startswith("optimizer-") for n in source.names):
        source.problems.add(f"{place}: the file is missing")
    return index


def _read(source: Source) -> Checkpoint:
    base, index = read_base(source, "unified"), _optimizer_index(source)
    stem = LORA if has_shards(source, LORA) else MODEL
    masters = read_shards(source, MASTERS) if has_shards(source, MASTERS) else {}
    has_weights = has_shards(source, stem) or not masters
    weights = read_shards(source, stem) if has_weights else masters
    slots = read_shards(source, OPTIMIZER) if index is not None else {}
    source.problems.raise_any()
    parameters = _parameters(weights, masters, slots, source)
    is_half = any(tensor.dtype in HALF for tensor in weights.values())
    trains_masters = bool(index and index.get(MASTERS))
    if trains_masters and is_half and not masters:
        source.problems.add(f"{source.where(index_name(MASTERS))}: the file is missing")
    lora_tp = (base.lora or {}).get("tensor_parallel_degree")
    base = replace(
        with_scheduler(base, source),
        degrees=Degrees(mp=lora_tp if isinstance(lora_tp, int) and lora_tp > 1 else 1),
        joined=True,
        ordered=False,
        has_optimizer=index is not None,
        masters_omitted=is_half and index is not None and not trains_masters,
    )
    source.problems.raise_any()
    checkpoint = arrange(base, [parameters], source.hints, source.twins)
    if checkpoint.degrees.mp > 1:
        checkpoint = _with_axes(checkpoint, source)
    return _weights_from_masters(checkpoint) if trains_masters and not is_half else checkpoint


def _with_axes(lora: Checkpoint, source: Source) -> Checkpoint:
    """A LoRA's tp parts lie side by side, even those of a fused gate and up."""
    splits = Splits(lora, family_of(lora))

    def with_axis(key: str, parameter: Parameter) -> Parameter:
        if (split := splits.find(key, parameter)) is None:
            raise InputError(f"{source}: no family tells how tp split {key}\nPass --family.")
        return replace(parameter, axis=split.axis)

    return lora.map(with_axis)


def _parameters(
    weights: _Tensors, masters: _Tensors, slots: _Tensors, source: Source
) -> list[Parameter]:
    states: dict[str, dict[str, Value]] = {key: {WEIGHT: (t,)} for key, t in weights.items()}
    for full_key, tensor in (slots | {f"{k}/{MASTER}": t for k, t in masters.items()}).items():
        key, _, role = full_key.rpartition("/")
        weight = weights.get(key)
        if weight is None or (tensor.shape != weight.shape and "pow_acc" not in role):
            found = weight or "missing"
            source.mismatch(f"{source}: {full_key} is {tensor}, but its weight is {found}")
        elif role == MASTER and weight.dtype not in HALF:
            source.twin(f"the master weight of {key}", weight, tensor)
        else:
            states[key][role] = (tensor,)
    parameters = [Parameter(key, "", state) for key, state in states.items()]
    _check_complete(parameters, source)
    return parameters


def _check_complete(parameters: list[Parameter], source: Source) -> None:
    """In the other layouts, a job would silently restart a missing slot or master weight."""
    roles = {role for parameter in parameters for role in parameter.state}
    for parameter in parameters:
        needed = roles if parameter.first.dtype in HALF else roles - {MASTER}
        has_slots = parameter.state.keys() - {WEIGHT, MASTER}
        if has_slots and (lacking := needed - parameter.state.keys()):
            source.mismatch(f"{source}: {parameter.key} lacks {some(sorted(lacking))}")


def _weights_from_masters(checkpoint: Checkpoint) -> Checkpoint:
    """With skip_save_model_weight, the master weights stand in for the weights."""
    dtype, family = (checkpoint.config or {}).get("dtype"), family_of(checkpoint)
    if dtype not in HALF:
        text = "the checkpoint holds master weights but no weights"
        guess = Guess(text, "--config with their dtype", contradicted=True)
        return replace(checkpoint, guesses=checkpoint.guesses | {"form": guess})

    def narrowed(key: str, parameter: Parameter) -> Parameter:
        found = family.match(key) if family else None
        (master,) = parameter.state[WEIGHT]
        if master.dtype != "float32" or (found and found.rule.float32):
            return parameter
        masters = {MASTER: (master,)} if parameter.is_trained else {}
        return replace(parameter, state=parameter.state | {WEIGHT: (master.cast(dtype),)} | masters)

    guess = Guess(f"the weights are the master weights as {dtype}, routers apart", "--config")
    return replace(checkpoint.map(narrowed), guesses=checkpoint.guesses | {"form": guess})


def _whole_tensors(target: Checkpoint) -> tuple[_Tensors, _Tensors, _Tensors]:
    """The weights, the master weights and the slots."""
    weights, masters, slots = _Tensors(), _Tensors(), _Tensors()
    has_masters = any(MASTER in parameter.state for _, parameter in target.parameters())
    # A job of several ranks looks for a tied tensor's state under each of its keys.
    for key, parameter in stage_keys(target, 0):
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


def _write(target: Checkpoint, writing: Writing) -> Iterator[OutputFile]:
    if target.degrees.mp > 1 and target.lora is None:
        raise InputError("the unified layout holds whole tensors\nLeave out --dst_mp.")
    weights, masters, slots = _whole_tensors(target)
    # One file to an index: a job of one process reads no other.
    if target.lora is None:
        yield from shard_files(MODEL, weights, None, "np")
    else:
        yield from shard_files(LORA, weights, None, "np", {"type": "lora"})
    if target.has_optimizer:
        yield from shard_files(OPTIMIZER, slots, None, "np", {MASTERS: bool(masters)})
    if masters:
        yield from shard_files(MASTERS, masters, None, "np")
    yield from config_files(target, tp=1, pipe=False)
    yield from trainer_files.progress_files(target, writing)
    yield from trainer_files.random_state_files(target, writing)


def _advise(target: Checkpoint, writing: Writing) -> list[str]:
    degrees = f"at tensor_parallel_degree={target.degrees.mp}" if target.lora else "at any degrees"
    return [
        f"Resume with unified_checkpoint=True, {degrees}.",
        KEEP_BATCH,
        trainer_files.random_state_advice(target, writing),
    ]


LAYOUT = Layout(
    name="unified",
    recognises=_recognises,
    read=_read,
    write=_write,
    advise=_advise,
    tensor_files=r"(model|peft_model|optimizer|master_weights)(-\d+-of-\d+)?"
    r"\.safetensors(\.index\.json)?",
    awaited=lambda source, wants_optimizer: trainer_files.awaited(source, wants_optimizer, 0),
    own_files=trainer_files.RANK_FILES,
    degrees=("mp",),
    records_degrees=False,
    keys="model",
    joins_ranks=lambda _: True,
    keyed_by_name=lambda _: False,
    is_for_trainer=True,
)
