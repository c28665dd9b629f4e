"""Describes and checks options. The Python API, the flags and job files are all built from them."""

import dataclasses
import types
import typing
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from .errors import InputError, Problems, either
from .paths import AnyPath, absolute, as_list, expanded
from .text import escape_surrogates


class About(NamedTuple):
    group: str
    help: str
    alias: str = ""


class Option(NamedTuple):
    """An option as a user types it: `type` has text for paths, and is never optional."""

    name: str
    type: Any
    default: Any
    about: About
    is_path: bool

    @property
    def spellings(self) -> list[str]:
        return [self.name, *filter(None, [self.about.alias])]


PATHS = "Paths"
DEGREES = "Target degrees"
FORM = "Target form"
MODEL = "Model"
CHECKS = "Source degrees (read from the files; a flag is checked against them)"
GUESSES = "Assumptions (what the files cannot show)"
RUN = "Running"

MOST_DEGREE = 10_000
"""Rank files carry a rank in four digits."""
MOST_RANKS = 100_000
_BOUNDS = {
    "node_rank": range(MOST_RANKS),
    "workers": range(1, 1024 + 1),
    "dst_vocab_size": range(1, 100_000_000 + 1),
    **dict.fromkeys(
        ("dst_dp", "dst_world_size", "world_size", "node_num"), range(1, MOST_RANKS + 1)
    ),
    **dict.fromkeys(("num_entries", "transformer_layer_num", "bucket_mb"), range(1, 1_000_000 + 1)),
}

_SOURCES_AND_TARGETS = ("src_path", "dst_path", "temp_dir", "model_path", "output_path")

Count = int | None
Number = float | None
Text = str | None


@cache
def describe(options: type) -> tuple[Option, ...]:
    hints = typing.get_type_hints(options, include_extras=True)

    def described() -> Iterator[Option]:
        for field in dataclasses.fields(options):
            hint = hints[field.name]
            if "Annotated" not in str(hint):  # It is not for a user to give.
                continue
            while typing.get_origin(hint) is not Annotated:  # Python 3.10 adds an Optional
                hint = typing.get_args(hint)[0]
            kind, about = typing.get_args(hint)
            is_path = Path in typing.get_args(kind)
            if typing.get_origin(kind) in (typing.Union, types.UnionType):
                choices = typing.get_args(kind)
                kind = list[str] if Sequence[AnyPath] in choices else choices[0]
            yield Option(field.name, kind, field.default, about, is_path)

    return tuple(described())


def _check(option: Option, value: Any) -> None:
    flag, bounds = f"--{option.name}", _BOUNDS.get(option.name, range(1, MOST_DEGREE + 1))
    if option.type is int and (not isinstance(value, int) or value not in bounds):
        raise InputError(
            f"{flag} must be a whole number from {bounds[0]} up to {bounds[-1]:,}, not {value!r}"
        )
    if option.type is float and (type(value) not in (int, float) or not 0 <= value < 1e30):
        raise InputError(f"{flag} must be a finite number from 0 up, not {value!r}")
    if typing.get_origin(option.type) is Literal and value not in typing.get_args(option.type):
        raise InputError(f"{flag} must be {either(typing.get_args(option.type))}, not {value!r}")
    if isinstance(value, str) and not option.is_path and escape_surrogates(value) != value:
        raise InputError(f"{flag} must be UTF-8 text, not {value!a}")
    for path in as_list(value) if option.is_path else ():
        expanded(path)


@dataclass(frozen=True)
class Checked:
    def __post_init__(self) -> None:
        problems = Problems()
        for option in describe(typing.cast(type, type(self))):
            if (value := getattr(self, option.name)) is not None:
                with problems.gathering():
                    _check(option, value)
        problems.raise_any()

    def other_inputs(self) -> list[Path]:
        """The files that the run reads besides its source."""
        names = (o.name for o in describe(typing.cast(type, type(self))) if o.is_path)
        given = (getattr(self, name) for name in names if name not in _SOURCES_AND_TARGETS)
        return [absolute(path) for path in given if path]
