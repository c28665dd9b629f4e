"""This module matches patterns against the keys of a state dict, and rewrites keys by them.

A key is made of *components* with dots between them. A pattern is a run of whole components, in
which * stands for any one. So `layers.1` matches `model.layers.1.norm`, but never `layers.11`.

These functions run once for each key of models with tens of thousands, which is why some cache.
"""

import re
import sys
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

# These expressions match, without using up any text, at the edges of a key's components.
_COMPONENT_START = r"(?:^|(?<=\.))"
_COMPONENT_END = r"(?=\.|$)"
_KEY_END = "$"
_ANY_COMPONENT = "([^.]+)"

# An expression that starts with a plain dot is searched several times as fast as one that starts
# at an edge. So these two are for a key that has been given a dot in front.
_DOTTED_EXPERT = re.compile(r"\.(?:local_)?experts\.(?P<number>\d{1,9})\.")
_DOTTED_NUMBER = re.compile(r"\.[0-9]{1,9}(?![^.])")
# No real index is longer, and Python refuses to convert very long runs of digits.
_MOST_DIGITS = 9


class ExpertKey(NamedTuple):
    """This says which expert a key belongs to."""

    list_prefix: str
    """This is all of the key before the number, such as `layers.2.mlp.experts.`."""
    number: int


def _translate_pattern(pattern: str) -> str:
    """Returns a regular expression for the pattern, with a group for each of its stars."""
    expressions = []
    for component in pattern.split("."):
        if component == "*":
            expressions.append(_ANY_COMPONENT)
        else:
            expressions.append(re.escape(component))
    return r"\.".join(expressions)


@lru_cache(maxsize=4096)
def _compile_pattern(pattern: str, ending: str) -> re.Pattern[str]:
    return re.compile(_COMPONENT_START + _translate_pattern(pattern) + ending)


@lru_cache(maxsize=256)
def _compile_any_pattern(patterns: tuple[str, ...]) -> re.Pattern[str]:
    """Returns an expression that finds any of the patterns in a key with a dot at each end."""
    alternatives = "|".join(map(_translate_pattern, patterns))
    return re.compile(rf"\.(?:{alternatives})\.")


def find_in_key(pattern: str, key: str) -> re.Match[str] | None:
    """Returns the first run of the key's components that matches the pattern."""
    if pattern not in key and "*" not in pattern:  # This is far quicker than the search.
        return None
    return _compile_pattern(pattern, _COMPONENT_END).search(key)


def find_suffix(pattern: str, key: str) -> re.Match[str] | None:
    """Returns the match of the pattern with the key's last components, if they match."""
    return _compile_pattern(pattern, _KEY_END).search(key)


def has_any_pattern(patterns: Iterable[str], key: str) -> bool:
    """Returns whether any of the patterns occurs in the key."""
    all_patterns = tuple(patterns)
    if not all_patterns:
        return False
    return _compile_any_pattern(all_patterns).search(f".{key}.") is not None


def has_any_flag_pattern(flag_value: str | None, key: str) -> bool:
    """Returns whether the key has any of the patterns that a flag lists, with commas between."""
    if not flag_value:
        return False
    return any(find_in_key(pattern.strip(), key) for pattern in flag_value.split(",") if pattern)


def replace_match(match: re.Match[str], replacement: str) -> str:
    """Returns the matched key with the replacement in place of the match.

    Each * of the replacement takes the component that the next * of the pattern has matched.
    """
    starred_components = iter(match.groups())
    new_components = []
    for component in replacement.split("."):
        if component == "*":
            new_components.append(next(starred_components, "*"))
        else:
            new_components.append(component)
    old_key = match.string
    new_key = old_key[: match.start()] + ".".join(new_components) + old_key[match.end() :]
    # An empty replacement leaves a dot too many.
    return ".".join([component for component in new_key.split(".") if component])


def replace_patterns(key: str, replacements: Iterable[tuple[str, str]]) -> str:
    """Returns the key after each (pattern, replacement) pair has been applied to it once."""
    for pattern, replacement in replacements:
        match = find_in_key(pattern, key)
        if match:
            key = replace_match(match, replacement)
    return key


def is_number(text: str) -> bool:
    """Returns whether a component is an index, such as a layer's or an expert's."""
    return text.isascii() and text.isdigit() and len(text) <= _MOST_DIGITS


@lru_cache(maxsize=2**16)
def mask_numbers(key: str) -> str:
    """Returns the key with * in place of each number."""
    masked_key = _DOTTED_NUMBER.sub(".*", f".{key}").removeprefix(".")
    return sys.intern(masked_key)  # Thousands of the cached keys then share one result.


def make_natural_sort_key(key: str) -> list[tuple[int, str]]:
    """Returns a value that sorts keys with `layers.2` before `layers.10`, and words before both."""
    sort_key = []
    for component in key.split("."):
        if is_number(component):
            sort_key.append((int(component), ""))
        else:
            sort_key.append((-1, component))
    return sort_key


def parse_expert_key(key: str) -> ExpertKey | None:
    """Returns the expert that a key belongs to, or None if it belongs to no single expert."""
    if "experts." not in key:  # This rules out a key faster than the expression does.
        return None
    match = _DOTTED_EXPERT.search(f".{key}")
    if match is None:
        return None
    list_prefix = match.string[1 : match.start("number")]
    return ExpertKey(list_prefix, int(match["number"]))


def replace_expert_number(key: str, number: int) -> str:
    """Returns an expert's key with another number. Any other key stays as it is."""
    dotted_key = f".{key}"
    match = _DOTTED_EXPERT.search(dotted_key)
    if match is None:
        return key
    start, end = match.span("number")
    return f"{dotted_key[1:start]}{number}{dotted_key[end:]}"


def collect_components(keys: Iterable[str]) -> set[str]:
    """Returns every component of the keys, such as `qkv_proj`. A number counts as `*`."""
    components: set[str] = set()
    for masked_key in set(map(mask_numbers, keys)):  # Most keys differ only in their numbers.
        components.update(masked_key.split("."))
    return components
