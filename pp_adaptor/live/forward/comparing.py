"""Compares what two models have computed, and finds the first sublayer at which they part.

Only the models' final outputs decide. Two libraries may rightly differ inside, as when one adds the
residual within a sublayer and the other after it. So the sublayers serve only to name a culprit.
"""

from __future__ import annotations

import math

import numpy as np

from ...errors import InputError
from ...model.model import get_rank_part
from ..runner.channel import Array
from .passes import ForwardPass, Sketch


def measure_difference(source: ForwardPass, target: ForwardPass, is_of_median: bool) -> float:
    """Returns the largest difference between the outputs, over the source's largest magnitude.

    With `is_of_median`, each token's largest difference is found, and the median of those is taken.
    That is for lossy conversions, after which a few tokens may be routed to other experts.
    """
    if not source.outputs or not target.outputs:
        raise InputError("a model's forward pass returns no tensor of floats to compare")
    differences = []
    for source_output, target_output in zip(source.outputs, target.outputs):
        if not np.isfinite(source_output).all():
            raise InputError("the source's own output is not finite, so it can prove nothing")
        if not np.isfinite(target_output).all():
            return math.inf
        if source_output.any():  # An auxiliary loss may well be zero.
            differences.append(_measure_output(source_output, target_output, is_of_median))
    if not differences:
        raise InputError("the source's own output is all zeros, so it can prove nothing")
    return max(differences)


def _measure_output(source: Array, target: Array, is_of_median: bool) -> float:
    if source.shape[:-1] != target.shape[:-1]:
        return math.inf
    if source.shape != target.shape:  # The vocabulary was padded or trimmed.
        common_width = min(source.shape[-1], target.shape[-1])
        source = source[..., :common_width]
        target = target[..., :common_width]
    return _measure_relative(source, target, is_of_median)


def _measure_relative(source: Array, target: Array, is_of_median: bool = False) -> float:
    row_differences = np.abs(np.atleast_1d(source - target)).max(axis=-1)
    largest_difference = float(row_differences.max())
    if largest_difference == 0:
        return 0.0
    scale = float(np.abs(source).max())
    if scale == 0 or not math.isfinite(largest_difference):
        return math.inf
    if is_of_median:
        return float(np.median(row_differences)) / scale
    return largest_difference / scale


def find_first_difference(source: ForwardPass, target: ForwardPass, tolerance: float) -> str | None:
    """Returns the path, in the target, of the first sublayer whose output differs.

    A sublayer counts only if those that contain it differ too, since otherwise its difference has
    done no harm.
    """
    source_sketches = {_strip_root(path): sketch for path, sketch in source.sketches.items()}
    differs_by_path = {}
    for path, sketch in target.sketches.items():
        source_sketch = source_sketches.get(_strip_root(path))
        if source_sketch and _are_comparable(source_sketch, sketch):
            differs_by_path[path] = (
                _measure_relative(source_sketch.sample, sketch.sample) > tolerance
            )
    for path, differs in differs_by_path.items():
        if differs and all(differs_by_path.get(parent, True) for parent in _list_parents(path)):
            return path
    return None


def _are_comparable(source: Sketch, target: Sketch) -> bool:
    """Tells whether two samples are of the same places. A library may drop an axis of length 1."""
    return [n for n in source.shape if n != 1] == [n for n in target.shape if n != 1]


def _strip_root(path: str) -> str:
    """Drops a first word such as `llama` or `model`, which each library chooses for itself."""
    root, _, rest = path.partition(".")
    if root.isdecimal() or not rest:  # This is an entry of a pipeline, or the output layer.
        return path
    return rest


def _list_parents(path: str) -> list[str]:
    words = path.split(".")
    return [".".join(words[:count]) for count in range(1, len(words))]


def find_width_of_unordered_output(source: ForwardPass, target: ForwardPass) -> int | None:
    """Returns the width of an output that stays split over the ranks in an unknown order, if any.

    A split output as wide as the vocabulary is taken for logits. Their ranks' parts lie side by
    side, as Paddle's parallel cross-entropy needs. For any other split output, only the code that
    consumes it knows the order. That matters only if the two sides have different degrees.
    """
    if source.code.mp == target.code.mp:
        return None
    # A table of 8 rows at mp=2 allows 8 or 16, and one of 4 rows at mp=4 allows 4 or 16. So the
    # size is 16. The sides have no size in common if each pads the vocabulary to its own degree.
    common_sizes = _list_possible_vocabularies(source) & _list_possible_vocabularies(target)
    for forward_pass in (source, target):
        is_built_by_model_function = "function" in forward_pass.code.request
        if not is_built_by_model_function:  # A library's class returns logits.
            continue
        vocabulary_sizes = common_sizes or _list_possible_vocabularies(forward_pass)
        for width in forward_pass.split_widths:
            if width not in vocabulary_sizes:
                return width
    return None


def _list_possible_vocabularies(forward_pass: ForwardPass) -> set[int]:
    """Returns the word table's rows on one rank, and mp times that, since it may be split or not.

    The word table is taken to be the model's first matrix.
    """
    for stage_copies in forward_pass.code.weights.values():
        first_copy = stage_copies[0]
        shape = get_rank_part(first_copy.value, mp_rank=0).shape
        if len(shape) == 2:
            row_count, _ = shape
            return {row_count, row_count * forward_pass.code.mp}
    return set()
