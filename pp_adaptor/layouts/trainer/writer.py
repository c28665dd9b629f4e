"""Writes the Trainer's per-rank files."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product, starmap
from math import prod

from msgspec.structs import replace

from ...conventions import experts
from ...conventions.patterns import expert_of
from ...families.catalog import family_of
from ...formats.json_file import json_file
from ...formats.output import OutputFile
from ...model.checkpoint import WEIGHT, Checkpoint, Parameter
from ...model.tensor import concatenate
from ...rules.stages import stage_keys
from .. import trainer_files
from ..layout import Writing
from ..rank_writer import KEEP_BATCH, Keys, StageWriter, degrees_advice
from ..side_files import config_files
from .file_names import LORA_WEIGHTS, MODEL_META, OPTIMIZER, WEIGHTS, Place, spell
from .model_meta import model_meta

_ARGUMENTS = {
    "mp": "tensor_parallel_degree",
    "pp": "pipeline_parallel_degree",
    "vp": "virtual_pp_degree",
    "sharding": "sharding_parallel_degree",
}


def _is_sharded_model(target: Checkpoint, writing: Writing) -> bool:
    """A source's form is kept, unless --dst_layout asks for the plain one."""
    options = writing.options
    is_kept = "sharded_model" in target.dialect and bool(options.like or not options.dst_layout)
    is_possible = target.degrees.sharding > 1 and target.has_optimizer and target.lora is None
    return is_possible and (options.save_sharded_model or is_kept)


def _has_moe_suffix(target: Checkpoint, writing: Writing) -> bool:
    return target.degrees.ep > 1 or ("moe" in target.dialect and writing.source.degrees.ep == 1)


def _is_merged(target: Checkpoint) -> bool:
    """At pp = 1 the tp ranks save a LoRA's weights side by side in one file."""
    return target.lora is not None and target.degrees.pp == 1


def write(target: Checkpoint, writing: Writing) -> Iterator[OutputFile]:
    degrees, is_sharded_model = target.degrees, _is_sharded_model(target, writing)
    sizes = Place(degrees.mp, degrees.pp, degrees.sharding, degrees.ep)
    axes = {axis for axis, size in sizes._asdict().items() if size > 1}
    if _has_moe_suffix(target, writing):
        axes.add("moe")
    writers = {
        (stage, moe): StageWriter(target, _keys(target, stage, moe))
        for stage, moe in product(range(degrees.pp), range(degrees.ep))
    }
    for place in starmap(Place, product(*map(range, sizes))):
        writer = writers[place.pp, place.moe]
        yield from _weight_files(writer, place, axes, is_sharded_model)
        if target.has_optimizer:
            yield _optimizer_file(writer, place, axes)
    if is_sharded_model:
        stages = [writers[stage, 0] for stage in range(degrees.pp)]
        yield json_file(MODEL_META, model_meta(target, stages))
    if target.has_optimizer:
        yield from map(trainer_files.signal_file, range(prod(sizes)))
    yield from config_files(target, tp=1 if _is_merged(target) else degrees.mp, pipe=degrees.pp > 1)
    yield from trainer_files.progress_files(target, writing)
    yield from trainer_files.random_state_files(target, writing)


def _weight_files(
    writer: StageWriter, place: Place, axes: set[str], is_sharded_model: bool
) -> Iterator[OutputFile]:
    stem = WEIGHTS if writer.checkpoint.lora is None else LORA_WEIGHTS
    if is_sharded_model:
        keys = _spread(writer, place.shard)
        yield writer.weights(spell(stem, place, axes), place.tp, keys=keys)
    elif place.shard == 0 and not _is_merged(writer.checkpoint):
        yield writer.weights(spell(stem, place, axes - {"shard"}), place.tp)
    elif place.shard == place.tp == 0:
        keys = _merged(writer.keys)
        yield writer.weights(spell(stem, place, axes - {"shard", "tp"}), 0, keys=keys)


def _optimizer_file(writer: StageWriter, place: Place, axes: set[str]) -> OutputFile:
    """The first expert rank saves the dense state for all. The others save only their experts'."""
    has_own = writer.checkpoint.experts != "replicated"
    only = [key for key, _ in writer.keys if has_own and expert_of(key)] if place.moe else None
    return writer.optimizer(spell(OPTIMIZER, place, axes), place.tp, place.shard, only)


def _keys(target: Checkpoint, stage: int, moe: int) -> Keys:
    family = family_of(target)
    tied = family.file.tied if family else None
    takes_table_key = tied and tied.pipe_keeps_table_key and target.degrees.pp > 1
    parameters = [
        replace(p, key=p.tied_to if p.tied_to and takes_table_key else key)
        for key, p in stage_keys(target, stage)
    ]
    if target.degrees.ep > 1 and target.experts != "replicated":
        is_local = target.experts == "local"
        parameters = experts.on_expert_rank(parameters, moe, target.degrees.ep, is_local)
    return [(parameter.key, parameter) for parameter in parameters]


def _spread(writer: StageWriter, shard: int) -> Keys:
    """Under V1 a rank saves the weights that it owns. Under V2 the ranks take turns."""
    is_v2 = writer.checkpoint.sharding.kind == "v2"
    return [
        (key, parameter)
        for number, ((keys, parameter), share) in enumerate(zip(writer.tensors, writer.shares))
        if shard == (number % writer.degree if is_v2 else min(share))
        for key in keys
    ]


def _merged(keys: Keys) -> Keys:
    def merged(parameter: Parameter) -> Parameter:
        whole = concatenate(parameter.state[WEIGHT], parameter.axis or 0)
        return replace(parameter, state={WEIGHT: (whole,)})

    return [(key, merged(parameter)) for key, parameter in keys]


def advise(target: Checkpoint, writing: Writing) -> list[str]:
    lines = [degrees_advice(target, _ARGUMENTS)]
    if _has_moe_suffix(target, writing):
        lines.append(f"Set use_expert_parallel=True, over {target.degrees.ep} data-parallel ranks.")
    elif writing.source.degrees.ep > 1:
        lines.append("Set use_expert_parallel=False.")
    if _is_sharded_model(target, writing):
        lines.append("Set load_sharded_model=True.")
    elif "sharded_model" in writing.source.dialect:
        lines.append("Set load_sharded_model=False.")
    return [*lines, KEEP_BATCH, trainer_files.random_state_advice(target, writing)]
