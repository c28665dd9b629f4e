"""Lists keys briefly in messages, since a model repeats the same few keys in every block."""

from __future__ import annotations

from collections.abc import Iterable

from ..conventions import patterns
from ..errors import list_some


def list_key_patterns(keys: Iterable[str], most: int = 4) -> str:
    """Lists keys with * for each number, so that `layers.*.mlp.weight` stands for all blocks."""
    # A dict drops the repeats and, unlike a set, keeps the order.
    distinct_patterns = dict.fromkeys(map(patterns.mask_numbers, keys))
    return list_some(distinct_patterns, most)
