"""States which rank Paddle's sharded optimizers give each state to, apart from the converter.

The rules are those of DygraphShardingOptimizer (V1), DygraphShardingOptimizerV2 and
GroupShardedOptimizerStage2. Each takes the list of parameters that the optimizer was given, and
returns, for each tensor name, how many elements of its state each rank holds.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from ..model.dtypes import ITEM_SIZE
from ..model.model import Parameter
from ..model.sharding import ShardingPlan, ShardingV2, Stage2, get_owner_rule

Lengths = dict[str, dict[int, int]]
_GPU_ALIGNMENT_BYTES = 256


def predict_lengths(parameters: Sequence[Parameter], degree: int, rule: ShardingPlan) -> Lengths:
    if isinstance(rule, ShardingV2):
        return _slice_buckets(parameters, degree, rule.bucket_mb * 1024 * 1024)
    if get_owner_rule(rule) == "all":
        return {p.name: dict.fromkeys(range(degree), p.main_tensor.size) for p in parameters}
    if isinstance(rule, Stage2):
        return _give_to_lightest_rank(parameters, degree, counts_frozen=False)
    if get_owner_rule(rule) != "unsorted":
        parameters = sorted(
            parameters, key=lambda parameter: parameter.main_tensor.size, reverse=True
        )
    return _give_to_lightest_rank(parameters, degree, counts_frozen=True)


def _give_to_lightest_rank(
    parameters: Sequence[Parameter], degree: int, counts_frozen: bool
) -> Lengths:
    """Of several equally light ranks, the first gets the parameter."""
    loads = [0] * degree
    lengths = {}
    for parameter in parameters:
        rank = min(range(degree), key=loads.__getitem__)
        lengths[parameter.name] = {rank: parameter.main_tensor.size}
        if counts_frozen or parameter.is_trained:
            loads[rank] += parameter.main_tensor.size
    return lengths


def _slice_buckets(parameters: Sequence[Parameter], degree: int, bucket_bytes: int) -> Lengths:
    by_dtype = defaultdict(list)
    for parameter in parameters:
        if parameter.is_trained and parameter.main_tensor.size:
            by_dtype[parameter.main_tensor.dtype].append(parameter)
    lengths = {}
    for same_dtype in by_dtype.values():
        for bucket in _fill_buckets(same_dtype, bucket_bytes):
            lengths.update(_slice_bucket(bucket, degree))
    return lengths


def _fill_buckets(parameters: Sequence[Parameter], bucket_bytes: int) -> list[list[Parameter]]:
    """A new bucket is begun once the last one has reached the size, padding aside."""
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
    padded_sizes = [_pad_size(parameter, degree) for parameter in bucket]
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


def _pad_size(parameter: Parameter, degree: int) -> int:
    """A parameter is padded until its bytes are a multiple of the alignment times the degree."""
    weight = parameter.main_tensor
    padding_bytes = -weight.nbytes % (_GPU_ALIGNMENT_BYTES * degree)
    return weight.size + padding_bytes // ITEM_SIZE[weight.dtype]
