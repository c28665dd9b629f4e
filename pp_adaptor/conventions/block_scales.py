"""This module recognises block-scaled FP8, the form in which DeepSeek V3 is published.

A weight has a float8 type, and the tensor `<its key>_scale_inv` has a number for each block of it.
Despite that name, the block is multiplied by its number. Blocks at the edges may be short.
"""

from __future__ import annotations

from .config import Config

QUANTISATION_KEY = "quantization_config"
SCALES_SUFFIX = "_scale_inv"
ACTIVATION_SCALE_SUFFIXES = (".activation_scale", ".input_scale")


def read_block_size(config: Config | None) -> tuple[int, int] | None:
    """Returns the rows and columns of a block, or None if the model is not block-scaled FP8."""
    if config is None:
        return None
    match config.get(QUANTISATION_KEY):
        case {"quant_method": str(method), "weight_block_size": [int(rows), int(columns)]}:
            if method.lower() == "fp8" and rows > 0 and columns > 0:
                return rows, columns
    return None
