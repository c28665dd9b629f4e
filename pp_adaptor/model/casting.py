"""This module casts arrays as Paddle does, and counts the values that a cast makes infinite."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .dtypes import FLOAT4_PAIR, FLOATS

Values = NDArray[Any]


@cache
def find_numpy_dtype(dtype: str) -> np.dtype[Any]:
    """Returns the NumPy type that holds the dtype's values. Packed 4-bit floats stay bytes."""
    if dtype.startswith(("bfloat", "float8")):
        # The import waits until here, so that a conversion without these types does not pay for it.
        import ml_dtypes

        extension_dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, dtype))
        return extension_dtype
    if dtype == FLOAT4_PAIR:
        return np.dtype("uint8")
    return np.dtype(dtype)


def cast_into(out: Values, values: Values, dtype: str) -> int:
    """Casts the values into `out`, which is of `dtype`. Returns how many have become infinite.

    Like Paddle, it rounds to nearest, and ties to even.
    """
    with np.errstate(all="ignore"):
        np.copyto(out, values, casting="unsafe")
    if dtype not in FLOATS or not _has_non_finite(out, dtype):
        return 0
    values_of_infinities = values[np.isinf(out)].astype(np.float64)
    return int(np.count_nonzero(np.isfinite(values_of_infinities)))


def _has_non_finite(floats: Values, dtype: str) -> bool:
    """Tests the bits, since on 16-bit floats NumPy's isfinite takes as long as the cast itself.

    Among floats of one sign, the bits are in the order of the magnitudes, and infinity comes after
    all finite values. The largest positive float has the largest bits as a signed integer, and the
    largest negative one as an unsigned integer.
    """
    infinity, minus_infinity = _find_bits_of_infinities(dtype)
    if floats.view(infinity.dtype).max(initial=0) >= infinity:
        return True
    return bool(floats.view(minus_infinity.dtype).max(initial=0) >= minus_infinity)


@cache
def _find_bits_of_infinities(dtype: str) -> tuple[Values, Values]:
    """Returns the bits of infinity as a signed integer, and those of its negative as unsigned."""
    numpy_dtype = find_numpy_dtype(dtype)
    infinity = np.array(np.inf, numpy_dtype).view(f"i{numpy_dtype.itemsize}")
    minus_infinity = np.array(-np.inf, numpy_dtype).view(f"u{numpy_dtype.itemsize}")
    return infinity, minus_infinity
