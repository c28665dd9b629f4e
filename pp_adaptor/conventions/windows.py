"""Which layers attend through a sliding window. Libraries differ in how they read that."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from .config import Config

SWITCH = "use_sliding_window"
SIZE = "sliding_window"
LAYER_TYPES = "layer_types"
WINDOW_KEYS = (SWITCH, SIZE, LAYER_TYPES)
SLIDING = "sliding_attention"
FULL = "full_attention"
_USUAL_SIZE = 4096
_USUAL_MAX_WINDOW_LAYERS = 28


@dataclass(frozen=True)
class WindowRule:
    """How one library's model chooses the layers that have a window."""

    layers: Literal["none", "all", "upper", "alternate"] = "none"
    """The layers that have one, unless layer_types decides."""
    layer_types: Literal["ignored", "each", "any"] = "ignored"
    """With `any`, one sliding layer in the list gives every layer a window."""
    switched: bool = False
    """No layer has one without use_sliding_window."""


def window_size(config: Config, rule: WindowRule) -> int | None:
    """A window that spans the longest sequence hides nothing, so it counts as none."""
    if rule.switched and not config.get(SWITCH):
        return None
    size = config.get(SIZE, _USUAL_SIZE if rule.switched else None)
    if not isinstance(size, int) or size <= 0:
        return None
    longest = config.get("max_position_embeddings")
    if isinstance(longest, int) and size >= longest:
        return None
    return size


def windowed_layers(config: Config, rule: WindowRule, count: int) -> list[int]:
    """Returns the numbers of the layers that have a window, of `count` layers."""
    if window_size(config, rule) is None:
        return []
    layers = list(range(count))
    layer_types = config.get(LAYER_TYPES)
    if isinstance(layer_types, list) and rule.layer_types != "ignored":
        listed = [layer for layer, kind in zip(layers, layer_types) if kind == SLIDING]
        if listed and rule.layer_types == "any":
            return layers
        return listed
    boundary = config.get("max_window_layers")
    if not isinstance(boundary, int):
        boundary = _USUAL_MAX_WINDOW_LAYERS
    if rule.layers == "upper":
        return layers[boundary:]
    if rule.layers == "alternate":
        return layers[:boundary:2]
    if rule.layers == "all":
        return layers
    return []


def settings_for_windows(layers: list[int], config: Config, rule: WindowRule, count: int) -> Config:
    """Returns the values that come closest to giving just these layers a window, under `rule`."""
    settings: Config = {}
    if not layers:
        settings = {SWITCH: False} if rule.switched else {SIZE: None}
    if layers or config.get(LAYER_TYPES):
        settings[LAYER_TYPES] = [SLIDING if layer in layers else FULL for layer in range(count)]
    return settings
