"""Turns block-scaled FP8 weights into ordinary ones."""

from __future__ import annotations

from msgspec.structs import replace

from ..conventions.block_scales import OF_ACTIVATIONS, QUANTISATION, SCALES, block_size
from ..errors import InputError, some
from ..model.dtypes import FLOAT4_PAIR, FLOATS, TINY_FLOATS
from ..model.model import WEIGHT, Model, Parameter
from ..model.notes import Notes
from ..model.tensor import BlockScaled, Tensor, matrices, stack
from .editing import drop

_FLOAT8 = tuple(dtype for dtype in TINY_FLOATS if dtype != FLOAT4_PAIR)


def refuse_quantised(model: Model) -> None:
    """For a step that needs the weights' true values."""
    settings = (model.config or {}).get(QUANTISATION)
    if block_size(model.config):
        raise InputError(
            "the model is quantised to block-scaled FP8\nPass --dtype bfloat16 to dequantise it."
        )
    if settings:
        method = settings.get("quant_method") if isinstance(settings, dict) else None
        method = "fp8 without blocks" if method == "fp8" else method or "an unnamed method"
        raise InputError(
            f"the model is quantised with {method}, and only block-scaled FP8 can be dequantised\n"
            "Use the unquantised model."
        )
    if any(key.endswith(SCALES) for key in model.full_keys()):
        raise InputError(
            f"the model has FP8 scales, but no {QUANTISATION} says how large their blocks are\n"
            "Pass --config with the config.json that it was published with, and --dtype."
        )


def dequantised(model: Model, dtype: str, notes: Notes) -> Model:
    """A model that is not block-scaled FP8 stays as it is."""
    block = block_size(model.config)
    if block is None:
        return model
    tensors = {key: parameter.main_tensor for key, parameter in model.parameters()}
    scaled = {key.removesuffix(SCALES) for key in tensors if key.endswith(SCALES)}
    narrow = {key for key, t in tensors.items() if t.dtype in _FLOAT8 and not key.endswith(SCALES)}
    if bare := sorted(narrow - scaled):
        raise InputError(f"these FP8 weights have no {SCALES} beside them: {some(bare)}")
    if stray := sorted(scaled - narrow):
        raise InputError(f"these have a {SCALES}, but are missing or not FP8: {some(stray)}")

    def changed(key: str, parameter: Parameter) -> Parameter:
        if key not in scaled:
            return parameter
        weight = _scaled(key, tensors[key], tensors[key + SCALES], block).cast(dtype)
        return replace(parameter, state={WEIGHT: (weight,)})

    notes.add_loss(
        f"{len(scaled):,} FP8 weights are multiplied by their scales, and become {dtype}"
    )
    model = drop(model.map_parameters(changed), lambda key: key.endswith((SCALES, *OF_ACTIVATIONS)))
    config = {key: value for key, value in (model.config or {}).items() if key != QUANTISATION}
    return replace(model, config=config)


def _scaled(key: str, weight: Tensor, scales: Tensor, block: tuple[int, int]) -> Tensor:
    blocks = [-(-length // size) for length, size in zip(weight.shape[-2:], block)]
    fits = len(weight.shape) in (2, 3) and scales.shape == (*weight.shape[:-2], *blocks)
    if not fits or scales.dtype not in (*FLOATS, *_FLOAT8):
        raise InputError(
            f"{key} is {weight}, so with blocks of {block[0]} × {block[1]} it needs "
            f"{' × '.join(map(str, blocks))} floats as its scales, but they are {scales}"
        )
    if len(weight.shape) == 3:
        return stack(
            [_scaled(key, w, s, block) for w, s in zip(matrices(weight), matrices(scales))]
        )
    return Tensor.computed(BlockScaled(weight, scales, block), "float32")
