"""Carries the factor of a YaRN or LongRoPE scaling from one library to another.

Both stretch rotary position embeddings (rope) from an original context length by a factor. Some
libraries take that factor as the config's `rope_scaling` states it. Others work it out from the
lengths, as `max_position_embeddings` over the original one. A config in which the two differ
means something else to each.

A `ConfigReader` describes how one library reads a config. Its `build.rope_factor` is "from_lengths"
if the library computes the factor. A `SettingsCarrier` holds the config being converted and the
source's and target's readers. Its `restate` overrides config values and tells the user why.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from ..conventions import rope
from ..conventions.config import Config
from .settings_carrier import ConfigReader, SettingsCarrier

SCALING = "rope_scaling"
_MAX_LENGTH = "max_position_embeddings"
_ORIGINAL_LENGTH = "original_max_position_embeddings"


class _Stretch(NamedTuple):
    """A stretch is one library's interpretation of `rope_scaling`."""

    original_length: float
    factor: float


def carry_stretch(carrier: SettingsCarrier, scaling: Config) -> None:
    """Changes the config so that the target stretches as the source did, or warns."""
    if not _is_longrope(scaling) and rope.read_scaling_kind(scaling) != "yarn":
        return
    source = carrier.source
    target = carrier.target
    settings = _add_default_max_length(carrier)
    source_stretch = _read_stretch(source, settings, scaling)
    target_stretch = _read_stretch(target, settings, scaling)
    if source_stretch is None or target_stretch is None:
        return
    if _have_same_effect(source_stretch, target_stretch, scaling):
        return

    reason = (
        f"{source.title} reads the config's {SCALING} as a factor of {source_stretch.factor:g} on "
        f"{source_stretch.original_length} positions, and {target.title} as "
        f"{target_stretch.factor:g} on {target_stretch.original_length}"
    )
    if target.build.rope_factor == "from_lengths":
        values = _express_by_lengths(source_stretch, scaling)
    else:
        values = _express_by_factor(source_stretch, scaling, settings)
    if values is None:
        carrier.warn(reason)
    else:
        carrier.restate(values, reason)


def _is_longrope(scaling: Config) -> bool:
    return "long_factor" in scaling


def _add_default_max_length(carrier: SettingsCarrier) -> Config:
    """Returns the settings, with the architecture's default maximum length as a last resort."""
    if _MAX_LENGTH in carrier.source.defaults:
        return carrier.settings  # The source library's own default takes precedence.
    defaults = {}
    for setting in carrier.mapping.config:  # These are the architecture's translated settings.
        if setting.key == _MAX_LENGTH:
            defaults[_MAX_LENGTH] = setting.default
    return defaults | carrier.settings


def _read_stretch(reader: ConfigReader, settings: Config, scaling: Config) -> _Stretch | None:
    """Returns the stretch as this library reads it, or None if a required number is absent."""
    settings = reader.defaults | settings
    max_length = settings.get(_MAX_LENGTH)
    stated_length = _find_original_length(reader, settings, scaling)
    original_length = stated_length or max_length
    if not isinstance(original_length, int | float) or original_length <= 0:
        return None

    factor = scaling.get("factor")
    if stated_length and reader.build.rope_factor == "from_lengths":
        factor = None  # This library ignores the stated factor.
    if factor is None and isinstance(max_length, int | float):
        factor = max_length / original_length
    if not isinstance(factor, int | float):
        return None
    return _Stretch(original_length, factor)


def _find_original_length(reader: ConfigReader, settings: Config, scaling: Config) -> object:
    """Returns the original length that the library reads, in `rope_scaling` or at top level."""
    top_level_length = settings.get(_ORIGINAL_LENGTH)
    nested_length = scaling.get(_ORIGINAL_LENGTH)
    if reader.build.rope_factor != "from_lengths":
        return top_level_length or nested_length
    if _is_longrope(scaling):
        return top_level_length
    return nested_length


def _have_same_effect(first: _Stretch, second: _Stretch, scaling: Config) -> bool:
    if first.original_length != second.original_length:
        return False
    # LongRoPE uses the factor only to work out an attention_factor that is not given.
    is_factor_unused = _is_longrope(scaling) and scaling.get("attention_factor") is not None
    return is_factor_unused or math.isclose(first.factor, second.factor)


def _express_by_lengths(stretch: _Stretch, scaling: Config) -> Config | None:
    """Returns the lengths that give this stretch, or None if no whole number of positions does."""
    max_length = stretch.original_length * stretch.factor
    if not math.isfinite(max_length) or not math.isclose(max_length, round(max_length)):
        return None
    values: Config = {_MAX_LENGTH: round(max_length)}
    if _is_longrope(scaling):
        values[_ORIGINAL_LENGTH] = stretch.original_length
    elif scaling.get(_ORIGINAL_LENGTH) != stretch.original_length:
        values[SCALING] = scaling | {_ORIGINAL_LENGTH: stretch.original_length}
    return values


def _express_by_factor(stretch: _Stretch, scaling: Config, settings: Config) -> Config | None:
    """Returns settings that state this stretch's factor, or None if that would change more."""
    # Multi-head latent attention (kv_lora_rank) also scales its scores by the written factor, even
    # in a library that stretches by the lengths. A new factor would change those scores.
    scales_scores = "kv_lora_rank" in settings and bool(scaling.get("mscale_all_dim"))
    if scales_scores and stretch.factor != scaling.get("factor"):
        return None
    new_scaling = scaling | {"factor": stretch.factor, _ORIGINAL_LENGTH: stretch.original_length}
    values: Config = {SCALING: new_scaling}
    # This library prefers a top-level length to the nested one, so one that differs is replaced.
    if settings.get(_ORIGINAL_LENGTH, stretch.original_length) != stretch.original_length:
        values[_ORIGINAL_LENGTH] = stretch.original_length
    return values
