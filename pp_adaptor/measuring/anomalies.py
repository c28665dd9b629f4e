"""Finds what stands out among a checkpoint's figures.

A *role* says what a tensor is to its parameter: the weight, the master weight, or a *slot* of the
optimizer. A *kind* is a tensor's key within its layer, such as `mlp.experts.*.up_proj`. A tensor is
compared with those of the same kind in the other layers. A `Fault` counts bad values in one file.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import median
from typing import NamedTuple

from ..conventions.patterns import parse_expert_key
from ..conventions.slots import is_second_moment, is_step_counter
from ..conventions.stacks import is_stacked
from ..formats.number_lists import format_numbers
from ..model.dtypes import FLOATS
from ..model.model import EMA, MASTER, WEIGHT
from ..storage.locations import name_relatively
from .figures import Fault, Figures
from .places import describe_rank
from .reports import Anomaly, Problem, TensorStats

WEIGHT_RMS_FACTOR = 5
"""A weight stands out if its RMS is this many times above or below that of its kind."""
SLOT_RMS_FACTOR = 10
"""Gradients differ more between layers than weights do. A small slot does not stand out."""
MAX_ABS_FACTOR = 20
"""This finds a single huge value, which hardly moves the RMS of a large tensor."""


class _Typical(NamedTuple):
    rms: float
    max_abs: float


class _Outlier(NamedTuple):
    excess: float
    """The excess is the factor by which the tensor is past the limit."""
    anomaly: Anomaly


def describe_faults(
    key: str, role: str, faults: Sequence[Fault], folder: str, is_copy: bool = False
) -> Iterator[Anomaly]:
    """Yields the anomalies of a tensor's faults. Their texts name the files within `folder`."""
    subject = f"{key}: a copy of its {role}" if is_copy else f"{key}: its {role}"
    for fault in faults:
        rank = describe_rank(fault.path)
        place = ""
        if fault.path:
            place = f", in {name_relatively(fault.path, folder)}"
        if rank:
            place += f" (rank {rank})"
        for problem, contents in _list_problems(fault):
            text = f"{subject} holds {contents}{place}"
            file = fault.path or None
            yield Anomaly(problem=problem, key=key, role=role, text=text, file=file, rank=rank)


def _list_problems(fault: Fault) -> Iterator[tuple[Problem, str]]:
    """Yields each problem of a fault, with a text that counts its values, such as "3 NaN"."""
    counts = []
    if fault.nan:
        counts.append(f"{fault.nan:,} NaN")
    if fault.inf:
        counts.append(_count_values(fault.inf, "infinite"))
    if counts:
        yield "not_finite", " and ".join(counts)
    if fault.negative:
        yield "negative_moment", _count_values(fault.negative, "negative")


def _count_values(count: int, adjective: str) -> str:
    noun = "value" if count == 1 else "values"
    return f"{count:,} {adjective} {noun}"


def describe_misrounding(key: str, weight: Figures) -> Anomaly:
    text = (
        f"{key}: its weight is not its master's rounding, "
        f"in {weight.misrounded:,} of {weight.size:,} values"
    )
    return Anomaly(problem="misrounded", key=key, role=WEIGHT, text=text)


def find_outliers(tensors: Sequence[TensorStats]) -> list[Anomaly]:
    """Returns the tensors that are far from their kind in the other layers, the farthest first."""
    keys_with_weight = {tensor.key for tensor in tensors if tensor.role == WEIGHT}
    groups: dict[tuple[str, str], dict[int, list[TensorStats]]] = defaultdict(dict)
    for tensor in tensors:
        repeats_weight = tensor.role in (MASTER, EMA) and tensor.key in keys_with_weight
        if repeats_weight or is_step_counter(tensor.role):
            continue
        if tensor.layer is not None and tensor.dtype in FLOATS and _has_finite_values(tensor):
            groups[tensor.kind, tensor.role].setdefault(tensor.layer, []).append(tensor)
    outliers = [outlier for group in groups.values() for outlier in _find_outliers_of_kind(group)]
    outliers.sort(key=lambda outlier: outlier.excess, reverse=True)
    return [outlier.anomaly for outlier in outliers]


def _has_finite_values(tensor: TensorStats) -> bool:
    return tensor.nan + tensor.inf < math.prod(tensor.shape)


def _find_outliers_of_kind(tensors_by_layer: Mapping[int, list[TensorStats]]) -> Iterator[_Outlier]:
    # A layer has several tensors of a kind if it has experts.
    typical_by_layer = {layer: _find_typical(group) for layer, group in tensors_by_layer.items()}
    for layer, tensors in tensors_by_layer.items():
        others = [typical for other, typical in typical_by_layer.items() if other != layer]
        if not others:
            return
        typical = _find_typical(others)
        if len(others) == 2:
            # The median of two is their mean, so one huge layer would make the rest look small.
            least_rms = min(other.rms for other in others)
        else:
            least_rms = typical.rms
        for tensor in tensors:
            outlier = _judge_if_large(tensor, typical)
            # With only two layers, either may be the outlier, so we report only the larger.
            if outlier is None and len(others) > 1:
                outlier = _judge_if_small(tensor, least_rms)
            if outlier is not None:
                yield outlier


def _find_typical(items: Sequence[TensorStats | _Typical]) -> _Typical:
    return _Typical(median(item.rms for item in items), median(item.max_abs for item in items))


def _judge_if_large(tensor: TensorStats, typical: _Typical) -> _Outlier | None:
    if typical.rms == 0:
        return None
    rms_factor = WEIGHT_RMS_FACTOR if tensor.role in (WEIGHT, MASTER) else SLOT_RMS_FACTOR
    # A second moment holds squares, so we compare its square root with the limits.
    exponent = 0.5 if is_second_moment(tensor.role) else 1
    excess = (tensor.rms / typical.rms) ** exponent / rms_factor
    if excess > 1:
        return _make_outlier(tensor, excess, "an RMS", tensor.rms, typical.rms)
    excess = (tensor.max_abs / typical.max_abs) ** exponent / MAX_ABS_FACTOR
    if excess > 1:
        return _make_outlier(tensor, excess, "a largest magnitude", tensor.max_abs, typical.max_abs)
    return None


def _judge_if_small(tensor: TensorStats, typical_rms: float) -> _Outlier | None:
    if tensor.role not in (WEIGHT, MASTER) or tensor.rms * WEIGHT_RMS_FACTOR >= typical_rms:
        return None
    excess = typical_rms / tensor.rms / WEIGHT_RMS_FACTOR if tensor.rms else math.inf
    return _make_outlier(tensor, excess, "an RMS", tensor.rms, typical_rms)


def _make_outlier(
    tensor: TensorStats, excess: float, figure: str, value: float, typical_value: float
) -> _Outlier:
    text = (
        f"{tensor.key}: its {tensor.role} has {figure} of {value:.3g}, "
        f"against {typical_value:.3g} in the other layers"
    )
    return _Outlier(excess, Anomaly(problem="outlier", key=tensor.key, role=tensor.role, text=text))


def find_untrained_experts(
    tensors: Sequence[TensorStats], moved_experts_by_stack: Mapping[str, Sequence[bool]]
) -> list[Anomaly]:
    """Returns an anomaly for each layer with experts that no gradient has ever reached.

    Such an expert's slots are all zero, or it has none. An expert with a nonzero slot has *moved*.
    A *stack* is one tensor that holds all of a layer's experts. `moved_experts_by_stack` has a flag
    for each expert of each stack.
    """
    keys_with_slots = {tensor.key for tensor in tensors if holds_gradients(tensor.role)}
    moved_keys = {
        tensor.key
        for tensor in tensors
        if holds_gradients(tensor.role) and tensor.zeros < math.prod(tensor.shape)
    }
    if not moved_keys:  # Before the first step, nothing is trained.
        return []

    has_moved: dict[str, dict[int, bool]] = defaultdict(lambda: defaultdict(bool))
    trainable_lists = set()
    for key in dict.fromkeys(tensor.key for tensor in tensors):
        if expert := parse_expert_key(key):
            list_key = expert.list_prefix.removesuffix(".")
            has_moved[list_key][expert.number] |= key in moved_keys
        elif is_stacked(key):
            list_key, _, _ = key.rpartition(".")
            for number, is_moved in enumerate(moved_experts_by_stack.get(key, ())):
                has_moved[list_key][number] |= is_moved
        else:
            continue
        if key in keys_with_slots:  # If no expert of a layer has slots, the job has frozen them.
            trainable_lists.add(list_key)
    return [
        _describe_untrained(list_key, moved_by_number)
        for list_key, moved_by_number in has_moved.items()
        if list_key in trainable_lists and not all(moved_by_number.values())
    ]


def holds_gradients(role: str) -> bool:
    """Returns whether a role is a slot that stays zero until a gradient arrives."""
    return role not in (WEIGHT, MASTER, EMA) and not is_step_counter(role)


def _describe_untrained(list_key: str, moved_by_number: Mapping[int, bool]) -> Anomaly:
    numbers = sorted(number for number, has_moved in moved_by_number.items() if not has_moved)
    verb = "was" if len(numbers) == 1 else "were"
    text = (
        f"{list_key}: {len(numbers)} of {len(moved_by_number)} experts {verb} never trained: "
        f"{format_numbers(numbers)}"
    )
    return Anomaly(problem="untrained_experts", key=list_key, role=None, text=text)
