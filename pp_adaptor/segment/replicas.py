"""Settles which value to take where copies of a tensor must become one."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ..errors import InputError, Problems
from ..model.comparing import drift, is_constant, is_zero, same_bits
from ..model.dtypes import FLOATS
from ..model.model import Duplicate
from ..model.notes import Notes
from ..model.tensor import Tensor, mean
from ..model.values import Reader

TOLERATED_DRIFT = 0.01
SHOWN = 5


class Replicas:
    """The one part of the segmenter that reads tensors."""

    def __init__(
        self, reader: Reader, choice: str | None, notes: Notes, shared_copy: str | None = None
    ) -> None:
        self.reader, self.choice, self.notes = reader, choice, notes
        self.shared_copy = shared_copy
        self.drifted = 0

    def are_equal(self, copies: Sequence[Tensor]) -> bool:
        return all(same_bits(self.reader, copies[0], copy) for copy in copies[1:])

    def is_zero(self, tensor: Tensor) -> bool:
        return is_zero(self.reader, tensor)

    def is_constant(self, tensor: Tensor) -> bool:
        return is_constant(self.reader, tensor)

    def settled(self, label: str, copies: Sequence[Tensor]) -> Tensor:
        first = copies[0]
        if self.are_equal(copies):
            return first
        if any(copy.shape != first.shape for copy in copies):
            raise InputError(f"{label}: its copies differ in shape: {', '.join(map(str, copies))}")
        found = [drift(self.reader, first, copy) for copy in copies[1:]]
        difference, magnitude = max(found, key=lambda pair: (pair[0] != pair[0], pair[0]))
        amount = f"differ by up to {difference:.3g}, beside values of up to {magnitude:.3g}"
        if self.choice is None and not difference <= TOLERATED_DRIFT * magnitude:
            raise InputError(
                f"{label}: its copies {amount}\n"
                "If it really is replicated, pass --replicas first or --replicas mean."
            )
        is_mean = self.choice == "mean" and first.dtype in FLOATS
        self.drifted += 1
        taken = "their mean is taken" if is_mean else "the first is taken"
        if self.drifted <= SHOWN:
            self.notes.add_loss(f"{label}: its copies {amount}; {taken}")
        else:
            self.notes.add_loss(f"more tensors' copies have drifted apart; {taken}")
        return mean(copies) if is_mean else first


def disagreeing(reader: Reader, duplicates: Iterable[Duplicate]) -> list[str]:
    return list(
        dict.fromkeys(t.label for t in duplicates if not same_bits(reader, t.used, t.other))
    )


def refuse_disagreeing_overlaps(reader: Reader, overlaps: Iterable[Duplicate]) -> None:
    problems = Problems()
    for label in disagreeing(reader, overlaps):
        problems.add(
            f"{label}: two files hold the same part of it, and disagree\n"
            "Pass --replicas first to take the lower rank's."
        )
    problems.raise_any()
