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
from ...model.model import WEIGHT, Parameter
from ...model.tensor import concatenate
from ..common import trainer_files
from ..common.layout import Writing
from ..common.rank_writer import StageWriter
from ..common.side_files import config_files
from ..common.trainer_advice import advise_on_degrees, advise_on_format
from ..common.trainer_rules import warn_of_broken_rules
from .file_names import LORA_WEIGHTS, MODEL_META, OPTIMIZER, WEIGHTS, Place, spell
from .model_meta import model_meta


def _is_sharded_model(writing: Writing) -> bool:
    model = writing.model
    request = writing.request
    is_possible = writing.degrees.sharding > 1 and model.has_optimizer and model.lora is None
    if not is_possible or request.save_sharded_model:
        return is_possible
    # A source's form is kept, unless --dst_layout asks for the plain one.
    asks_for_plain_form = request.dst_layout and not request.like
    return "sharded_model" in writing.job.dialect and not asks_for_plain_form


def _has_moe_suffix(writing: Writing) -> bool:
    is_kept = "moe" in writing.job.dialect and writing.source_job.ep.value == 1
    return writing.degrees.ep > 1 or is_kept


def _is_merged(writing: Writing) -> bool:
    """At pp = 1 the tp ranks save a LoRA's weights side by side in one file."""
    return writing.model.lora is not None and writing.degrees.pp == 1


def write(writing: Writing) -> Iterator[OutputFile]:
    warn_of_broken_rules(writing)
    degrees, is_sharded_model = writing.degrees, _is_sharded_model(writing)
    sizes = Place(degrees.mp, degrees.pp, degrees.sharding, degrees.ep, 1)
    axes = {axis for axis, size in sizes._asdict().items() if size > 1}
    if _has_moe_suffix(writing):
        axes.add("moe")
    writers = {
        (stage, moe): StageWriter(writing, _keys(writing, stage, moe))
        for stage, moe in product(range(degrees.pp), range(degrees.ep))
    }
    for place in starmap(Place, product(*map(range, sizes))):
        writer = writers[place.pp, place.moe]
        yield from _weight_files(writing, writer, place, axes)
        if writing.model.has_optimizer:
            yield _optimizer_file(writing, writer, place, axes)
    if is_sharded_model:
        stages = [writers[stage, 0] for stage in range(degrees.pp)]
        yield json_file(MODEL_META, model_meta(writing, stages))
    if writing.model.has_optimizer:
        yield from map(trainer_files.signal_file, range(prod(sizes)))
    tp = 1 if _is_merged(writing) else degrees.mp
    yield from config_files(writing, tp=tp, pipe=degrees.pp > 1, lora_tp=tp if tp > 1 else -1)
    yield from trainer_files.progress_files(writing)
    yield from trainer_files.random_state_files(writing)


def _weight_files(
    writing: Writing, writer: StageWriter, place: Place, axes: set[str]
) -> Iterator[OutputFile]:
    stem = WEIGHTS if writer.model.lora is None else LORA_WEIGHTS
    if _is_sharded_model(writing):
        keys = _spread(writer, place.shard)
        yield writer.weights(spell(stem, place, axes), place.tp, keys=keys)
    elif place.shard == 0 and not _is_merged(writing):
        yield writer.weights(spell(stem, place, axes - {"shard"}), place.tp)
    elif place.shard == place.tp == 0:
        keys = _merged(writer.keys)
        yield writer.weights(spell(stem, place, axes - {"shard", "tp"}), 0, keys=keys)


def _optimizer_file(
    writing: Writing, writer: StageWriter, place: Place, axes: set[str]
) -> OutputFile:
    """The first expert rank saves the dense state for all. The others save only their experts'."""
    has_own = writing.job.experts.value != "replicated"
    only = [key for key, _ in writer.keys if has_own and expert_of(key)] if place.moe else None
    return writer.optimizer(spell(OPTIMIZER, place, axes), place.tp, place.shard, only)


def _keys(writing: Writing, stage: int, moe: int) -> Keys:
    family, experts_are = writing.family, writing.job.experts.value
    tied = family.file.tied if family else None
    takes_table_key = tied and tied.pipe_keeps_table_key and writing.degrees.pp > 1
    parameters = [
        replace(p, key=p.tied_to if p.tied_to and takes_table_key else key)
        for key, p in writing.keys_of(stage)
    ]
    if writing.degrees.ep > 1 and experts_are != "replicated":
        is_local = experts_are == "local"
        parameters = experts.on_expert_rank(parameters, moe, writing.degrees.ep, is_local)
    return [(parameter.key, parameter) for parameter in parameters]


def _spread(writer: StageWriter, shard: int) -> Keys:
    """Under V1 a rank saves the weights that it owns. Under V2 the ranks take turns."""
    is_v2 = writer.dealing.kind == "v2"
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


def advise(writing: Writing) -> list[str]:
    lines = [*advise_on_degrees(writing), *advise_on_format(writing)]
    if _has_moe_suffix(writing):
        lines.append(
            f"Set use_expert_parallel=True, over {writing.degrees.ep} data-parallel ranks."
        )
    elif writing.source_job.degrees.ep > 1:
        lines.append("Set use_expert_parallel=False.")
    if _is_sharded_model(writing):
        lines.append("Set load_sharded_model=True.")
    elif "sharded_model" in writing.source_job.dialect:
        lines.append("Set load_sharded_model=False.")
    return [*lines, *trainer_files.resuming_advice(writing)]
