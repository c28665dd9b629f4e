"""Chooses the value to keep when the copies of a tensor are merged into one.

Each tensor-parallel rank holds its own copy, or replica, of a tensor that is not split. Training
should keep those equal, but rounding lets them drift a little. A large difference suggests that the
tensor is split after all, so it is refused unless the user says what to do.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Sequence

from ..conventions.patterns import parse_expert_key
from ..errors import InputError, Problems
from ..model.comparing import Drift, have_same_bits, is_constant, is_zero, measure_drift
from ..model.dtypes import FLOATS
from ..model.model import EMA, MASTER, WEIGHT, Duplicate
from ..model.notes import Notes
from ..model.tensor import Tensor, average_copies
from ..model.values import Reader

TOLERATED_DRIFT = 0.01
"""Copies may differ by this fraction of their largest value before the user must decide."""
MOST_NAMED_TENSORS = 5
"""This many drifted tensors get a note each. All the others share one."""


class Replicas:
    """This compares and merges copies of tensors, whose values it loads through `reader`."""

    def __init__(
        self, reader: Reader, choice: str | None, notes: Notes, shared_copy: str | None = None
    ) -> None:
        """`choice` is the value of --replicas: "first", "mean" or None.

        `shared_copy` is that of --shared_copy, which `ties.py` reads to pick a tied weight's copy.
        """
        self.reader = reader
        self.choice = choice
        self.notes = notes
        self.shared_copy = shared_copy
        self.needed_roles: Container[str] | None = None
        """If the target is made from these roles alone, the copies of others need not agree."""
        self._drifted_count = 0

    def needs_role(self, role: str) -> bool:
        return self.needed_roles is None or role in self.needed_roles

    def are_equal(self, copies: Sequence[Tensor]) -> bool:
        return all(have_same_bits(self.reader, copies[0], copy) for copy in copies[1:])

    def is_zero(self, tensor: Tensor) -> bool:
        return is_zero(self.reader, tensor)

    def is_constant(self, tensor: Tensor) -> bool:
        return is_constant(self.reader, tensor)

    def merge_copies(self, label: str, copies: Sequence[Tensor]) -> Tensor:
        """Returns the first copy, or the mean if the user chose that. `label` names the tensor."""
        first = copies[0]
        if self.are_equal(copies):
            return first
        if any(copy.shape != first.shape for copy in copies):
            raise InputError(f"{label}: its copies differ in shape: {', '.join(map(str, copies))}")

        drift = self._measure_largest_drift(copies)
        finding = (
            f"{label}: its copies differ by up to {drift.difference:.3g}, "
            f"beside values of up to {drift.magnitude:.3g}"
        )
        # A NaN makes this comparison false, and so is not tolerated.
        is_tolerable = drift.difference <= TOLERATED_DRIFT * drift.magnitude
        if not is_tolerable and self.choice is None:
            remedy = "If it really is replicated, pass --replicas first or --replicas mean."
            if parse_expert_key(label):
                remedy += " If each rank has experts of its own, pass --src_experts local."
            raise InputError(f"{finding}\n{remedy}")
        # Only floats are averaged, since the mean of integers need not be an integer.
        if self.choice == "mean" and first.dtype in FLOATS:
            self._note_drift(finding, "their mean is taken")
            return average_copies(copies)
        self._note_drift(finding, "the first is taken")
        return first

    def _measure_largest_drift(self, copies: Sequence[Tensor]) -> Drift:
        """Returns the drift of the copy that is farthest from the first. A NaN is the farthest."""
        drifts = [measure_drift(self.reader, copies[0], copy) for copy in copies[1:]]
        for drift in drifts:
            if math.isnan(drift.difference):
                return drift
        return max(drifts, key=lambda drift: drift.difference)

    def _note_drift(self, finding: str, outcome: str) -> None:
        self._drifted_count += 1
        if self._drifted_count > MOST_NAMED_TENSORS:
            # Notes with the same text are shown once, so all further tensors share this one.
            finding = "more tensors' copies have drifted apart"
        self.notes.add_loss(f"{finding}; {outcome}")


def list_roles_of_weights(*, casts: bool, takes_ema: bool) -> set[str]:
    """Returns the roles from which a target without optimizer state takes its values."""
    roles = {WEIGHT}
    if casts:
        roles.add(MASTER)
    if takes_ema:
        roles.add(EMA)
    return roles


def refuse_disagreeing_overlaps(
    reader: Reader, overlaps: Iterable[Duplicate], needed_roles: Container[str] | None = None
) -> None:
    """Refuses a source in which two files hold the same part of a tensor, but disagree."""
    problems = Problems()
    for overlap in overlaps:
        if needed_roles is not None and overlap.role not in needed_roles:
            continue
        if not have_same_bits(reader, overlap.used, overlap.other):
            problems.add(
                f"{overlap.label}: two files hold the same part of it, and disagree\n"
                "Pass --replicas first to take the lower rank's."
            )
    problems.raise_any()
