"""This module works out which sharding rank holds the optimizer state of each parameter.

Under stage 1 V1 and stage 2, one rank *owns* all the state of a parameter. Under stage 1 V2, the
parameters are flattened, padded and packed into *buckets*, and each rank holds an equal slice of
each bucket. Under stage 3, each parameter is padded and sliced on its own.

A job repeats this calculation when it starts, so its files must agree with it exactly. Throughout
the module, a parameter's *index* is its position in the list `parameters`.
"""

import heapq
from collections import defaultdict
from collections.abc import Sequence

from ..model.dtypes import ITEM_SIZE
from ..model.model import Parameter
from ..model.sharding import ShardingPlan, ShardingV2, Stage2, get_owner_rule
from ..model.tensor import Tensor
from .names import is_buffer

ALIGNMENT_BYTES = 256
"""Paddle pads a parameter to a multiple of this size before it packs or slices it."""
_MEGABYTE = 2**20

Share = dict[int, tuple[int, int] | None]
"""A share lists the ranks that hold some of one parameter's state.

Each has the start and stop of its slice of the flattened state, or None if it holds all of it.
"""


def assign_state_shares(
    parameters: Sequence[Parameter], degree: int, sharding: ShardingPlan
) -> list[Share]:
    """Returns the share of each parameter.

    `parameters` are those of one stage and one mp rank, in the order of their keys, and with a tied
    tensor only once.
    """
    if degree == 1 or get_owner_rule(sharding) == "all":
        # Every rank holds all the state.
        return [dict.fromkeys(range(degree)) for _ in parameters]
    optimized_indexes = _list_optimized_indexes(parameters, sharding)
    if isinstance(sharding, ShardingV2):
        buckets = _fill_buckets(parameters, optimized_indexes, sharding.bucket_mb * _MEGABYTE)
        return _slice_buckets(parameters, buckets, degree)
    return _assign_owners(parameters, optimized_indexes, degree, sharding)


def _list_optimized_indexes(parameters: Sequence[Parameter], sharding: ShardingPlan) -> list[int]:
    """Returns the indexes of the parameters that the optimizer was given, in its order."""
    # Only the job's own code shows the optimizer's list. Without that, the keys' order stands in.
    place_by_index = {}
    for index, parameter in enumerate(parameters):
        entry = parameter.optimizer_entry
        if entry is not None and entry.place is not None:
            place_by_index[index] = entry.place
    if place_by_index:
        return sorted(place_by_index, key=lambda index: place_by_index[index])
    if get_owner_rule(sharding) == "trainable":
        return [index for index, parameter in enumerate(parameters) if parameter.is_trained]
    return [index for index, parameter in enumerate(parameters) if not is_buffer(parameter)]


def _assign_owners(
    parameters: Sequence[Parameter], indexes: list[int], degree: int, sharding: ShardingPlan
) -> list[Share]:
    """Gives each parameter in turn to the rank that has the fewest elements so far."""
    sizes = {index: parameters[index].main_tensor.size for index in indexes}
    if isinstance(sharding, Stage2):
        # Stage 2 gives a frozen parameter an owner too, but does not count its size.
        for index in indexes:
            if not parameters[index].is_trained:
                sizes[index] = 0
    elif get_owner_rule(sharding) != "unsorted":
        indexes = sorted(indexes, key=lambda index: sizes[index], reverse=True)

    # A parameter that the optimizer was not given counts as rank 0's.
    shares: list[Share] = [{0: None} for _ in parameters]
    # The top of this heap is the rank with the least load, and the lowest rank among equals.
    loads_and_ranks = [(0, rank) for rank in range(degree)]
    for index in indexes:
        load, rank = loads_and_ranks[0]
        heapq.heapreplace(loads_and_ranks, (load + sizes[index], rank))
        shares[index] = {rank: None}
    return shares


def _fill_buckets(
    parameters: Sequence[Parameter], indexes: list[int], limit_bytes: int
) -> list[list[int]]:
    """Returns the indexes of the trained parameters in each of V2's buckets.

    A bucket holds one dtype. The parameter with which it reaches the limit is its last.
    """
    full_buckets = []
    open_buckets: dict[str, list[int]] = defaultdict(list)
    open_bytes: dict[str, int] = defaultdict(int)
    for index in indexes:
        weight = parameters[index].main_tensor
        if not parameters[index].is_trained or weight.size == 0:
            continue
        open_buckets[weight.dtype].append(index)
        open_bytes[weight.dtype] += weight.nbytes
        if open_bytes[weight.dtype] >= limit_bytes:
            full_buckets.append(open_buckets.pop(weight.dtype))
            open_bytes[weight.dtype] = 0
    return [*full_buckets, *open_buckets.values()]


def _slice_buckets(
    parameters: Sequence[Parameter], buckets: list[list[int]], degree: int
) -> list[Share]:
    """Cuts each bucket into one slice a rank, and returns what that makes of each parameter."""
    shares: list[Share] = [{} for _ in parameters]
    for bucket in buckets:
        weights = [parameters[index].main_tensor for index in bucket]
        lengths = [compute_v2_padded_length(weight, degree) for weight in weights]
        slice_length = sum(lengths) // degree
        offset_in_bucket = 0
        for index, length in zip(bucket, lengths):
            first_rank = offset_in_bucket // slice_length
            last_rank = (offset_in_bucket + length - 1) // slice_length
            for rank in range(first_rank, last_rank + 1):
                # These two count from the start of the parameter, and may lie outside it.
                start = rank * slice_length - offset_in_bucket
                stop = start + slice_length
                shares[index][rank] = (max(start, 0), min(stop, length))
            offset_in_bucket += length
    return shares


def compute_v2_padded_length(weight: Tensor, degree: int) -> int:
    """Returns how many elements stage 1 V2 sets aside for a weight in its bucket."""
    alignment = ALIGNMENT_BYTES // ITEM_SIZE[weight.dtype]
    return _round_up(weight.size, alignment * degree)


def compute_stage3_padded_length(parameter: Parameter, degree: int) -> int:
    """Returns how many elements stage 3 pads a parameter to, before it slices it."""
    weight = parameter.main_tensor
    alignment = ALIGNMENT_BYTES // ITEM_SIZE[weight.dtype]
    aligned_length = _round_up(weight.size, alignment)
    return _round_up(aligned_length, degree)


def _round_up(count: int, unit: int) -> int:
    return (count + unit - 1) // unit * unit
