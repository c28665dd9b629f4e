"""Finds what a running Paddle model shows of the ranks over which it divides its experts.

An *expert group* is the group of ranks that hold a layer's experts between them. A layer keeps its
own experts in a list, or in *stacks*, which are tensors whose first axis runs over the experts.
"""

from __future__ import annotations

from typing import Any

import paddle
from paddle.distributed import fleet

from .description import ExpertGroupDescription, GroupRank
from .paddle_objects import is_instance_by_name

_EXPERT_HOLDERS = ("experts", "local_experts", "grouped_gemm_experts")
"""A layer keeps its experts in a sublayer that has one of these names."""
_GROUP_ATTRIBUTES = ("moe_group", "ep_group", "group")
"""A layer keeps its expert group under one of these names."""


def describe_expert_groups(model: Any) -> dict[str, ExpertGroupDescription]:
    """Returns the group of each expert's tensor, by Paddle's name for the tensor."""
    group_by_name = {}
    for layer in model.sublayers(include_self=True):
        for holder_name, holder in layer.named_children():
            if holder_name not in _EXPERT_HOLDERS:
                continue
            tensors = [*holder.parameters(), *holder.buffers()]
            is_marked = any(map(is_marked_as_expert, tensors))
            group = ExpertGroupDescription(
                place=_find_place_in_group(layer, is_marked),
                is_marked=is_marked,
                list_length=len(holder) if isinstance(holder, paddle.nn.LayerList) else 0,
            )
            for tensor in tensors:
                group_by_name[tensor.name] = group
    return group_by_name


def is_marked_as_expert(tensor: Any) -> bool:
    """Tells whether Paddle has been told that other data-parallel ranks hold other values."""
    return bool(getattr(tensor, "no_sync", False))


def find_fleets_expert_place() -> GroupRank:
    """Returns this rank's place in the group over which tensors marked `no_sync` differ.

    That group is fleet's expert group if there is one, and otherwise the data-parallel group.
    """
    groups = getattr(fleet.fleet, "_hcg", None)  # This is fleet's hybrid communicate group.
    if groups is None:  # Without fleet, all ranks are data-parallel.
        return GroupRank(paddle.distributed.get_rank(), paddle.distributed.get_world_size())
    if _has_expert_group(groups):
        return _get_place(groups.get_expert_parallel_group())
    return _get_place(groups.get_data_parallel_group())


def _find_place_in_group(layer: Any, is_marked: bool) -> GroupRank | None:
    """Returns this rank's place in the layer's expert group, or None if the group is ambiguous."""
    for attribute in _GROUP_ATTRIBUTES:
        group = vars(layer).get(attribute)
        if is_instance_by_name(group, "Group"):
            return _get_place(group)
    groups = getattr(fleet.fleet, "_hcg", None)
    if is_marked or groups is None or _has_expert_group(groups):
        return find_fleets_expert_place()

    # Nothing names the group, so it is known only if at most one of these has several ranks.
    stage_groups = [
        groups.get_data_parallel_group(),
        groups.get_sharding_parallel_group(),
        groups.get_model_parallel_group(),
    ]
    candidates = [group for group in stage_groups if group.nranks > 1]
    if len(candidates) > 1:
        return None
    if candidates:
        return _get_place(candidates[0])
    return GroupRank()


def _has_expert_group(groups: Any) -> bool:
    return bool(getattr(groups, "_ep_degree", 1) > 1)


def _get_place(group: Any) -> GroupRank:
    if group.nranks <= 1:  # A placeholder for no group may have a rank and a size of -1.
        return GroupRank()
    return GroupRank(group.rank, group.nranks)
