"""Adjusts a config so that the target's library builds the same model as the source's, or warns.

A *library* is the code that builds the model, such as PaddleFormers or transformers.

Libraries have different defaults. Each also has *fixed* settings: it computes with one value for
them, whatever the config says. A `SettingsCarrier` holds the config, and its `source` and `target`
have the `defaults` and `fixed` settings of the two libraries. To *restate* a setting is to change
it and tell the user why. A *window* is that of sliding-window attention, and *rope* is the rotary
position embedding. The carrier's `settings` are the config with its nested keys flattened.
"""

from __future__ import annotations

from collections.abc import Collection

from ..conventions import patterns, windows
from ..conventions.config import Config
from .library_rope import carry_rope, settle_nested_rope
from .rope_stretch import SCALING
from .settings_carrier import SettingsCarrier, format_setting

_ACTIVATION_SYNONYMS = {"swish": "silu", "gelu_pytorch_tanh": "gelu_new", "gelu_fast": "gelu_new"}
_TENSOR_BY_SETTING = {
    "attention_bias": "self_attn.o_proj.bias",
    "mlp_bias": "down_proj.bias",
    "decoder_sparse_step": "mlp.down_proj",
    "mlp_only_layers": "mlp.down_proj",
}
"""For each setting, this is a tensor that a model has only if its library obeyed the setting."""
_QKV_BIASES = ["self_attn.q_proj.bias", "self_attn.qkv_proj.bias"]
_ROPE_AND_WINDOW_KEYS = (SCALING, *windows.WINDOW_KEYS)
"""These settings depend on others, so `carry_rope` and `_carry_windows` handle them as groups."""


def carry_settings(carrier: SettingsCarrier, tensor_keys: Collection[str]) -> Config:
    """Returns the config for the target. Its keys are still those of the source's library."""
    settle_nested_rope(carrier)
    _write_out_defaults(carrier)
    for key in carrier.source.fixed | carrier.target.fixed:
        if key not in _ROPE_AND_WINDOW_KEYS:
            _carry_fixed_setting(carrier, key, tensor_keys)
    carry_rope(carrier)
    _carry_windows(carrier)
    _warn_of_settings_applied_differently(carrier)
    has_attention_weights = any(key.endswith("o_proj.weight") for key in tensor_keys)
    if has_attention_weights:  # The warning is that these weights will not fit.
        _warn_of_head_size(carrier)
    _reset_ignored_rope_and_windows(carrier)
    # If a setting was restated, the config may not be the one that the source's job ran with.
    # This applies only to a Paddle source, since a Hugging Face folder is loaded with its own.
    if carrier.is_restated and not carrier.source.is_transformers:
        carrier.notes.add_notice(
            "if the job ran with another config, such as one that an import wrote, "
            "pass that one as --config"
        )
    return carrier.config


def _write_out_defaults(carrier: SettingsCarrier) -> None:
    """Makes the source library's defaults explicit where the target library's are different."""
    source = carrier.source
    target = carrier.target
    # transformers_config.py writes out the settings that it translates, so they need nothing here.
    # It takes them from `mapping.config`, the architecture's list of such settings.
    translated_keys = {setting.key for setting in carrier.mapping.config}
    for key, value in (source.defaults | source.fixed).items():
        # No default applies to a key that the config has, and the target ignores its fixed keys.
        if key in carrier.settings or key in translated_keys or key in target.fixed:
            continue
        if key == SCALING or value is None:  # `carry_rope` handles rope_scaling.
            continue
        if target.defaults.get(key, value) != value:
            reason = f"{source.title} and {target.title} have different defaults for {key}"
            carrier.restate({key: value}, reason)


def _carry_fixed_setting(carrier: SettingsCarrier, key: str, tensor_keys: Collection[str]) -> None:
    """Deals with a setting that at least one of the two libraries ignores."""
    source = carrier.source
    if key == "tie_word_embeddings" and not source.is_transformers:
        return  # For a Paddle model, tying is inferred from the tensors instead.
    configured_values = source.defaults | carrier.settings
    if key in source.fixed and not _is_obeyed_by_tensors(key, tensor_keys):
        used_value = source.fixed[key]
    elif key in configured_values:
        used_value = configured_values[key]
    else:
        return  # Nothing says what the source computed with.

    if key in carrier.target.fixed:
        _warn_if_target_differs(carrier, key, used_value)
    elif key in carrier.settings:
        _restate_if_ignored(carrier, key, used_value)


def _is_obeyed_by_tensors(key: str, tensor_keys: Collection[str]) -> bool:
    """Returns whether the keys prove that a setting took effect, though it is listed as fixed."""
    if key == "qkv_bias":
        # A library that ignores qkv_bias always builds biases, so a lack of them shows it obeyed.
        return not any(
            patterns.has_any_pattern(_QKV_BIASES, tensor_key) for tensor_key in tensor_keys
        )
    pattern = _TENSOR_BY_SETTING.get(key)
    if pattern is None:
        return False
    return any(patterns.find_in_key(pattern, tensor_key) for tensor_key in tensor_keys)


def _warn_if_target_differs(carrier: SettingsCarrier, key: str, used_value: object) -> None:
    """Warns if the target's library has a fixed value other than the one that the source used."""
    target_value = carrier.target.fixed[key]
    if not _are_equivalent(used_value, target_value):
        carrier.warn(
            f"{carrier.source.title} computes with {format_setting(key, used_value)}, "
            f"but {carrier.target.title} computes with {format_setting(key, target_value)} "
            "whatever the config says"
        )


def _restate_if_ignored(carrier: SettingsCarrier, key: str, used_value: object) -> None:
    """Replaces a value that the source's library ignored, and that the target's would obey."""
    written_value = carrier.settings[key]
    if _are_equivalent(used_value, written_value):
        return
    reason = f"{carrier.source.title} ignores {format_setting(key, written_value)}"
    if carrier.source.is_transformers:
        # Programs other than transformers save and run Hugging Face models too, and may obey the
        # written value. So it stays in the config.
        carrier.warn(f"{reason}, but {carrier.target.title} reads it")
    else:
        carrier.restate({key: used_value}, reason)


def _are_equivalent(first: object, second: object) -> bool:
    """Returns whether two values are equal, name the same activation, or both mean "off"."""
    if isinstance(first, str) and isinstance(second, str):
        return _ACTIVATION_SYNONYMS.get(first, first) == _ACTIVATION_SYNONYMS.get(second, second)
    are_both_off = not first and not second
    return first == second or are_both_off


def _carry_windows(carrier: SettingsCarrier) -> None:
    """Makes the target use sliding-window attention in the same layers as the source, or warns."""
    source = carrier.source
    target = carrier.target
    if source.windows is None or target.windows is None:
        return
    settings = carrier.settings
    layer_count = carrier.layer_count
    source_layers = windows.list_windowed_layers(settings, source.windows, layer_count)
    target_layers = windows.list_windowed_layers(settings, target.windows, layer_count)
    if source_layers == target_layers:
        return
    reason = (
        f"{source.title} applies the config's sliding_window to "
        f"{_describe_layers(source_layers, layer_count)}, "
        f"and {target.title} to {_describe_layers(target_layers, layer_count)}"
    )
    values = windows.make_window_settings(source_layers, settings, target.windows, layer_count)
    restated_layers = windows.list_windowed_layers(settings | values, target.windows, layer_count)
    if restated_layers == source_layers:
        carrier.restate(values, reason)
    else:
        carrier.warn(reason)


def _describe_layers(layers: list[int], layer_count: int) -> str:
    if not layers:
        return "no layer"
    if len(layers) == layer_count:
        return "every layer"
    return f"the layers {layers}"


def _warn_of_settings_applied_differently(carrier: SettingsCarrier) -> None:
    """Warns of settings that both libraries read, but apply differently at the config's value."""
    settings = carrier.settings
    agreed_values_by_key = carrier.source.portable_values | carrier.target.portable_values
    for key, agreed_values in agreed_values_by_key.items():
        value = settings.get(key)
        if value is not None and value not in agreed_values:
            carrier.warn(
                f"{carrier.source.title} and {carrier.target.title} do not apply "
                f"{format_setting(key, value)} in the same way"
            )


def _warn_of_head_size(carrier: SettingsCarrier) -> None:
    """Warns if the target's library works out a head size other than the config's head_dim."""
    if not carrier.target.build.derives_head_dim:
        return
    settings = carrier.settings
    size_keys = ("head_dim", "num_attention_heads", "hidden_size")
    if not all(isinstance(settings.get(key), int) for key in size_keys):
        return
    head_dim = settings["head_dim"]
    if head_dim * settings["num_attention_heads"] != settings["hidden_size"]:
        carrier.notes.add_notice(
            f"warning: {carrier.target.title} ignores head_dim={head_dim} and divides "
            "hidden_size by the heads, so its model will not fit these weights"
        )


def _reset_ignored_rope_and_windows(carrier: SettingsCarrier) -> None:
    """Resets each rope or window setting that the source's library ignores to its fixed value.

    The earlier steps have dealt with their effect on the target's library. But a third library
    might still obey the written values.
    """
    fixed = carrier.source.fixed
    for key in _ROPE_AND_WINDOW_KEYS:
        if key in fixed and carrier.settings.get(key, fixed[key]) != fixed[key]:
            carrier.update_silently({key: fixed[key]})
