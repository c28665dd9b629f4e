"""Works out the settings that a library really computes with, given a model's config.

Two libraries may read one config differently. They have other keys and defaults, and some ignore a
key or always use one value. A family, the description of an architecture, lists all this: in a
`Build` for each Paddle library, and in its `HuggingFace` part, here called `spec`, for
transformers. The converter reads those lists too, but with other code, so that verify can catch the
converter's mistakes. A `Side` is the source or the target of the comparison.

Rope is the rotary position embedding, and a rope scaling stretches it to longer sequences. Keys
with a space in them, such as "rope scaling", are made up here, and are worded for messages.
"""

from __future__ import annotations

from typing import Any

from ..conventions.windows import WindowRule
from ..families.schema import PLAIN_ROOT, Build, HuggingFace
from .sides import Side

Settings = dict[str, Any]
_WINDOW_SIZES = "sliding_window by layer_types"
_WINDOW_KEYS = ("use_sliding_window", "sliding_window", "max_window_layers", "layer_types")
_MAX_LENGTH = "max_position_embeddings"
_ORIGINAL_LENGTH = "original_max_position_embeddings"
# These settings only decide which tensors exist, and the checkpoint itself shows that. So they are
# left out of the values that a Paddle library hard-codes.
_INFERRED_FROM_TENSORS = (
    "attention_bias",
    "mlp_bias",
    "qkv_bias",
    "decoder_sparse_step",
    "mlp_only_layers",
)
_ACTIVATION_SYNONYMS = {"swish": "silu", "gelu_pytorch_tanh": "gelu_new", "gelu_fast": "gelu_new"}
# These are the defaults of the models whose windows are switched on by use_sliding_window.
_DEFAULT_WINDOW_SIZE = 4096
_DEFAULT_MAX_WINDOW_LAYERS = 28
_MAX_LAYERS = 10_000
"""This caps the per-layer list of window sizes, since a config may give any layer count."""
_FACTOR_DECIMALS = 6


def is_library_certain(side: Side) -> bool:
    """Tells whether the side is known to come from the Paddle library that `side.family` is for."""
    family = side.family
    if side.is_pytorch or family is None:
        return False
    job = side.checkpoint.job
    model = side.checkpoint.model
    # The library is settled if it is more than a guess, or if the job runs a Trainer. In that case
    # even the default library for the Trainer's layout is taken as certain.
    # `job.library` also records how it is known, and `.value` is the name itself.
    if job.is_library_settled:
        return job.library.value in family.file.libraries
    # The job's library is only a guess. It is confirmed by a distinctive root (the first component
    # of the tensors' keys), or by `config_mark`, a key that the library writes into every config.
    root = family.file.root
    if root != PLAIN_ROOT and any(key.startswith(f"{root}.") for key in model.full_keys()):
        return True
    return family.library.config_mark in (model.config or {})


def read_settings(side: Side, spec: HuggingFace, by_library: bool) -> Settings:
    """Returns a side's settings, under Paddle's keys and in one spelling.

    If `by_library` is set, they are read as the side's library reads them, overrides included.
    Otherwise they are the config's literal values, with transformers' defaults for missing keys.
    """
    config = merge_nested_configs(side.checkpoint.model.config or {})
    build = Build()  # A blank build has nothing that is particular to one library.
    fixed_settings: Settings = {}
    if by_library and not side.is_pytorch:  # The config is read as a Paddle library reads it.
        if side.family:
            build = side.family.build
        if build.ignores_nested_rope:
            config.pop("rope_parameters", None)
        config = _drop_unset(build.defaults) | config
        fixed_settings = _collect_fixed_in_paddle(side, spec, build, config)
        config = _drop_unread_scaling(config, build, fixed_settings)
    elif by_library:  # It is read as transformers reads it.
        config = _add_transformers_defaults(config, spec)
        fixed_settings = spec.hard_coded  # transformers uses these, whatever the config says.
        config.pop("rope_scaling_type", None)  # Only Paddle's libraries have this key.
    else:  # It is read literally.
        config = _add_transformers_defaults(config, spec)

    settings = flatten_rope(config)
    # `flatten_rope` lets a nested value of this key override the one at the top of the config. That
    # is undone for a library with its own default for the key, since it reads only the top one.
    if "partial_rotary_factor" in build.defaults:
        settings["partial_rotary_factor"] = config["partial_rotary_factor"]
    settings = _add_paddles_keys(settings, side, spec)
    return _resolve_settings(settings, fixed_settings, build, spec)


def _add_transformers_defaults(config: Settings, spec: HuggingFace) -> Settings:
    config = dict(config)
    if not config.get("rope_scaling"):  # An empty one must not hide the default.
        config.pop("rope_scaling", None)
    return _drop_unset(spec.defaults) | config


def _resolve_settings(
    settings: Settings, fixed_settings: Settings, build: Build, spec: HuggingFace
) -> Settings:
    """Returns the settings with the library's fixed values, and with what it derives from them."""
    settings = dict(settings)
    for key, value in fixed_settings.items():
        if key != "rope_scaling":  # `flatten_rope` has replaced this key by others.
            settings[key] = value
    if build.shares_rope:  # The library gives its sliding layers the other layers' rope.
        # `rope_by_layer` maps a type of layer to the config key that holds its rope theta.
        for theta_key in spec.rope_by_layer.values():
            settings[theta_key] = settings.get("rope_theta")
    window_rule = build.windows or spec.windows
    if window_rule:
        settings = _resolve_windows(settings, window_rule)
    settings = _resolve_rope_factor(settings, from_lengths=build.rope_factor == "from_lengths")
    for key, value in settings.items():
        if isinstance(value, str):
            settings[key] = _ACTIVATION_SYNONYMS.get(value, value)
    return _drop_unset(settings)


def _drop_unset(settings: Settings) -> Settings:
    return {key: value for key, value in settings.items() if value is not None}


def merge_nested_configs(config: Settings) -> Settings:
    """Lifts the language model's settings to the top, and the vision tower's as "vision KEY"."""
    merged = dict(config)
    text_config = merged.pop("text_config", None)
    if isinstance(text_config, dict):
        merged.update(text_config)
    vision_config = merged.pop("vision_config", None)
    if isinstance(vision_config, dict):
        for key, value in vision_config.items():
            merged[f"vision {key}"] = value
    return merged


def flatten_rope(config: Settings) -> Settings:
    """Returns the config with its rope settings in one flat spelling.

    Libraries keep them in `rope_parameters`, in `rope_scaling`, or in `rope_scaling_type` and
    `rope_scaling_factor`. The result has the kind of scaling under "rope scaling", and each of its
    parameters under "rope's KEY". A nested value overrides one at the top of the config.
    """
    settings = {key: value for key, value in config.items() if not key.startswith("rope_scaling")}
    nested_rope = settings.pop("rope_parameters", None) or config.get("rope_scaling")
    rope = dict(nested_rope) if isinstance(nested_rope, dict) else {}
    # A model may have one rope for its layers with a sliding window, and one for the others.
    if isinstance(rope.get("sliding_attention"), dict):
        settings["rope_local_base_freq"] = rope["sliding_attention"].get("rope_theta")
    if isinstance(rope.get("full_attention"), dict):
        rope = dict(rope["full_attention"])
    if config.get("rope_scaling_type"):
        rope.pop("rope_type", None)
        rope["type"] = config["rope_scaling_type"]
        rope["factor"] = config.get("rope_scaling_factor")
    return settings | _flatten_rope_parameters(rope)


def _flatten_rope_parameters(rope: Settings) -> Settings:
    parameters = dict(rope)
    older_kind = parameters.pop("type", None)
    kind = parameters.pop("rope_type", None) or older_kind or "default"
    is_scaled_by_one = kind == "linear" and parameters.get("factor") == 1
    if kind == "default" or is_scaled_by_one:
        kind = "none"
        parameters.pop("factor", None)
    settings = {"rope scaling": kind}
    for key, value in parameters.items():
        if key in ("rope_theta", "partial_rotary_factor"):  # These may also stand at the top.
            settings[key] = value
        else:
            settings[f"rope's {key}"] = value
    return settings


def _collect_fixed_in_paddle(
    side: Side, spec: HuggingFace, build: Build, config: Settings
) -> Settings:
    """Returns the values that Paddle's model computes with, whatever its config says of them."""
    # Each table maps a config key to the value that is used instead. `fixed_in_paddle` holds for
    # all of Paddle's libraries, and the build's tables for this one. `fixed_settings` differs from
    # `hard_coded` in that an export also writes its values into the config.
    fixed_settings = spec.fixed_in_paddle | build.fixed_settings | build.hard_coded
    if side.checkpoint.job.ep.value == 1:
        fixed_settings |= build.hard_coded_without_ep
    for flag, fixed_under_flag in build.hard_coded_with_flag.items():
        if config.get(flag):
            fixed_settings |= fixed_under_flag
    return {
        key: value for key, value in fixed_settings.items() if key not in _INFERRED_FROM_TENSORS
    }


def _drop_unread_scaling(config: Settings, build: Build, fixed_settings: Settings) -> Settings:
    """Returns the config without the rope scaling keys that Paddle's model ignores."""
    config = dict(config)
    ignores_scaling = "rope_scaling" in fixed_settings
    if ignores_scaling or not _reads_rope_scaling(build, config.get("rope_scaling")):
        config.pop("rope_scaling", None)
    reads_scaling_type = not ignores_scaling and build.scaling_key == "rope_scaling_type"
    # A `rope_scaling` that the library reads takes precedence over `rope_scaling_type`.
    if not reads_scaling_type or config.get("rope_scaling"):
        config.pop("rope_scaling_type", None)
    return config


def _reads_rope_scaling(build: Build, scaling: object) -> bool:
    """Tells whether Paddle's model looks at `rope_scaling`, and knows this kind of scaling."""
    if build.scaling_key == "rope_parameters":
        return False
    if build.rope_scalings and isinstance(scaling, dict):
        kind = scaling.get(build.rope_kind_key or "rope_type")
        return kind in build.rope_scalings
    return True


def _add_paddles_keys(settings: Settings, side: Side, spec: HuggingFace) -> Settings:
    """Returns the settings with a value or a default under each Paddle key in `spec.config`.

    `spec.config` lists the settings that are translated, with their keys in Paddle and in
    transformers. One that can be inferred from the tensors, such as a width, is left out.
    """
    paddle_defaults = side.family.build.defaults if side.family else {}
    new_settings = dict(settings)
    for listed in reversed(spec.config):  # If a key is listed twice, the first entry wins.
        is_inferred = bool(listed.width_of or listed.rows_of or listed.count_of_blocks_with)
        if is_inferred:
            new_settings.pop(listed.key, None)
            continue
        if side.is_pytorch:
            value = settings.get(listed.transformers_key or listed.key)
            library_default = listed.transformers_default
        else:
            value = settings.get(listed.key)
            library_default = paddle_defaults.get(listed.key)
        if value is None:
            value = library_default
        if value is None:
            value = listed.default
        new_settings[listed.key] = value
    return new_settings


def _resolve_windows(settings: Settings, rule: WindowRule) -> Settings:
    """Replaces the keys that choose sliding windows by a list of each layer's size, or 0."""
    new_settings = {key: value for key, value in settings.items() if key not in _WINDOW_KEYS}
    layer_count = settings.get("num_hidden_layers")
    if not isinstance(layer_count, int) or layer_count > _MAX_LAYERS:
        return new_settings
    window_size = _read_window_size(settings, rule)
    sizes = [0] * layer_count
    for layer in range(layer_count):
        if _has_window(layer, settings, rule):
            sizes[layer] = window_size
    new_settings[_WINDOW_SIZES] = sizes
    return new_settings


def _read_window_size(settings: Settings, rule: WindowRule) -> int:
    """Returns the size of the sliding window, or 0 if there is none that could hide a token."""
    needs_switch = rule.switched  # Then no layer has a window without use_sliding_window.
    if needs_switch and not settings.get("use_sliding_window"):
        return 0
    default_size = _DEFAULT_WINDOW_SIZE if needs_switch else 0
    size = settings.get("sliding_window", default_size)
    if not isinstance(size, int):
        return 0
    max_length = settings.get(_MAX_LENGTH)
    if isinstance(max_length, int) and size >= max_length:
        return 0
    return size


def _has_window(layer: int, settings: Settings, rule: WindowRule) -> bool:
    """Tells whether a layer has a sliding window, as the library's rule reads the settings.

    Under "each", a layer follows its own item of `layer_types`. Under "any", one sliding item gives
    every layer a window. Otherwise `rule.layers` decides: "upper" means the layers from
    `max_window_layers` on, and "alternate" the even-numbered layers below it.
    """
    layer_types = settings.get("layer_types")
    if isinstance(layer_types, list) and rule.layer_types == "any":
        return "sliding_attention" in layer_types
    if isinstance(layer_types, list) and rule.layer_types == "each":
        return layer < len(layer_types) and layer_types[layer] == "sliding_attention"
    first_upper_layer = settings.get("max_window_layers")
    if not isinstance(first_upper_layer, int):
        first_upper_layer = _DEFAULT_MAX_WINDOW_LAYERS
    if rule.layers == "upper":
        return layer >= first_upper_layer
    if rule.layers == "alternate":
        return layer < first_upper_layer and layer % 2 == 0
    return rule.layers == "all"


def _resolve_rope_factor(settings: Settings, from_lengths: bool) -> Settings:
    """Gives a YaRN or LongRoPE scaling the factor and the original length that it really uses.

    With `from_lengths`, the library ignores a written factor. It divides the longest sequence by
    the original length, and looks for that length in just one place: at the top of the config for
    LongRoPE, and among the scaling's own parameters for YaRN.
    """
    is_longrope = "rope's long_factor" in settings
    if settings["rope scaling"] != "yarn" and not is_longrope:
        return settings
    settings = dict(settings)
    max_length = settings.pop(_MAX_LENGTH, None)
    outer_length = settings.pop(_ORIGINAL_LENGTH, None)
    nested_length = settings.get(f"rope's {_ORIGINAL_LENGTH}")
    if not from_lengths:
        original_length = outer_length or nested_length
    elif is_longrope:
        original_length = outer_length
    else:
        original_length = nested_length

    if is_longrope and settings.get("rope's attention_factor") is not None:
        factor = None  # LongRoPE needs its factor only to work out the attention factor.
    else:
        factor = _choose_rope_factor(settings, max_length, original_length, from_lengths)
    settings["rope's factor"] = factor
    settings[f"rope's {_ORIGINAL_LENGTH}"] = original_length or max_length
    return settings


def _choose_rope_factor(
    settings: Settings, max_length: object, original_length: object, from_lengths: bool
) -> object:
    """Returns the written factor or the ratio of the lengths, rounded so that the two compare."""
    factor = settings.get("rope's factor")
    ratio = _divide_lengths(max_length, original_length)
    if ratio is not None and (from_lengths or factor is None):
        factor = ratio
    if isinstance(factor, float):
        return round(factor, _FACTOR_DECIMALS)
    return factor


def _divide_lengths(max_length: object, original_length: object) -> float | None:
    if isinstance(max_length, int) and isinstance(original_length, int) and original_length > 0:
        return max_length / original_length
    return None
