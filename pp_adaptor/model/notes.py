"""What a conversion tells its user."""

from dataclasses import dataclass, field

from msgspec import Struct

from ..errors import InputError


class Guess(Struct, frozen=True):
    """Something that the files do not record, and the flag that would settle it."""

    text: str
    flag: str
    contradicted: bool = False


@dataclass
class Notes:
    assumptions: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    losses: list[str] = field(default_factory=list)
    """Steps that cannot be undone from the target."""

    def assume(self, guess: Guess | None) -> None:
        """Call this when the result depends on a guess."""
        if guess and guess.contradicted:
            raise InputError(f"{guess.text}\nPass {guess.flag}.")
        if guess:
            _add(self.assumptions, f"{guess.text} ({guess.flag})")

    def notice(self, text: str) -> None:
        _add(self.notices, text)

    def loss(self, text: str) -> None:
        _add(self.losses, text)


def _add(lines: list[str], line: str) -> None:
    if line not in lines:
        lines.append(line)
