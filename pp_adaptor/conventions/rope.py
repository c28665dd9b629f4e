"""This module converts the settings of rotary position embeddings (rope) between their two forms.

A *flat* config has `rope_theta` and `rope_scaling`, and every library reads those. A *nested* one
has both within `rope_parameters`, which wins in any library that knows it. PaddleNLP does not.
`rope_parameters` may also hold one such dict for each type of layer, such as `sliding_attention`.
"""

from collections.abc import Mapping

from ..errors import InputError
from .config import TEXT_CONFIG_KEY, Config

NESTED_ROPE_KEY = "rope_parameters"
# In a flat config these stand at the top. All other rope settings go into `rope_scaling`.
_TOP_LEVEL_KEYS = ("rope_theta", "partial_rotary_factor")
_KIND_KEYS = {"rope_type", "type"}
_DIFFERS_BY_LAYER = f"the config's {NESTED_ROPE_KEY} differ by layer, which Paddle cannot express"


def read_scaling_kind(scaling: Config) -> str:
    """Returns the kind of a scaling, such as `yarn`. The kind `default` scales nothing."""
    if "rope_type" in scaling:
        return str(scaling["rope_type"])
    return str(scaling.get("type", "default"))


def flatten_rope_settings(config: Config, theta_keys: Mapping[str, str]) -> Config:
    """Returns the config with its rope settings in the flat form, in its text config too.

    `theta_keys` has the flat key for the theta of each type of layer that may have its own.
    """
    config = dict(config)
    if isinstance(config.get(TEXT_CONFIG_KEY), dict):
        config[TEXT_CONFIG_KEY] = flatten_rope_settings(config[TEXT_CONFIG_KEY], theta_keys)
    rope = config.pop(NESTED_ROPE_KEY, None)
    if not isinstance(rope, dict):
        return config

    rope_by_layer_type = {key: value for key, value in rope.items() if isinstance(value, dict)}
    if rope_by_layer_type and rope_by_layer_type.keys() == theta_keys.keys():
        # Each rope has a flat key for its theta, and the flat form has no place for the rest.
        thetas = {key: rope[label].get("rope_theta") for label, key in theta_keys.items()}
        return config | thetas | {NESTED_ROPE_KEY: rope}
    if rope_by_layer_type:
        for layer_type, theta_key in theta_keys.items():
            if layer_type in rope_by_layer_type:
                config[theta_key] = _read_unscaled_theta(rope_by_layer_type.pop(layer_type))
        rope = _find_common_rope(list(rope_by_layer_type.values()))

    for key in _TOP_LEVEL_KEYS:
        if key in rope:
            config[key] = rope[key]
    config["rope_scaling"] = _extract_scaling(rope)
    return config


def _read_unscaled_theta(rope: Config) -> object:
    """Returns the theta of one type of layer. A flat config has no place for its scaling."""
    if read_scaling_kind(rope) != "default":
        raise InputError(_DIFFERS_BY_LAYER)
    return rope.get("rope_theta")


def _find_common_rope(ropes: list[Config]) -> Config:
    """Returns the settings that all these types of layer have, and refuses them if they differ."""
    if not ropes:
        return {}
    first_rope, *other_ropes = ropes
    if any(rope != first_rope for rope in other_ropes):
        raise InputError(_DIFFERS_BY_LAYER)
    return first_rope


def _extract_scaling(rope: Config) -> Config | None:
    """Returns the value of `rope_scaling` for nested settings, or None if they scale nothing."""
    scaling = {key: value for key, value in rope.items() if key not in _TOP_LEVEL_KEYS}
    has_only_a_kind = scaling.keys() <= _KIND_KEYS
    if has_only_a_kind and read_scaling_kind(scaling) == "default":
        return None
    return scaling


def nest_rope_settings(config: Config) -> Config:
    """Returns the value of `rope_parameters` that says the same as a flat config."""
    scaling = config.get("rope_scaling") or {}
    rope = scaling | {"rope_type": read_scaling_kind(scaling)}
    for key in _TOP_LEVEL_KEYS:
        if config.get(key) is not None:
            rope[key] = config[key]
    return rope
