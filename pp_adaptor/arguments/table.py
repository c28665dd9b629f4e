"""Looks up the values in a file of a job's arguments, by their keys.

A key inside a section has a path with dots, such as `Distributed.mp_degree`. Letter case does not
count in a key, and a dash counts as an underscore, as on the libraries' command lines.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..errors import InputError
from ..families.argument_schema import Case, Condition, Spelling

_WHOLE_NUMBER = re.compile(r"[+-]?[0-9]{1,12}")
_WORD_SEPARATORS = re.compile(r"[\s,]+")
_MOST_QUOTED_CHARACTERS = 60
_SWITCH_BY_DIGIT = {"1": "true", "0": "false"}


class Argument(NamedTuple):
    """An argument is one key of the file, with its value."""

    key: str
    """This is the key's whole path, as the file spells it."""
    value: Any

    def __str__(self) -> str:
        # A list or a section may be huge, and is never what a message is about.
        if isinstance(self.value, list | dict):
            return self.key
        return f"{self.key}: {str(self.value)[:_MOST_QUOTED_CHARACTERS]}"


def normalise_key(key: object) -> str:
    return str(key).strip().lower().replace("-", "_")


def _group_spellings(section: Mapping[Any, Any]) -> dict[str, list[Any]]:
    """Maps each normalised key of a section to the keys that the file has written for it."""
    spellings_by_key: dict[str, list[Any]] = {}
    for written_key in section:
        spellings_by_key.setdefault(normalise_key(written_key), []).append(written_key)
    return spellings_by_key


class ArgumentTable:
    """A table is one file's arguments, as a job of one library would understand them."""

    def __init__(self, origin: str, contents: Mapping[Any, Any], spelling: Spelling) -> None:
        """`origin` names the file in messages."""
        self.origin = origin
        self.spelling = spelling
        self._contents = contents
        self._top_spellings_by_key = _group_spellings(contents)

    def find_argument(self, key: str) -> Argument | None:
        """Returns the argument with this key, at the top of the file or in a usual section."""
        paths = [key, *(f"{section}.{key}" for section in self.spelling.sections)]
        for path in paths:
            if argument := self._follow_path(path):
                return argument
        return None

    def _follow_path(self, path: str) -> Argument | None:
        value: Any = self._contents
        written_keys = []
        for key in path.split("."):
            if not isinstance(value, Mapping):
                return None
            # A save's arguments have hundreds of keys at the top, which is searched many times.
            is_top = value is self._contents
            spellings_by_key = self._top_spellings_by_key if is_top else _group_spellings(value)
            matches = spellings_by_key.get(normalise_key(key))
            if not matches:
                return None
            if len(matches) > 1:
                raise InputError(f"{self.origin}: {matches[0]} and {matches[1]} are one key")
            written_keys.append(str(matches[0]))
            value = value[matches[0]]
        return Argument(".".join(written_keys), value)

    def list_section(self, section: str) -> list[Argument]:
        """Returns the arguments that stand directly in a section. The top of the file is ""."""
        if not section:
            return [Argument(str(key), value) for key, value in self._contents.items()]
        header = self._follow_path(section)
        if header is None or not isinstance(header.value, Mapping):
            return []
        return [Argument(f"{header.key}.{key}", value) for key, value in header.value.items()]

    def list_arguments_of_setting(self, setting: str) -> list[Argument]:
        """Returns the arguments that give a setting such as "mp", which may have several keys."""
        arguments = [self.find_argument(key) for key in self.spelling.keys.get(setting, [])]
        return [argument for argument in arguments if argument]

    def read_count(self, setting: str) -> int | None:
        """Returns a setting that is a positive number, or None if the file leaves it unset.

        The libraries take an empty value, -1 and 0 all for "unset".
        """
        counts = {}
        for argument in self.list_arguments_of_setting(setting):
            count = self.parse_whole_number(argument)
            if count is not None and count > 0:
                counts[argument.key] = count
        # If one key says 1 and another says more, the 1 is only a default that was written out.
        if len(set(counts.values()) - {1}) > 1:
            listing = " and ".join(f"{key}: {count}" for key, count in counts.items())
            raise InputError(f"{self.origin}: {listing} disagree\nKeep one of them.")
        return max(counts.values(), default=None)

    def parse_whole_number(self, argument: Argument) -> int | None:
        """Returns the argument's value, or None if it is empty. A number may be in quotes."""
        if argument.value is None:
            return None
        if isinstance(argument.value, int | str):
            text = str(argument.value).strip()
            if _WHOLE_NUMBER.fullmatch(text) and int(text) >= -1:
                return int(text)
        raise InputError(f"{self.origin}: {argument} is not a whole number from 1 up")

    def read_words(self, key: str) -> set[str]:
        """Returns the words of a key's value in lower case, or else those of its default."""
        argument = self.find_argument(key)
        value = argument.value if argument else self.spelling.defaults.get(key)
        items = value if isinstance(value, list) else [value]
        words: set[str] = set()
        for item in items:
            if isinstance(item, str | int):
                words.update(_WORD_SEPARATORS.split(str(item).lower()))
        # Published jobs often write a switch as 1 or 0.
        words.update(_SWITCH_BY_DIGIT[word] for word in words & _SWITCH_BY_DIGIT.keys())
        return words - {""}

    def meets_condition(self, condition: Condition) -> bool:
        """Tells whether each key of the condition has all the words of an allowed value."""
        for key, alternatives in condition.items():
            words = self.read_words(key)
            if not any(words.issuperset(wanted.lower().split()) for wanted in alternatives):
                return False
        return True

    def choose_answer(self, cases: list[Case]) -> str | None:
        """Returns the answer of the first case whose condition holds."""
        for case in cases:
            if self.meets_condition(case.when):
                return case.answer
        return None

    def quote_first_met(self, conditions: list[Condition]) -> str:
        """Quotes the arguments that meet one of the conditions, or returns "" if none is met."""
        for condition in conditions:
            if self.meets_condition(condition):
                arguments = [self.find_argument(key) for key in condition]
                return " and ".join(str(argument) for argument in arguments if argument)
        return ""
