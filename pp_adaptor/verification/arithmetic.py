"""Recomputes the weights that a conversion takes from the EMA state or computes from FP8.

The EMA state is a moving average of each weight, which some jobs save beside it. An FP8 model
stores each weight in 8 bits, with one scale for each block of it, in a tensor
beside it. The true weight is their product.

A `Copy` is one pipeline stage's copy of a parameter. Its `roles` has the parameter's tensors: the
weight, the master weight, and so on. A `View` is an array that is read lazily, one box (a slice for
each axis) at a time. `findings.accept` records something to tell the user that is not an error.
"""

from __future__ import annotations

from collections.abc import Mapping
from math import ceil

import numpy as np
from msgspec.structs import replace

from ..conventions.block_scales import (
    ACTIVATION_SCALE_SUFFIXES,
    pair_scales_with_weights,
    read_block_size,
)
from ..conventions.config import Config
from ..errors import InputError
from ..model.model import EMA, MASTER, WEIGHT
from . import views
from .copies import Copy
from .findings import Findings
from .views import NumpyArray, Slices, View


def take_moving_averages(copies: list[Copy], will_cast: bool, findings: Findings) -> list[Copy]:
    """Returns the copies with their averages in place of their weights and master weights."""
    findings.accept("lossy: the weights are the EMA state")
    averages = {}  # Tied parameters share one average, under the key that they are tied to.
    for copy in copies:
        if EMA in copy.roles:
            averages[copy.tied_to or copy.key] = copy.roles[EMA]

    new_copies = []
    for copy in copies:
        average = averages.get(copy.tied_to or copy.key)
        if average is not None:
            copy = _replace_weights(copy, average, will_cast)
        new_copies.append(copy)
    return new_copies


def _replace_weights(copy: Copy, average: list[View], will_cast: bool) -> Copy:
    roles = dict(copy.roles)
    for role in (WEIGHT, MASTER):
        if role in roles:
            dtype = roles[role][0].dtype
            roles[role] = [views.cast(part, dtype) for part in average]
    if will_cast:  # A later step casts the weight, so keep full precision to avoid rounding twice.
        roles[WEIGHT] = average
    return replace(copy, roles=roles)


def dequantise_copies(
    copies: list[Copy], config: Config | None, dtype: str, findings: Findings
) -> list[Copy]:
    """Does what `dequantise_weights` does, for the copies of a PyTorch model."""
    # `main_parts` has the weight's tensor-parallel parts, and a PyTorch model has only one.
    stored_weights = {copy.key: copy.main_parts[0] for copy in copies}
    weights = dequantise_weights(stored_weights, config, dtype, findings)
    kept_copies = [copy for copy in copies if copy.key in weights]
    return [replace(copy, roles={WEIGHT: [weights[copy.key]]}) for copy in kept_copies]


def dequantise_weights(
    weights: Mapping[str, View], config: Config | None, dtype: str, findings: Findings
) -> dict[str, View]:
    """Multiplies each FP8 weight by its scales, and drops the scales.

    A model whose config has no FP8 block size is returned unchanged.
    """
    block_shape = read_block_size(config)
    if block_shape is None:
        return dict(weights)
    findings.accept(f"lossy: the FP8 weights are multiplied by their scales, and become {dtype}")
    weight_keys = pair_scales_with_weights({key: view.dtype for key, view in weights.items()})
    scales = {weight_key: weights[key] for key, weight_key in weight_keys.items()}
    new_weights = {}
    for key, weight in weights.items():
        if key in weight_keys or key.endswith(ACTIVATION_SCALE_SUFFIXES):
            continue
        if key in scales:
            product = _multiply_by_scales(key, weight, scales[key], block_shape)
            weight = views.cast(product, dtype)
        new_weights[key] = weight
    return new_weights


def _multiply_by_scales(key: str, weight: View, scales: View, block_shape: tuple[int, int]) -> View:
    # Experts may be stacked on a leading axis. Each has its own scales, so a block is 1 long there.
    stack_axes = len(weight.shape) - 2
    block_lengths = [1] * stack_axes + list(block_shape)
    block_counts = [ceil(length / block) for length, block in zip(weight.shape, block_lengths)]
    if list(scales.shape) != block_counts:
        raise InputError(f"{key} is {weight}, which its scales, {scales}, do not fit")

    def read(box: Slices) -> NumpyArray:
        # Along each axis, this is the number of the block that each element lies in.
        block_numbers = [
            np.arange(span.start, span.stop) // block for span, block in zip(box, block_lengths)
        ]
        scales_box = tuple(
            slice(int(numbers[0]), int(numbers[-1]) + 1) for numbers in block_numbers
        )
        element_scales = scales.read(scales_box).astype(np.float32)
        for axis, numbers in enumerate(block_numbers):  # Repeat each scale over its block.
            element_scales = element_scales.take(numbers - numbers[0], axis)
        with np.errstate(all="ignore"):
            return weight.read(box).astype(np.float32) * element_scales

    return View("float32", weight.shape, read)
