"""This module works out what one rank of a job would save into a flex checkpoint.

Flex is Paddle's distributed checkpoint format. A rank holds its tensor-parallel (mp) part of each
weight of its stage, and only its own experts. Under stage 1 or 2 sharding it has the optimizer
state of some parameters. With V2 sharding, which splits parameters, it has flat ranges of it.
Under stage 3 it has some rows of every tensor.

A stack is one tensor with the matrices of all of a layer's experts. A role is WEIGHT, MASTER, EMA
or the name of an optimizer slot, and a parameter's `state` maps each role to its mp parts. A flat
range is a slice of the flattened tensor. The dialect says under which keys the job saves each role.
`Keys` is a list of (key, parameter) pairs. A job's settings are read through `.value`.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from math import ceil

from msgspec import Struct

from ...conventions import experts
from ...conventions.keys import Keys, group_keys_by_tensor
from ...conventions.sharding import assign_state_shares
from ...conventions.stacks import is_stacked
from ...formats.paddle_file import NamedArray
from ...model.boxes import Shape, make_origin, replace_at_axis
from ...model.job import Job
from ...model.model import EMA, MASTER, WEIGHT, Parameter, get_rank_part
from ...model.sharding import Stage3
from ...model.tensor import Array, FlatRange, Tensor
from .dialect import Dialect
from .metadata import ElementRange, GlobalTensor, Shard


class StateDictItem(Struct, frozen=True, gc=False):
    """An item is one shard in a rank's state dict, with all that the metadata says of it."""

    role: str
    shard: Shard
    global_tensor: GlobalTensor
    nested_keys: tuple[str, ...]
    """This is the item's path in the nested state dict, such as ("model", "fc.weight")."""
    named_array: NamedArray
    """This is the data, with Paddle's tensor name for it, such as `linear_0.w_0`."""


class _LocalBox(Struct, frozen=True, gc=False):
    """A local box is a rank's part of a tensor, with its place in the whole."""

    tensor: Tensor
    corner: Shape
    """This is the part's offset along each axis of the whole tensor."""
    global_shape: Shape


class DividedStage(Struct, frozen=True):
    """A divided stage says which of a stage's keys each expert rank has."""

    keys_by_ep_rank: list[Keys]
    divided_keys: Collection[str]
    """These are the keys of the experts and the stacks that the expert ranks divide."""


def divide_stage(stage_keys: Keys, job: Job) -> DividedStage:
    """Gives each expert's keys to its rank, and all other keys, a stack's too, to every rank."""
    degree = job.ep.value
    if not _are_experts_divided(job):
        return DividedStage([stage_keys] * degree, divided_keys=())
    places = experts.assign_expert_ranks([key for key, _ in stage_keys], degree)
    stack_sizes = {key: p.shape[0] for key, p in stage_keys if is_stacked(key) and p.shape}
    for key, expert_count in stack_sizes.items():
        if expert_count % degree:
            raise experts.make_indivisible_ep_error(degree, expert_count, key, stack_sizes.values())

    keys_by_ep_rank: list[Keys] = [[] for _ in range(degree)]
    for item in stage_keys:
        key, _ = item
        if key in places:
            keys_by_ep_rank[places[key].rank].append(item)
        else:
            for rank_keys in keys_by_ep_rank:
                rank_keys.append(item)
    return DividedStage(keys_by_ep_rank, places.keys() | stack_sizes.keys())


def _are_experts_divided(job: Job) -> bool:
    """Tells whether each expert rank holds only some of the experts."""
    return job.ep.value > 1 and job.experts.value != "replicated"


@dataclass(frozen=True)
class TargetRank:
    """A target rank is one process of the target job, at its place within a stage."""

    job: Job
    dialect: Dialect
    has_flat_stacks: bool
    """This is set when the job saves a stack as [experts * rows, columns]."""
    sharding_rank: int
    mp_rank: int
    ep_rank: int

    def list_items(self, stage: DividedStage) -> list[StateDictItem]:
        """Returns the rank's weights, then its state slot by slot, then its master weights."""
        keys = stage.keys_by_ep_rank[self.ep_rank]
        items = []
        for key, parameter in keys:
            for role in self._list_weight_roles(parameter):
                items.append(self._make_item(key, parameter, role, flat_range=None))
        for key, parameter, flat_range in self._find_owned_state(keys, stage.divided_keys):
            state_roles = parameter.state.keys() - {WEIGHT, *self._list_weight_roles(parameter)}
            for role in state_roles:
                items.append(self._make_item(key, parameter, role, flat_range))
        return sorted((item for item in items if item is not None), key=_make_sort_key)

    def _list_weight_roles(self, parameter: Parameter) -> list[str]:
        """Returns the roles that a rank saves whether or not it owns the optimizer state.

        The moving average (EMA) of a weight is saved along with the weight. With a master weight,
        the EMA averages that instead, and is sharded like the optimizer state.
        """
        if MASTER not in parameter.state:
            roles = [WEIGHT, EMA]
        elif self.dialect.omits_weights:  # The job saves only the master weight.
            roles = []
        else:
            roles = [WEIGHT]
        return [role for role in roles if role in parameter.state]

    def _find_owned_state(
        self, keys: Keys, expert_keys: Collection[str]
    ) -> Iterator[tuple[str, Parameter, ElementRange | None]]:
        """Yields the parameters whose optimizer state this rank has, each with its flat range.

        The range is None if the rank has all of the parameter's state.
        """
        if all(parameter.state.keys() == {WEIGHT} for _, parameter in keys):
            return
        plan = self.job.sharding_plan.value
        tensors = group_keys_by_tensor(keys)
        parameters = [parameter for _, parameter in tensors]
        ranges_by_tensor = assign_state_shares(parameters, self.job.sharding.value, plan)
        for (tied_keys, parameter), ranges_by_rank in zip(tensors, ranges_by_tensor):
            key = min(tied_keys)  # Paddle saves tied state once, under the first key by alphabet.
            # An expert lives on only some sharding ranks, so each of those keeps all its state.
            # Under stage 3 every rank gets the whole here, and `_cut_for_stage3` slices it later.
            if key in expert_keys or isinstance(plan, Stage3):
                yield key, parameter, None
                continue
            if self.sharding_rank not in ranges_by_rank:
                continue
            padded_range = ranges_by_rank[self.sharding_rank]
            if padded_range is None:
                yield key, parameter, None
                continue
            start, padded_stop = padded_range
            size = parameter.main_tensor.size
            if start < size:  # V2 pads each tensor, but the padding is not saved.
                yield key, parameter, (start, min(padded_stop, size))

    def _make_item(
        self, key: str, parameter: Parameter, role: str, flat_range: ElementRange | None
    ) -> StateDictItem | None:
        """Returns the item for one of a parameter's tensors, or None if this rank has no rows."""
        box = self._cut_local_box(key, parameter, role)
        if box is None:
            return None
        if not parameter.is_elementwise(role):  # Only state with the weight's shape is sliced.
            flat_range = None
        array: Array = box.tensor
        if flat_range:
            array = FlatRange(box.tensor, *flat_range)
        nested_keys = self.dialect.make_nested_keys(key, parameter, role)
        return StateDictItem(
            role,
            Shard(".".join(nested_keys), box.corner, box.tensor.shape, flat_range),
            GlobalTensor(box.tensor.dtype, box.global_shape),
            nested_keys,
            NamedArray(self.dialect.make_tensor_name(parameter, role), array),
        )

    def _cut_local_box(self, key: str, parameter: Parameter, role: str) -> _LocalBox | None:
        """Returns this rank's box of one of a parameter's tensors, or None if it has no rows."""
        mp_parts = parameter.state[role]
        tensor = get_rank_part(mp_parts, self.mp_rank)
        if not parameter.is_elementwise(role):  # A scalar, such as a beta power, is not cut.
            return _LocalBox(tensor, make_origin(len(tensor.shape)), tensor.shape)
        if is_stacked(key):
            tensor = self._flatten_stack(key, tensor)
            if _are_experts_divided(self.job):
                return self._cut_own_experts(tensor)

        corner = make_origin(len(tensor.shape))
        global_shape = tensor.shape
        mp_axis = parameter.axis if len(mp_parts) > 1 else None
        if mp_axis is not None:
            length = tensor.shape[mp_axis]
            corner = replace_at_axis(corner, mp_axis, self.mp_rank * length)
            global_shape = replace_at_axis(global_shape, mp_axis, len(mp_parts) * length)
        box = _LocalBox(tensor, corner, global_shape)
        if isinstance(self.job.sharding_plan.value, Stage3):
            return self._cut_for_stage3(box, mp_axis)
        return box

    def _flatten_stack(self, key: str, stack: Tensor) -> Tensor:
        """Reshapes a stack to [experts * rows, columns] if the job does. LoRA factors stay 3-D."""
        if not self.has_flat_stacks or len(stack.shape) != 3 or "lora" in key:
            return stack
        expert_count, row_count, column_count = stack.shape
        return stack.reshape((expert_count * row_count, column_count))

    def _cut_own_experts(self, stack: Tensor) -> _LocalBox:
        part = stack.split(axis=0, count=self.job.ep.value)[self.ep_rank]
        origin = make_origin(len(stack.shape))
        corner = replace_at_axis(origin, 0, self.ep_rank * part.shape[0])
        return _LocalBox(part, corner, stack.shape)

    def _cut_for_stage3(self, box: _LocalBox, mp_axis: int | None) -> _LocalBox | None:
        """Cuts a box along the first axis that mp has left whole.

        The length of a part is rounded up, so the last ranks may get less, or nothing.
        """
        whole_axes = [axis for axis in range(len(box.tensor.shape)) if axis != mp_axis]
        if not whole_axes or not box.tensor.size:
            return box
        axis = whole_axes[0]
        length = box.global_shape[axis]
        part_length = ceil(length / self.job.sharding.value)
        start = self.sharding_rank * part_length
        if start >= length:
            return None
        part = box.tensor.slice(axis, start, min(start + part_length, length))
        return _LocalBox(part, replace_at_axis(box.corner, axis, start), box.global_shape)


def _make_sort_key(item: StateDictItem) -> tuple[int, str]:
    """Returns a key that sorts items by role, in the order of a job's own state dicts."""
    if item.role == WEIGHT:
        position = 0
    elif item.role == MASTER:
        position = 3
    elif "pow_acc" in item.role:  # Adam's beta powers come after its moments.
        position = 2
    else:
        position = 1
    return position, item.role
