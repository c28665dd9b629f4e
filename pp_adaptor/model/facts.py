"""A value together with the reason to believe it."""

from typing import Generic, Literal, TypeVar

from msgspec import Struct

T = TypeVar("T")

Basis = Literal["given", "recorded", "proved", "assumed"]
"""The user gave it, the files record it, the files allow nothing else, or it is the usual one."""

OR_MODEL = "Or pass --model, to ask the job's own code."


class Doubt(Struct, frozen=True):
    """What to tell the user when a result depends on an assumption."""

    text: str
    remedy: str
    """A sentence that says what to do if it is not so."""
    contradicted: bool = False
    """The files speak against the assumption, so nothing may depend on it."""

    def __str__(self) -> str:
        return f"{self.text}\n{self.remedy}"

    def as_a_guess(self) -> "Doubt":
        return Doubt(self.text, self.remedy)


class Fact(Struct, Generic[T], frozen=True, omit_defaults=True):
    value: T
    basis: Basis
    doubt: Doubt | None = None
    others: tuple[T, ...] = ()
    """The values that explain the files as well."""


def given(value: T) -> Fact[T]:
    return Fact(value, "given")


def recorded(value: T) -> Fact[T]:
    return Fact(value, "recorded")


def proved(value: T) -> Fact[T]:
    return Fact(value, "proved")


def assumed(value: T, text: str = "", remedy: str = "") -> Fact[T]:
    return Fact(value, "assumed", Doubt(text, remedy) if text else None)


def contradicted(value: T, text: str, remedy: str) -> Fact[T]:
    return Fact(value, "assumed", Doubt(text, remedy, contradicted=True))


def given_or(told: T | None, otherwise: Fact[T]) -> Fact[T]:
    return otherwise if told is None else given(told)
