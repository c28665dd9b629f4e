"""Per-rank weights in safetensors files, which have no tensor names and no order of keys."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from functools import partial
from itertools import chain

from msgspec.structs import replace

from ...errors import InputError
from ...evidence import settle
from ...families.catalog import family_of
from ...families.tensor_names import named_by_family
from ...formats.paddle_file import Named, read_state_dict
from ...model.job import Job
from ...model.model import WEIGHT, Model, Parameter
from ..common.rank_reader import Grid, SavedRank
from ..common.shards import framework
from ..common.source import Source
from ..common.turned_weights import PYTORCH, listed_for, turned
from .file_names import SAFE_WEIGHTS

Weights = dict[str, Named]


def as_pickles_have_them(stages: list[Grid], model: Model, job: Job, source: Source) -> list[Grid]:
    """Turns the weights back, and names them, so that their optimizer state can be found."""
    source.problems.raise_any()
    if framework(source, SAFE_WEIGHTS) == PYTORCH:
        listed = listed_for(chain(*(grid[0][0].weights for grid in stages)), model, job, source)
        stages = [_with_weights(grid, partial(_turned, listed)) for grid in stages]
    firsts = [grid[0][0] for grid in stages]
    if not firsts[0].optimizer or all(w.name for rank in firsts for w in rank.weights.values()):
        return stages
    names = _names(firsts, model, job, source)
    return [_with_weights(grid, partial(_named, own)) for grid, own in zip(stages, names)]


def _with_weights(grid: Grid, change: Callable[[Weights], Weights]) -> Grid:
    """Ranks that have their weights in common go on having one dictionary of them."""
    distinct = {id(rank.weights): rank.weights for row in grid for rank in row}
    changed = {identity: change(weights) for identity, weights in distinct.items()}
    return [[dataclasses.replace(r, weights=changed[id(r.weights)]) for r in row] for row in grid]


def _turned(listed: list[str], weights: Weights) -> Weights:
    """A weight that only model_meta.json declares has no pieces, and the model's own shape."""
    tensors = turned({key: w.tensor for key, w in weights.items() if w.tensor.pieces}, listed)
    return {key: Named(w.name, tensors.get(key, w.tensor)) for key, w in weights.items()}


def _named(names: dict[str, str], weights: Weights) -> Weights:
    """A key that the first rank lacks is kept, so that the reader reports it."""
    named = {key: Named(name, weights[key].tensor) for key, name in names.items() if key in weights}
    return named | {key: weight for key, weight in weights.items() if key not in names}


def _names(firsts: list[SavedRank], model: Model, job: Job, source: Source) -> list[dict[str, str]]:
    """For each stage, its keys in the model's order, with their tensor names."""
    stages = [
        [Parameter(k, "", {WEIGHT: (w.tensor,)}) for k, w in r.weights.items()] for r in firsts
    ]
    model, job = settle(replace(model, has_key_order=False), job, stages, source.hints, [])
    if (family := family_of(model, job)) is None:
        raise InputError(
            f"{source}: only a family can tell which optimizer state is which weight's\n"
            "Pass --family, or --weights_only."
        )
    source.notes.rely_on(model.family)
    slots = source.read_if_present(firsts[0].optimizer or "", read_state_dict) or {}
    model = named_by_family(model, job, family, any("sequence_parallel" in key for key in slots))
    names = {key: parameter.name for key, parameter in model.parameters()}
    return [
        {
            e.prefix + p.key: p.name or names.get(p.tied_to, "")
            for e in model.list_built_layers(stage)
            for p in e.parameters
        }
        for stage in range(len(firsts))
    ]
