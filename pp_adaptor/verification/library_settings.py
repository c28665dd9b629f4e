"""States a second time what each library computes from a config, for verify."""

from __future__ import annotations

from typing import Any

from ..conventions.windows import WindowRule
from ..families.catalog import ROOT
from ..families.schema import Build, HuggingFace
from .sides import Side

Settings = dict[str, Any]
WINDOWS = "sliding_window by layer_types"
_WINDOW_KEYS = ("use_sliding_window", "sliding_window", "max_window_layers", "layer_types")
_LONGEST = "max_position_embeddings"
_ORIGINAL = "original_max_position_embeddings"
_SHOWN_BY_TENSORS = (
    "attention_bias",
    "mlp_bias",
    "qkv_bias",
    "decoder_sparse_step",
    "mlp_only_layers",
)
_SAME_FUNCTION = {"swish": "silu", "gelu_pytorch_tanh": "gelu_new", "gelu_fast": "gelu_new"}


def is_library_certain(side: Side) -> bool:
    """Whether the side is surely of the library by whose rules its config is read."""
    family = side.family
    library = side.checkpoint.job.library
    if side.is_pytorch or family is None:
        return False
    if side.checkpoint.job.is_library_settled:
        return library.value in family.file.libraries
    root = family.file.root
    if root != ROOT and any(
        key.startswith(f"{root}.") for key in side.checkpoint.model.full_keys()
    ):
        return True
    return family.library.config_mark in (side.checkpoint.model.config or {})


def read_settings(side: Side, spec: HuggingFace, by_library: bool) -> Settings:
    """Returns the settings under Paddle's keys, as the side's library takes them or as written."""
    config = side.checkpoint.model.config or {}
    is_paddles = by_library and not side.is_pytorch
    build = side.family.build if side.family and is_paddles else Build()
    config = merge_nested_configs(config)
    if build.ignores_nested_rope:
        config.pop("rope_parameters", None)
    defaults = build.defaults if is_paddles else spec.defaults
    if not is_paddles and not config.get("rope_scaling"):
        config.pop("rope_scaling", None)
    config = {key: value for key, value in defaults.items() if value is not None} | config

    fixed: Settings = {}
    if is_paddles:
        fixed = _fixed_in_paddle(side, spec, build, config)
        config = _without_unread_scaling(config, build, fixed)
    elif by_library:
        fixed = spec.ignores
        config.pop("rope_scaling_type", None)
    settings = flatten_rope(config)
    if "partial_rotary_factor" in build.defaults:  # It is not read from rope_parameters.
        settings["partial_rotary_factor"] = config["partial_rotary_factor"]
    settings = _under_paddles_keys(settings, side, spec)
    settings |= {key: value for key, value in fixed.items() if key != "rope_scaling"}
    if build.shares_rope:
        settings |= dict.fromkeys(spec.rope_by_layer.values(), settings.get("rope_theta"))
    if rule := build.windows or spec.windows:
        settings = _with_windows_by_layer(settings, rule)
    settings = _with_stretch(settings, from_lengths=build.rope_factor == "from_lengths")
    return {
        key: _SAME_FUNCTION.get(value, value) if isinstance(value, str) else value
        for key, value in settings.items()
        if value is not None
    }


def merge_nested_configs(config: Settings) -> Settings:
    """Lifts the language model's settings to the top, and puts `vision` before the tower's."""
    merged = dict(config)
    text = merged.pop("text_config", None)
    if isinstance(text, dict):
        merged |= text
    vision = merged.pop("vision_config", None)
    if isinstance(vision, dict):
        merged |= {f"vision {key}": value for key, value in vision.items()}
    return merged


def flatten_rope(config: Settings) -> Settings:
    """The libraries spell these settings in three ways. Of two, the nested one counts."""
    flat = {key: value for key, value in config.items() if not key.startswith("rope_scaling")}
    nested = flat.pop("rope_parameters", None) or config.get("rope_scaling")
    rope = dict(nested) if isinstance(nested, dict) else {}
    if isinstance(rope.get("sliding_attention"), dict):
        flat["rope_local_base_freq"] = rope["sliding_attention"].get("rope_theta")
    if isinstance(rope.get("full_attention"), dict):
        rope = dict(rope["full_attention"])
    if config.get("rope_scaling_type"):
        rope.pop("rope_type", None)
        rope |= {"type": config["rope_scaling_type"], "factor": config.get("rope_scaling_factor")}
    flat |= {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    older_kind = rope.pop("type", None)
    kind = rope.pop("rope_type", None) or older_kind or "default"
    if kind == "default" or (kind == "linear" and rope.get("factor") == 1):
        kind = "none"
        rope.pop("factor", None)
    return flat | {f"rope's {key}": value for key, value in rope.items()} | {"rope scaling": kind}


def _fixed_in_paddle(side: Side, spec: HuggingFace, build: Build, config: Settings) -> Settings:
    fixed = spec.their_fixed | build.computes_with | build.ignores
    if side.checkpoint.job.ep.value == 1:
        fixed |= build.ignores_without_ep
    for flag, values in build.ignores_with.items():
        if config.get(flag):
            fixed |= values
    return {key: value for key, value in fixed.items() if key not in _SHOWN_BY_TENSORS}


def _without_unread_scaling(config: Settings, build: Build, fixed: Settings) -> Settings:
    scaling = config.get("rope_scaling")
    reads_flat = "rope_scaling" not in fixed and build.scaling_key != "rope_parameters"
    if build.rope_scalings and isinstance(scaling, dict):
        reads_flat &= scaling.get(build.rope_kind_key or "rope_type") in build.rope_scalings
    reads_kind = "rope_scaling" not in fixed and build.scaling_key == "rope_scaling_type"
    read = dict(config)
    if not reads_flat:
        read.pop("rope_scaling", None)
    if not reads_kind or read.get("rope_scaling"):
        read.pop("rope_scaling_type", None)
    return read


def _under_paddles_keys(settings: Settings, side: Side, spec: HuggingFace) -> Settings:
    paddle_defaults = side.family.build.defaults if side.family else {}
    values = dict(settings)
    for key in reversed(spec.config):
        if side.is_pytorch:
            choices = (settings.get(key.theirs or key.key), key.their_default, key.default)
        else:
            choices = (settings.get(key.key), paddle_defaults.get(key.key), key.default)
        values[key.key] = next((value for value in choices if value is not None), None)
        if key.width_of or key.rows_of or key.blocks_with:  # The tensors show it.
            del values[key.key]
    return values


def _with_windows_by_layer(settings: Settings, rule: WindowRule) -> Settings:
    """Replaces the keys that choose the windows by the size of each layer's, or 0."""
    others = {key: value for key, value in settings.items() if key not in _WINDOW_KEYS}
    count = settings.get("num_hidden_layers")
    if not isinstance(count, int) or count > 10_000:
        return others
    size = settings.get("sliding_window", 4096 if rule.switched else 0)
    longest = settings.get(_LONGEST)
    is_off = rule.switched and not settings.get("use_sliding_window")
    if is_off or not isinstance(size, int) or (isinstance(longest, int) and size >= longest):
        size = 0
    sizes = [size if _is_sliding(layer, settings, rule) else 0 for layer in range(count)]
    return others | {WINDOWS: sizes}


def _is_sliding(layer: int, settings: Settings, rule: WindowRule) -> bool:
    kinds = settings.get("layer_types")
    if isinstance(kinds, list) and rule.layer_types == "any":
        return "sliding_attention" in kinds
    if isinstance(kinds, list) and rule.layer_types == "each":
        return kinds[layer : layer + 1] == ["sliding_attention"]
    boundary = settings.get("max_window_layers")
    is_lower = layer < (boundary if isinstance(boundary, int) else 28)
    if rule.layers == "upper":
        return not is_lower
    if rule.layers == "alternate":
        return is_lower and layer % 2 == 0
    return rule.layers == "all"


def _with_stretch(settings: Settings, from_lengths: bool) -> Settings:
    """Gives YaRN and LongRoPE the factor and the original length that they really work with."""
    is_longrope = "rope's long_factor" in settings
    if settings["rope scaling"] != "yarn" and not is_longrope:
        return settings
    stretched = dict(settings)
    longest = stretched.pop(_LONGEST, None)
    outer = stretched.pop(_ORIGINAL, None)
    inner = stretched.get(f"rope's {_ORIGINAL}")
    original = outer or inner
    if from_lengths:
        original = outer if is_longrope else inner
    factor = stretched.get("rope's factor")
    is_derived = from_lengths or factor is None
    if is_derived and isinstance(longest, int) and isinstance(original, int) and original > 0:
        factor = longest / original
    if is_longrope and stretched.get("rope's attention_factor") is not None:
        factor = None
    if isinstance(factor, float):
        factor = round(factor, 6)
    return stretched | {"rope's factor": factor, f"rope's {_ORIGINAL}": original or longest}
