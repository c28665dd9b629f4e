"""Makes random weights such that a rank can generate any part without generating the whole.

A checkpoint's own weights would prove less, as they can be zero or alike. Each row of a weight is
a window on one pool of random numbers, at a place that follows from the weight's key and the row's
index. So making a weight costs about as much as copying it.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..channel import Array

_WINDOW_COUNT = 1 << 20


class Distribution(NamedTuple):
    """A weight's values are spread evenly around this mean, with this standard deviation."""

    mean: float
    deviation: float


AROUND_ONE = Distribution(1.0, 0.3)
"""These values are all positive, as a variance or a temperature must be."""


def choose_distribution(key: str, whole_shape: Sequence[int], owner: Any) -> Distribution:
    """Returns values that keep activations near 1, where softmax and gates are sensitive.

    `owner` is the sublayer that holds the tensor.
    """
    if len(whole_shape) <= 1:
        return Distribution(0.0, 0.5) if key.endswith("bias") else AROUND_ONE
    if is_embedding(owner):
        return Distribution(0.0, 1.0)
    input_count = whole_shape[-2]
    if _is_of_class(owner, "Conv") and len(whole_shape) > 2:
        input_count = math.prod(whole_shape[1:])
    return Distribution(0.0, 1 / math.sqrt(max(input_count, 1)))


def is_embedding(sublayer: Any) -> bool:
    return _is_of_class(sublayer, "Embedding")


def _is_of_class(sublayer: Any, word: str) -> bool:
    return any(word in cls.__name__ for cls in type(sublayer).__mro__)


class RandomWeights:
    """These are the weights of one seed, which are the same in every process."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        limit = math.sqrt(3)  # This gives a standard deviation of 1.
        numbers = np.random.default_rng(seed).uniform(-limit, limit, 2 * _WINDOW_COUNT)
        self._pool = numbers.astype("float32")

    def make_part(
        self, key: str, ranges_by_axis: Sequence[Sequence[range]], distribution: Distribution
    ) -> Array:
        """Returns the elements of a weight that have these indices on each of its axes."""
        if not ranges_by_axis:
            return self.make_part(key, [[range(1)]], distribution).reshape(())
        *row_ranges, column_ranges = ranges_by_axis
        row_starts = self._place_rows(key, row_ranges)
        pool = self._pool
        column_count = max(columns.stop for columns in column_ranges)
        if column_count > _WINDOW_COUNT:
            pool = np.resize(pool, _WINDOW_COUNT + column_count)
        blocks = [
            sliding_window_view(pool, len(columns))[row_starts.reshape(-1) + columns.start]
            for columns in column_ranges
        ]
        rows = blocks[0] if len(blocks) == 1 else np.concatenate(blocks, axis=-1)
        values: Array = rows.reshape(*row_starts.shape, rows.shape[-1])
        values *= distribution.deviation
        if distribution.mean:
            values += distribution.mean
        return values

    def _place_rows(self, key: str, ranges_by_axis: Sequence[Sequence[range]]) -> Array:
        """Returns where in the pool each row starts."""
        generator = np.random.default_rng([self._seed, zlib.crc32(key.encode())])
        starts = np.array(generator.integers(_WINDOW_COUNT))
        for ranges in ranges_by_axis:
            # With an odd step, no two indices of an axis get the same window.
            step = 2 * generator.integers(_WINDOW_COUNT // 2) + 1
            indices = np.concatenate([np.arange(span.start, span.stop) for span in ranges])
            starts = np.add.outer(starts, indices * step)
        return np.asarray(starts % _WINDOW_COUNT)
