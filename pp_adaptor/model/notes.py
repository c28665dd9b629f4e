"""What a conversion tells its user."""

from dataclasses import dataclass, field

from ..errors import InputError
from ..text import escape_surrogates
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
            raise InputError(str(doubt))
        if doubt:
            _add(self.assumptions, str(doubt))

    def refuse_if_contradicted(self, fact: Fact[T]) -> None:
        if fact.doubt and fact.doubt.contradicted:
            raise InputError(str(fact.doubt))

    def refuse_assumptions(self) -> None:
        if self.assumptions:
            raise InputError(
                *(f"--strict does not assume that {text}" for text in self.assumptions)
            )

    def notice(self, text: str) -> None:
        _add(self.notices, text)

    def loss(self, text: str) -> None:
        _add(self.losses, text)


def _add(lines: list[str], line: str) -> None:
    line = escape_surrogates(line)  # It goes into the manifest.
    if line not in lines:
        lines.append(line)
