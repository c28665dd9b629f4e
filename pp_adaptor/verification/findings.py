"""What a verification has found. Each dictionary is a set that keeps its order."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from ..errors import InputError


@dataclass
class Findings:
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

    def add(self, other: Findings) -> None:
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
