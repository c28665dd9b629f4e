"""Defines the errors that pp-adapt raises on purpose, and the helpers that word their messages."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

MOST_LISTED_PROBLEMS = 40
NAME_THE_FAMILY = (
    "Pass --family with the name of the model's family, or with a file that describes it."
)
"""This is the remedy wherever a conversion needs to know the model's architecture, and does not."""
PASS_THE_RIGHT_CONFIG = "Pass --config with the config.json of this very model."
"""This is the remedy wherever the config does not fit the weights."""


class AdaptError(Exception):
    """This is the base of every error that pp-adapt raises on purpose.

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


class StorageFailure(WriteError):
    """Remote storage has failed to answer a request, though its client has tried several times.

    It is neither an OSError nor an InputError, since code that meets one of those may take the file
    for absent or damaged, and go on without it.
    """

    @classmethod
    def at_url(cls, url: str, cause: str) -> "StorageFailure":
        return cls(f"{url}: {cause}\nRun the same command again.")


class Problems:
    """This gathers problems with the input, so that a user learns of all of them in one run."""

    def __init__(self) -> None:
        self._error_type_by_problem: dict[str, type[InputError]] = {}

    def add(self, problem: str, kind: type[InputError] = InputError) -> None:
        """Adds a problem, which is listed once however often it is added."""
        self._error_type_by_problem[problem] = kind

    @contextmanager
    def gathering(self) -> Iterator[None]:
        """Catches an InputError that ends the block, and adds its problems."""
        try:
            yield
        except InputError as error:
            for problem in error.problems:
                self.add(problem, type(error))

    def raise_any(self) -> None:
        """Raises one error with the problems, if there are any. It is a Mismatch if all are."""
        problems = list(self._error_type_by_problem)
        if not problems:
            return
        unlisted_count = len(problems) - MOST_LISTED_PROBLEMS
        if unlisted_count > 0:
            noun = "problem" if unlisted_count == 1 else "problems"
            problems = [*problems[:MOST_LISTED_PROBLEMS], f"and {unlisted_count} more {noun}"]
        if all(kind is Mismatch for kind in self._error_type_by_problem.values()):
            raise Mismatch(*problems)
        raise InputError(*problems)


@contextmanager
def refusing_unreadable_files() -> Iterator[None]:
    """Turns an OSError within the block into an InputError that names the file."""
    try:
        yield
    except OSError as error:
        subject = error.filename or "reading"
        cause = error.strerror or str(error)
        raise InputError(f"{subject}: {cause}") from None


@contextmanager
def naming_file_in_errors(path: str | os.PathLike[str]) -> Iterator[None]:
    """Adds the path to an OSError within the block, since a call on a descriptor leaves it out."""
    try:
        yield
    except OSError as error:
        if not error.filename:
            error.filename = os.fspath(path)
        raise


def list_some(items: Iterable[object], most: int = 4) -> str:
    """Lists the first few items and counts the rest, as in "a, b, c, d and 3 more"."""
    words = [str(item) for item in items]
    text = ", ".join(words[:most])
    if len(words) > most:
        text += f" and {len(words) - most} more"
    return text


def list_alternatives(items: Iterable[object]) -> str:
    """Lists one or more items as a choice, as in "a, b or c"."""
    *first_words, last_word = (str(item) for item in items)
    if not first_words:
        return last_word
    return f"{', '.join(first_words)} or {last_word}"


def list_divisors(count: int, most: int = 64) -> str:
    """Lists the divisors of a count, up to `most`, as a choice of degrees: "1, 2, 3 or 6"."""
    candidates = range(1, min(count, most) + 1)
    return list_alternatives(number for number in candidates if count % number == 0)


def format_gpus(count: int) -> str:
    return "1 GPU" if count == 1 else f"{count} GPUs"


def format_bytes(count: float) -> str:
    """Returns a number of bytes in the decimal unit that suits it, as in "5.7 GB"."""
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:  # Anything more would be rounded to 1000, which is the next unit's 1.
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.1f} TB"
