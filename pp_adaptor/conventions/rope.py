"""The settings of rotary position embeddings, which configs spell in two ways.

The flat spelling has `rope_theta` and `rope_scaling`, and every library reads it. The nested one
has both in `rope_parameters`, which counts wherever it is known. PaddleNLP does not know it.
"""

from collections.abc import Mapping

from ..errors import InputError
from .config import TEXT, Config

NESTED = "rope_parameters"
_AT_THE_TOP = ("rope_theta", "partial_rotary_factor")


def kind_of(scaling: Config) -> str:
    return str(scaling.get("rope_type", scaling.get("type", "default")))


def flat(config: Config, by_layer: Mapping[str, str]) -> Config:
    """`by_layer` has the flat key for the theta of each kind of layer that has its own."""
    config = dict(config)
    if isinstance(config.get(TEXT), dict):
        config[TEXT] = flat(config[TEXT], by_layer)
    rope = config.pop(NESTED, None)
    if not isinstance(rope, dict):
        return config
    if kinds := {kind: own for kind, own in rope.items() if isinstance(own, dict)}:
        config |= {key: _theta(kinds.pop(kind)) for kind, key in by_layer.items() if kind in kinds}
        rope, *others = kinds.values() or [{}]
        if any(other != rope for other in others):
            raise InputError(f"the config's {NESTED} differ by layer, which Paddle cannot express")
    scaling = {key: value for key, value in rope.items() if key not in _AT_THE_TOP}
    is_scaled = kind_of(scaling) != "default" or scaling.keys() - {"rope_type", "type"}
    config |= {key: rope[key] for key in _AT_THE_TOP if key in rope}
    return config | {"rope_scaling": scaling if is_scaled else None}


def _theta(rope: Config) -> object:
    if kind_of(rope) != "default":
        raise InputError(f"the config's {NESTED} differ by layer, which Paddle cannot express")
    return rope.get("rope_theta")


def nested(config: Config) -> Config:
    """The value of `rope_parameters` that says the same as a flat config."""
    given = {key: config[key] for key in _AT_THE_TOP if config.get(key) is not None}
    scaling = config.get("rope_scaling") or {}
    return scaling | {"rope_type": kind_of(scaling)} | given
