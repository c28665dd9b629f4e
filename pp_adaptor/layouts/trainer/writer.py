"""Writes the Trainer's per-rank files."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product

from msgspec.structs import replace

from ...formats.json_file import json_file
from ...formats.output import OutputFile
from ...model.checkpoint import WEIGHT, Checkpoint, Parameter
from ...model.tensor import concatenate
from ...rules import experts
from ...rules.family import family_of
from ...rules.patterns import expert_of
from ...rules.stages import stage_keys
from .. import trainer_files
from ..layout import Writing
from ..rank_writer import KEEP_BATCH, Keys, StageWriter, degrees_advice
from ..side_files import config_files
from . import file_names
from .file_names import LORA_WEIGHTS, MODEL_META, OPTIMIZER, WEIGHTS, Place
from .model_meta import stage_meta


def _is_sharded_model(target: Checkpoint, writing: Writing) -> bool:
    is_asked = writing.options.save_sharded_model or "sharded_model" in target.dialect
    return is_asked and target.degrees.sharding > 1 and target.has_optimizer and target.lora is None


def _has_moe_suffix(target: Checkpoint, writing: Writing) -> bool:
    return target.degrees.ep > 1 or ("moe" in target.dialect and writing.source.degrees.ep == 1)


def write(target: Checkpoint, writing: Writing) -> Iterator[OutputFile]:
    degrees, is_sharded_model = target.degrees, _is_sharded_model(target, writing)
    sizes = Place(degrees.mp, degrees.pp, degrees.sharding, degrees.ep)
    axes = {axis for axis, size in sizes._asdict().items() if size > 1}
    axes |= {"moe"} if _has_moe_suffix(target, writing) else set()
    is_merged = target.lora is not None and degrees.pp == 1
    stem = WEIGHTS if target.lora is None else LORA_WEIGHTS
    weight_axes = (
        axes - ({"tp"} if is_merged else set()) - (set() if is_sharded_model else {"shard"})
    )
    metas: dict[str, object] = {}
    for stage, moe in product(range(degrees.pp), range(degrees.ep)):
        writer = StageWriter(target, _keys(target, stage, moe))
        has_own = target.experts != "replicated"
        own = [key for key, _ in writer.keys if has_own and expert_of(key)] if moe else None
        for tp, shard in product(range(degrees.mp), range(degrees.sharding)):
            place = Place(tp, stage, shard, moe)
            name = file_names.spell(stem, place, weight_axes)
            if is_sharded_model:
                yield writer.weights(name, tp, keys=_spread(writer, shard))
                metas.setdefault(file_names.meta_key(place), stage_meta(writer))
            elif shard == 0 and not (is_merged and tp):
                yield writer.weights(name, tp, keys=_merged(writer.keys) if is_merged else None)
            if target.has_optimizer:
                yield writer.optimizer(file_names.spell(OPTIMIZER, place, axes), tp, shard, own)
    if metas:
        sizes_saved = {
            f"{name}_degree": degrees.as_dict()[name] for name in ("pp", "mp", "sharding")
        }
        meta = {"parallel_config": sizes_saved | {"vpp_degree": 1}, "sharding_metas": metas}
        yield json_file(MODEL_META, meta)
    if target.has_optimizer:
        yield from map(trainer_files.signal_file, range(degrees.world_size * degrees.ep))
    yield from config_files(target, tp=1 if is_merged else degrees.mp, pipe=degrees.pp > 1)
    yield from trainer_files.progress_files(target, writing)
    yield from trainer_files.random_state_files(target, writing)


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
    spelling = {"mp": "tensor_parallel_degree", "pp": "pipeline_parallel_degree"}
    spelling |= {"vp": "virtual_pp_degree", "sharding": "sharding_parallel_degree"}
    lines = [degrees_advice(target, spelling)]
    if _has_moe_suffix(target, writing):
        lines.append(f"Set use_expert_parallel=True, over {target.degrees.ep} data-parallel ranks.")
    elif writing.source.degrees.ep > 1:
        lines.append("Set use_expert_parallel=False.")
    if _is_sharded_model(target, writing):
        lines.append("Set load_sharded_model=True.")
    return [*lines, KEEP_BATCH, trainer_files.random_state_advice(target, writing)]
