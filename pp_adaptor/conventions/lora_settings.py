"""Looks up the rank and the alpha of each module of a LoRA.

PEFT's `rank_pattern` and `alpha_pattern` map regular expressions to values. A module takes the
value of the first expression that matches its whole name, or all of it after one of its dots.
"""

from __future__ import annotations

import re
from typing import Literal, NamedTuple

from ..errors import InputError
from .config import Config

_PATTERN_KEYS = {"r": "rank_pattern", "lora_alpha": "alpha_pattern"}
_PLAIN_NAME = re.compile(r"(\^?)((?:[\w.-]|\\\.)+)\$?")
_CHARACTER = re.compile(r"\\\.|.")


class _Outline(NamedTuple):
    """Patterns that spell out a name are grouped by this, so one lookup tries a whole group."""

    length: int
    wildcards: tuple[int, ...]
    """The places of the bare dots, each of which matches any character."""
    is_anchored: bool
    """The pattern starts with ^, and so must match the whole name."""

    def spell_ending(self, module: str) -> str | None:
        """Returns the text of the one pattern of this outline that could match the module."""
        start = len(module) - self.length
        follows_a_dot = start > 0 and module[start - 1] == "." and not self.is_anchored
        if start != 0 and not follows_a_dot:
            return None
        characters = list(module[start:])
        for place in self.wildcards:
            characters[place] = "."
        return "".join(characters)


class ModuleSetting:
    """Gives `r` or `lora_alpha` for each module. A config may have a pattern for every module."""

    def __init__(self, config: Config, name: Literal["r", "lora_alpha"]) -> None:
        table = config.get(_PATTERN_KEYS[name])
        if not isinstance(table, dict):
            table = {}
        self._name = name
        self._default = config.get(name)
        self._values = list(table.values())
        self._plain_names: dict[_Outline, dict[str, int]] = {}
        self._expressions: list[tuple[int, re.Pattern[str]]] = []
        for position, pattern in enumerate(table):
            self._index_pattern(pattern, position)

    def look_up(self, weight_key: str) -> float | None:
        position = self._find_first_match(weight_key.removesuffix(".weight"))
        value = self._default if position is None else self._values[position]
        if value is not None and (type(value) not in (int, float) or not abs(value) < 1e30):
            raise InputError(f"the adapter's config has {self._name}={value!r}: expected a number")
        return value

    def _index_pattern(self, pattern: str, position: int) -> None:
        plain = _PLAIN_NAME.fullmatch(pattern)
        if plain is None:
            self._expressions.append((position, _compile_pattern(pattern)))
            return
        characters = _CHARACTER.findall(plain[2])
        wildcards = tuple(place for place, character in enumerate(characters) if character == ".")
        outline = _Outline(len(characters), wildcards, is_anchored=bool(plain[1]))
        name = plain[2].replace("\\", "")
        self._plain_names.setdefault(outline, {}).setdefault(name, position)

    def _find_first_match(self, module: str) -> int | None:
        positions = []
        for outline, names in self._plain_names.items():
            ending = outline.spell_ending(module)
            if ending in names:
                positions.append(names[ending])
        for position, expression in self._expressions:
            if expression.fullmatch(module):
                positions.append(position)
                break
        return min(positions, default=None)


def _compile_pattern(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(rf"(.*\.)?({pattern})")
    except re.error as error:
        raise InputError(f"the adapter's config has a damaged pattern: {error}") from None
