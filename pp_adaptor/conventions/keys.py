"""The keys of a state dict.

A PipelineLayer's start with an entry's index, or with vp > 1 a chunk's: 3.linear1.weight.
An unpipelined model's name their place in it: model.layers.2.mlp.up_proj.weight.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable

from ..model.job import Job
from ..model.model import LOSS_INDEX, Layer, Model, Parameter
from .cuts import chunk_of
from .names import is_temporary
from .patterns import is_number

WRAPPER = "_layers."
"""What stands before every key of a model that fleet has wrapped."""
SHARED, LOSS = "shared_layers", "_loss_fn"
MAX_ENTRIES = 1_000_000
NUMBERED = re.compile(r"((?:[^.]+\.)*?)(0|[1-9]\d{0,4})\.(.+)", re.ASCII)

Keys = list[tuple[str, Parameter]]


def is_pipeline_key(key: str) -> bool:
    first, _, rest = key.partition(".")
    is_index = is_number(first) and int(first) < MAX_ENTRIES
    return bool(rest) and (is_index or first == LOSS or (first == SHARED and "." in rest))


def block_stem(keys: Iterable[str]) -> str | None:
    """What stands before the blocks' numbers: that of the list which holds the most keys."""
    stems = Counter(found[1] for key in keys if (found := NUMBERED.fullmatch(key)))
    return stems.most_common(1)[0][0] if stems else None


def entry(index: int, stage: int, parameters: Iterable[Parameter], shared: str = "") -> Layer:
    prefix = f"{SHARED}.{shared}." if shared else f"{LOSS if index == LOSS_INDEX else index}."
    return Layer(index, stage, tuple(parameters), prefix, shared)


def prefix_in_job(layer: Layer, model: Model, job: Job) -> str:
    """A layer's own prefix is that of vp = 1. With more, entries lie in chunks."""
    if not model.has_pipeline_keys or job.vp.value == 1 or layer.index == LOSS_INDEX:
        return layer.prefix
    start = job.pipeline.cuts.value[chunk_of(job.pipeline.cuts.value, layer.index)]
    return f"{start}.{layer.shared_name if layer.has_forward_func else layer.index - start}."


def _model_keys(built: list[Layer]) -> Keys:
    keys = [(layer.prefix + p.key, p) for layer in built for p in layer.parameters]
    here = {key for key, p in keys if not p.tied_to}
    return sorted(keys, key=lambda pair: not pair[1].tied_to or pair[1].tied_to in here)


def stage_keys(model: Model, job: Job, stage: int) -> Keys:
    """What a stage's state dict holds, in order. A pipeline lists its shared layers first."""
    built = model.list_built_layers(stage)
    if not model.has_pipeline_keys:
        return _model_keys(built)
    listed = [
        (layer.prefix, layer) for layer in built if layer.shared_name or layer.index == LOSS_INDEX
    ]
    listed += [
        (prefix_in_job(layer, model, job), layer)
        for layer in model.layers
        if layer.stage == stage and layer.index != LOSS_INDEX
        if job.vp.value > 1 or not layer.shared_name
    ]
    return [(prefix + p.key, p) for prefix, layer in listed for p in layer.parameters]


def each_tensor_once(keys: Iterable[tuple[str, Parameter]]) -> list[tuple[list[str], Parameter]]:
    """One rank's parameters, each with all of its keys."""
    tensors: dict[object, tuple[list[str], Parameter]] = {}
    identities: dict[str, object] = {}
    for key, parameter in keys:
        unnamed = identities.get(parameter.tied_to, id(parameter))
        identities[key] = unnamed if is_temporary(parameter.name) else parameter.name
        tensors.setdefault(identities[key], ([], parameter))[0].append(key)
    return list(tensors.values())
