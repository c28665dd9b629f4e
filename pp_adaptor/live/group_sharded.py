"""Reads from Paddle's wrappers for sharding stages 2 and 3 what this rank keeps of a parameter.

`group_sharded_parallel` makes those wrappers. Stage 2 gives each parameter's optimizer state whole
to one rank. Stage 3 cuts each large parameter into flat *slices*, and a rank keeps only its slice
of the weight and of the state. Every rank keeps a small parameter whole.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ..errors import InputError
from .paddle_objects import is_instance_by_name, list_nested_models

SLICE_PREFIX = "slice@"
"""Stage 3's optimizer knows a slice by its parameter's tensor name, after this prefix."""

Slices = dict[str, tuple[int, int]]
"""These are the start and the stop of this rank's slice of each tensor, by the tensor's name."""


def is_sliced(tensor: Any) -> bool:
    """Tells whether stage 3 has cut this parameter. It keeps the rank's slice in `fw_storage`."""
    return hasattr(tensor, "fw_storage")


def is_released(tensor: Any) -> bool:
    """Tells whether the parameter is now only the rank's slice, and is not gathered to compute."""
    return is_sliced(tensor) and tensor.status == "part"


def is_stage3_optimizer(optimizer: Any) -> bool:
    """Tells whether stage 3 manages this optimizer. Stage 3 adds a method to it, not a wrapper."""
    return hasattr(optimizer, "update_slice")


def find_stage3_slices(model: Any, optimizer: Any, live_tensors: Iterable[Any]) -> Slices:
    """Returns this rank's slices. There are none unless the job uses stage 3."""
    wrappers = list_nested_models(model)
    if is_stage3_optimizer(optimizer):
        wrappers.append(optimizer.update_slice.__self__)
    for wrapper in wrappers:
        if is_instance_by_name(wrapper, "GroupShardedStage3"):
            _refuse_offload(wrapper._offload)
            return {name: ranges[wrapper._rank] for name, ranges in wrapper._param2buffer.items()}
    if any(map(is_sliced, live_tensors)):
        raise InputError(
            "the model's parameters are sliced over the ranks, and it does not show how\n"
            "Pass the model that group_sharded_parallel has returned."
        )
    return {}


def list_stage2_names(optimizer: Any) -> list[str]:
    """Returns the tensor names of the parameters whose state this rank keeps under stage 2."""
    _refuse_offload(optimizer.offload)
    return [name for name, rank in optimizer.param2rank.items() if rank == optimizer._rank]


def _refuse_offload(has_offload: bool) -> None:
    if has_offload:
        raise InputError(
            "the job offloads its sharded state to the CPU, where it cannot be loaded\n"
            "Turn offload off."
        )
