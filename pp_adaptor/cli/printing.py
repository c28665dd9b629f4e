"""Prints lines, errors, tables and JSON. Results go to stdout, and messages to stderr.

Much of what is printed comes from a checkpoint, and must not be able to steer the terminal. So all
output passes through this module, which escapes control characters.
"""

from __future__ import annotations

import io
import json
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence

import msgspec
import orjson

from ..text import escape_all_surrogates, escape_controls, is_hidden_character
from .streams import write_line

MOST_CAUSES_IN_ONE_ERROR = 3


def print_line(text: str = "", to_stderr: bool = False) -> None:
    stream = sys.stderr if to_stderr else sys.stdout
    write_line(escape_controls(text), stream)


def print_message(text: str) -> None:
    print_line(text, to_stderr=True)


def print_labelled(label: str, text: str, to_stderr: bool = False) -> None:
    """Prints the first line of a text after a label, and indents the other lines under it."""
    first_line, *other_lines = text.split("\n")
    print_line(f"{label}: {first_line}", to_stderr)
    for line in other_lines:
        print_line(f"  {line}", to_stderr)


def print_errors(problems: Iterable[str]) -> None:
    """Prints problems, each of which is a line with its cause and then any lines of advice.

    Problems that have the same advice are printed as one error. So are problems with no advice
    that differ only in their numbers.
    """
    similar_problems: dict[str, list[str]] = defaultdict(list)
    for problem in problems:
        cause, _, advice = problem.partition("\n")
        cause_without_numbers = re.sub(r"\d+", "", cause)
        similar_problems[advice or cause_without_numbers].append(problem)
    for group in similar_problems.values():
        _print_as_one_error(group)


def _print_as_one_error(problems: Sequence[str]) -> None:
    """Prints the first few causes of similar problems, and then their advice once."""
    causes = []
    for problem in problems:
        cause, _, _ = problem.partition("\n")
        causes.append(cause)
    unlisted_count = len(causes) - MOST_CAUSES_IN_ONE_ERROR
    if unlisted_count > 1:  # A single one takes no more room than the line that would count it.
        causes = [*causes[:MOST_CAUSES_IN_ONE_ERROR], f"and {unlisted_count} more like these"]
    _, *advice_lines = problems[0].split("\n")
    print_labelled("error", "\n".join(causes + advice_lines), to_stderr=True)


def print_json(record: object) -> None:
    """Prints a report, or a dict, as one line of JSON."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # JSON is always UTF-8, whatever the locale.
    plain_values = escape_all_surrogates(msgspec.to_builtins(record))
    text = orjson.dumps(plain_values).decode()
    if not text.isprintable():
        text = "".join(_escape_in_json(character) for character in text)
    write_line(text, sys.stdout)


def _escape_in_json(character: str) -> str:
    """Escapes a character that JSON allows but that could steer a terminal. It parses the same."""
    if is_hidden_character(character):
        return json.dumps(character, ensure_ascii=True).strip('"')
    return character


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints the columns that are not empty. It never wraps a row, so that grep finds it whole."""
    text_rows = []
    for row in rows:
        text_rows.append([escape_controls(str(cell)) for cell in row])
    if not text_rows:
        return
    all_rows = [header, *text_rows]
    width_by_column = {}
    for column in range(len(header)):
        if any(row[column] for row in text_rows):
            width_by_column[column] = max(len(row[column]) for row in all_rows)
    for text_row in all_rows:
        cells = [text_row[column].ljust(width) for column, width in width_by_column.items()]
        print_line("  ".join(cells).rstrip())


def format_count(count: int, noun: str) -> str:
    """Returns a count with its noun, as in "1 file" or "2 files"."""
    if count == 1:
        return f"1 {noun}"
    return f"{count} {noun}s"
