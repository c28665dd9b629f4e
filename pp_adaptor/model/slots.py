"""Tells the kinds of optimizer slot apart. A *slot* is a tensor that is kept for each parameter.

- An *elementwise* slot, such as Adam's moments, has its weight's shape, and is cut as the weight.
- A *step count*, such as Adam's powers of beta, is one number that is the same for any cut.
- An *uncuttable* slot has a shape of its own, and describes the weight as one rank holds it.
  `adamw_mini` keeps one second moment for a whole tensor, and ASGD a stack of past gradients.
"""

from __future__ import annotations

from ..errors import InputError
from .boxes import Shape
from .tensor import Tensor

_SECOND_MOMENT = "moment2"
_ELEMENTWISE_PREFIXES = (
    "master",
    "ema",
    "moment",  # Adam and its kin, Adagrad, and RMSProp's `momentum`
    "velocity",
    "mean_square",
    "mean_grad",
    "_avg_squared",
    "inf_norm",
    "d_",  # ASGD's sum of gradients
)
"""Paddle's own optimizers give these roles the weight's shape, so any other shape is damage."""


def is_step_count(role: str, tensor: Tensor) -> bool:
    """Tells whether a slot is a step count, which is the same however its weight is cut."""
    if "pow_acc" in role:
        return True
    return tensor.size == 1 and not role.startswith(_ELEMENTWISE_PREFIXES)


def is_always_elementwise(role: str) -> bool:
    """Tells whether every known optimizer gives this role its weight's shape."""
    return role.startswith(_ELEMENTWISE_PREFIXES) and not role.startswith(_SECOND_MOMENT)


def can_have_shape(role: str, shape: Shape, weight_shape: Shape) -> bool:
    """Tells whether a sound checkpoint may have a tensor of this shape in this role."""
    if shape == weight_shape:
        return True
    if not role.startswith(_SECOND_MOMENT):
        return not is_always_elementwise(role)
    # A second moment may be a mean over the whole weight, or along some of its axes.
    if all(length == 1 for length in shape):
        return True
    if len(shape) != len(weight_shape):
        return False
    return all(length in (1, weight_length) for length, weight_length in zip(shape, weight_shape))


def make_cut_error(role: str, key: str, slot: Tensor, change: str) -> InputError:
    """Returns the refusal of a change to a weight that has an uncuttable slot."""
    return InputError(
        f"{role} of {key} is {slot}, which is not its weight's shape, so it cannot follow when "
        f"{change}\nConvert so that the weight stays as each rank holds it, or pass --weights_only."
    )
