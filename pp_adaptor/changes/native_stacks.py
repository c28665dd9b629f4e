"""Converts the experts of an architecture that stacks them in transformers as well as in Paddle.

A *stack* holds a matrix for each of a layer's experts. In Paddle, the stack of the gate and up
projections is [experts, hidden, 2 × width], and the stack of the down projections is [experts,
width, hidden]. A Hugging Face folder of the same model may have the same stacks, or both stacks
with their last two axes swapped, or separate experts, depending on the version of transformers.

The models here have the family's plain keys, and their linear weights as [in, out].
"""

from __future__ import annotations

from ..conventions.config import read_whole_number
from ..conventions.stacks import is_stacked
from ..errors import InputError
from ..families import entries
from ..families.family import Family
from ..families.library_schema import Stacking
from ..model.model import Model, Parameter
from .stacking import stack_experts

_STACKS = Stacking(flag="", gate_and_up="experts.gate_up_proj", down="experts.down_proj")


def import_stacks(model: Model, family: Family) -> Model:
    """Stacks the ordinary blocks' experts as Paddle does. Later blocks keep separate experts."""
    shapes = {key: parameter.shape for key, parameter in model.parameters()}

    def orient_stack(key: str, parameter: Parameter) -> Parameter:
        if not is_stacked(key):
            return parameter
        mlp_prefix = key.rsplit(".", 2)[0] + "."
        # A square stack does not show its order of axes, so we compare the layer's two stacks,
        # which are never both square. The first case is Paddle's order, and the second is swapped.
        match shapes.get(mlp_prefix + _STACKS.gate_and_up), shapes.get(mlp_prefix + _STACKS.down):
            case (experts, rows, columns), down if down == (experts, columns / 2, rows):
                return parameter
            case (experts, rows, columns), down if down == (experts, columns, rows / 2):
                return _swap_last_axes(parameter)
        raise InputError(
            f"{key} is {parameter.main_tensor}, and is not one of a layer's two stacks of experts"
        )

    model = model.map_parameters(orient_stack)
    block_count = read_whole_number(model.config or {}, "num_hidden_layers") or 0
    stem = entries.find_block_stem(shapes, family)
    prefixes = tuple(f"{stem}{number}." for number in range(min(block_count, len(shapes))))
    return stack_experts(model, _STACKS, prefixes or ("",))


def export_stacks(model: Model, axes: str) -> Model:
    """Gives the stacks the order of axes in which the model is published.

    `axes` is "in_by_out" or "out_by_in". transformers reads a square stack as [experts, out, in],
    so a model with a square stack is always exported in that order.
    """
    stack_shapes = [parameter.shape for key, parameter in model.parameters() if is_stacked(key)]
    has_square_stack = any(shape[-1] == shape[-2] for shape in stack_shapes)
    if axes == "in_by_out" and not has_square_stack:
        return model

    def swap_if_stacked(key: str, parameter: Parameter) -> Parameter:
        return _swap_last_axes(parameter) if is_stacked(key) else parameter

    return model.map_parameters(swap_if_stacked)


def _swap_last_axes(stack: Parameter) -> Parameter:
    return stack.map_tensors(lambda tensor: tensor.transpose((0, 2, 1)))
