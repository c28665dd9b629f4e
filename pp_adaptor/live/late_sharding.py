"""Stops a job that shards its optimizer in another way than `resume` has loaded it for.

An optimizer without a wrapper does not show how it will be sharded, so `resume` assumes stage 1.
Stage 2 or 3 would then silently reset some of the state: the accumulators of parameters that this
rank did not load, those of stage 3's slices, and the float32 master weights.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import paddle

from ..errors import InputError
from .group_sharded import SLICE_PREFIX, is_stage3_optimizer
from .optimizers import list_nested_optimizers
from .paddle_objects import is_instance_by_name

_DISTRIBUTED_WRAPPERS = (
    "HybridParallelOptimizer",
    "DygraphShardingOptimizer",
    "DygraphShardingOptimizerV2",
    "GroupShardedOptimizerStage2",
    "_ShardOptimizer",
)
_MESSAGE = (
    "the optimizer is sharded in another way than when pp_adaptor.resume loaded it\n"
    "Call resume with the model and the optimizer that group_sharded_parallel has returned."
)


def may_be_sharded_later(optimizer: Any) -> bool:
    """Tells whether the job has several ranks, and the optimizer has no sharding wrapper."""
    if paddle.distributed.get_world_size() == 1 or is_stage3_optimizer(optimizer):
        return False
    nested = list_nested_optimizers(optimizer)
    return not any(is_instance_by_name(wrapper, *_DISTRIBUTED_WRAPPERS) for wrapper in nested)


def check_sharding_at_first_step(optimizer: Any, other_ranks_names: Collection[str]) -> None:
    """Makes the optimizer's next step raise if it lacks the state that was loaded for it.

    `other_ranks_names` are the tensor names of the parameters whose state this rank has not loaded.
    """
    loaded_masters = dict(getattr(optimizer, "_master_weights", {}))

    def check_and_create_slots(block: Any, parameters: Any) -> Any:
        parameter_list = parameters["params"] if isinstance(parameters, dict) else parameters
        for parameter in parameter_list:
            name = parameter.name
            master = loaded_masters.get(name)
            has_new_master = master is not None and master is not optimizer._master_weights[name]
            if name in other_ranks_names or name.startswith(SLICE_PREFIX) or has_new_master:
                raise InputError(_MESSAGE)
        cancel_sharding_check(optimizer)
        return optimizer._create_accumulators(block, parameters)

    # Each step calls this method with the parameters that it is about to update.
    optimizer._create_accumulators = check_and_create_slots


def cancel_sharding_check(optimizer: Any) -> None:
    """Restores the optimizer's own `_create_accumulators`, if our check has replaced it."""
    method = vars(optimizer).get("_create_accumulators")
    if getattr(method, "__module__", None) == __name__:
        del optimizer._create_accumulators
