"""What a conversion tells its user."""

from dataclasses import dataclass, field

from ..errors import InputError
from .facts import Doubt, Fact, T


@dataclass
class Notes:
    assumptions: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    losses: list[str] = field(default_factory=list)
    """Steps that cannot be undone from the target."""

    def rely_on(self, fact: Fact[T]) -> T:
        """The value, for a step whose result depends on it."""
        self.assume(fact.doubt)
        return fact.value

    def assume(self, doubt: Doubt | None) -> None:
        if doubt and doubt.contradicted:
            raise InputError(f"{doubt.text}\nPass {doubt.remedy}.")
        if doubt:
            _add(self.assumptions, str(doubt))

    def notice(self, text: str) -> None:
        _add(self.notices, text)

    def loss(self, text: str) -> None:
        _add(self.losses, text)


def _add(lines: list[str], line: str) -> None:
    if line not in lines:
        lines.append(line)
