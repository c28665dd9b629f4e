"""Collects what a verification has found.

A difference makes verify fail. An accepted finding only becomes a note, since it is a change that
the conversion had to make or was asked to make. The dictionaries whose values are None serve as
sets that keep their order.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from ..errors import InputError


@dataclass(frozen=True)
class Deviation:
    """A deviation says how far a tensor is from what it should be."""

    tensor: str
    absolute: float
    """`absolute` is the largest difference. It is infinite where only one side is finite."""
    relative: float
    """`relative` is the largest ratio of a difference to the larger of its two values."""
    differing: int
    """`differing` counts the elements that differ."""
    elements: int

    @property
    def differing_fraction(self) -> float:
        """This is the fraction of the elements that differ, from 0 to 1."""
        return self.differing / max(self.elements, 1)

    def __str__(self) -> str:
        percentage = 100 * self.differing / max(self.elements, 1)
        return (
            f"by up to {self.absolute:.3g} ({self.relative:.3g} relative), "
            f"in {self.differing:,} of {self.elements:,} elements ({percentage:.3g}%)"
        )


@dataclass
class Findings:
    """This accumulates the messages and totals of one verification, or of a part of it."""

    tolerance: float | None = None
    """`tolerance` is the largest absolute difference that the user accepts."""
    differences: dict[str, None] = field(default_factory=dict)
    accepted: dict[str, None] = field(default_factory=dict)
    unchecked: dict[str, None] = field(default_factory=dict)
    assumptions: list[str] = field(default_factory=list)
    deviations: dict[str, Deviation] = field(default_factory=dict)
    """Each deviation is listed under its text, which is among the differences or the accepted."""
    non_finite: dict[tuple[str, str], None] = field(default_factory=dict)
    """Each entry is a tensor's label, with "NaN" or "infinity"."""
    is_exact: bool = True
    """`is_exact` means that all matches were bit for bit, with no tolerance."""
    tensors: int = 0
    bytes: int = 0
    """`tensors` and `bytes` count how much has been checked."""

    def differ(self, text: str) -> None:
        """Records a difference."""
        self.differences[text] = None

    def accept(self, text: str) -> None:
        """Records something that the user should know, but that is no fault."""
        self.accepted[text] = None

    def leave_unchecked(self, text: str) -> None:
        """Records something that verify has not checked."""
        self.unchecked[text] = None

    def drop_unchecked(self, subject: str) -> None:
        """Forgets the unchecked things whose text starts with this subject."""
        self.unchecked = {text: None for text in self.unchecked if not text.startswith(subject)}

    def record_deviation(self, deviation: Deviation, type_mismatch: str = "") -> None:
        """Records a difference in values, or accepts it if it is within the tolerance."""
        if type_mismatch:
            text = f"{deviation.tensor} differs: {type_mismatch}, {deviation}"
        else:
            text = f"{deviation.tensor} differs {deviation}"
        if self.tolerance is not None and deviation.absolute <= self.tolerance:
            text = f"within the tolerance: {text}"
            self.accept(text)
        else:
            self.differ(text)
        self.deviations[text] = deviation
        self.is_exact = False

    def warn_of_non_finite(self) -> None:
        """Notes each NaN and infinity that the target has faithfully taken from its source."""
        for label, kind in self.non_finite:
            self.accept(f"warning: {label} holds {kind}")

    def sort_worst_first(self, texts: Collection[str]) -> list[str]:
        """Returns the texts that have no deviation, and then the others, the largest first."""
        unmeasured = [text for text in texts if text not in self.deviations]
        measured = [text for text in texts if text in self.deviations]
        measured.sort(key=lambda text: self.deviations[text].absolute, reverse=True)
        return unmeasured + measured

    def make_blank(self) -> Findings:
        """Returns empty findings with the same tolerance, for one thread or one attempt."""
        return Findings(self.tolerance)

    def add(self, other: Findings) -> None:
        """Merges in the results of a tensor comparison, collected in a `make_blank()` result."""
        self.deviations |= other.deviations
        self.is_exact &= other.is_exact
        self.differences |= other.differences
        self.accepted |= other.accepted
        self.non_finite |= other.non_finite
        self.tensors += other.tensors
        self.bytes += other.bytes

    @contextmanager
    def counting_as_difference(self, error_class: type[InputError]) -> Iterator[None]:
        """Records an error of this class as a difference, without its remedy, and goes on."""
        try:
            yield
        except error_class as error:
            for problem in error.problems:
                fault, _, _remedy = problem.partition("\n")
                self.differ(fault)
