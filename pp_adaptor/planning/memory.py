"""Measures the weights, master weights and optimizer state that a job's fullest rank holds.

Activations and gradients are not counted, and neither are slots of one number, such as Adam's
powers of beta. A *slot* is one of the tensors that an optimizer keeps for a parameter.

A rank holds its tensor-parallel part of each weight of its stage, and only its own experts. The
sharding ranks divide the master weights and the slots. Stage 1 V1 and stage 2 give each parameter's
state to one rank, its *owner*. V2 gives every rank a slice. Stage 3 slices the weights as well.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from math import ceil
from typing import NamedTuple

from ..conventions.experts import is_expert_key
from ..conventions.keys import group_keys_by_tensor, list_state_dict_items
from ..conventions.names import is_buffer
from ..conventions.sharding import ALIGNMENT_BYTES
from ..conventions.stacks import is_stacked
from ..model.dtypes import ITEM_SIZE
from ..model.job import Job
from ..model.model import EMA, MASTER, WEIGHT, Model, Parameter
from ..model.sharding import ShardingPlan, ShardingV1, ShardingV2, Stage2, Stage3, get_owner_rule


@dataclass(frozen=True)
class RankMemory:
    """These are the bytes that one rank holds."""

    weights: int = 0
    master_weights: int = 0
    optimizer_state: int = 0

    @property
    def total(self) -> int:
        return self.weights + self.master_weights + self.optimizer_state


class HeldTensor(NamedTuple):
    """This is one tensor-parallel rank's part of a parameter, or of several that are alike."""

    size: int
    """It has this many elements. The next three fields are its bytes for each element."""
    weight_bytes: int
    master_bytes: int
    slot_bytes: int
    is_buffer: bool
    is_expert: bool
    is_stack: bool
    """A stack is one tensor with the matrices of all of a layer's experts."""
    copies: int = 1
    """This record stands for this many identical tensors, one for each expert."""

    @property
    def is_trained(self) -> bool:
        return self.master_bytes + self.slot_bytes > 0


Stage = tuple[HeldTensor, ...]


class ExpertDivision(NamedTuple):
    """This says how the ranks of a stage divide its experts."""

    ep: int
    sharding: int
    """This many ranks hold the same experts, and divide their optimizer state."""


def list_distinct_stages(model: Model, job: Job, experts_represented: int) -> frozenset[Stage]:
    """Returns the tensors that each of the job's stages holds.

    Each of the model's experts stands for `experts_represented`, since a large model is thinned
    to one expert in each list. Identical stages are listed once, as most of a long pipeline's are.
    """
    stages = set()
    for stage in range(job.pp.value):
        items = list_state_dict_items(model, job, stage)
        held_tensors = []
        for keys, parameter in group_keys_by_tensor(items):  # A tied weight has several keys.
            held_tensors.append(_describe_tensor(keys[0], parameter, experts_represented))
        stages.add(tuple(held_tensors))
    return frozenset(stages)


def _describe_tensor(key: str, parameter: Parameter, experts_represented: int) -> HeldTensor:
    bytes_by_role = {}
    for role, parts in parameter.state.items():
        if role != EMA and parameter.is_elementwise(role):
            bytes_by_role[role] = ITEM_SIZE[parts[0].dtype]
    weight_bytes = bytes_by_role.pop(WEIGHT, ITEM_SIZE[parameter.main_tensor.dtype])
    master_bytes = bytes_by_role.pop(MASTER, 0)
    tensor = HeldTensor(
        size=parameter.main_tensor.size,
        weight_bytes=weight_bytes,
        master_bytes=master_bytes,
        slot_bytes=sum(bytes_by_role.values()),
        is_buffer=is_buffer(parameter),
        is_expert=is_expert_key(key),
        is_stack=is_stacked(key),
    )
    if tensor.is_stack:
        return tensor._replace(size=tensor.size * experts_represented)
    if tensor.is_expert:
        return tensor._replace(copies=experts_represented)
    return tensor


def measure_fullest_rank(
    stages: Iterable[Stage], sharding: int, plan: ShardingPlan, experts: ExpertDivision
) -> RankMemory:
    """Returns the memory of the rank that holds the most, among the ranks of all stages."""
    if sharding == 1:  # Such a job has no sharded optimizer, which would pad its state.
        plan = ShardingV1()
    memories = [_measure_stage(stage, sharding, plan, experts) for stage in stages]
    return max(memories, key=lambda memory: (memory.total, memory.weights))


def _measure_stage(
    stage: Stage, sharding: int, plan: ShardingPlan, experts: ExpertDivision
) -> RankMemory:
    tensors = _select_own_experts(stage, experts.ep)
    if experts.sharding == sharding:
        return _measure_group(tensors, sharding, plan)
    # The experts' state is divided over fewer ranks than that of the other tensors.
    dense = _measure_group([t for t in tensors if not t.is_expert], sharding, plan)
    sparse = _measure_group([t for t in tensors if t.is_expert], experts.sharding, plan)
    return RankMemory(
        dense.weights + sparse.weights,
        dense.master_weights + sparse.master_weights,
        dense.optimizer_state + sparse.optimizer_state,
    )


def _select_own_experts(stage: Stage, ep: int) -> Sequence[HeldTensor]:
    """Returns the stage's tensors with only one expert rank's share of the experts."""
    if ep == 1:
        return stage
    tensors = []
    leftover_counts: dict[HeldTensor, int] = {}
    for tensor in stage:
        if tensor.is_stack:
            tensors.append(tensor._replace(size=tensor.size // ep))
        elif tensor.is_expert:
            # The rank holds one in every `ep` of the identical expert tensors. The remainder is
            # carried over to the next such tensor.
            count = leftover_counts.get(tensor, 0) + tensor.copies
            own_count, leftover_counts[tensor] = divmod(count, ep)
            if own_count:
                tensors.append(tensor._replace(copies=own_count))
        else:
            tensors.append(tensor)
    return tensors


def _measure_group(tensors: Sequence[HeldTensor], sharding: int, plan: ShardingPlan) -> RankMemory:
    """Measures the fullest of `sharding` ranks that divide the state of these tensors."""
    weights = sum(t.copies * t.size * t.weight_bytes for t in tensors)
    has_state = any(tensor.is_trained for tensor in tensors)
    if has_state and sharding > 1 and get_owner_rule(plan) not in (None, "all"):
        masters, slots = _measure_fullest_owner(tensors, sharding, plan)
        return RankMemory(weights, masters, slots)

    lengths = [tensor.copies * _measure_slice(tensor, sharding, plan) for tensor in tensors]
    if isinstance(plan, Stage3):
        weights = sum(length * t.weight_bytes for length, t in zip(lengths, tensors))
    masters = sum(length * t.master_bytes for length, t in zip(lengths, tensors))
    slots = sum(length * t.slot_bytes for length, t in zip(lengths, tensors))
    return RankMemory(weights, masters, slots)


def _measure_slice(tensor: HeldTensor, sharding: int, plan: ShardingPlan) -> int:
    """Returns how many elements of a tensor's state a rank holds, on average and with padding."""
    if isinstance(plan, ShardingV2):
        alignment = ALIGNMENT_BYTES // tensor.weight_bytes
        return ceil(tensor.size / (alignment * sharding)) * alignment
    if isinstance(plan, Stage3):
        return ceil(tensor.size / sharding)
    return tensor.size


class _Owner(NamedTuple):
    """This is a sharding rank with the state that it owns so far.

    `load` counts its elements. Owners sort by load and then by rank, so the smallest owner gets the
    next tensor.
    """

    load: int
    rank: int
    master_bytes: int = 0
    slot_bytes: int = 0

    def take(self, tensor: HeldTensor, count: int) -> _Owner:
        elements = count * tensor.size
        return _Owner(
            self.load + elements,
            self.rank,
            self.master_bytes + elements * tensor.master_bytes,
            self.slot_bytes + elements * tensor.slot_bytes,
        )


def _measure_fullest_owner(
    tensors: Sequence[HeldTensor], sharding: int, plan: ShardingPlan
) -> tuple[int, int]:
    """Returns the bytes of master weights and of slots on the rank that owns the most.

    Each tensor in turn goes to the rank with the fewest elements, as in `assign_state_shares`. That
    function is too slow to run on every expert for every plan, so this one deals in whole rounds.
    """
    if isinstance(plan, Stage2) or get_owner_rule(plan) == "trainable":
        dealt_tensors = [tensor for tensor in tensors if tensor.is_trained]
    else:
        dealt_tensors = [tensor for tensor in tensors if not tensor.is_buffer]
    if isinstance(plan, ShardingV1) and plan.owners != "unsorted":
        dealt_tensors.sort(key=lambda tensor: tensor.size, reverse=True)

    owners = [_Owner(0, rank) for rank in range(sharding)]
    for tensor, run in groupby(dealt_tensors):
        owners = _deal_copies(owners, tensor, sum(other.copies for other in run))
    fullest = max(owners, key=lambda owner: owner.master_bytes + owner.slot_bytes)
    return fullest.master_bytes, fullest.slot_bytes


def _deal_copies(owners: list[_Owner], tensor: HeldTensor, count: int) -> list[_Owner]:
    """Deals `count` copies of a tensor to a heap of owners, and returns the heap."""
    if count >= len(owners):
        most_loaded = max(owners)
        # First fill up the least loaded ranks, as long as they stay below the most loaded one.
        while count and (taker := owners[0].take(tensor, 1)) < most_loaded:
            heapq.heapreplace(owners, taker)
            count -= 1
        # From here on, a rank that takes a copy becomes the most loaded. So the ranks take turns,
        # and whole rounds can be dealt at once.
        round_count, count = divmod(count, len(owners))
        owners = [owner.take(tensor, round_count) for owner in owners]
    for _ in range(count):
        heapq.heapreplace(owners, owners[0].take(tensor, 1))
    return owners
