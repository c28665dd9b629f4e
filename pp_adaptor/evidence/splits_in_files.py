"""Reads from a checkpoint's own files how tensor parallelism (mp) has split its tensors.

Some formats record each tensor's axis. In the others, each rank saves its own tensors, and their
values show which are copies and which are parts. No file shows the order within a fused weight, so
what is found here is only fit for a draft that the user checks.
"""

from __future__ import annotations

from msgspec.structs import replace

from ..conventions.patterns import mask_numbers
from ..families.splits import Splits
from ..model.boxes import Shape
from ..model.comparing import have_same_bits, is_constant, measure_drift
from ..model.job import Job
from ..model.model import WEIGHT, Model, Parameter
from ..model.splitting import TensorSplit
from ..model.values import Reader

_LEAST_DIFFERENCE_OF_PARTS = 0.5
"""Tensors that differ by this fraction of their largest value are parts, and not drifted copies."""


def add_splits_shown_by_files(model: Model, job: Job, splits: Splits, reader: Reader) -> Model:
    """Adds the split that the files show to each parameter that has no split and no family rule."""
    if job.mp.value == 1:
        return model
    values = _RankValues(model, reader)

    def add_split(key: str, parameter: Parameter) -> Parameter:
        if splits.find_rule(key, parameter):
            return parameter
        if job.files.has_whole_tensors:
            return replace(parameter, split=TensorSplit(parameter.axis, "given"))
        return replace(parameter, split=values.find_split(key, parameter))

    return model.map_parameters(add_split)


class _RankValues:
    """This compares the tensors that the ranks have saved under one key."""

    def __init__(self, model: Model, reader: Reader) -> None:
        self._parameter_by_key = dict(model.parameters())
        self._reader = reader
        self._verdict_by_pattern: dict[tuple[str, Shape], bool | None] = {}

    def find_split(self, key: str, parameter: Parameter) -> TensorSplit | None:
        """Returns the split that the ranks' values show, or None if they do not show it."""
        sublayer, _, leaf = key.rpartition(".")
        is_split = self._is_split(key)
        if is_split is False or (leaf == "bias" and self._is_split(f"{sublayer}.weight") is False):
            return TensorSplit(axis=None, basis="given")
        if is_split and len(parameter.shape) == 1:
            return TensorSplit(axis=0, basis="given")
        if is_split and leaf == "weight" and len(parameter.shape) == 2:
            # A Linear's bias has a value for each output, and so is split only with the columns.
            is_bias_split = self._is_split(f"{sublayer}.bias")
            if is_bias_split is not None:
                return TensorSplit(axis=1 if is_bias_split else 0, basis="given")
        return None

    def _is_split(self, key: str) -> bool | None:
        """Returns None if there is no such key, or if its values do not show the answer."""
        parameter = self._parameter_by_key.get(key)
        if parameter is None:
            return None
        # Reading values is costly, so one verdict serves for the same tensor in every block.
        pattern = (mask_numbers(key), parameter.shape)
        if self._verdict_by_pattern.get(pattern) is None:
            self._verdict_by_pattern[pattern] = _are_parts(parameter, self._reader)
        return self._verdict_by_pattern[pattern]


def _are_parts(parameter: Parameter, reader: Reader) -> bool | None:
    """Returns True if the ranks hold parts, False if they hold copies, or None if it is unclear."""
    first, *others = parameter.state.get(WEIGHT, (parameter.main_tensor,))
    if not others:
        return None
    if all(have_same_bits(reader, first, other) for other in others):
        return None if is_constant(reader, first) else False
    drifts = [measure_drift(reader, first, other) for other in others]
    if any(drift.difference >= _LEAST_DIFFERENCE_OF_PARTS * drift.magnitude for drift in drifts):
        return True
    return None
