"""verify's own statement of the sharding owners, against Paddle's optimizers."""

import random
from types import SimpleNamespace

import paddle
import pytest
from paddle.distributed.fleet.meta_optimizers.dygraph_optimizer import DygraphShardingOptimizer
from paddle.distributed.fleet.utils.tensor_fusion_helper import assign_group_by_size

from pp_adaptor.model.model import WEIGHT, Parameter
from pp_adaptor.model.sharding import ShardingV1, ShardingV2
from pp_adaptor.model.tensor import Tensor
from pp_adaptor.verification.sharding_rules import predict_lengths


def make_parameters(sizes):
    tensors = [Tensor("float32", (size,)) for size in sizes]
    return [
        Parameter(str(n), str(n), {WEIGHT: (tensor,), "moment1_0": (tensor,)})
        for n, tensor in enumerate(tensors)
    ]


@pytest.mark.parametrize(("owners", "flag"), [("sorted", "1"), ("unsorted", "0")])
@pytest.mark.parametrize("degree", [2, 3, 5])
def test_v1_owners_are_paddles(owners, flag, degree, monkeypatch):
    monkeypatch.setenv("FLAGS_sharding_sort_parameters", flag)
    sizes = random.Random(degree).choices([4, 4, 16, 64, 100], k=40)
    listed = [SimpleNamespace(name=str(n), shape=[size]) for n, size in enumerate(sizes)]
    optimizer = SimpleNamespace(_sharding_world_size=degree, _parameter_list=listed)
    by_rank = DygraphShardingOptimizer._partition_parameters(optimizer)
    expected = {}
    for rank, parameters in by_rank.items():
        for parameter in parameters:
            expected[parameter.name] = {rank: parameter.shape[0]}
    assert predict_lengths(make_parameters(sizes), degree, ShardingV1(owners)) == expected


def test_each_of_paddles_v2_buckets_is_split_evenly():
    megabyte = 2**18  # elements of float32
    sizes = [megabyte - 128, 128, 100, megabyte, 3 * megabyte, 7, 9]
    lengths = predict_lengths(make_parameters(sizes), 2, ShardingV2(bucket_mb=1))
    tensors = [paddle.zeros([size]) for size in sizes]
    numbers = {id(tensor): str(n) for n, tensor in enumerate(tensors)}
    buckets = assign_group_by_size(tensors, 2**20).values()
    assert [len(bucket) for bucket in buckets] == [2, 2, 1, 2]
    for bucket in buckets:
        shares = [lengths[numbers[id(tensor)]] for tensor in bucket]
        first = sum(share.get(0, 0) for share in shares)
        second = sum(share.get(1, 0) for share in shares)
        assert first == second
    assert [lengths["5"], lengths["6"]] == [{0: 128}, {1: 128}]
