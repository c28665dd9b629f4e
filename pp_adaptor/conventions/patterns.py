"""Key patterns: whole dotted components, where * stands for any one. layers.1 is not layers.11."""

import re
from collections.abc import Iterable
from functools import lru_cache

_EXPERT = re.compile(r"(?:^|\.)(?:local_)?experts\.(\d{1,9})(?=\.)")


@lru_cache(maxsize=4096)
def _compiled(pattern: str, ending: str) -> re.Pattern[str]:
    parts = ("([^.]+)" if part == "*" else re.escape(part) for part in pattern.split("."))
    return re.compile(r"(?:^|(?<=\.))" + r"\.".join(parts) + ending)


def find(pattern: str, key: str) -> re.Match[str] | None:
    """The first run of the key's components that matches."""
    return _compiled(pattern, r"(?=\.|$)").search(key)


def find_suffix(pattern: str, key: str) -> re.Match[str] | None:
    return _compiled(pattern, "$").search(key)


def substitute(found: re.Match[str], replacement: str) -> str:
    """The key with the match replaced. Each * takes what the next * of the pattern matched."""
    matched = iter(found.groups())
    parts = [next(matched, "*") if part == "*" else part for part in replacement.split(".")]
    key = found.string[: found.start()] + ".".join(parts) + found.string[found.end() :]
    return ".".join(filter(None, key.split(".")))


def matches_any(patterns: str | None, key: str) -> bool:
    """For flags that take patterns separated by commas."""
    return any(find(pattern.strip(), key) for pattern in (patterns or "").split(",") if pattern)


@lru_cache(maxsize=1 << 16)
def generalised(key: str) -> str:
    """The key with * for each number."""
    return ".".join("*" if is_number(part) else part for part in key.split("."))


def is_number(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) < 10


def natural(key: str) -> list[tuple[int, str]]:
    """Sorts numbers as numbers, never as text."""
    return [(int(part), "") if is_number(part) else (-1, part) for part in key.split(".")]


def expert_of(key: str) -> tuple[str, int] | None:
    """The key of the list of experts that a key lies in, and its number there."""
    found = _EXPERT.search(key) if "experts." in key else None
    return (key[: found.start(1)], int(found[1])) if found else None


def with_expert(key: str, number: int) -> str:
    found = _EXPERT.search(key)
    return key[: found.start(1)] + str(number) + key[found.end(1) :] if found else key


def is_among(patterns: Iterable[str], key: str) -> bool:
    return any(find(pattern, key) for pattern in patterns)


def renamed(key: str, pairs: Iterable[tuple[str, str]]) -> str:
    """Replaces each pattern in turn."""
    for old, new in pairs:
        if found := find(old, key):
            key = substitute(found, new)
    return key
