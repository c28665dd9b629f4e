"""Computes a tensor's figures for `stats`. This runs in the workers.

A *block* is as much of a tensor as is read at once, and a *strip* as much as stays in the cache.
Finite *narrow* floats, of at most 32 bits, are nearly all of a checkpoint, and take a fast path.
"""

from __future__ import annotations

import math

import numpy as np
from msgspec.structs import replace

from ..model.tensor import InFile, InMemory, InText, Tensor
from ..model.values import Reader, Values
from . import float64
from .blocks import BLOCK_LENGTH, cut_alike, read_block
from .figures import Fault, Figures, combine_figures, merge_faults
from .readings import Reading

# Allocating memory for each strip would take longer than the arithmetic.
_WIDE_BUFFER = np.empty(float64.STRIP_LENGTH, np.float64)
_BITS_BUFFER = np.empty(float64.STRIP_LENGTH, np.uint32)


def survey_tensors(reader: Reader, reading: Reading) -> list[Figures]:
    """Returns the figures of each tensor of a reading: a lone one, or a weight and its master."""
    figures_by_block = []
    for blocks in cut_alike(reading.tensors, BLOCK_LENGTH):
        arrays = [read_block(reader, block) for block in blocks]
        figures = [
            _survey_block(block, values, reading.is_second_moment)
            for block, values in zip(blocks, arrays)
        ]
        if len(arrays) == 2:
            weight, master = arrays
            has_nan = any(tensor_figures.nan for tensor_figures in figures)
            figures[0] = replace(figures[0], misrounded=_count_misrounded(weight, master, has_nan))
        figures_by_block.append(figures)
    return [combine_figures(figures) for figures in zip(*figures_by_block)]


def _survey_block(block: Tensor, values: Values, is_second_moment: bool) -> Figures:
    if block.dtype in float64.NARROW_FLOATS:
        figures = _survey_sound_floats(values, is_second_moment)
        if figures is not None:
            return figures
    figures = combine_figures([_survey_any(strip) for strip in float64.cut_into_strips(values)])
    if figures.nan or figures.inf or is_second_moment:
        return replace(figures, faults=_locate_faults(block, values, is_second_moment))
    return figures


def _survey_sound_floats(values: Values, is_second_moment: bool) -> Figures | None:
    """Returns the figures of narrow floats, or None if there may be a fault among them.

    Without the sign bit, floats sort by magnitude in the same order as their bits do as integers.
    We compare the integers, which is quicker than comparing 16-bit floats.
    """
    bits_dtype = np.dtype(f"u{values.itemsize}")
    all_but_sign_bit = (1 << (8 * values.itemsize - 1)) - 1
    magnitudes_buffer = _BITS_BUFFER.view(bits_dtype)
    sum_of_squares = 0.0
    largest_bits = 0
    nonzero_count = 0
    for strip in float64.cut_into_strips(values):
        magnitudes = strip.view(bits_dtype)
        # A second moment keeps its sign bit, so that a negative value shows up in `largest_bits`.
        if not is_second_moment:
            magnitudes = np.bitwise_and(
                magnitudes, all_but_sign_bit, out=magnitudes_buffer[: strip.size]
            )
        largest_bits = max(largest_bits, int(magnitudes.max()))
        nonzero_count += int(np.count_nonzero(magnitudes))
        wide = float64.widen_strip(strip, _WIDE_BUFFER)
        sum_of_squares += float64.sum_products(wide, wide)
    if not math.isfinite(sum_of_squares) or largest_bits > all_but_sign_bit:
        return None
    max_abs = float(np.array(largest_bits, bits_dtype).view(values.dtype))
    return Figures(
        size=values.size,
        norm=math.sqrt(sum_of_squares),
        max_abs=max_abs,
        zeros=values.size - nonzero_count,
    )


def _survey_any(strip: Values) -> Figures:
    magnitudes = np.abs(float64.widen(strip))
    finite_magnitudes = magnitudes[np.isfinite(magnitudes)]
    nan_count = int(np.count_nonzero(np.isnan(magnitudes)))
    return Figures(
        size=strip.size,
        norm=float64.compute_norm(finite_magnitudes),
        max_abs=float(finite_magnitudes.max(initial=0)),
        zeros=int(np.count_nonzero(finite_magnitudes == 0)),
        nan=nan_count,
        inf=strip.size - finite_magnitudes.size - nan_count,
    )


def _locate_faults(block: Tensor, values: Values, is_second_moment: bool) -> tuple[Fault, ...]:
    """Counts the faults in each of the files that the block's pieces lie in."""
    array = values.reshape(block.shape)
    faults = []
    for piece in block.pieces:
        box = tuple(slice(start, start + size) for start, size in zip(piece.corner, piece.shape))
        piece_values = array[box]
        path = piece.store.path if isinstance(piece.store, InFile | InText) else ""
        small_array = piece.store.data if isinstance(piece.store, InMemory) else b""
        nan_count = int(np.count_nonzero(np.isnan(piece_values)))
        inf_count = int(np.count_nonzero(np.isinf(piece_values)))
        negative_count = int(np.count_nonzero(piece_values < 0)) if is_second_moment else 0
        if nan_count or inf_count or negative_count:
            faults.append(Fault(path, nan_count, inf_count, negative_count, small_array))
    return merge_faults(faults)


def _count_misrounded(weight: Values, master: Values, has_nan: bool) -> int:
    """Counts the values of the weight that differ from the master rounded to the weight's type."""
    if has_nan:  # A NaN is a fault of its own, and has no rounding.
        are_numbers = ~np.isnan(weight) & ~np.isnan(master)
        weight = weight[are_numbers]
        master = master[are_numbers]
    bits_dtype = f"u{weight.itemsize}"
    rounded = master.astype(weight.dtype)
    return int(np.count_nonzero(rounded.view(bits_dtype) != weight.view(bits_dtype)))
