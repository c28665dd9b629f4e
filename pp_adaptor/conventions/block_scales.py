"""Block-scaled FP8, as DeepSeek V3 is published.

A weight has a float8 type, and the tensor `<its key>_scale_inv` has a number for each block of it.
Despite that name, the block is multiplied by its number. Blocks at the edges may be short.
"""

from __future__ import annotations

from .config import Config

QUANTISATION = "quantization_config"
SCALES = "_scale_inv"
OF_ACTIVATIONS = (".activation_scale", ".input_scale")


def block_size(config: Config | None) -> tuple[int, int] | None:
    """None for a model that is not quantised in this way."""
    match (config or {}).get(QUANTISATION):
        case {"quant_method": str(method), "weight_block_size": [int(rows), int(columns)]}:
            return (rows, columns) if method.lower() == "fp8" and min(rows, columns) > 0 else None
    return None
