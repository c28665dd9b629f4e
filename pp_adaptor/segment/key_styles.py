"""Turns a PipelineLayer's keys into the unpipelined model's, and back, as the family says."""

from __future__ import annotations

from msgspec.structs import replace

from ..conventions import cuts
from ..errors import InputError, some
from ..families.catalog import family_of
from ..families.family import Family
from ..families.schema import Entry
from ..model.checkpoint import LOSS_INDEX, Checkpoint, Layer, Parameter
from ..model.notes import Guess, Notes
from ..rules import model_keys, pipeline_keys
from .replicas import Replicas
from .ties import merged_shared, merged_ties

_ADVICE = "Pass --like with a checkpoint of the target job, or a --family with a pipeline section."


def _family(checkpoint: Checkpoint, wanted: str) -> Family:
    family = family_of(checkpoint)
    if family is None or not family.file.pipeline:
        raise InputError(f"no family says what keys this model has {wanted}\n{_ADVICE}")
    return family


def _model_key(entry: Entry, parameter: Parameter, family: Family) -> str | None:
    """The parameter's key in the unpipelined model, if it can be of this entry."""
    own = family.match(f"{entry.model}.weight")
    if own is None:  # The entry has sublayers.
        key = f"{entry.model}.{parameter.key}"
        return key if family.match(key) else None
    leaf = parameter.key.removeprefix(entry.model.rpartition(".")[2] + ".")
    is_vector_wanted = own.rule.split == "replicated" or leaf == "bias"
    is_sure = leaf != parameter.key or is_vector_wanted == (len(parameter.shape) == 1)
    return f"{entry.model}.{leaf}" if "." not in leaf and is_sure else None


def _model_keys(checkpoint: Checkpoint, family: Family) -> dict[int, list[str]]:
    """For each entry's index, its parameters' keys. A shared layer's later uses have none."""
    before, after = model_keys.outer_entries(family, None)
    stem = next(entry.model for entry in family.file.pipeline if entry.blocks)
    numbers = {index: number for number, index in enumerate(checkpoint.blocks)}
    first_block, keys, shared = min(numbers, default=0), {}, set()
    for layer in checkpoint.layers:
        if layer.shared in shared:
            continue
        shared |= {layer.shared} - {""}
        if layer.index in numbers:
            keys[layer.index] = [f"{stem}.{numbers[layer.index]}.{p.key}" for p in layer.parameters]
            continue
        entries = before if layer.index < first_block else after
        keys[layer.index] = _outer_keys(layer, [] if layer.index == LOSS_INDEX else entries, family)
    return keys


def _outer_keys(layer: Layer, entries: list[Entry], family: Family) -> list[str]:
    """Takes entries off the list, up to the first that all of the layer's parameters fit."""
    while entries:
        entry = entries.pop(0)
        found = [key for p in layer.parameters if (key := _model_key(entry, p, family))]
        if len(found) == len(layer.parameters):
            return found
    held = some(layer.prefix + p.key for p in layer.parameters)
    raise InputError(f"the unpipelined {family.name} has no place for {held}\n{_ADVICE}")


def knows_model_keys(checkpoint: Checkpoint) -> bool:
    try:
        return bool(_model_keys(checkpoint, _family(checkpoint, "")))
    except InputError:
        return False


def with_model_keys(checkpoint: Checkpoint, replicas: Replicas, notes: Notes) -> Checkpoint:
    if not checkpoint.indexed:
        return checkpoint
    family = _family(checkpoint, "without a pipeline")
    notes.assume(checkpoint.guesses.get("blocks"))
    checkpoint = merged_shared(checkpoint, replicas, notes, everywhere=True)
    keys = _model_keys(checkpoint, family)
    is_tied = any(layer.index not in keys for layer in checkpoint.layers)
    if is_tied and not family.file.tied:
        raise InputError(
            f"the pipeline has a shared layer, but {family.name} ties no weights\n{_ADVICE}"
        )
    renamed = {
        layer.prefix + p.key: key
        for layer in checkpoint.layers
        for p, key in zip(layer.parameters, keys.get(layer.index, ()))
    }
    stages: list[list[Parameter]] = [[] for _ in range(checkpoint.degrees.pp)]
    for layer in checkpoint.layers:
        for parameter, key in zip(layer.parameters, keys.get(layer.index, ())):
            stages[layer.stage].append(
                replace(parameter, key=key, tied_to=renamed.get(parameter.tied_to, ""))
            )
    base = replace(checkpoint, tied_head=is_tied, dualpipe=False, guesses={})
    return model_keys.decode(base, stages, family)


def with_pipeline_keys(checkpoint: Checkpoint, replicas: Replicas, notes: Notes) -> Checkpoint:
    if checkpoint.indexed:
        return checkpoint
    family = _family(checkpoint, "as a pipeline")
    tied = model_keys.tied_keys(checkpoint, family) if checkpoint.tied_head else None
    checkpoint = _without_head_key(checkpoint, tied, replicas, notes)
    stem = model_keys.block_stem(key for key, _ in checkpoint.parameters())
    before, after = model_keys.outer_entries(family, stem)
    layers: list[Layer] = []
    blocks = []
    for layer in checkpoint.layers:
        held = layer.parameters
        if layer.index in checkpoint.blocks:
            blocks.append(len(layers))
        else:
            held = tuple(replace(p, key=_entry_key(p.key, [*before, *after], family)) for p in held)
        is_shared = tied is not None and any(p.key == tied[0] for p in layer.parameters)
        shared = family.file.tied.shared if family.file.tied and is_shared else ""
        layers.append(pipeline_keys.entry(len(layers), layer.stage, held, shared))
    if shared_layer := next((layer for layer in layers if layer.shared), None):
        layers.append(replace(shared_layer, index=len(layers), by_function=True))
    outer = (e.shared or e.parameters[0].key for e in layers if e.index not in blocks)
    text = f"the pipeline has no entries but {len(blocks)} blocks and: {', '.join(outer)}"
    notes.assume(Guess(text, "--like"))
    places = ((layer.index, layer.stage) for layer in layers if not layer.by_function)
    return replace(
        checkpoint,
        layers=tuple(layers),
        indexed=True,
        blocks=tuple(blocks),
        cuts=cuts.observed(places, checkpoint.degrees.pp, len(layers)),
        guesses={},
    )


def _without_head_key(
    checkpoint: Checkpoint, tied: tuple[str, str] | None, replicas: Replicas, notes: Notes
) -> Checkpoint:
    if tied is None:
        return checkpoint
    stages = [layer.stage for layer in checkpoint.layers]
    together = checkpoint.with_layers(replace(layer, stage=0) for layer in checkpoint.layers)
    layers = (
        replace(layer, stage=stage).holding(p for p in layer.parameters if p.key != tied[1])
        for layer, stage in zip(merged_ties(together, replicas, notes).layers, stages)
    )
    return checkpoint.with_layers(layer for layer in layers if layer.parameters)


def _entry_key(key: str, entries: list[Entry], family: Family) -> str:
    for entry in entries:
        if key.startswith(f"{entry.model}."):
            return f"{entry.entry}{key.removeprefix(entry.model)}".removeprefix(".")
    raise InputError(f"a pipeline of {family.name} has no place for {key}\n{_ADVICE}")
