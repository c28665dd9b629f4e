"""Widens the description of one rank's model to all of its stage's experts, and narrows it again.

Under expert parallelism (ep) a rank builds only some of each layer's experts, while a conversion
works on all of them. So the other ranks' experts are described as copies of this rank's own.

A *list* of experts has keys such as `mlp.experts.5.up_proj.weight`. A rank numbers its own either
*globally*, as in the whole list, or *locally*, from 0. A *stack* is one tensor whose first axis
runs over the rank's experts. The *whole stage* has every expert, under its global number.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from ..conventions.experts import count_experts_by_list
from ..conventions.keys import Keys
from ..conventions.patterns import parse_expert_key, replace_expert_number
from ..conventions.stacks import is_stacked
from ..errors import InputError
from ..model.model import Model
from ..model.tensor import Tensor
from .description import ExpertGroupDescription, StageDescription, TensorDescription


class _HeldExperts(NamedTuple):
    """These are the experts of one list or stack that a rank holds."""

    global_numbers: list[int]
    total: int
    """All ranks together hold this many."""


@dataclass(frozen=True)
class WholeStage:
    """A whole stage is a rank's model with the experts of all ranks."""

    description: StageDescription
    ep: int
    """The experts are divided over this many ranks. It is 1 if the rank holds them all."""
    own_key_by_key: dict[str, str]
    """For each of the whole stage's keys that the rank holds, this is the rank's own key."""
    held_by_stack_key: dict[str, _HeldExperts]

    def select_own_items(self, items: Keys) -> Keys:
        """Returns those of the whole stage's items that the rank holds, under its own keys."""
        own_items = []
        for key, parameter in items:
            if key not in self.own_key_by_key:
                continue
            if held := self.held_by_stack_key.get(key):
                parameter = parameter.map_tensors(partial(_slice_stack, held))
            own_items.append((self.own_key_by_key[key], parameter))
        return own_items


def count_saved_experts(model: Model) -> set[int]:
    """Returns the numbers of experts that a checkpoint's lists and stacks have."""
    counts = set(count_experts_by_list(model.full_keys()).values())
    for key, parameter in model.parameters():
        if is_stacked(key) and parameter.shape:
            counts.add(parameter.shape[0])
    return counts


def add_other_ranks_experts(stage: StageDescription, saved_counts: Collection[int]) -> WholeStage:
    """Returns the whole stage, given the description of one rank's model.

    `saved_counts` are the numbers of experts per layer that occur in the checkpoint.
    """
    pending_lists = _group_by_list(stage.tensors)
    tensors = []
    own_key_by_key = {}
    held_by_stack_key = {}
    held_experts = []  # This gets one item for each list or stack.
    for tensor in stage.tensors:
        expert = parse_expert_key(tensor.key)
        if expert and expert.list_prefix in pending_lists:
            # We insert the whole list at its first tensor, and skip its later tensors.
            experts = pending_lists.pop(expert.list_prefix)
            held = _find_held_experts(tensor, sorted(experts), saved_counts)
            held_experts.append(held)
            for whole_tensor, own_key in _widen_list(experts, held):
                tensors.append(whole_tensor)
                if own_key:
                    own_key_by_key[whole_tensor.key] = own_key
        elif expert is None:
            if is_stacked(tensor.key) and tensor.shape:
                held = _find_held_experts(tensor, list(range(tensor.shape[0])), saved_counts)
                held_experts.append(held)
                held_by_stack_key[tensor.key] = held
                tensor = _widen_stack(tensor, held)
            tensors.append(tensor)
            own_key_by_key[tensor.key] = tensor.key
    degrees = [held.total // len(held.global_numbers) for held in held_experts]
    ep = max(degrees, default=1)
    return WholeStage(replace(stage, tensors=tensors), ep, own_key_by_key, held_by_stack_key)


def _group_by_list(
    tensors: list[TensorDescription],
) -> dict[str, dict[int, list[TensorDescription]]]:
    """Returns the experts' tensors by their list's prefix, and then by the number in their keys."""
    lists: dict[str, dict[int, list[TensorDescription]]] = defaultdict(lambda: defaultdict(list))
    for tensor in tensors:
        if expert := parse_expert_key(tensor.key):
            lists[expert.list_prefix][expert.number].append(tensor)
    return dict(lists)


def _find_held_experts(
    tensor: TensorDescription, own_numbers: list[int], saved_counts: Collection[int]
) -> _HeldExperts:
    """Works out the global numbers of the rank's experts, and how many all ranks hold together.

    `tensor` is any tensor of the experts' list or stack.
    """
    group = tensor.expert_group or ExpertGroupDescription()
    own_count = len(own_numbers)
    if group.list_length > own_count:  # The list has None in place of the other ranks' experts.
        return _HeldExperts(own_numbers, group.list_length)

    counts_from_zero = own_numbers == list(range(own_count))
    # Numbers from 0 may be local, or the rank may hold every expert. We take them as local only if
    # the experts are marked `no_sync`, or if the checkpoint has a multiple of their count.
    has_fewer_than_saved = own_count not in saved_counts and any(
        count % own_count == 0 for count in saved_counts
    )
    if counts_from_zero and not group.is_marked and not has_fewer_than_saved:
        return _HeldExperts(own_numbers, own_count)
    if group.place is None:  # This is the rank's number in its expert group, and the group's size.
        raise InputError(
            f"the layer of {tensor.key} holds {own_count} experts on this rank, and does not show "
            "which ranks hold the others\nKeep their process group in the layer, as `moe_group`."
        )
    total = own_count * group.place.size
    if not counts_from_zero:  # The keys have the global numbers, which the total must cover.
        return _HeldExperts(own_numbers, max(total, own_numbers[-1] + 1))
    # The keys have local numbers, and each rank holds the next run of the experts.
    first_number = group.place.rank * own_count
    return _HeldExperts([first_number + number for number in own_numbers], total)


def _widen_list(
    experts: dict[int, list[TensorDescription]], held: _HeldExperts
) -> Iterator[tuple[TensorDescription, str | None]]:
    """Yields each tensor of the whole list with the rank's key, or None if another has it."""
    own_experts = [experts[number] for number in sorted(experts)]
    expert_by_number = dict(zip(held.global_numbers, own_experts))
    is_divided = held.total > len(own_experts)
    for number in range(held.total):
        # Another rank's expert is described by the one at the same position among this rank's.
        template = expert_by_number.get(number, own_experts[number % len(own_experts)])
        for tensor in template:
            whole_tensor = replace(tensor, key=replace_expert_number(tensor.key, number))
            if is_divided:
                whole_tensor = _keep_only_tensor_parallel_split(whole_tensor)
            if number in expert_by_number:
                yield whole_tensor, tensor.key
            else:
                # Tensors that have the same name would be taken for one tied tensor.
                yield replace(whole_tensor, name=""), None


def _widen_stack(stack: TensorDescription, held: _HeldExperts) -> TensorDescription:
    if held.total == len(held.global_numbers):
        return stack
    whole_stack = replace(stack, shape=(held.total, *stack.shape[1:]))
    return _keep_only_tensor_parallel_split(whole_stack)


def _keep_only_tensor_parallel_split(tensor: TensorDescription) -> TensorDescription:
    """Corrects `is_split`, since libraries also mark a whole expert as distributed under ep."""
    return replace(tensor, is_split=tensor.is_split and tensor.is_in_parallel_layer)


def _slice_stack(held: _HeldExperts, stack: Tensor) -> Tensor:
    return stack.slice(axis=0, start=held.global_numbers[0], stop=held.global_numbers[-1] + 1)
