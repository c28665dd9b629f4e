"""Keeps the config in step with rules that drop or renumber blocks."""

from __future__ import annotations

from msgspec.structs import replace

from ..conventions.config import of_the_text, whole_number, with_setting
from ..conventions.keys import NUMBERED
from ..families.entries import stem_of
from ..families.family import Family
from ..model.job import Job
from ..model.model import Adapter, Model
from ..model.notes import Notes

_ONE_FOR_EACH_LAYER = ("layer_types", "mlp_layer_types", "no_rope_layers")


def with_layers_counted(model: Model, job: Job, family: Family | None, notes: Notes) -> Model:
    """`model` has its new keys, but its layers still have the indexes that `job` knows."""
    config = model.config or {}
    count = whole_number(config, "num_hidden_layers")
    if count is None or count > len(job.pipeline.blocks.value) or isinstance(model, Adapter):
        return model
    origins = [number for number in _old_numbers(model, job, family) if number < count]
    if not origins or origins == list(range(count)):
        return model
    for key, value in of_the_text(config).items():
        if key in _ONE_FOR_EACH_LAYER and isinstance(value, list) and len(value) == count:
            config = with_setting(config, key, [value[number] for number in origins])
    if len(origins) != count:
        notes.add_notice(f"the config's num_hidden_layers becomes {len(origins)}")
    return replace(model, config=with_setting(config, "num_hidden_layers", len(origins)))


def _old_numbers(model: Model, job: Job, family: Family | None) -> list[int]:
    """Which block each of the model's was, in their new order."""
    old = {index: number for number, index in enumerate(job.pipeline.blocks.value)}
    stem, places = stem_of(model.full_keys(), family), {}
    for layer in model.layers:
        found = NUMBERED.fullmatch(layer.prefix + layer.parameters[0].key)
        if layer.index in old and found and found[1] == stem:
            places[int(found[2])] = old[layer.index]
    return [places[number] for number in sorted(places)]
