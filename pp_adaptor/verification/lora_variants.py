"""Recomputes for verify, with separate code, PEFT's LoRA variants: stacks, DoRA and token rows.

A *stack* has a matrix for each of a layer's experts. A `View` is an array that is read lazily, one
box (a slice for each axis) at a time. Factors are A of [in, rank] and B of [rank, out].
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache

import numpy as np

from ..errors import InputError
from ..families.base_keys import Stack
from . import views
from .views import NumpyArray, Slices, View

Pair = tuple[View, View]
_ROUNDINGS_OF_A_GAIN = 4
"""DoRA rounds four times: the sum, the column's length, the gain, and the final product."""


def pick_experts(stack: Stack, a: View, b: View, rank: float | None) -> list[Pair]:
    """Returns each expert's factors, out of the two matrices that PEFT has for all of them."""
    total_rank = a.shape[-1]
    if not isinstance(rank, int) or rank < 1 or total_rank % rank != 0:
        raise InputError(f"the rank in the adapter's config does not fit {stack.name}")
    expert_count = total_rank // rank
    pairs = []
    for number in range(expert_count):
        columns_of_a = number * rank + np.arange(rank)
        rows_of_b = number + expert_count * np.arange(rank)
        pairs.append((views.take(a, 1, columns_of_a), _take_spread_rows(b, rows_of_b)))
    return pairs


def _take_spread_rows(matrix: View, rows: NumpyArray) -> View:
    """Returns these rows of B. It reads all rows at once, since B is transposed in its file."""

    def read(box: Slices) -> NumpyArray:
        return matrix.read((slice(0, matrix.shape[0]), box[1])).take(rows[box[0]], axis=0)

    return View(matrix.dtype, (len(rows), matrix.shape[1]), read)


def stack_like_base(stack: Stack, experts_by_stack: Mapping[Stack, list[Pair]]) -> Pair:
    """Returns two stacked factors whose product has the axes of the base's own stack."""
    a = views.stack([a for a, _ in experts_by_stack[stack]])
    b = views.stack([b for _, b in experts_by_stack[stack]])
    # A square stack is assumed to have the orientation of the model's first oblong stack.
    for reference in (stack, *experts_by_stack):
        if reference.shape and reference.shape[1] != reference.shape[2]:
            reference_a, _ = experts_by_stack[reference][0]
            if reference_a.shape[0] == reference.shape[1]:
                return a, b
            return views.transpose(b), views.transpose(a)
    raise InputError(f"nothing says which axis of {stack.name} its lora_A is for")


def overwrite_rows(key: str, table: View, indices: Sequence[int], values: View) -> View:
    """Returns the table in float32, with `values` in the rows of these numbers."""
    if values.shape != (len(indices), *table.shape[1:]) or max(indices) >= table.shape[0]:
        raise InputError(f"the adapter's trained rows do not fit {key}, which is {table}")
    numbers = np.array(indices)

    def read(box: Slices) -> NumpyArray:
        rows, columns = box
        block = table.read(box).astype(np.float32)
        is_inside = (rows.start <= numbers) & (numbers < rows.stop)
        if is_inside.any():
            new_rows = values.read((slice(0, len(numbers)), columns))
            block[numbers[is_inside] - rows.start] = new_rows[is_inside].astype(np.float32)
        return block

    return View("float32", table.shape, read)


def bound_dora(
    total: View, upper_total: View, magnitude: View, epsilon: float
) -> Callable[[float], View]:
    """Returns a function that gives the lower (sign -1) or upper (sign 1) bound of a DoRA's weight.

    DoRA multiplies each column of the sum base + scale × A × B by a *gain*, which is the column's
    trained `magnitude` over its length. `total` is the exact sum, `upper_total` is its upper bound
    in float32, and `epsilon` is the relative error of one rounding.
    """

    @cache
    def measure_columns() -> tuple[NumpyArray, NumpyArray]:
        """Returns each column's gain, and the relative error that its length may have."""
        squares = np.zeros(total.shape[1])
        error_squares = np.zeros(total.shape[1])
        for box in total.boxes():
            exact = total.read(box)
            squares[box[1]] += (exact**2).sum(axis=0)
            error_squares[box[1]] += ((upper_total.read(box) - exact) ** 2).sum(axis=0)
        squares[squares == 0] = np.inf  # A column of zeros stays zero.
        magnitudes = magnitude.read((slice(0, total.shape[1]),)).astype(np.float64)
        return magnitudes / np.sqrt(squares), np.sqrt(error_squares / squares)

    def make_bound(sign: float) -> View:
        def read(box: Slices) -> NumpyArray:
            with np.errstate(all="ignore"):
                gains, length_errors = (values[box[1]] for values in measure_columns())
                exact = total.read(box)
                error = upper_total.read(box) - exact
                error += np.abs(exact) * (length_errors + _ROUNDINGS_OF_A_GAIN * epsilon)
                return np.asarray(exact * gains + sign * error * np.abs(gains))

        return View("float64", total.shape, read)

    return make_bound
