"""Where a running rank stands in its job, and which share of the optimizer state is its own."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from paddle.distributed import fleet

from ..conventions.sharding import shares
from ..errors import InputError
from ..model.job import Degrees
from ..model.model import Parameter
from ..model.sharding import ShardingPlan, ShardingV1, ShardingV2
from .describing import is_a, listed_parameters, wrappings

Range = tuple[int, int] | None
"""A flat range of a parameter's state, or None for all of it."""


@dataclass(frozen=True)
class RunningRank:
    degrees: Degrees
    mp: int = 0
    sharding: int = 0


def this_rank() -> RunningRank:
    groups = getattr(fleet.fleet, "_hcg", None)
    if groups is None:
        return RunningRank(Degrees())
    if getattr(groups, "_ep_degree", 1) > 1:
        raise InputError(
            "a job with expert parallelism is not supported\nConvert with adapt instead."
        )
    degrees = Degrees(
        mp=groups.get_model_parallel_world_size(),
        sharding=groups.get_sharding_parallel_world_size(),
    )
    return RunningRank(
        degrees, groups.get_model_parallel_rank(), groups.get_sharding_parallel_rank()
    )


def own_shares(
    optimizer: Any, rank: RunningRank, parameters: Sequence[Parameter], tensors: Sequence[Any]
) -> dict[str, Range]:
    """By tensor name. `parameters` are the rank's, each once, and `tensors` are the model's."""
    chain = wrappings(optimizer)
    listed = listed_parameters(chain[-1])
    if any(getattr(layer, "tensor_fusion", False) for layer in chain) or (
        {p.name for p in listed} - {tensor.name for tensor in tensors}
    ):
        raise InputError(
            "the optimizer updates tensors that are not the model's, whose state has no source\n"
            "If they are fused buffers, turn sharding's tensor_fusion and comm_overlap off."
        )
    if sliced := next((o for o in chain if is_a(o, "DygraphShardingOptimizerV2")), None):
        return _slices(sliced)
    is_dealt = any(is_a(layer, "DygraphShardingOptimizer") for layer in chain)
    if is_dealt or rank.degrees.sharding == 1:
        return dict.fromkeys(p.name for p in listed)
    return _foreseen(chain[-1], rank, parameters, tensors)


def _slices(optimizer: Any) -> dict[str, Range]:
    return {
        name: (view._param_begin - view._index, view._param_end - view._index)
        for buffer in optimizer._comm_buffer_list
        for name, view in buffer._sharding_param_grad_view.items()
        if view._param_begin < view._param_end
    }


def _foreseen(
    bare: Any, rank: RunningRank, parameters: Sequence[Parameter], tensors: Sequence[Any]
) -> dict[str, Range]:
    """For a bare optimizer, which fleet has wrapped or is about to."""
    options = fleet.fleet._user_defined_strategy.hybrid_configs["sharding_configs"]
    listed = dict.fromkeys(p.name for p in listed_parameters(bare))
    if options.split_param:
        if any(getattr(tensor, "color", -1) != -1 for tensor in tensors):
            raise InputError(
                "some parameters have a `color`, which changes how they are sharded\n"
                "Pass the optimizer that fleet.distributed_optimizer has returned."
            )
        plan: ShardingPlan = ShardingV2(options.comm_buffer_size_MB)
    elif any(not tensor.stop_gradient and tensor.name not in listed for tensor in tensors):
        return listed  # Fleet has already taken the other ranks' parameters out.
    else:
        is_sorted = os.environ.get("FLAGS_sharding_sort_parameters", "1").lower()[:1] in "1ty"  # noqa: SIM112
        plan = ShardingV1("sorted" if is_sorted else "unsorted")
    dealt = zip(parameters, shares(parameters, rank.degrees.sharding, plan))
    return {p.name: share[rank.sharding] for p, share in dealt if rank.sharding in share}
