"""Reads a job whose experts are dealt over its tp and sharding ranks, as PaddleFormers deals them.

A rank holds its tp part of the dense weights, and some whole experts. The ranks that hold the same
experts are a group, and share those experts' optimizer state as sharding ranks do.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from functools import partial
from itertools import product

from ...conventions.combining import combined
from ...conventions.experts import all_experts, is_of_experts
from ...conventions.stacks import is_stacked
from ...errors import InputError
from ...model.job import Job
from ...model.model import Model, Parameter
from ...model.tensor import concatenate
from ..common.rank_reader import RankReader, SavedRank
from .file_names import SAFE_WEIGHTS, Place
from .rank_files import RankFiles
from .safe_weights import as_pickles_have_them

ByGroup = list[list[Parameter]]


def read_groups(files: RankFiles, reader: RankReader, model: Model, job: Job) -> list[ByGroup]:
    """For each stage and each group, the dense parameters and that group's experts."""
    degrees, places = files.degrees, _places(files)
    ranks: dict[Place, SavedRank] = {}
    for group in range(degrees.ep):
        own = [[p for p in stage if p.moe_sharding == group] for stage in places]
        grids = [[[_rank(files, p, stage) for p in mine]] for mine, stage in zip(own, places)]
        if files.stem == SAFE_WEIGHTS:
            grids = as_pickles_have_them(grids, model, job, files.source)
        ranks |= {p: rank for mine, (row,) in zip(own, grids) for p, rank in zip(mine, row)}
    return [_stage({place: ranks[place] for place in stage}, files, reader) for stage in places]


def _places(files: RankFiles) -> list[list[Place]]:
    """Each stage's ranks. Without optimizer files, only those that have saved weights count."""
    pp, mp, ep = files.degrees.pp, files.degrees.mp, files.degrees.ep
    shards = (
        files.degrees.sharding if files.has_optimizer else max(files.degrees.sharding, ep // mp)
    )
    if shards * mp % ep:
        raise InputError(f"{files.source}: there are files for {shards * mp} ranks, but ep is {ep}")
    ranks = list(enumerate(product(range(shards), range(mp))))
    return [[Place(tp, n, shard, 0, rank % ep) for rank, (shard, tp) in ranks] for n in range(pp)]


def _rank(files: RankFiles, place: Place, stage: list[Place]) -> SavedRank:
    if "shard" not in files.weight_axes:
        return files.rank(place, [place])
    # The weights are spread over the files as their optimizer state is.
    dense = files.rank(place, [p for p in stage if p.tp == place.tp])
    own = files.rank(place, [p for p in stage if p.moe_sharding == place.moe_sharding])
    weights = {
        k: w if is_of_experts(k) else dense.weights.get(k, w) for k, w in own.weights.items()
    }
    return dataclasses.replace(own, weights=weights, is_sound=own.is_sound and dense.is_sound)


def _only(row: Sequence[SavedRank], wants_experts: bool) -> list[SavedRank]:
    weights = {k: w for k, w in row[0].weights.items() if is_of_experts(k) == wants_experts}
    return [
        dataclasses.replace(
            rank,
            weights=weights,
            others=frozenset(w.name for key, w in rank.weights.items() if key not in weights),
        )
        for rank in row
    ]


def _stage(ranks: dict[Place, SavedRank], files: RankFiles, reader: RankReader) -> ByGroup:
    degrees = files.degrees
    rows = ([rank for p, rank in ranks.items() if p.tp == tp] for tp in range(degrees.mp))
    dense = reader.stage([_only(row[: degrees.sharding], False) for row in rows])
    groups = []
    for group in range(degrees.ep):
        row = [rank for place, rank in ranks.items() if place.moe_sharding == group]
        own_reader = RankReader(files.source, len(row))
        own_reader.is_flat = reader.is_flat  # even in a group of one rank
        held = {
            p.key: p for p in [*dense, *own_reader.stage([_only(row, True)], experts_only=True)]
        }
        groups.append([held[key] for key in row[0].weights if key in held])
    return groups


def joined(groups: ByGroup) -> list[Parameter]:
    """Where experts are stacked, every group has its own stack under the same key."""
    by_key = [{parameter.key: parameter for parameter in group} for group in groups]

    def whole(parameter: Parameter) -> Parameter:
        parts = [group[parameter.key] for group in by_key]
        return combined(parameter.key, parts, partial(concatenate, axis=0))

    return [whole(p) if is_stacked(p.key) else p for p in all_experts(groups, False)]
