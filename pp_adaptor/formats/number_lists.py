"""Lists that users type in one flag."""

import re
from collections.abc import Iterable, Mapping
from itertools import groupby

from ..errors import InputError

_RANGE = re.compile(r"(\d{1,6})(?:-(\d{1,6}))?", re.ASCII)


def parse_numbers(text: str, flag: str) -> list[int]:
    """1-4,6 or [1, 2]."""
    numbers: list[int] = []
    for word in text.strip("[]() ").replace(",", " ").split():
        found = _RANGE.fullmatch(word)
        if not found:
            raise InputError(f"--{flag}: expected numbers such as 1-4,6, found {text!r}")
        numbers += range(int(found[1]), int(found[2] or found[1]) + 1)
    return numbers


def parse_table(text: str | None, flag: str) -> dict[str, list[int]]:
    """embed=0,9 head=4."""
    before, *pairs = re.split(r"([^\s,;=]+)\s*=", text or "")
    if before.strip():
        raise InputError(f"--{flag}: expected NAME=NUMBERS, found {text!r}")
    table = {n: parse_numbers(v.replace(";", ","), flag) for n, v in zip(pairs[::2], pairs[1::2])}
    if not all(table.values()):
        raise InputError(f"--{flag}: expected a number after each =, found {text!r}")
    return table


def spell_numbers(numbers: Iterable[int]) -> str:
    runs = ([n for _, n in run] for _, run in groupby(enumerate(numbers), lambda p: p[1] - p[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def spell_table(table: Mapping[str, Iterable[int]]) -> str:
    return " ".join(f"{name}={spell_numbers(numbers)}" for name, numbers in table.items())
