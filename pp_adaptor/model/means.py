"""This module computes a weighted mean of *terms*, which are the same tensor in several sources.

It computes one *box*, a rectangular slice of the tensor, at a time. The terms are read one after
another, so memory does not grow with their number.
"""

from __future__ import annotations

from collections.abc import Callable
from math import fsum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import InputError
from .boxes import Box
from .tensor import Tensor, WeightedMean

Values = NDArray[Any]
ReadValues = Callable[[Tensor], Values]


def compute_mean(store: WeightedMean, box: Box, read_values: ReadValues) -> Values:
    """Returns sum(weight × term) / sum(weight), as NumPy's `average` does in float64."""
    total = None
    for term, weight in zip(store.terms, store.weights):
        values = read_values(term.slice_box(box))
        if weight != 1:  # An unweighted mean skips this pass over the values.
            values = np.multiply(values, weight, dtype=np.float64)
        if total is None:
            total = values.astype(np.float64, order="C")
        else:
            # NumPy casts a few values at a time here, which is faster than casting them all first.
            np.add(total, values, out=total, dtype=np.float64)
    if total is None:
        raise ValueError("a mean has no terms")

    mean = np.empty(total.shape, store.dtype)
    np.divide(total, fsum(store.weights), out=mean, casting="unsafe")
    # The sum is finite if all the values are, and takes half as long as testing each.
    if not np.isfinite(total.sum()):
        _refuse_diverged_term(store, box, total / fsum(store.weights), read_values)
    return mean


def _refuse_diverged_term(
    store: WeightedMean, box: Box, mean: Values, read_values: ReadValues
) -> None:
    """Refuses a NaN or an infinity, unless all terms have the same infinity, as a mask may."""
    is_shared = np.isinf(mean)
    for term in store.terms:
        is_shared &= read_values(term.slice_box(box)).astype(np.float64) == mean
    for term, source in zip(store.terms, store.sources):
        values = read_values(term.slice_box(box))[~is_shared]
        if not np.isfinite(values).all():
            kind = "NaN" if np.isnan(values).any() else "infinity"
            raise InputError(
                f"{source}: {store.key} holds {kind}, which would spoil the average\n"
                "Average the other sources without this one."
            )
