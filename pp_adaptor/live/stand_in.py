"""Makes Paddle take this one process for any rank of a job. Nothing is sent anywhere."""

from __future__ import annotations

import itertools
import os
from types import SimpleNamespace
from typing import Any

import paddle
import paddle.distributed as dist
from paddle.distributed import fleet, parallel
from paddle.distributed.communication.group import Group
from paddle.distributed.fleet.base import topology
from paddle.distributed.fleet.layers.mpu import random

from ..model.job import Degrees

_AXES = ["data", "pipe", "sharding", "sep", "model"]
_SILENCED = ("all_reduce", "barrier", "broadcast", "init_parallel_env")
_group_numbers = itertools.count(1)


def _nothing(*_: Any, **__: Any) -> None:
    return None


def _new_group(ranks: list[int] | None = None, *_: Any, **__: Any) -> Any:
    members, own = sorted(ranks or range(dist.get_world_size())), dist.get_rank()
    return Group(members.index(own) if own in members else -1, next(_group_numbers), members)


def become(stage: int, degrees: Degrees) -> None:
    """The first rank of that stage."""
    sizes = [degrees.dp, degrees.pp, degrees.sharding, 1, degrees.mp]
    grid = topology.CommunicateTopology(_AXES, sizes)
    rank = grid.get_rank(**dict.fromkeys(_AXES, 0) | {"pipe": stage})
    os.environ.update(PADDLE_TRAINER_ID=str(rank), PADDLE_TRAINERS_NUM=str(degrees.world_size))
    parallel._global_parallel_env = None
    parallel.ParallelEnv._device_id = 0  # A CPU build has none, and PipelineLayer asks for it.
    for name in _SILENCED:
        setattr(dist, name, _nothing)
    dist.new_group, fleet.init = _new_group, _nothing
    strategy = fleet.DistributedStrategy()
    names = ("dp", "pp", "sharding", "mp")
    strategy.hybrid_configs = {f"{name}_degree": getattr(degrees, name) for name in names}
    fleet.fleet._user_defined_strategy = strategy
    fleet.fleet._role_maker = SimpleNamespace(
        _worker_index=lambda: rank,
        _worker_num=lambda: degrees.world_size,
        _is_first_worker=lambda: rank == 0,
    )
    fleet.fleet._topology, fleet.fleet._hcg = grid, topology.HybridCommunicateGroup(grid)
    random.get_rng_state_tracker().reset()
    if degrees.mp > 1:
        random.model_parallel_random_seed(1)


def leave_weights_unset() -> None:
    """For layers that need memory to be built. The system provides only the pages they touch."""

    def allocate(_: Any, parameter: Any, block: Any = None) -> None:
        paddle.empty(parameter.shape, parameter.dtype)._share_underline_tensor_to(parameter)

    paddle.nn.initializer.Initializer.__call__ = allocate
