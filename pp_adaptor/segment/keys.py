"""Turns a PipelineLayer's keys into the unpipelined model's, and back, as the family says."""

from __future__ import annotations

from msgspec.structs import replace

from ..conventions import cuts
from ..conventions.keys import entry
from ..errors import InputError
from ..evidence import model_keys
from ..evidence.family import roots_by_library
from ..evidence.pipeline_keys import uses_of_shared_layers
from ..families import entries
from ..families.catalog import family_of, libraries
from ..families.entries import ADVICE
from ..families.family import Family
from ..model.facts import Doubt, assumed, proved
from ..model.job import Job
from ..model.model import Layer, Model, Parameter
from ..model.notes import Notes
from .replicas import Replicas
from .ties import merged_shared, merged_ties, with_head_key


def restyled(
    model: Model, source: Job, target: Job, replicas: Replicas, notes: Notes
) -> tuple[Model, Job]:
    """The model under the target's kind of keys, still on the source's stages."""
    style, family = notes.rely_on(target.key_style), family_of(model, source)
    if style == "pipeline" and not model.has_pipeline_keys:
        notes.rely_on(model.family)
        return _with_pipeline_keys(model, source, _needed(family, "as a pipeline"), replicas, notes)
    if model.has_pipeline_keys:
        if style == "pipeline" or (style == "model if known" and not _knows(model, source, family)):
            return model, source
        family = _needed(family, "without a pipeline")
        notes.rely_on(model.family)
        if not source.is_library_settled and len(set(roots_by_library(model).values())) > 1:
            text = (
                f"the model is {family.library.title}'s, whose keys start with {family.file.root}"
            )
            notes.assume(Doubt(text, "If not, pass --src_library."))
        model, source = _with_model_keys(model, source, family, replicas, notes)
    is_trainers = target.uses_library_classes and libraries()[target.library.value].trainer
    is_library_model = model.config is not None and source.layout != target.layout
    return with_head_key(model, source) if is_trainers or is_library_model else model, source


def _needed(family: Family | None, wanted: str) -> Family:
    if family is None or not family.file.pipeline:
        raise InputError(f"no family says what keys this model has {wanted}\n{ADVICE}")
    return family


def _knows(model: Model, job: Job, family: Family | None) -> bool:
    try:
        return bool(entries.unpipelined_keys(model, job.pipeline.blocks.value, _needed(family, "")))
    except InputError:
        return False


def _with_model_keys(
    model: Model, job: Job, family: Family, replicas: Replicas, notes: Notes
) -> tuple[Model, Job]:
    notes.refuse_if_contradicted(job.pipeline.blocks)
    model = merged_shared(model, replicas, notes, everywhere=True)
    keys = entries.unpipelined_keys(model, job.pipeline.blocks.value, family)
    is_tied = any(layer.index not in keys for layer in model.layers)
    if is_tied and not family.file.tied:
        raise InputError(
            f"the pipeline has a shared layer, but {family.name} ties no weights\n{ADVICE}"
        )
    moves = [
        (e, p, key) for e in model.layers for p, key in zip(e.parameters, keys.get(e.index, ()))
    ]
    renamed = {layer.prefix + parameter.key: key for layer, parameter, key in moves}
    stages: list[list[Parameter]] = [[] for _ in range(job.pp.value)]
    for layer, parameter, key in moves:
        tied_to = renamed.get(parameter.tied_to, "")
        stages[layer.stage].append(replace(parameter, key=key, tied_to=tied_to))
    model = replace(model, has_pipeline_keys=False, has_tied_head=is_tied)
    job = job.replace_pipeline(is_dualpipe=proved(False), shared_uses=proved({}))
    return model_keys.decode(model, job, stages, family)


def _with_pipeline_keys(
    model: Model, job: Job, family: Family, replicas: Replicas, notes: Notes
) -> tuple[Model, Job]:
    tied = entries.tied_keys(model, family) if model.has_tied_head else None
    if tied:
        model = _without_head_key(model, tied[1], replicas, notes)
    layers = _as_entries(model, job, family, tied[0] if tied else "")
    blocks = tuple(
        n for n, layer in enumerate(model.layers) if layer.index in job.pipeline.blocks.value
    )
    outer = (e.shared_name or e.parameters[0].key for e in layers if e.index not in blocks)
    text = f"the pipeline has no entries but {len(blocks)} blocks and: {', '.join(outer)}"
    places = ((layer.index, layer.stage) for layer in layers if not layer.has_forward_func)
    job = job.replace_pipeline(
        entry_count=assumed(len(layers), text, "If it has others, pass --model or --like."),
        blocks=proved(blocks),
        shared_uses=assumed(uses_of_shared_layers(layers)),
        cuts=proved(cuts.observed(places, job.pp.value, len(layers))),
    )
    notes.rely_on(job.pipeline.entry_count)
    return replace(model.replace_layers(layers), has_pipeline_keys=True), job


def _as_entries(model: Model, job: Job, family: Family, tied_table: str) -> list[Layer]:
    before, after = entries.outer_entries(family, entries.stem_of(model.full_keys(), family))
    layers = []
    for index, layer in enumerate(model.layers):
        held = layer.parameters
        is_shared = any(parameter.key == tied_table for parameter in held)
        if layer.index not in job.pipeline.blocks.value:
            held = tuple(entries.in_its_entry(p, [*before, *after], family) for p in held)
        shared = family.file.tied.shared if family.file.tied and is_shared else ""
        layers.append(entry(index, layer.stage, held, shared))
    if table := next((layer for layer in layers if layer.shared_name), None):
        layers.append(replace(table, index=len(layers), has_forward_func=True))
    return layers


def _without_head_key(model: Model, head: str, replicas: Replicas, notes: Notes) -> Model:
    together = model.replace_layers(replace(layer, stage=0) for layer in model.layers)
    layers = (
        layer.replace_parameters(p for p in merged.parameters if p.key != head)
        for layer, merged in zip(model.layers, merged_ties(together, replicas, notes).layers)
    )
    return model.replace_layers(layer for layer in layers if layer.parameters)
