"""This module recognises block-scaled FP8, the form in which DeepSeek V3 is published.

A weight has a float8 type, and the tensor `<its key>_scale_inv` has a number for each block of it.
Despite that name, the block is multiplied by its number. Blocks at the edges may be short.
DeepSeek's own code calls that tensor `scale`, beside the sublayer's `weight`.
"""

from __future__ import annotations

from collections.abc import Mapping

from ..model.dtypes import FLOATS
from .config import Config

QUANTISATION_KEY = "quantization_config"
SCALES_SUFFIX = "_scale_inv"
ACTIVATION_SCALE_SUFFIXES = (".activation_scale", ".input_scale")


def pair_scales_with_weights(dtypes: Mapping[str, str]) -> dict[str, str]:
    """Returns the key of the weight for the key of each tensor of scales, given all dtypes by key.

    The weight of a `_scale_inv` may be missing. A `scale` beside no quantised weight is an ordinary
    parameter.
    """
    weight_keys = {}
    for key in dtypes:
        if key.endswith(SCALES_SUFFIX):
            weight_keys[key] = key.removesuffix(SCALES_SUFFIX)
        elif key.endswith(".scale"):
            weight_key = key.removesuffix("scale") + "weight"
            if weight_key in dtypes and dtypes[weight_key] not in FLOATS:
                weight_keys[key] = weight_key
    return weight_keys


def read_block_size(config: Config | None) -> tuple[int, int] | None:
    """Returns the rows and columns of a block, or None if the model is not block-scaled FP8."""
    if config is None:
        return None
    match config.get(QUANTISATION_KEY):
        case {"quant_method": str(method), "weight_block_size": [int(rows), int(columns)]}:
            if method.lower() == "fp8" and rows > 0 and columns > 0:
                return rows, columns
    return None
