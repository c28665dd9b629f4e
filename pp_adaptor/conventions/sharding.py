"""Which sharding rank holds the optimizer state of which parameter."""

import heapq
from collections import defaultdict
from collections.abc import Sequence

from ..model.dtypes import ITEM_SIZE
from ..model.model import Parameter
from ..model.sharding import ShardingPlan, ShardingV2, Stage2, get_owner_rule
from .names import is_buffer

ALIGNMENT_BYTES = 256

Share = dict[int, tuple[int, int] | None]
"""For each rank that holds some of a parameter's state: its flat range, or None for all of it."""


def shares(parameters: Sequence[Parameter], degree: int, sharding: ShardingPlan) -> list[Share]:
    """`parameters` are one rank's, in key order, each tensor once."""
    if degree == 1 or get_owner_rule(sharding) == "all":
        return [dict.fromkeys(range(degree)) for _ in parameters]
    order = _optimizers_list(parameters, sharding)
    if isinstance(sharding, ShardingV2):
        return _bucket_shares(parameters, order, degree, sharding.bucket_mb << 20)
    sizes = {n: parameters[n].main_tensor.size for n in order}
    if isinstance(sharding, Stage2):
        sizes = {n: size * parameters[n].is_trained for n, size in sizes.items()}
    elif get_owner_rule(sharding) != "unsorted":
        order.sort(key=lambda n: -sizes[n])
    loads = [(0, rank) for rank in range(degree)]
    found: list[Share] = [{0: None} for _ in parameters]
    for n in order:
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + sizes[n], rank))
        found[n] = {rank: None}
    return found


def _optimizers_list(parameters: Sequence[Parameter], sharding: ShardingPlan) -> list[int]:
    """Which of the parameters the optimizer was given, in its order."""
    places = {n: p.optimizer_entry.place for n, p in enumerate(parameters) if p.optimizer_entry}
    if listed := sorted((place, n) for n, place in places.items() if place is not None):
        return [n for _, n in listed]
    if get_owner_rule(sharding) == "trainable":
        return [n for n, p in enumerate(parameters) if p.is_trained]
    return [n for n, p in enumerate(parameters) if not is_buffer(p)]


def _rounded_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def bucket_length(parameter: Parameter, degree: int) -> int:
    """The elements that stage 1 V2 sets aside for a parameter."""
    weight = parameter.main_tensor
    return _rounded_up(weight.size, ALIGNMENT_BYTES // ITEM_SIZE[weight.dtype] * degree)


def stage3_length(parameter: Parameter, degree: int) -> int:
    weight = parameter.main_tensor
    return _rounded_up(_rounded_up(weight.size, ALIGNMENT_BYTES // ITEM_SIZE[weight.dtype]), degree)


def _bucket_shares(
    parameters: Sequence[Parameter], order: list[int], degree: int, limit: int
) -> list[Share]:
    found: list[Share] = [{} for _ in parameters]
    for bucket in _buckets(parameters, order, limit):
        lengths = [bucket_length(parameters[n], degree) for n in bucket]
        part, start = sum(lengths) // degree, 0
        for n, length in zip(bucket, lengths):
            for rank in range(start // part, (start + length - 1) // part + 1):
                found[n][rank] = max(rank * part - start, 0), min((rank + 1) * part - start, length)
            start += length
    return found


def _buckets(parameters: Sequence[Parameter], order: list[int], limit: int) -> list[list[int]]:
    """A bucket holds one dtype. The parameter that takes it past the limit is its last."""
    closed = []
    filling: dict[str, list[int]] = defaultdict(list)
    filled: dict[str, int] = defaultdict(int)
    for n in order:
        weight = parameters[n].main_tensor
        if parameters[n].is_trained and weight.size:
            filling[weight.dtype].append(n)
            filled[weight.dtype] += weight.nbytes
            if filled[weight.dtype] >= limit:
                closed.append(filling.pop(weight.dtype))
                filled[weight.dtype] = 0
    return [*closed, *filling.values()]
