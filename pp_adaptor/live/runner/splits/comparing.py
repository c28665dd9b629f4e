"""Compares a call's outputs on the ranks with those of the *reference*, which is the run at mp=1.

Only a *whole* output can be compared: one that is the same on every rank, or that the ranks hold in
slices whose order does not depend on any weight's. Every rank comes to the same result.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import paddle

from ..channel import Array, Refusal
from ..ranks import Rank
from .calls import WHOLE_MODEL, Call
from .reference import Reference, list_float_tensors, read_as_float32

_TOLERANCE = 2e-4
_TOLERANCE_OF_HALF_PRECISION = 4e-2
_MOST_SAMPLES_FOR_SCALE = 4096


class _WholeOutput(NamedTuple):
    tensor: Any
    """This is this rank's tensor."""
    difference: float
    expected: Array | None
    """These are the reference's values for the tensor, or None if it is padded or sliced logits."""


@dataclass(frozen=True)
class Comparison:
    """A comparison covers the whole outputs of one call."""

    outputs: list[_WholeOutput]
    covers_all_outputs: bool

    @property
    def difference(self) -> float:
        """This is the largest difference, in units of the tolerance."""
        return max(output.difference for output in self.outputs)

    def restore_outputs(self) -> None:
        """Gives the outputs the reference's values, so that no error carries on to later calls."""
        for tensor, _, expected in self.outputs:
            if expected is not None and expected.size:
                paddle.assign(paddle.to_tensor(expected).astype(tensor.dtype), tensor)


@dataclass(frozen=True)
class Comparer:
    """A comparer works on one rank, and every rank must ask it for the same calls."""

    reference: Reference
    rank: Rank
    padded_lengths: Collection[tuple[int, int]]
    """Each of these is the length of a vocabulary at mp=1, and its padded length at this degree."""
    logit_counts: Collection[int]
    """The model's own output counts as logits in slices if its last axis has such a length."""
    row_parallel_ids: Collection[int]
    """These are the ids of the sublayers whose weights are split along their inputs."""

    def compare_outputs(self, call: Call, output: Any) -> Comparison | None:
        """Returns the comparison, or None if the call has no output that is whole."""
        tensors = list_float_tensors(output)
        references = self.reference.read_outputs(call.name)
        arrays_by_rank = self._gather_from_ranks(call, tensors)
        if any(len(arrays) != len(references) for arrays in arrays_by_rank):
            return None
        outputs = []
        for tensor, parts, reference in zip(tensors, zip(*arrays_by_rank), references):
            if whole_output := self._compare_tensor(call, tensor, parts, reference):
                outputs.append(whole_output)
        if not outputs:
            return None
        return Comparison(outputs, covers_all_outputs=len(outputs) == len(tensors))

    def _gather_from_ranks(self, call: Call, tensors: list[Any]) -> list[list[Array]]:
        answers = self.rank.exchange((call.name, list(map(read_as_float32, tensors))))
        if not all(isinstance(answer, tuple) and answer[0] == call.name for answer in answers):
            raise Refusal(f"its ranks do not all call {call.name.path} at the same point")
        return [arrays for _, arrays in answers]

    def _compare_tensor(
        self, call: Call, tensor: Any, parts: Sequence[Array], reference: Array
    ) -> _WholeOutput | None:
        first_part = parts[0]
        if any(part.shape != first_part.shape for part in parts):
            return None
        tolerance = _TOLERANCE_OF_HALF_PRECISION if "16" in str(tensor.dtype) else _TOLERANCE

        # Every rank may hold a copy of the output.
        if self._has_shape_of(first_part, reference) and _are_copies(parts, tolerance):
            difference = _measure_difference(first_part, reference) / tolerance
            expected = reference if reference.shape == first_part.shape else None
            return _WholeOutput(tensor, difference, expected)

        # The ranks may hold the model's logits as slices of the last axis.
        if call.name.path == WHOLE_MODEL and first_part.ndim > 0:
            logits = np.concatenate(parts, axis=-1)
            if self._has_shape_of(logits, reference) and reference.shape[-1] in self.logit_counts:
                difference = _measure_difference(logits, reference) / tolerance
                return _WholeOutput(tensor, difference, expected=None)

        # Under sequence parallelism, a row-parallel layer gives each rank a slice of the tokens.
        slices = _slice_sequence(reference, first_part.shape, self.rank.count)
        if slices and id(call.sublayer) in self.row_parallel_ids:
            difference = max(map(_measure_difference, parts, slices)) / tolerance
            return _WholeOutput(tensor, difference, slices[self.rank.number])
        return None

    def _has_shape_of(self, array: Array, reference: Array) -> bool:
        """Tells whether the array has the reference's shape, apart from vocabulary padding."""
        if array.shape == reference.shape:
            return True
        if array.ndim != reference.ndim or array.shape[:-1] != reference.shape[:-1]:
            return False
        return (reference.shape[-1], array.shape[-1]) in self.padded_lengths


def _are_copies(parts: Sequence[Array], tolerance: float) -> bool:
    return all(_measure_difference(part, parts[0]) <= tolerance for part in parts[1:])


def _slice_sequence(reference: Array, local_shape: tuple[int, ...], degree: int) -> list[Array]:
    """Returns each rank's tokens under sequence parallelism, if the shapes allow that."""
    if reference.ndim == len(local_shape) + 1 and reference.shape[0] == 1:
        reference = reference[0]  # Such a model often has no axis for the batch.
    for axis in range(reference.ndim - 1):
        if reference.shape[axis] % degree == 0:
            slices = np.split(reference, degree, axis)
            if slices[0].shape == local_shape:
                return slices
    return []


def _measure_difference(actual: Array, expected: Array) -> float:
    """Returns the largest relative difference. Columns that only one side has are padding."""
    if actual.shape != expected.shape:
        width = min(actual.shape[-1], expected.shape[-1])
        actual = actual[..., :width]
        expected = expected[..., :width]
    is_finite = np.isfinite(expected)
    if not np.array_equal(is_finite, np.isfinite(actual)):
        return math.inf
    if not is_finite.any():
        return 0.0
    actual = actual[is_finite]
    expected = expected[is_finite]
    # The median is the scale, since a mask's few huge values would hide every other difference.
    magnitudes = np.abs(expected)
    nonzero_magnitudes = magnitudes[magnitudes > 0]
    step = 1 + nonzero_magnitudes.size // _MOST_SAMPLES_FOR_SCALE
    scale = float(np.median(nonzero_magnitudes[::step])) if nonzero_magnitudes.size else 1.0
    return float(np.max(np.abs(actual - expected) / (magnitudes + scale)))
