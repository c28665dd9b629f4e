"""What can go wrong: input that is refused, and work that fails."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

SHOWN_PROBLEMS = 40
NAME_THE_FAMILY = (
    "Pass --family with the name of the model's family, or with a file that describes it."
)


class AdaptError(Exception):
    """The base of every error that pp-adapt raises on purpose.

    Each of `problems` is a line that names a cause, then any lines that say what to do.
    """

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        return "\n".join(self.problems)


class InputError(AdaptError):
    """The files or the options cannot be used. Nothing has changed."""


class Mismatch(InputError):
    """Every file can be read, but they do not agree with each other."""


class WriteError(AdaptError):
    """The conversion was sound but could not be finished. The target is as it was."""


class Problems:
    """Gathers problems, so that a user learns of all of them in one run."""

    def __init__(self) -> None:
        self._found: dict[str, type[InputError]] = {}

    def add(self, problem: str, kind: type[InputError] = InputError) -> None:
        self._found[problem] = kind

    @contextmanager
    def gathering(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self._found.update(dict.fromkeys(error.problems, type(error)))

    def raise_any(self) -> None:
        found = list(self._found)
        if len(found) > SHOWN_PROBLEMS:
            found[SHOWN_PROBLEMS:] = [f"and {len(found) - SHOWN_PROBLEMS} more problems"]
        if found:
            raise (Mismatch if set(self._found.values()) == {Mismatch} else InputError)(*found)


@contextmanager
def reading() -> Iterator[None]:
    """Makes bad input of a file that cannot be opened."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{error.filename or 'reading'}: {error.strerror or error}") from None


@contextmanager
def with_filename(path: str | os.PathLike[str]) -> Iterator[None]:
    """Adds the file's name to an error, which a call on a descriptor leaves out."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or os.fspath(path)
        raise


def some(items: Iterable[object], most: int = 4) -> str:
    """Lists the first few items and counts the rest."""
    words = [str(item) for item in items]
    rest = f" and {len(words) - most} more" if len(words) > most else ""
    return ", ".join(words[:most]) + rest


def either(items: Iterable[object]) -> str:
    *first, last = (str(item) for item in items)
    return f"{', '.join(first)} or {last}" if first else last


def divisors(count: int, most: int = 64) -> str:
    """The degrees that divide a count, as a choice."""
    return either(n for n in range(1, min(count, most) + 1) if count % n == 0)


def human_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.1f} TB"
