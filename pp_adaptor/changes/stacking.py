"""Stacks a layer's experts in two tensors, and takes such stacks apart."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from msgspec.structs import replace

from ..conventions.combining import combined
from ..conventions.patterns import expert_of
from ..conventions.stacks import expert_keys, is_stacked
from ..errors import InputError
from ..families.family import Family
from ..families.schema import Stacking
from ..model.model import Model, Parameter
from ..model.tensor import Tensor, concatenate, stack
from .editing import edit_layers

_GATE, _UP, _DOWN = "gate_proj.weight", "up_proj.weight", "down_proj.weight"


def _part_of_expert(number: int, place: int, count: int, pile: Tensor) -> Tensor:
    return pile.slice(0, number, number + 1).reshape(pile.shape[1:]).split(1, count)[place]


def unstacked(model: Model, family: Family) -> Model:
    """Leaves the stacks that the architecture itself has."""

    def edit(held: list[Parameter]) -> Iterator[tuple[Parameter, int]]:
        for parameter in held:
            if not is_stacked(parameter.key) or family.match(parameter.key):
                yield parameter, 0
                continue
            mlp, _, leaf = parameter.key.rsplit(".", 2)
            is_down = leaf in ("weight2", "down_proj")
            _check_stack(parameter, is_down, [p for p in held if p.key == f"{mlp}.gate.weight"])
            for number in range(parameter.shape[0]):
                keys = expert_keys(parameter.key, number)
                for place, key in enumerate(keys):
                    one = parameter.map_tensors(partial(_part_of_expert, number, place, len(keys)))
                    yield replace(one, key=key, name=""), 0

    return edit_layers(model, edit) if any(map(is_stacked, model.full_keys())) else model


def _check_stack(parameter: Parameter, is_down: bool, routers: list[Parameter]) -> None:
    """The router's two axes are the number of experts and the hidden size."""
    shape = parameter.shape
    is_matrices = len(shape) == 3 and "lora" not in parameter.key
    sizes = sorted((shape[0], shape[2 if is_down else 1])) if is_matrices else None
    if not sizes or any(sorted(router.shape) != sizes for router in routers):
        usual = "[experts, width, hidden]" if is_down else "[experts, hidden, 2 × width]"
        raise InputError(f"{parameter.key} is {parameter.main_tensor}, which is not {usual}")


def stacked(model: Model, keys: Stacking) -> Model:
    """`model` has its gate and up projections apart."""

    def edit(held: list[Parameter]) -> Iterator[tuple[Parameter, int]]:
        experts: dict[str, dict[int, dict[str, Parameter]]] = defaultdict(lambda: defaultdict(dict))
        for parameter in held:
            if found := expert_of(parameter.key):
                own = parameter.key.removeprefix(f"{found[0]}{found[1]}.")
                experts[found[0]][found[1]][own] = parameter
            else:
                yield parameter, 0
        for stem, numbered in experts.items():
            ordered, mlp = (
                [numbered.get(n, {}) for n in range(len(numbered))],
                stem[: -len("experts.")],
            )
            if any(expert.keys() != {_GATE, _UP, _DOWN} for expert in ordered):
                raise InputError(f"{stem[:-1]}: only whole experts without biases can be stacked")
            side_by_side = partial(concatenate, axis=1)
            wide = [combined(e[_GATE].key, [e[_GATE], e[_UP]], side_by_side) for e in ordered]
            for key, group in ((keys.gate_and_up, wide), (keys.down, [e[_DOWN] for e in ordered])):
                yield replace(combined(mlp + key, group, stack), name=""), 0

    return edit_layers(model, edit)
