"""Writes the Trainer's per-rank files."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product, starmap
from math import prod

from msgspec.structs import replace

from ...conventions import experts
from ...conventions.keys import Keys
from ...conventions.patterns import expert_of
from ...formats.json_file import json_file
from ...formats.output import OutputFile
from ...model.files import TrainerFiles
from ...model.model import WEIGHT, Adapter, Parameter
from ...model.sharding import ShardingV2
from ...model.tensor import concatenate
from ..common import trainer_files
from ..common.layout import WriteContext
from ..common.rank_writer import StageWriter
from ..common.side_files import config_files
from ..common.trainer_rules import warn_of_broken_rules
from .file_names import LORA_WEIGHTS, MODEL_META, OPTIMIZER, WEIGHTS, Place, spell
from .model_meta import model_meta


def is_sharded_model(context: WriteContext) -> bool:
    model = context.model
    request = context.request
    is_possible = (
        context.degrees.sharding > 1 and model.has_optimizer and not isinstance(model, Adapter)
    )
    if not is_possible or request.save_sharded_model:
        return is_possible
    # A source's form is kept, unless --dst_layout asks for the plain one.
    asks_for_plain_form = request.dst_layout and not request.like
    return context.job.get_layout_files(TrainerFiles).is_sharded_model and not asks_for_plain_form


def has_moe_suffix(context: WriteContext) -> bool:
    had_suffix = context.job.get_layout_files(TrainerFiles).has_moe_suffix
    is_kept = had_suffix and context.source_job.ep.value == 1
    return context.degrees.ep > 1 or is_kept


def _is_merged(context: WriteContext) -> bool:
    """At pp = 1 the tp ranks save a LoRA's weights side by side in one file."""
    return isinstance(context.model, Adapter) and context.degrees.pp == 1


def write(context: WriteContext) -> Iterator[OutputFile]:
    warn_of_broken_rules(context)
    degrees, is_sharded = context.degrees, is_sharded_model(context)
    sizes = Place(degrees.mp, degrees.pp, degrees.sharding, degrees.ep, 1)
    axes = {axis for axis, size in sizes._asdict().items() if size > 1}
    if has_moe_suffix(context):
        axes.add("moe")
    writers = {
        (stage, moe): StageWriter(context, _keys(context, stage, moe))
        for stage, moe in product(range(degrees.pp), range(degrees.ep))
    }
    for place in starmap(Place, product(*map(range, sizes))):
        writer = writers[place.pp, place.moe]
        yield from _weight_files(context, writer, place, axes)
        if context.model.has_optimizer:
            yield _optimizer_file(context, writer, place, axes)
    if is_sharded:
        stages = [writers[stage, 0] for stage in range(degrees.pp)]
        yield json_file(MODEL_META, model_meta(context, stages))
    if context.model.has_optimizer:
        yield from map(trainer_files.signal_file, range(prod(sizes)))
    tp = 1 if _is_merged(context) else degrees.mp
    yield from config_files(context, tp=tp, pipe=degrees.pp > 1, lora_tp=tp if tp > 1 else -1)
    yield from trainer_files.progress_files(context)
    yield from trainer_files.random_state_files(context)


def _weight_files(
    context: WriteContext, writer: StageWriter, place: Place, axes: set[str]
) -> Iterator[OutputFile]:
    stem = WEIGHTS if not isinstance(writer.model, Adapter) else LORA_WEIGHTS
    if is_sharded_model(context):
        keys = _spread(writer, place.shard)
        yield writer.weights(spell(stem, place, axes), place.tp, keys=keys)
    elif place.shard == 0 and not _is_merged(context):
        yield writer.weights(spell(stem, place, axes - {"shard"}), place.tp)
    elif place.shard == place.tp == 0:
        keys = _merged(writer.keys)
        yield writer.weights(spell(stem, place, axes - {"shard", "tp"}), 0, keys=keys)


def _optimizer_file(
    context: WriteContext, writer: StageWriter, place: Place, axes: set[str]
) -> OutputFile:
    """The first expert rank saves the dense state for all. The others save only their experts'."""
    has_own = context.job.experts.value != "replicated"
    only = [key for key, _ in writer.keys if has_own and expert_of(key)] if place.moe else None
    return writer.optimizer(spell(OPTIMIZER, place, axes), place.tp, place.shard, only)


def _keys(context: WriteContext, stage: int, moe: int) -> Keys:
    family, experts_are = context.family, context.job.experts.value
    tied = family.file.tied if family else None
    takes_table_key = tied and tied.pipe_keeps_table_key and context.degrees.pp > 1
    parameters = [
        replace(p, key=p.tied_to if p.tied_to and takes_table_key else key)
        for key, p in context.list_stage_keys(stage)
    ]
    if context.degrees.ep > 1 and experts_are != "replicated":
        is_local = experts_are == "local"
        parameters = experts.on_expert_rank(parameters, moe, context.degrees.ep, is_local)
    return [(parameter.key, parameter) for parameter in parameters]


def _spread(writer: StageWriter, shard: int) -> Keys:
    """Under V1 a rank saves the weights that it owns. Under V2 the ranks take turns."""
    is_v2 = isinstance(writer.sharding_plan, ShardingV2)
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
