"""A value together with the reason to believe it.

A checkpoint does not record everything about the job that saved it. So each thing that pp-adapt
knows of a job is a Fact, which says how it is known. Where it is only assumed, the fact may carry
a Doubt, which the user sees if the result depends on it.
"""

from typing import Generic, Literal, TypeVar

from msgspec import Struct, field

T = TypeVar("T")

Basis = Literal["given", "recorded", "proved", "assumed"]
"""A basis says how a value is known, and nothing else.

The user has given it, the files record it, the files allow no other, or it is the usual one.
"""

MODEL_FLAG_HINT = "Or pass --model, to ask the job's own code."
"""This sentence ends the remedy of any doubt that the job's own model can settle."""


class Doubt(Struct, frozen=True):
    """A doubt is what the user is told when a result depends on an assumption."""

    text: str
    """`text` says what is assumed, or what speaks against the assumption."""
    remedy: str
    """`remedy` is a sentence that says what to do if the assumption is wrong."""
    is_contradicted: bool = field(default=False, name="contradicted")
    """This is set when the files speak against the assumption, so nothing may depend on it."""

    def __str__(self) -> str:
        return f"{self.text}\n{self.remedy}"

    def drop_contradiction(self) -> "Doubt":
        """Returns the same doubt as one that is only stated, and refuses nothing."""
        return Doubt(self.text, self.remedy)


class Fact(Struct, Generic[T], frozen=True, omit_defaults=True):
    """A fact is a value with its basis."""

    value: T
    basis: Basis
    doubt: Doubt | None = None
    alternatives: tuple[T, ...] = field(default=(), name="others")
    """These other values explain the files just as well."""

    @property
    def is_given(self) -> bool:
        return self.basis == "given"

    @property
    def is_recorded(self) -> bool:
        return self.basis == "recorded"

    @property
    def is_assumed(self) -> bool:
        return self.basis == "assumed"


def given(value: T) -> Fact[T]:
    """Returns a fact that the user has stated, by a flag or through the job's own code."""
    return Fact(value, "given")


def recorded(value: T) -> Fact[T]:
    """Returns a fact that the files state."""
    return Fact(value, "recorded")


def proved(value: T) -> Fact[T]:
    """Returns a fact that the files do not state, but that no other value would explain."""
    return Fact(value, "proved")


def assumed(value: T, text: str = "", remedy: str = "") -> Fact[T]:
    """Returns a default or a guess. With a `text`, the user is told when it matters."""
    if not text:
        return Fact(value, "assumed")
    return Fact(value, "assumed", Doubt(text, remedy))


def contradicted(value: T, text: str, remedy: str) -> Fact[T]:
    """Returns a guess that the files speak against. A step that relies on it is refused."""
    return Fact(value, "assumed", Doubt(text, remedy, is_contradicted=True))


def given_or(flag_value: T | None, otherwise: Fact[T]) -> Fact[T]:
    """Returns the value of a flag as a given fact, or `otherwise` if the flag was left out."""
    if flag_value is None:
        return otherwise
    return given(flag_value)
