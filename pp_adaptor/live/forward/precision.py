"""Says how close two models' outputs must be, given what the conversion has done to the weights.

Rounding weights to bfloat16 moves a model's outputs further than a wrong rope does. So after a cast
both models are run on weights that are rounded alike, and must then agree as closely as ever. Only
a rounding that cannot be repeated in this way gets a wide tolerance. docs/run.md has the figures.
"""

from __future__ import annotations

from dataclasses import dataclass

from ...model.dtypes import HALF

_TOLERANCE_OF_SAME_WEIGHTS = 2e-4
"""Both models compute in float32, but add their numbers in different orders."""
_TOLERANCE_OF_SAME_WEIGHTS_IF_SMALL = 2e-5
"""A small model has shorter sums. If it is also untrained, a fault moves its outputs less."""
_MOST_WEIGHTS_OF_A_SMALL_MODEL = 10**6
_TOLERANCE_BY_DTYPE = {"float16": 4e-3, "bfloat16": 3e-2}
"""These are for the median token, when only one model's weights are rounded to the type."""


@dataclass(frozen=True)
class Precision:
    """This says how two models are run and judged."""

    tolerance: float
    rounded_dtype: str | None = None
    """Both models' weights are rounded to this type before they are used."""
    is_of_median: bool = False
    """If this is set, the median token is judged, as rounding may route a few to other experts."""


def choose_close_precision(weight_count: int, rounded_dtype: str | None = None) -> Precision:
    """Returns the precision for models whose weights are equal, at least once they are rounded."""
    if weight_count <= _MOST_WEIGHTS_OF_A_SMALL_MODEL:
        return Precision(_TOLERANCE_OF_SAME_WEIGHTS_IF_SMALL, rounded_dtype)
    return Precision(_TOLERANCE_OF_SAME_WEIGHTS, rounded_dtype)


def choose_wide_precision(*dtypes: str | None) -> Precision:
    """Returns the precision for weights that differ by a rounding to one of these types."""
    tolerance = max(_TOLERANCE_BY_DTYPE[dtype] for dtype in HALF if dtype in dtypes)
    return Precision(tolerance, is_of_median=True)
