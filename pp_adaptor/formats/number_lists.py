"""This module parses and formats the lists of numbers that users type as one flag's value.

A list looks like `1-4,6`, where a range includes both of its ends. A table gives a list for each of
several names, and looks like `embed=0,9 head=4`.
"""

import re
from collections.abc import Iterable, Mapping

from ..errors import InputError

# This matches `6` or `1-4`. The limit of six digits keeps a mistyped range from filling the memory.
_NUMBER_OR_RANGE = re.compile(r"(?P<first>\d{1,6})(?:-(?P<last>\d{1,6}))?", re.ASCII)
# This matches `embed=` and captures the name, which has no space or separator in it.
_NAME_AND_EQUALS = re.compile(r"([^\s,;=]+)\s*=")


def parse_numbers(text: str, flag: str) -> list[int]:
    """Returns the numbers in a list such as `1-4,6` or `[1, 2]`. An error names `flag`."""
    numbers: list[int] = []
    words = text.strip("[]() ").replace(",", " ").split()
    for word in words:
        match = _NUMBER_OR_RANGE.fullmatch(word)
        if match is None:
            raise InputError(f"--{flag}: expected numbers such as 1-4,6, found {text!r}")
        first = int(match["first"])
        last = int(match["last"] or first)
        numbers.extend(range(first, last + 1))
    return numbers


def parse_table(text: str | None, flag: str) -> dict[str, list[int]]:
    """Returns the numbers for each name in a table such as `embed=0,9 head=4`."""
    # The split keeps what it captures, so names and their lists alternate after the first item.
    text_before_names, *names_and_lists = _NAME_AND_EQUALS.split(text or "")
    if text_before_names.strip():
        raise InputError(f"--{flag}: expected NAME=NUMBERS, found {text!r}")
    names = names_and_lists[0::2]
    lists = names_and_lists[1::2]
    table = {}
    for name, list_text in zip(names, lists):
        table[name] = parse_numbers(list_text.replace(";", ","), flag)
    if not all(table.values()):
        raise InputError(f"--{flag}: expected a number after each =, found {text!r}")
    return table


def format_numbers(numbers: Iterable[int]) -> str:
    """Returns the numbers as a user would type them, with consecutive ones as a range."""
    runs: list[list[int]] = []
    for number in numbers:
        if runs and number == runs[-1][-1] + 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    return ",".join(_format_run(run) for run in runs)


def format_number_table(table: Mapping[str, Iterable[int]]) -> str:
    """Returns the text that `parse_table` reads as this table."""
    return " ".join(f"{name}={format_numbers(numbers)}" for name, numbers in table.items())


def _format_run(run: list[int]) -> str:
    if len(run) == 1:
        return str(run[0])
    return f"{run[0]}-{run[-1]}"
