"""Gives q and k the order of features in which transformers' model applies RoPE.

RoPE rotates each head's features in pairs. A model pairs either feature i with feature i + half,
or each even feature with the next. Attention uses only the dot product of q and k. So if we reorder
the features of both in the same way, the other kind of RoPE gives the same result.
"""

from __future__ import annotations

from functools import partial

from msgspec.structs import replace

from ..conventions import patterns
from ..conventions.config import read_whole_number
from ..errors import InputError
from ..families.schema import RopeHalves
from ..model.model import Model, Parameter
from ..model.tensor import Tensor


def interleave_rope_halves(model: Model, halves: RopeHalves) -> Model:
    """Reorders q and k so that RoPE pairs adjacent features, and drops the config's setting.

    The model's q and k must be unfused, and have their outputs on the last axis.
    """
    config = dict(model.config or {})
    if config.pop(halves.setting) is not True:
        raise InputError(f"config.json: {halves.setting} must be true or false")
    head_size = _find_head_size(model)

    def interleave_parameter(key: str, parameter: Parameter) -> Parameter:
        if not patterns.has_any_pattern(halves.sublayers, key):
            return parameter
        if not parameter.shape or parameter.shape[-1] % head_size != 0:
            raise InputError(f"{key} is {parameter.main_tensor}, but a head is {head_size} wide")
        return parameter.map_tensors(partial(_interleave_last_axis, head_size=head_size))

    model = model.map_parameters(interleave_parameter)
    return replace(model, config=config)


def _find_head_size(model: Model) -> int:
    config = model.config or {}
    head_size = read_whole_number(config, "head_dim")
    if not head_size and model.heads:
        head_size = (read_whole_number(config, "hidden_size") or 0) // model.heads.query
    if not head_size or head_size % 2 != 0:
        raise InputError(
            "config.json: RoPE needs heads of an even width\nPass a --config that has head_dim."
        )
    return head_size


def _interleave_last_axis(tensor: Tensor, head_size: int) -> Tensor:
    *outer_shape, width = tensor.shape
    by_half = tensor.reshape((*outer_shape, width // head_size, 2, head_size // 2))
    *outer_axes, half_axis, pair_axis = range(len(by_half.shape))
    by_pair = by_half.transpose((*outer_axes, pair_axis, half_axis))
    return by_pair.reshape(tensor.shape)
