"""Turns block-scaled FP8 weights into ordinary ones.

Such a weight is divided into rectangular blocks, whose size the config gives. A tensor beside it,
whose key ends in `_scale_inv` or `.scale`, holds the number by which each block is multiplied.
"""

from __future__ import annotations

import math

from msgspec.structs import replace

from ..conventions.block_scales import (
    ACTIVATION_SCALE_SUFFIXES,
    QUANTISATION_KEY,
    SCALES_SUFFIX,
    pair_scales_with_weights,
    read_block_size,
)
from ..errors import InputError, list_some
from ..model.dtypes import FLOAT4_PAIR, FLOATS, TINY_FLOATS
from ..model.model import WEIGHT, Model, Parameter
from ..model.notes import Notes
from ..model.tensor import BlockScaled, Tensor, stack, unstack
from .editing import drop_parameters

_FLOAT8_TYPES = tuple(dtype for dtype in TINY_FLOATS if dtype != FLOAT4_PAIR)
_SCALE_TYPES = (*FLOATS, *_FLOAT8_TYPES)


def refuse_quantised(model: Model) -> None:
    """Raises if the model is quantised. Steps that need the weights' real values call this."""
    if read_block_size(model.config):
        raise InputError(
            "the model is quantised to block-scaled FP8\nPass --dtype bfloat16 to dequantise it."
        )
    config = model.config or {}
    if config.get(QUANTISATION_KEY):
        method = _describe_method(config[QUANTISATION_KEY])
        raise InputError(
            f"the model is quantised with {method}, and only block-scaled FP8 can be dequantised\n"
            "Use the unquantised model."
        )
    dtypes = {key: parameter.main_tensor.dtype for key, parameter in model.parameters()}
    if pair_scales_with_weights(dtypes):
        raise InputError(
            f"the model has FP8 scales, but no {QUANTISATION_KEY} says how large their blocks are\n"
            "Pass --config with the config.json that it was published with, and --dtype."
        )


def _describe_method(settings: object) -> str:
    if not isinstance(settings, dict) or not settings.get("quant_method"):
        return "an unnamed method"
    if settings["quant_method"] == "fp8":
        return "fp8 without blocks"
    return str(settings["quant_method"])


def dequantise_weights(model: Model, dtype: str, notes: Notes) -> Model:
    """Multiplies each FP8 weight by its scales, casts it to `dtype`, and drops the scales.

    A model that is not block-scaled FP8 stays as it is.
    """
    block_shape = read_block_size(model.config)
    if block_shape is None:
        return model
    tensors = {key: parameter.main_tensor for key, parameter in model.parameters()}
    scaled_keys = _find_scaled_weights(tensors)

    def dequantise_parameter(key: str, parameter: Parameter) -> Parameter:
        if key not in scaled_keys:
            return parameter
        weight = tensors[key]
        scales = tensors[scaled_keys[key]]
        _check_scales(key, weight, scales, block_shape)
        product = _multiply_by_scales(weight, scales, block_shape)
        # `state` has all of a parameter's tensors. Here that is the weight alone, as a tuple with
        # one item because no tensor parallelism splits it.
        return replace(parameter, state={WEIGHT: (product.cast(dtype),)})

    if len(scaled_keys) == 1:
        notes.add_loss(f"1 FP8 weight is multiplied by its scales, and becomes {dtype}")
    else:
        notes.add_loss(
            f"{len(scaled_keys):,} FP8 weights are multiplied by their scales, and become {dtype}"
        )
    model = model.map_parameters(dequantise_parameter)
    scale_keys = set(scaled_keys.values())
    model = drop_parameters(
        model, lambda key: key in scale_keys or key.endswith(ACTIVATION_SCALE_SUFFIXES)
    )
    config = dict(model.config or {})
    del config[QUANTISATION_KEY]
    return replace(model, config=config)


def _find_scaled_weights(tensors: dict[str, Tensor]) -> dict[str, str]:
    """Returns the key of each FP8 weight's scales. Each must have some, and no other tensor may."""
    weight_keys = pair_scales_with_weights({key: tensor.dtype for key, tensor in tensors.items()})
    scaled_keys = {weight_key: key for key, weight_key in weight_keys.items()}
    if len(scaled_keys) < len(weight_keys):
        raise InputError(f"some FP8 weights have both a {SCALES_SUFFIX} and a scale beside them")
    float8_keys = set()
    for key, tensor in tensors.items():
        if tensor.dtype in _FLOAT8_TYPES and key not in weight_keys:
            float8_keys.add(key)

    unscaled_keys = sorted(float8_keys - scaled_keys.keys())
    if unscaled_keys:
        raise InputError(
            f"these FP8 weights have no {SCALES_SUFFIX} beside them: {list_some(unscaled_keys)}"
        )
    stray_keys = sorted(scaled_keys.keys() - float8_keys)
    if stray_keys:
        name = SCALES_SUFFIX if scaled_keys[stray_keys[0]].endswith(SCALES_SUFFIX) else "scale"
        raise InputError(
            f"these have a {name}, but are missing or not FP8: {list_some(stray_keys)}\n"
            "Use the model's release in FP8 or in bfloat16."
        )
    return scaled_keys


def _check_scales(key: str, weight: Tensor, scales: Tensor, block_shape: tuple[int, int]) -> None:
    """Refuses scales that are not one float for each block. Blocks at the edges may be short."""
    expert_axes = weight.shape[:-2]  # This is (experts,) for a stack of matrices, or else ().
    matrix_shape = weight.shape[-2:]
    block_counts = [math.ceil(length / size) for length, size in zip(matrix_shape, block_shape)]
    is_matrix_or_stack = len(weight.shape) in (2, 3)
    has_scale_per_block = scales.shape == (*expert_axes, *block_counts)
    if is_matrix_or_stack and has_scale_per_block and scales.dtype in _SCALE_TYPES:
        return
    rows, columns = block_shape
    expected_shape = " × ".join(map(str, block_counts))
    raise InputError(
        f"{key} is {weight}, so with blocks of {rows} × {columns} it needs "
        f"{expected_shape} floats as its scales, but they are {scales}"
    )


def _multiply_by_scales(weight: Tensor, scales: Tensor, block_shape: tuple[int, int]) -> Tensor:
    """Returns the true values of a matrix, or of a stack of experts' matrices, in float32."""
    if len(weight.shape) == 2:
        # The tensor is lazy: the product is computed only when it is read.
        return Tensor.from_computed_store(BlockScaled(weight, scales, block_shape), "float32")
    products = []
    for matrix, matrix_scales in zip(unstack(weight), unstack(scales)):
        products.append(_multiply_by_scales(matrix, matrix_scales, block_shape))
    return stack(products)
