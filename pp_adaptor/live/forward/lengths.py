"""Chooses an input length for two models at which their configs' settings affect the output.

A *window* limits how far back a token attends, so only a longer input tests it. Where that input
would cost too much, the window is *narrowed* in both configs: equal windows stay equal, unequal
ones stay unequal, and each library still decides which layers have one. A rope's *original length*
is the one that the model had before its positions were stretched.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...conventions.config import Config, flatten_text_config, replace_text_setting
from ...conventions.windows import LAYER_TYPES, SLIDING

_WINDOW_KEYS = ("sliding_window", "attention_chunk_size", "index_topk")
_MAX_LENGTH_KEYS = ("max_position_embeddings", "n_positions")
_ORIGINAL_LENGTH_KEY = "original_max_position_embeddings"
_ROPE_KEYS = ("rope_scaling", "rope_parameters")

_USUAL_TOKEN_COUNT = 256
_TOKENS_PAST_A_LIMIT = 64
_NARROWED_WINDOW = 64
# The token count may exceed the usual one only while it stays within all three limits below.
_MOST_TOKENS = 1024 + _TOKENS_PAST_A_LIMIT
"""The attention scores grow with the square of this."""
_MOST_LOGITS = 1 << 26
_MOST_TOKENS_TIMES_WEIGHTS = 3 * 10**11


@dataclass(frozen=True)
class TokenPlan:
    """This says which token ids both models get, and which windows are narrowed for them."""

    token_count: int
    vocabulary_size: int
    narrowed_windows: dict[int, int] = field(default_factory=dict)
    """This maps a window size in the configs to the smaller size that is run instead."""

    def narrow_windows(self, config: Config) -> Config:
        for key in _WINDOW_KEYS:
            size = _read_size(flatten_text_config(config), key)
            if size in self.narrowed_windows:
                config = replace_text_setting(config, key, self.narrowed_windows[size])
        return config


def plan_tokens(configs: Sequence[Config], weight_count: int, can_narrow: bool) -> TokenPlan | None:
    """Returns the plan for the models of these configs, or None if none gives a vocabulary.

    `weight_count` is the number of elements in a model's weights. `can_narrow` allows narrowing the
    windows, which works only if each model is built from its config.
    """
    configs = [flatten_text_config(config) for config in configs]
    vocabulary_sizes = _collect_sizes(configs, ["vocab_size"])
    if not vocabulary_sizes:
        return None
    vocabulary_size = min(vocabulary_sizes)
    affordable_count = min(
        _MOST_TOKENS,
        _MOST_LOGITS // max(vocabulary_sizes),
        _MOST_TOKENS_TIMES_WEIGHTS // max(weight_count, 1),
    )
    affordable_count = max(affordable_count, _USUAL_TOKEN_COUNT)

    longest_input = _find_longest_input(configs)
    token_count = min(_USUAL_TOKEN_COUNT, longest_input or _USUAL_TOKEN_COUNT)
    windows = _list_windows(configs, _WINDOW_KEYS)
    for limit in windows | _list_original_lengths(configs):
        needed_count = limit + _TOKENS_PAST_A_LIMIT
        needed_count = min(needed_count, longest_input or needed_count)
        if needed_count <= affordable_count:
            token_count = max(token_count, needed_count)

    narrowed_windows = _choose_narrow_windows(configs, token_count) if can_narrow else {}
    return TokenPlan(token_count, vocabulary_size, narrowed_windows)


def _choose_narrow_windows(configs: Sequence[Config], token_count: int) -> dict[int, int]:
    """Maps each window that is too wide for this many tokens to a distinct smaller size."""
    # A config that leaves a key out has its library's default, which could not be narrowed alike.
    unstated_keys = [key for key in _WINDOW_KEYS if any(key not in config for config in configs)]
    windows = _list_windows(configs, _WINDOW_KEYS)
    stated_windows = windows - _list_windows(configs, unstated_keys)
    wide_windows = sorted(size for size in stated_windows if size >= token_count)
    free_sizes = (size for size in itertools.count(_NARROWED_WINDOW, 8) if size not in windows)
    return dict(zip(wide_windows, free_sizes))


def list_unshown_settings(configs: Sequence[Config], token_count: int) -> list[str]:
    """Describes the settings that this many tokens leave untested in the configs that were run."""
    configs = [flatten_text_config(config) for config in configs]
    unshown = []
    windowed_configs = [config for config in configs if config.get("use_sliding_window", True)]
    for key in _WINDOW_KEYS:
        for size in sorted(_list_windows(windowed_configs, [key])):
            if size >= token_count:
                unshown.append(f"the {key} of {size:,}")
    if any(map(_has_default_window, windowed_configs)):
        unshown.append("a sliding_window that a config leaves to its library")
    for length in sorted(_list_original_lengths(configs)):
        if length >= token_count:
            unshown.append(f"positions past the rope's original length of {length:,}")
        elif any("short_factor" in rope for rope in _list_ropes(configs)):
            unshown.append(f"the rope's short_factor, which is for up to {length:,} tokens")
    for rope in _list_ropes(configs):
        if "dynamic" in (rope.get("rope_type"), rope.get("type")):
            unshown.append("the dynamic rope, which starts past max_position_embeddings")
    return list(dict.fromkeys(unshown))


def _has_default_window(config: Config) -> bool:
    layer_types = config.get(LAYER_TYPES)
    has_sliding_layers = isinstance(layer_types, list) and SLIDING in layer_types
    has_window = has_sliding_layers or bool(config.get("use_sliding_window"))
    return has_window and "sliding_window" not in config


def _find_longest_input(configs: Sequence[Config]) -> int | None:
    return min(_collect_sizes(configs, _MAX_LENGTH_KEYS), default=None)


def _list_windows(configs: Sequence[Config], keys: Sequence[str]) -> set[int]:
    return _keep_reachable(_collect_sizes(configs, keys), configs)


def _list_original_lengths(configs: Sequence[Config]) -> set[int]:
    lengths = _collect_sizes([*configs, *_list_ropes(configs)], [_ORIGINAL_LENGTH_KEY])
    return _keep_reachable(lengths, configs)


def _keep_reachable(limits: set[int], configs: Sequence[Config]) -> set[int]:
    """Drops the limits that the longest allowed input cannot exceed, as they have no effect."""
    longest_input = _find_longest_input(configs)
    return {limit for limit in limits if longest_input is None or limit < longest_input}


def _list_ropes(configs: Sequence[Config]) -> Iterator[Config]:
    """Yields the settings of each rope. A config may have one for each type of layer."""
    for config, key in itertools.product(configs, _ROPE_KEYS):
        rope = config.get(key)
        if isinstance(rope, dict):
            yield rope
            yield from (inner for inner in rope.values() if isinstance(inner, dict))


def _collect_sizes(configs: Sequence[Config], keys: Sequence[str]) -> set[int]:
    sizes = (_read_size(config, key) for config, key in itertools.product(configs, keys))
    return {size for size in sizes if size}


def _read_size(config: Config, key: str) -> int | None:
    """Returns a setting if it is a positive whole number. Its library judges any other value."""
    value: Any = config.get(key)
    return value if type(value) is int and value > 0 else None
