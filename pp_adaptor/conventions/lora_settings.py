"""This module looks up the rank and the alpha of each module that a LoRA adapts.

PEFT's `rank_pattern` and `alpha_pattern` map regular expressions to values. A module takes the
value of the first expression that matches its whole name, or all of it after one of its dots.

A config may have a pattern for each of many thousand modules, so trying every pattern on every
module would be too slow. Most patterns just spell out a name, and those are looked up in dicts.
"""

from __future__ import annotations

import re
from typing import Literal, NamedTuple

from ..errors import InputError
from .config import Config

_PATTERN_TABLE_KEYS = {"r": "rank_pattern", "lora_alpha": "alpha_pattern"}
# This matches a pattern that only spells out a name, perhaps with ^, $ and escaped dots.
_PLAIN_PATTERN = re.compile(r"(?P<anchor>\^?)(?P<name>(?:[\w.-]|\\\.)+)\$?")
# This matches what stands for one character in such a pattern: an escaped dot, or any character.
_PATTERN_CHARACTER = re.compile(r"\\\.|.")
# No real rank or alpha comes near this. NaN and infinity are not below it either.
_VALUE_LIMIT = 1e30


class _Outline(NamedTuple):
    """An outline is the form of a plain pattern. One lookup tries all patterns of one outline."""

    length: int
    wildcards: tuple[int, ...]
    """These are the places of the unescaped dots, each of which matches any character."""
    is_anchored: bool
    """This is set if the pattern starts with ^, and so must match the whole name."""

    def spell_matching_pattern(self, module: str) -> str | None:
        """Returns the text of the one pattern of this outline that could match the module."""
        start = len(module) - self.length
        is_whole_name = start == 0
        follows_a_dot = start > 0 and module[start - 1] == "."
        can_match = is_whole_name or (follows_a_dot and not self.is_anchored)
        if not can_match:
            return None
        characters = list(module[start:])
        for place in self.wildcards:
            characters[place] = "."
        return "".join(characters)


class ModuleSetting:
    """This gives the value of `r` or of `lora_alpha` for each module, from an adapter's config."""

    def __init__(self, config: Config, name: Literal["r", "lora_alpha"]) -> None:
        value_by_pattern = config.get(_PATTERN_TABLE_KEYS[name])
        if not isinstance(value_by_pattern, dict):
            value_by_pattern = {}
        self._name = name
        self._default = config.get(name)
        self._values = list(value_by_pattern.values())
        # Both of these lead to a pattern's position in the config, and so in `_values`.
        self._plain_patterns: dict[_Outline, dict[str, int]] = {}
        self._expressions: dict[int, re.Pattern[str]] = {}
        for position, pattern in enumerate(value_by_pattern):
            self._index_pattern(pattern, position)

    def look_up(self, weight_key: str) -> float | None:
        """Returns the value for the module that holds a weight, or None if the config has none."""
        position = self._find_first_match(weight_key.removesuffix(".weight"))
        value = self._default if position is None else self._values[position]
        if value is None:
            return None
        # isinstance would take True for a number.
        is_number = type(value) in (int, float) and abs(value) < _VALUE_LIMIT
        if not is_number:
            raise InputError(f"the adapter's config has {self._name}={value!r}: expected a number")
        number: float = value
        return number

    def _index_pattern(self, pattern: str, position: int) -> None:
        """Files a plain pattern under its outline, and compiles any other."""
        match = _PLAIN_PATTERN.fullmatch(pattern)
        if match is None:
            self._expressions[position] = _compile_pattern(pattern)
            return
        characters = _PATTERN_CHARACTER.findall(match["name"])
        wildcards = tuple(place for place, character in enumerate(characters) if character == ".")
        outline = _Outline(len(characters), wildcards, is_anchored=bool(match["anchor"]))
        name = match["name"].replace("\\", "")
        position_by_name = self._plain_patterns.setdefault(outline, {})
        position_by_name.setdefault(name, position)

    def _find_first_match(self, module: str) -> int | None:
        """Returns the position of the first pattern that matches a module, if any does."""
        positions = []
        for outline, position_by_name in self._plain_patterns.items():
            name = outline.spell_matching_pattern(module)
            if name in position_by_name:
                positions.append(position_by_name[name])
        for position, expression in self._expressions.items():
            if expression.fullmatch(module):
                positions.append(position)
                break
        return min(positions, default=None)


def _compile_pattern(pattern: str) -> re.Pattern[str]:
    """Compiles a pattern so that it matches a whole name, or all of one after a dot."""
    try:
        return re.compile(rf"(.*\.)?({pattern})")
    except re.error as error:
        raise InputError(f"the adapter's config has a damaged pattern: {error}") from None
