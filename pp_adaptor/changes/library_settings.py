"""Makes a config mean to the target's library what it meant to the source's, or warns.

Libraries ignore different keys, and have different defaults. The family files say which.
"""

from __future__ import annotations

from collections.abc import Collection

from ..conventions import patterns, windows
from ..conventions.config import Config
from .library_rope import SCALING, carry_rope, settle_rope_spelling
from .settings_carrier import Carrier, spell_setting

_SAME_FUNCTION = {"swish": "silu", "gelu_pytorch_tanh": "gelu_new", "gelu_fast": "gelu_new"}
_SHOWN_BY_TENSOR = {
    "attention_bias": "self_attn.o_proj.bias",
    "mlp_bias": "down_proj.bias",
    "decoder_sparse_step": "mlp.down_proj",
    "mlp_only_layers": "mlp.down_proj",
}
_QKV_BIASES = ["self_attn.q_proj.bias", "self_attn.qkv_proj.bias"]


def carry_settings(carrier: Carrier, tensor_keys: Collection[str]) -> Config:
    """Returns the config for the target. Its keys are still spelled as the source spells them."""
    settle_rope_spelling(carrier)
    _spell_out_defaults(carrier)
    for key in carrier.source.fixed | carrier.target.fixed:
        if key != SCALING and key not in windows.WINDOW_KEYS:
            _carry_fixed_value(carrier, key, tensor_keys)
    carry_rope(carrier)
    _carry_windows(carrier)
    _warn_of_other_readings(carrier)
    if any(name.endswith("o_proj.weight") for name in tensor_keys):
        _warn_of_head_size(carrier)
    # What is left of these is switched off, but other libraries need not be shown it.
    for key in (SCALING, *windows.WINDOW_KEYS):
        fixed = carrier.source.fixed
        if key in fixed and carrier.settings.get(key, fixed[key]) != fixed[key]:
            carrier.update({key: fixed[key]})
    if carrier.is_restated and not carrier.source.is_transformers:
        carrier.notes.add_notice(
            "if the job ran with another config, such as one that an import wrote, "
            "pass that one as --config"
        )
    return carrier.config


def _are_equivalent(first: object, second: object) -> bool:
    if isinstance(first, str) and isinstance(second, str):
        return _SAME_FUNCTION.get(first, first) == _SAME_FUNCTION.get(second, second)
    return first == second or not (first or second)


def _spell_out_defaults(carrier: Carrier) -> None:
    source = carrier.source
    target = carrier.target
    translated_keys = {key.key for key in carrier.spec.config}  # These are always spelled out.
    for key, value in (source.defaults | source.fixed).items():
        if key in carrier.settings or key in translated_keys or key in target.fixed:
            continue
        if key != SCALING and value is not None and target.defaults.get(key, value) != value:
            reason = f"{source.title} and {target.title} have different defaults for {key}"
            carrier.restate({key: value}, reason)


def _is_borne_out(key: str, tensor_keys: Collection[str]) -> bool:
    """Whether the tensors are as a setting asks, although their library would not build them so."""
    if key == "qkv_bias":
        return not any(patterns.is_among(_QKV_BIASES, name) for name in tensor_keys)
    pattern = _SHOWN_BY_TENSOR.get(key)
    return pattern is not None and any(patterns.find(pattern, name) for name in tensor_keys)


def _carry_fixed_value(carrier: Carrier, key: str, tensor_keys: Collection[str]) -> None:
    source = carrier.source
    target = carrier.target
    written = carrier.settings.get(key, source.defaults.get(key))
    is_written = key in carrier.settings or key in source.defaults
    if key == "tie_word_embeddings" and not source.is_transformers:
        return  # The tensors show whether a Paddle model is tied.
    is_ignored = key in source.fixed and not _is_borne_out(key, tensor_keys)
    used = source.fixed[key] if is_ignored else written
    if key in target.fixed:
        if (is_written or is_ignored) and not _are_equivalent(used, target.fixed[key]):
            carrier.warn(
                f"{source.title} computes with {spell_setting(key, used)}, "
                f"but {target.title} computes with {spell_setting(key, target.fixed[key])} "
                "whatever the config says"
            )
    elif key in carrier.settings and not _are_equivalent(used, written):
        reason = f"{source.title} ignores {spell_setting(key, written)}"
        if source.is_transformers:
            # Other programs save and run such folders too, so the value may well be meant.
            carrier.warn(f"{reason}, but {target.title} reads it")
        else:
            carrier.restate({key: used}, reason)


def _describe_windows(layers: list[int], count: int) -> str:
    if not layers:
        return "no layer"
    if len(layers) == count:
        return "every layer"
    return f"the layers {layers}"


def _carry_windows(carrier: Carrier) -> None:
    source = carrier.source
    target = carrier.target
    settings = carrier.settings
    if source.windows is None or target.windows is None:
        return
    count = carrier.layer_count
    wanted = windows.windowed_layers(settings, source.windows, count)
    unchanged = windows.windowed_layers(settings, target.windows, count)
    if wanted == unchanged:
        return
    reason = (
        f"{source.title} applies the config's sliding_window to {_describe_windows(wanted, count)}"
        f", and {target.title} to {_describe_windows(unchanged, count)}"
    )
    values = windows.settings_for_windows(wanted, settings, target.windows, count)
    if windows.windowed_layers(settings | values, target.windows, count) == wanted:
        carrier.restate(values, reason)
    else:
        carrier.warn(reason)


def _warn_of_other_readings(carrier: Carrier) -> None:
    settings = carrier.settings
    for key, values in (carrier.source.agrees_only_at | carrier.target.agrees_only_at).items():
        if settings.get(key) is not None and settings[key] not in values:
            carrier.warn(
                f"{carrier.source.title} and {carrier.target.title} do not apply "
                f"{spell_setting(key, settings[key])} in the same way"
            )


def _warn_of_head_size(carrier: Carrier) -> None:
    if not carrier.target.build.derives_head_dim:
        return
    settings = carrier.settings
    sizes = ("head_dim", "num_attention_heads", "hidden_size")
    if not all(isinstance(settings.get(key), int) for key in sizes):
        return
    head_dim = settings["head_dim"]
    if head_dim * settings["num_attention_heads"] != settings["hidden_size"]:
        carrier.notes.add_notice(
            f"warning: {carrier.target.title} ignores head_dim={head_dim} and divides "
            "hidden_size by the heads, so its model will not fit these weights"
        )
