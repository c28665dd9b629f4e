"""Per-rank weights in safetensors files, which have no tensor names and no order of keys."""

from __future__ import annotations

from dataclasses import replace as with_fields
from itertools import chain

from msgspec.structs import replace

from ...errors import InputError
from ...evidence import settle
from ...families.catalog import family_of
from ...families.tensor_names import named_by_family
from ...formats.paddle_file import Named, read_state_dict
from ...model.job import Job
from ...model.model import WEIGHT, Model, Parameter
from ..common.rank_reader import Grid, Rank
from ..common.shards import framework
from ..common.source import Source
from ..common.turned_weights import PYTORCH, listed_for, turned
from .file_names import SAFE_WEIGHTS


def as_pickles_have_them(stages: list[Grid], model: Model, job: Job, source: Source) -> list[Grid]:
    """Turns the weights back, and names them, so that their optimizer state can be found."""
    source.problems.raise_any()
    if framework(source, SAFE_WEIGHTS) == PYTORCH:
        listed = listed_for(chain(*(grid[0][0].weights for grid in stages)), model, job, source)
        stages = [[[_turned(rank, listed) for rank in row] for row in grid] for grid in stages]
    firsts = [grid[0][0] for grid in stages]
    if not firsts[0].optimizer or all(w.name for rank in firsts for w in rank.weights.values()):
        return stages
    return [
        [[_named(rank, names) for rank in row] for row in grid]
        for grid, names in zip(stages, _names(firsts, model, job, source))
    ]


def _turned(rank: Rank, listed: list[str]) -> Rank:
    """A weight that only model_meta.json declares has no pieces, and the model's own shape."""
    tensors = turned({key: w.tensor for key, w in rank.weights.items() if w.tensor.pieces}, listed)
    weights = {key: Named(w.name, tensors.get(key, w.tensor)) for key, w in rank.weights.items()}
    return with_fields(rank, weights=weights)


def _named(rank: Rank, names: dict[str, str]) -> Rank:
    return with_fields(
        rank,
        weights={
            k: Named(n, rank.weights[k].tensor) for k, n in names.items() if k in rank.weights
        },
    )


def _names(firsts: list[Rank], model: Model, job: Job, source: Source) -> list[dict[str, str]]:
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
    slots = source.look(firsts[0].optimizer or "", read_state_dict) or {}
    model = named_by_family(model, job, family, any("sequence_parallel" in key for key in slots))
    names = {key: parameter.name for key, parameter in model.parameters()}
    return [
        {
            e.prefix + p.key: p.name or names.get(p.tied_to, "")
            for e in model.built_on(stage)
            for p in e.parameters
        }
        for stage in range(len(firsts))
    ]
