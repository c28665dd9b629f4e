"""What a verification has found. Each dictionary is a set that keeps its order."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from ..errors import InputError


@dataclass(frozen=True)
class Size:
    """How far a tensor is from what it should be."""

    tensor: str
    absolute: float
    """The largest difference. It is infinite where only one side is finite."""
    relative: float
    """The largest difference over the larger of its two values."""
    differing: int
    elements: int

    def __str__(self) -> str:
        share = f"{100 * self.differing / max(self.elements, 1):.3g}%"
        return (
            f"by up to {self.absolute:.3g} ({self.relative:.3g} relative), "
            f"in {self.differing:,} of {self.elements:,} elements ({share})"
        )


@dataclass
class Findings:
    tolerance: float | None = None
    sizes: dict[str, Size] = field(default_factory=dict)
    """By the text that tells of each, among the differences or the accepted."""
    is_exact: bool = True
    """Whatever has matched, has matched bit for bit."""
    differences: dict[str, None] = field(default_factory=dict)
    accepted: dict[str, None] = field(default_factory=dict)
    """What a conversion had to add or drop, or was asked to."""
    unchecked: dict[str, None] = field(default_factory=dict)
    assumptions: list[str] = field(default_factory=list)
    odd_values: dict[tuple[str, str], None] = field(default_factory=dict)
    """Tensors, each with NaN or infinity."""
    tensors: int = 0
    bytes: int = 0

    def differ(self, text: str) -> None:
        self.differences[text] = None

    def accept(self, text: str) -> None:
        self.accepted[text] = None

    def accept_odd_values(self) -> None:
        for label, kind in self.odd_values:
            self.accept(f"warning: {label} holds {kind}")

    def measured(self, size: Size, types: str = "") -> None:
        """`types` says how the two differ in type, if they do."""
        text = f"{size.tensor} differs{f': {types},' if types else ''} {size}"
        is_tolerated = self.tolerance is not None and size.absolute <= self.tolerance
        text = f"within the tolerance: {text}" if is_tolerated else text
        (self.accept if is_tolerated else self.differ)(text)
        self.sizes[text], self.is_exact = size, False

    def worst_first(self, texts: Collection[str]) -> list[str]:
        """What has no size comes before all that has."""
        measured = {text: self.sizes[text].absolute for text in texts if text in self.sizes}
        others = [text for text in texts if text not in measured]
        return others + sorted(measured, key=lambda text: -measured[text])

    def blank(self) -> Findings:
        return Findings(self.tolerance)

    def add(self, other: Findings) -> None:
        self.sizes |= other.sizes
        self.is_exact &= other.is_exact
        self.differences |= other.differences
        self.accepted |= other.accepted
        self.odd_values |= other.odd_values
        self.tensors += other.tensors
        self.bytes += other.bytes

    @contextmanager
    def taking(self, kind: type[InputError]) -> Iterator[None]:
        """Counts an error of this kind as a difference, and goes on."""
        try:
            yield
        except kind as error:
            for problem in error.problems:
                self.differ(problem.partition("\n")[0])
