"""This module joins one parameter's optimizer state from the sharding ranks that hold it.

Paddle's stage 1 sharding has two versions, V1 and V2. Under V1 and stage 2, a rank holds a
parameter's state whole or not at all. Under V2 and stage 3 the state is flat: it is flattened,
padded, and cut into ranges that different ranks hold.

A slot is one of the optimizer's tensors for a parameter, such as Adam's `moment1_0`. A role is the
name of a slot, or MASTER for the master weight.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from ...conventions import sharding
from ...errors import InputError, list_some
from ...model.model import Parameter
from ...model.slots import can_have_shape, is_step_count
from ...model.tensor import Tensor, concatenate
from ...storage.locations import Location
from .optimizer_file import OptimizerState
from .source import Source

Owners = dict[int, OptimizerState]
"""A parameter's owners are the sharding ranks that have state for it, each with its file."""


@dataclass(frozen=True)
class StateJoiner:
    """A joiner puts sharded state together, and reports to the source what does not fit."""

    source: Source
    """`source` is the checkpoint being read. It collects mismatches and duplicate tensors."""
    sharding_degree: int
    has_flat_state: bool
    is_stage3: bool

    def join_state(self, parameter: Parameter, owners: Owners) -> dict[str, Tensor]:
        """Returns one mp rank's whole state of a parameter, by role."""
        if not owners:
            return {}
        parts_by_role: dict[str, list[Tensor]] = defaultdict(list)
        for _rank, file in sorted(owners.items()):
            for role, tensor in file.tensors[parameter.name].items():
                parts_by_role[role].append(tensor)

        path = owners[min(owners)].path
        incomplete_roles = [
            role for role, parts in parts_by_role.items() if len(parts) != len(owners)
        ]
        if incomplete_roles:
            self.source.add_mismatch(
                f"{path}: only some ranks that hold {parameter.key} have "
                f"{list_some(incomplete_roles)}"
            )

        state = {}
        for role, parts in parts_by_role.items():
            if self._are_flat_ranges(parameter, role, parts):
                weight = parameter.main_tensor
                padded = concatenate(parts, axis=0)
                state[role] = padded.resize(axis=0, length=weight.size).reshape(weight.shape)
            else:
                state[role] = self._choose_copy(parameter, role, parts, path)
        return state

    def _are_flat_ranges(self, parameter: Parameter, role: str, parts: list[Tensor]) -> bool:
        """Returns whether the parts are ranges of one padded tensor, and not copies of it."""
        # Adam's beta1_pow_acc and beta2_pow_acc are one number each, which every owner has.
        if not self.has_flat_state or "pow_acc" in role:
            return False
        first_part = parts[0]
        # Ranges that were cut from one flat tensor are all 1-D, and all of its dtype.
        if not all(len(part.shape) == 1 and part.dtype == first_part.dtype for part in parts):
            return False
        total_length = sum(part.size for part in parts)
        if not self.is_stage3:
            return total_length == sharding.compute_v2_padded_length(
                parameter.main_tensor, self.sharding_degree
            )
        if first_part.shape == parameter.shape:
            # Stage 3 gives every rank a whole copy of a small parameter's state. The copies'
            # lengths may add up to the padded length by chance, so the test below would mislead.
            return False
        return total_length == sharding.compute_stage3_padded_length(
            parameter, self.sharding_degree
        )

    def _choose_copy(
        self, parameter: Parameter, role: str, copies: list[Tensor], path: Location
    ) -> Tensor:
        """Returns the first of the owners' whole copies, and reports any of a wrong shape.

        Some slots rightly have a shape of their own, as ASGD's history of gradients does. With flat
        state such a slot describes one rank's range of the weight, and so it is refused.
        """
        weight = parameter.main_tensor  # If no weight was saved, this is the largest slot.
        first_copy = copies[0]
        may_have_own_shape = can_have_shape(role, first_copy.shape, weight.shape)
        is_of_other_shape = first_copy.shape != weight.shape
        is_slot_of_own_shape = may_have_own_shape and is_of_other_shape
        if self.has_flat_state and is_slot_of_own_shape and not is_step_count(role, first_copy):
            raise InputError(
                f"{path}: {role} of {parameter.key} is {first_copy}, which is not its weight's "
                "shape, so it cannot follow when the sharding ranks' ranges are joined\n"
                "Pass --weights_only."
            )
        for copy in copies:
            is_allowed_to_differ = may_have_own_shape and copy.size == first_copy.size
            if copy.shape != weight.shape and not is_allowed_to_differ:
                description = " + ".join(map(str, copies))
                self.source.add_mismatch(
                    f"{path}: {role} of {parameter.name} ({parameter.key}) is {description}, "
                    f"but the weight is {weight}"
                )
            # The copies should be equal. This records them for a caller that compares values.
            label = f"{role} of {parameter.key} on another sharding rank"
            self.source.add_duplicate(label, first_copy, copy)
        return first_copy
