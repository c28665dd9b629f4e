"""Stacks a layer's experts in two tensors, and takes such stacks apart.

One stack holds each expert's gate and up projections side by side, as [experts, hidden, 2 × width].
The other holds the down projections, as [experts, width, hidden], where *width* is an expert's
intermediate size. The resulting parameters have an empty `name`, since the target job generates
new tensor names (such as `linear_6.w_0`).
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from msgspec.structs import replace

from ..conventions.combining import combine_parameters
from ..conventions.patterns import parse_expert_key
from ..conventions.stacks import is_stacked, list_unstacked_keys
from ..errors import InputError
from ..families.family import Family
from ..families.library_schema import Stacking
from ..model.model import Model, Parameter
from ..model.tensor import Tensor, concatenate, stack
from .editing import EditedParameter, edit_layers

_GATE = "gate_proj.weight"
_UP = "up_proj.weight"
_DOWN = "down_proj.weight"
_DOWN_STACK_NAMES = ("weight2", "down_proj")

_Expert = dict[str, Parameter]
"""An expert is its parameters, by their keys within it, such as `up_proj.weight`."""


def unstack_experts(model: Model, family: Family) -> Model:
    """Gives each expert weights of its own.

    A stack is kept if the family (the description of the architecture) has a rule for it, since
    it is then part of the architecture itself.
    """
    if not any(map(is_stacked, model.full_keys())):
        return model

    def unstack_in_layer(parameters: list[Parameter]) -> Iterator[EditedParameter]:
        for parameter in parameters:
            if is_stacked(parameter.key) and not family.match(parameter.key):
                _check_stack_shape(parameter, parameters)
                yield from _split_stack(parameter)
            else:
                yield EditedParameter(parameter)

    return edit_layers(model, unstack_in_layer)


def _check_stack_shape(stacked: Parameter, layer_parameters: list[Parameter]) -> None:
    """Refuses a stack whose axes are not in the expected order.

    The router of the same MLP, `gate.weight`, has the number of experts and the hidden size as its
    two axes, in either order. The stack must agree with those sizes, if there is a router.
    """
    mlp_key, _, stack_name = stacked.key.rsplit(".", 2)
    if stack_name in _DOWN_STACK_NAMES:
        expected_shape = "[experts, width, hidden]"
        hidden_axis = 2
    else:
        expected_shape = "[experts, hidden, 2 × width]"
        hidden_axis = 1

    # The keys of a stack's bias and LoRA factors also count as stacked. Only the 3-D weight itself
    # can be split into experts, so those are refused.
    if len(stacked.shape) == 3 and "lora" not in stacked.key:
        expected_router_sizes = sorted((stacked.shape[0], stacked.shape[hidden_axis]))
        routers = [p for p in layer_parameters if p.key == f"{mlp_key}.gate.weight"]
        if all(sorted(router.shape) == expected_router_sizes for router in routers):
            return
    raise InputError(f"{stacked.key} is {stacked.main_tensor}, which is not {expected_shape}")


def _split_stack(stacked: Parameter) -> Iterator[EditedParameter]:
    expert_count = stacked.shape[0]
    for expert_number in range(expert_count):
        keys = list_unstacked_keys(stacked.key, expert_number)
        for position, key in enumerate(keys):
            cut_weight = partial(_cut_expert_weight, expert_number, position, len(keys))
            weight = stacked.map_tensors(cut_weight)
            yield EditedParameter(replace(weight, key=key, name=""))


def _cut_expert_weight(expert_number: int, position: int, count: int, stacked: Tensor) -> Tensor:
    """Returns one of the `count` weights that lie side by side in an expert's matrix."""
    matrix = stacked.slice(axis=0, start=expert_number, stop=expert_number + 1)
    matrix = matrix.reshape(stacked.shape[1:])
    weights = matrix.split(axis=1, count=count)
    return weights[position]


def stack_experts(model: Model, stacking: Stacking, prefixes: tuple[str, ...] = ("",)) -> Model:
    """Replaces each list of experts with two stacks, if its keys have one of the prefixes.

    Gate and up projections must be unfused.
    """

    def stack_in_layer(parameters: list[Parameter]) -> Iterator[EditedParameter]:
        expert_lists: dict[str, dict[int, _Expert]] = defaultdict(lambda: defaultdict(dict))
        for parameter in parameters:
            expert_place = parse_expert_key(parameter.key)
            if expert_place is None or not parameter.key.startswith(prefixes):
                yield EditedParameter(parameter)
                continue
            list_prefix, number = expert_place
            key_in_expert = parameter.key.removeprefix(f"{list_prefix}{number}.")
            expert_lists[list_prefix][number][key_in_expert] = parameter
        for list_prefix, experts_by_number in expert_lists.items():
            for stacked in _make_stacks(list_prefix, experts_by_number, stacking):
                yield EditedParameter(replace(stacked, name=""))

    return edit_layers(model, stack_in_layer)


def _make_stacks(
    list_prefix: str, experts_by_number: dict[int, _Expert], stacking: Stacking
) -> list[Parameter]:
    """Returns the two stacks for the experts under a prefix such as `layers.3.mlp.experts.`."""
    experts = [experts_by_number.get(number, {}) for number in range(len(experts_by_number))]
    if any(expert.keys() != {_GATE, _UP, _DOWN} for expert in experts):
        list_key = list_prefix.removesuffix(".")
        raise InputError(f"{list_key}: only whole experts without biases can be stacked")

    join_side_by_side = partial(concatenate, axis=1)
    gates_and_ups = []
    downs = []
    for expert in experts:
        gate = expert[_GATE]
        gates_and_ups.append(combine_parameters(gate.key, [gate, expert[_UP]], join_side_by_side))
        downs.append(expert[_DOWN])
    mlp_prefix = list_prefix.removesuffix("experts.")
    return [
        combine_parameters(mlp_prefix + stacking.gate_and_up, gates_and_ups, stack),
        combine_parameters(mlp_prefix + stacking.down, downs, stack),
    ]
