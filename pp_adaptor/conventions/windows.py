"""This module says which layers of a model attend through a sliding window.

Up to four settings of the config bear on that, and libraries differ in which of them they read. So
the same config can give other layers a window in another library.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from .config import Config

_SWITCH_KEY = "use_sliding_window"
_SIZE_KEY = "sliding_window"
LAYER_TYPES = "layer_types"
"""Under this key a config may list each layer as SLIDING or FULL."""
WINDOW_KEYS = (_SWITCH_KEY, _SIZE_KEY, LAYER_TYPES)
SLIDING = "sliding_attention"
FULL = "full_attention"

# The models that have `use_sliding_window` take these values where the config has none.
_DEFAULT_SIZE = 4096
_DEFAULT_MAX_WINDOW_LAYERS = 28


@dataclass(frozen=True)
class WindowRule:
    """A window rule says how one library's model chooses the layers that have a window."""

    layers: Literal["none", "all", "upper", "alternate"] = "none"
    """These layers have a window, unless the config's `layer_types` decides.

    The `upper` layers are those from `max_window_layers` on. The `alternate` ones are every second
    layer below it.
    """
    layer_types: Literal["ignored", "each", "any"] = "ignored"
    """With `each`, a layer is as listed. With `any`, one sliding layer gives them all a window."""
    switched: bool = False
    """This is set if no layer has a window without `use_sliding_window`."""


def list_windowed_layers(config: Config, rule: WindowRule, layer_count: int) -> list[int]:
    """Returns the numbers of the layers that have a window, as this rule reads the config."""
    if not _has_effective_window(config, rule):
        return []
    layers = list(range(layer_count))
    layer_types = config.get(LAYER_TYPES)
    if isinstance(layer_types, list) and rule.layer_types != "ignored":
        sliding_layers = [layer for layer, kind in zip(layers, layer_types) if kind == SLIDING]
        if sliding_layers and rule.layer_types == "any":
            return layers
        return sliding_layers
    return _select_layers_by_position(layers, config, rule)


def _select_layers_by_position(layers: list[int], config: Config, rule: WindowRule) -> list[int]:
    """Returns the layers that have a window where no list of layer types decides."""
    boundary = config.get("max_window_layers")
    if not isinstance(boundary, int):
        boundary = _DEFAULT_MAX_WINDOW_LAYERS
    if rule.layers == "upper":
        return layers[boundary:]
    if rule.layers == "alternate":
        return layers[:boundary:2]
    if rule.layers == "all":
        return layers
    return []


def _has_effective_window(config: Config, rule: WindowRule) -> bool:
    """Returns whether a window is switched on, and is shorter than the longest sequence."""
    if rule.switched and not config.get(_SWITCH_KEY):
        return False
    default_size = _DEFAULT_SIZE if rule.switched else None
    size = config.get(_SIZE_KEY, default_size)
    if not isinstance(size, int) or size <= 0:
        return False
    longest_sequence = config.get("max_position_embeddings")
    return not isinstance(longest_sequence, int) or size < longest_sequence


def make_window_settings(
    windowed_layers: list[int], config: Config, rule: WindowRule, layer_count: int
) -> Config:
    """Returns the settings that come closest to giving just these layers a window, under a rule."""
    settings: Config = {}
    if not windowed_layers:
        if rule.switched:
            settings[_SWITCH_KEY] = False
        else:
            settings[_SIZE_KEY] = None
    if windowed_layers or config.get(LAYER_TYPES):
        layer_types = []
        for layer in range(layer_count):
            layer_type = SLIDING if layer in windowed_layers else FULL
            layer_types.append(layer_type)
        settings[LAYER_TYPES] = layer_types
    return settings
