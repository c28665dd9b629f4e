"""What a verification has found."""

from dataclasses import dataclass, field


@dataclass
class Findings:
    differences: dict[str, None] = field(default_factory=dict)
    accepted: dict[str, None] = field(default_factory=dict)
    """What a conversion had to add or drop, or was asked to."""
    tensors: int = 0
    bytes: int = 0

    def differ(self, text: str) -> None:
        self.differences[text] = None

    def accept(self, text: str) -> None:
        self.accepted[text] = None

    def add(self, other: "Findings") -> None:
        self.differences |= other.differences
        self.accepted |= other.accepted
        self.tensors += other.tensors
        self.bytes += other.bytes
