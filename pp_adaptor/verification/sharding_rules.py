"""Predicts which sharding ranks hold each parameter's optimizer state in Paddle.

DygraphShardingOptimizer (V1) and GroupShardedOptimizerStage2 give all of a parameter's state to one
rank, its owner. DygraphShardingOptimizerV2 packs the parameters into flat buckets, and gives each
rank an equal slice of each bucket.

A *plan* is the kind of sharding, with its settings. Its *owner rule* says how owners are chosen:
"all" gives every rank the whole state. A parameter's `main_tensor` is one mp rank's part of its
weight or, without a weight, its largest optimizer tensor.

The converter implements these rules too. verify has this independent implementation, so that it can
catch the converter's mistakes.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from ..model.dtypes import ITEM_SIZE
from ..model.model import Parameter
from ..model.sharding import ShardingPlan, ShardingV2, Stage2, get_owner_rule

Lengths = dict[str, dict[int, int]]
"""This is {parameter name: {rank: how many elements of its state the rank holds}}."""

_BYTES_PER_MB = 1024 * 1024
_GPU_ALIGNMENT_BYTES = 256


def predict_lengths(parameters: Sequence[Parameter], degree: int, plan: ShardingPlan) -> Lengths:
    """Returns how `degree` ranks divide the state of the parameters in an optimizer's list."""
    if isinstance(plan, ShardingV2):
        return _slice_buckets(parameters, degree, plan.bucket_mb * _BYTES_PER_MB)
    if get_owner_rule(plan) == "all":
        return _give_to_every_rank(parameters, degree)
    if isinstance(plan, Stage2):
        return _give_to_lightest_rank(parameters, degree, counts_frozen=False)
    if get_owner_rule(plan) != "unsorted":  # V1 usually hands out the largest parameters first.
        parameters = sorted(
            parameters, key=lambda parameter: parameter.main_tensor.size, reverse=True
        )
    return _give_to_lightest_rank(parameters, degree, counts_frozen=True)


def _give_to_every_rank(parameters: Sequence[Parameter], degree: int) -> Lengths:
    lengths = {}
    for parameter in parameters:
        lengths[parameter.name] = dict.fromkeys(range(degree), parameter.main_tensor.size)
    return lengths


def _give_to_lightest_rank(
    parameters: Sequence[Parameter], degree: int, counts_frozen: bool
) -> Lengths:
    """Gives each parameter in turn to the first of the ranks that have the fewest elements so far.

    With `counts_frozen`, a parameter that is not trained adds to its rank's load too.
    """
    loads = [0] * degree
    lengths = {}
    for parameter in parameters:
        rank = loads.index(min(loads))
        lengths[parameter.name] = {rank: parameter.main_tensor.size}
        if counts_frozen or parameter.is_trained:
            loads[rank] += parameter.main_tensor.size
    return lengths


def _slice_buckets(parameters: Sequence[Parameter], degree: int, bucket_bytes: int) -> Lengths:
    """Returns the lengths under V2, whose buckets each hold trained parameters of one dtype."""
    parameters_by_dtype = defaultdict(list)
    for parameter in parameters:
        # A frozen parameter has no state, and an empty one has no elements to slice.
        if parameter.is_trained and parameter.main_tensor.size:
            parameters_by_dtype[parameter.main_tensor.dtype].append(parameter)
    lengths = {}
    for parameters_of_dtype in parameters_by_dtype.values():
        for bucket in _fill_buckets(parameters_of_dtype, bucket_bytes):
            lengths.update(_slice_bucket(bucket, degree))
    return lengths


def _fill_buckets(parameters: Sequence[Parameter], bucket_bytes: int) -> list[list[Parameter]]:
    """Splits the parameters into buckets. A bucket is full at `bucket_bytes`, unpadded."""
    buckets: list[list[Parameter]] = []
    room = 0
    for parameter in parameters:
        if room <= 0:
            buckets.append([])
            room = bucket_bytes
        buckets[-1].append(parameter)
        room -= parameter.main_tensor.nbytes
    return buckets


def _slice_bucket(bucket: Sequence[Parameter], degree: int) -> Lengths:
    """Hands out the bucket's padded parameters in order, filling one rank after the other."""
    padded_sizes = [_compute_padded_size(parameter, degree) for parameter in bucket]
    elements_per_rank = sum(padded_sizes) // degree
    rank = 0
    room = elements_per_rank
    lengths: Lengths = {}
    for parameter, remaining in zip(bucket, padded_sizes):
        lengths[parameter.name] = {}
        while remaining:
            if not room:
                rank += 1
                room = elements_per_rank
            taken = min(remaining, room)
            lengths[parameter.name][rank] = taken
            remaining -= taken
            room -= taken
    return lengths


def _compute_padded_size(parameter: Parameter, degree: int) -> int:
    """Returns a parameter's number of elements, once it is padded to give aligned slices."""
    weight = parameter.main_tensor
    unit_bytes = _GPU_ALIGNMENT_BYTES * degree
    padding_bytes = (unit_bytes - weight.nbytes % unit_bytes) % unit_bytes
    return weight.size + padding_bytes // ITEM_SIZE[weight.dtype]
