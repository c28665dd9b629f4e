"""Translates config.json between a Paddle library and Hugging Face transformers.

A *family* describes an architecture, and the `huggingface` section of its file is the *mapping*.
That lists the settings whose keys or defaults differ, each as a `ConfigKey`: its `key` is Paddle's,
and its `transformers_key` is set where transformers has another. The values of those settings are
always written out, as the libraries' defaults differ. `family.build` holds what is particular to
the Paddle library, and a *block* is a transformer layer. A model is *tied* if its output layer
uses the embedding's weight.

This module only translates. library_settings.py deals with keys that libraries read differently.
"""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

from ..conventions import patterns, rope
from ..conventions.config import (
    TEXT_CONFIG_KEY,
    TIE_KEY,
    Config,
    flatten_text_config,
    read_config_dtype,
    read_tie_setting,
    read_whole_number,
    replace_text_setting,
)
from ..errors import InputError
from ..families import entries
from ..families.catalog import DEFAULT_TRAINER_LIBRARY, load_libraries
from ..families.classifiers import find_classifier_layer
from ..families.family import Family
from ..families.library_schema import Library
from ..families.schema import ConfigKey, HuggingFace
from ..families.splits import Splits
from ..model.model import Model
from .vocabulary import measure_vocabulary

_DECIMAL_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
"""This matches a number such as 12, -0.5, .5 or 1e-6."""
_COMMON_KEYS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "initializer_range",
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
)
"""These settings are translated for every family, without being listed in its mapping."""
_GLOBS_ABOUT_SOURCE_FILES = ("*_version", "_name_or_path", "quantization_config")
"""These settings describe the source's files, and would be untrue of the target's."""


def export_config(model: Model, family: Family, mapping: HuggingFace) -> Config:
    """Returns the transformers config for a Paddle model, with the sizes that its tensors have."""
    source_config = model.config or {}
    paddle_config = rope.flatten_rope_settings(source_config, mapping.rope_by_layer)
    _refuse_paddle_only_values(paddle_config, mapping)
    paddle_config = paddle_config | _export_rope_scaling(paddle_config)
    for key, size in _measure_main_sizes(model, family, mapping).items():
        paddle_config = replace_text_setting(paddle_config, key, size)

    config = _export_listed_settings(paddle_config, model, family, mapping)
    is_tied = model.has_tied_head
    if find_classifier_layer(model.full_keys(), family) and family.head not in model.full_keys():
        is_tied = bool(read_tie_setting(source_config))  # With no head, the setting does nothing.
    config[TIE_KEY] = is_tied
    # Paddle's model has these values built in, so its config need not mention them.
    built_in_values = mapping.fixed_in_paddle | family.build.fixed_settings
    for key, value in built_in_values.items():
        config[key] = paddle_config.get(key, value)
    dtype = _find_commonest_dtype(model)
    config["dtype"] = dtype
    config["torch_dtype"] = dtype
    for key, value in _select_portable_settings(paddle_config, mapping).items():
        config.setdefault(key, value)
    # Restore the nested `rope_parameters` that was flattened above. That holds a single theta, so a
    # model with a theta for each type of layer (`rope_by_layer`) stays flat.
    if rope.NESTED_ROPE_KEY in source_config and not mapping.rope_by_layer:
        config[rope.NESTED_ROPE_KEY] = rope.nest_rope_settings(config)

    # tie_word_embeddings must match the tensors, both in a nested text_config and at the top.
    config = replace_text_setting(config, TIE_KEY, is_tied)
    return config | {TIE_KEY: is_tied}


def _refuse_paddle_only_values(paddle_config: Config, mapping: HuggingFace) -> None:
    """Refuses a setting that Paddle can vary, at a value other than the one transformers has."""
    for key, only_value in mapping.fixed_in_transformers.items():
        if paddle_config.get(key, only_value) != only_value:
            raise InputError(f"config.json: transformers cannot compute {key}={paddle_config[key]}")


def _export_rope_scaling(paddle_config: Config) -> Config:
    """Returns transformers' setting for a rope scaling that PaddleNLP gives in two keys."""
    kind = paddle_config.get("rope_scaling_type")
    if not kind:
        return {}
    if kind != "linear":
        raise InputError(f"config.json: transformers has no rope scaling like {kind}")
    factor = paddle_config.get("rope_scaling_factor")
    return {"rope_scaling": {"rope_type": "linear", "factor": factor}}


def _measure_main_sizes(model: Model, family: Family, mapping: HuggingFace) -> Config:
    """Returns the model's true numbers of layers and heads, and its embedding table's shape."""
    sizes = {"num_hidden_layers": _count_hidden_layers(model, family, mapping)}
    sizes |= _measure_nested_settings(model, family, mapping)
    if model.heads is None:
        raise InputError("config.json: it has no num_attention_heads\nPass --num_heads.")
    sizes["num_attention_heads"] = model.heads.query
    has_kv_heads = any(rule.heads == "kv" for rule in family.file.tensors)
    if has_kv_heads:
        sizes["num_key_value_heads"] = model.heads.kv
    vocabulary_size = measure_vocabulary(model, family)
    if vocabulary_size:
        sizes["vocab_size"] = vocabulary_size
        # `Splits`, the tensor-parallel splitter, has the width of the embedding table.
        sizes["hidden_size"] = Splits(model, family).hidden_size or 0
    return sizes


def _measure_nested_settings(model: Model, family: Family, mapping: HuggingFace) -> Config:
    """Returns the settings that the tensors show, if the language model has a config of its own."""
    if TEXT_CONFIG_KEY not in (model.config or {}):
        return {}
    sizes = {setting.key: _measure_setting(setting, model, family) for setting in mapping.config}
    return {key: size for key, size in sizes.items() if size is not None}


def _count_hidden_layers(model: Model, family: Family, mapping: HuggingFace) -> int:
    """Counts the ordinary blocks, and refuses a gap among them or a config that says otherwise.

    transformers would only warn of the layers that it drops, or fills with random weights.
    """
    block_numbers = entries.find_block_numbers(model, family)
    layer_count = len(block_numbers)
    for setting in mapping.config:
        # Such a setting is the number of blocks that have a certain sublayer. Those are the
        # multi-token prediction blocks, which num_hidden_layers omits.
        if setting.count_of_blocks_with:
            layer_count -= _measure_setting(setting, model, family) or 0

    configured_count = read_whole_number(model.config or {}, "num_hidden_layers")
    if configured_count not in (None, layer_count):
        raise InputError(
            f"config.json: num_hidden_layers is {configured_count}, "
            f"but the source holds {layer_count}"
        )
    missing_numbers = set(range(len(block_numbers))) - block_numbers
    if missing_numbers:
        raise InputError(
            f"the model has no layer {min(missing_numbers)}, but has later ones\n"
            "If a rule drops it, add rules that rename the later layers."
        )
    return layer_count


def _measure_setting(setting: ConfigKey, model: Model, family: Family) -> int | None:
    """Infers the setting from the tensors' keys or shapes, if the mapping says where to look."""
    if setting.count_of_blocks_with:
        return len(entries.find_block_numbers(model, family, setting.count_of_blocks_with))
    if setting.width_of:
        return _measure_matrix(model, setting.width_of, axis=1)
    if setting.rows_of:
        return _measure_matrix(model, setting.rows_of, axis=0)
    return None


def _measure_matrix(model: Model, pattern: str, axis: int) -> int | None:
    """Returns the length of this axis in the first matrix whose key has the pattern."""
    for key, parameter in model.parameters():
        if patterns.find_in_key(pattern, key) and len(parameter.shape) == 2:
            return parameter.shape[axis]
    return None


def _export_listed_settings(
    paddle_config: Config, model: Model, family: Family, mapping: HuggingFace
) -> Config:
    """Returns the common settings and those of the mapping, under the keys of transformers."""
    config: Config = {"architectures": [mapping.architecture], "model_type": mapping.model_type}
    nested_sizes = _measure_nested_settings(model, family, mapping)
    for setting in _list_translated_settings(mapping):
        value = _choose_first_not_none(
            _measure_setting(setting, model, family),
            paddle_config.get(setting.key),
            family.build.defaults.get(setting.key),
            setting.default,
        )
        if value is None or setting.key in nested_sizes:
            continue
        # transformers may have one key for what Paddle has two settings for.
        exported_value = config.setdefault(_get_transformers_key(setting), value)
        if exported_value != value:
            raise InputError(
                f"config.json: transformers needs {setting.key} to equal {setting.transformers_key}"
            )
    _refuse_malformed_numbers(config)
    return config


def _list_translated_settings(mapping: HuggingFace) -> list[ConfigKey]:
    mapped_keys = {setting.key for setting in mapping.config}
    common_settings = [ConfigKey(key) for key in _COMMON_KEYS if key not in mapped_keys]
    return common_settings + mapping.config


def _get_transformers_key(setting: ConfigKey) -> str:
    return setting.transformers_key or setting.key


def _choose_first_not_none(*values: Any) -> Any:
    """Returns the first value that is not None, or None if they all are."""
    for value in values:
        if value is not None:
            return value
    return None


def _refuse_malformed_numbers(config: Config) -> None:
    """Refuses a quoted or non-finite number, with which a library would fail or compute wrongly."""
    for key, value in config.items():
        if isinstance(value, str) and _DECIMAL_NUMBER.fullmatch(value.strip()):
            raise InputError(f"config.json: {key} is the text {value!r}\nRemove the quotes.")
        if isinstance(value, float) and not math.isfinite(value):
            raise InputError(f"config.json: {key} is {value}: expected a finite number")


def _find_commonest_dtype(model: Model) -> str:
    element_counts: Counter[str] = Counter()
    for _, parameter in model.parameters():
        element_counts[parameter.main_tensor.dtype] += parameter.main_tensor.size
    return max(element_counts, key=lambda dtype: element_counts[dtype])


def _select_portable_settings(paddle_config: Config, mapping: HuggingFace) -> Config:
    """Returns the settings that go to transformers as they are, in nested configs too."""
    left_out_globs = _list_paddle_only_globs(mapping)
    settings = {}
    for key, value in paddle_config.items():
        if _matches_any_glob(left_out_globs, key):
            continue
        if key.endswith("_config") and isinstance(value, dict):
            settings[key] = _select_portable_settings(value, mapping)
        else:
            settings[key] = value
    return settings


def _list_paddle_only_globs(mapping: HuggingFace) -> list[str]:
    """Returns globs for the keys that an exported config is not to have."""
    globs = [*_GLOBS_ABOUT_SOURCE_FILES, *mapping.fixed_in_transformers, *mapping.unread_settings]
    globs += [setting.key for setting in mapping.config if setting.transformers_key]
    # Such a setting has been written already, if it has a value.
    globs += [setting.key for setting in mapping.config if setting.cannot_be_null]
    for library in load_libraries().values():  # One config may have served several libraries.
        globs += library.runtime_settings
    if not mapping.remote_code:  # `auto_map` only serves a model that ships its own Python code.
        globs.append("auto_map")
    return globs


def _matches_any_glob(globs: Iterable[str], key: str) -> bool:
    return any(fnmatchcase(key, glob) for glob in globs)


def select_run_settings(library: Library, config: Config) -> Config:
    """Returns the library's runtime settings, which affect how a model runs, not its results."""
    globs = library.runtime_settings
    return {key: value for key, value in config.items() if _matches_any_glob(globs, key)}


def import_config(transformers_config: Config, family: Family, mapping: HuggingFace) -> Config:
    """Returns the config that the family's Paddle library needs for a transformers config."""
    source_config = rope.flatten_rope_settings(transformers_config, mapping.rope_by_layer)
    if family.build.flat_config:  # This library reads no nested text_config.
        source_config = dict(flatten_text_config(source_config))
        source_config.pop(TEXT_CONFIG_KEY, None)
    translated_keys = map(_get_transformers_key, _list_translated_settings(mapping))
    _refuse_malformed_numbers({key: source_config.get(key) for key in translated_keys})

    config = _import_settings(source_config, mapping)
    if family.file.tied:  # This architecture can be tied.
        # Paddle's libraries tie by default, so the setting has to be explicit.
        is_tied = flatten_text_config(source_config).get(TIE_KEY, family.file.tied.by_default)
        config.setdefault(TIE_KEY, is_tied)
    config |= _import_rope_scaling(config, family)
    if family.build.needs_nested_rope:
        nested_rope = rope.nest_rope_settings(flatten_text_config(config))
        config = replace_text_setting(config, rope.NESTED_ROPE_KEY, nested_rope)
    config |= _derive_layer_settings(config, mapping)
    dtype = read_config_dtype(source_config)
    if dtype:
        config["dtype"] = dtype
    paddle_types = family.file.model_types
    config["model_type"] = paddle_types[0] if paddle_types else mapping.model_type
    config["architectures"] = [family.file.architecture]
    return config


def _import_settings(source_config: Config, mapping: HuggingFace) -> Config:
    """Returns a transformers config's settings under Paddle's keys, with defaults written out."""
    paddle_keys = {setting.key for setting in mapping.config}
    transformers_keys = {setting.transformers_key for setting in mapping.config}
    left_out_keys = transformers_keys - paddle_keys
    left_out_keys |= {"torch_dtype", "transformers_version"}
    if not mapping.remote_code:  # `auto_map` only serves a model that ships its own Python code.
        left_out_keys.add("auto_map")

    config = {key: value for key, value in source_config.items() if key not in left_out_keys}
    for setting in reversed(mapping.config):  # If a key is listed twice, its first listing wins.
        stated_value = source_config.get(_get_transformers_key(setting))
        value = _choose_first_not_none(stated_value, setting.transformers_default, setting.default)
        if value is not None:
            config[setting.key] = value
    return config


def _derive_layer_settings(config: Config, mapping: HuggingFace) -> Config:
    """Returns the settings that Paddle reads, where the config only lists its layers' types."""
    settings: Config = {}
    for setting in mapping.layer_settings:
        types = config.get(setting.types)
        if setting.key in config or not isinstance(types, list):
            continue
        if setting.count_of:
            settings[setting.key] = types.count(setting.count_of)
            continue
        values = config.get(setting.values_in)
        if not isinstance(values, dict):
            raise InputError(
                f"config.json: it has neither {setting.key} nor {setting.values_in}\n"
                "Pass --config with the config.json that the model was published with."
            )
        settings[setting.key] = [values.get(str(layer_type), 0) for layer_type in types]
    return settings


def _import_rope_scaling(config: Config, family: Family) -> Config:
    """Returns the settings that state the rope scaling as the family's library reads it."""
    scaling = config.get("rope_scaling")
    if not isinstance(scaling, dict):
        return {}
    build = family.build
    kind = rope.read_scaling_kind(scaling)
    settings: Config = {}
    # PaddleNLP, the default library, takes a linear scaling in two keys of its own.
    if kind == "linear" and family.library is load_libraries()[DEFAULT_TRAINER_LIBRARY]:
        settings["rope_scaling_type"] = "linear"
        settings["rope_scaling_factor"] = scaling.get("factor")
    # The model reads the scaling's kind from one particular key, "rope_type" or "type".
    # `rope_scalings` lists the kinds that the model implements.
    if build.rope_kind_key and kind in build.rope_scalings:
        settings["rope_scaling"] = scaling | {build.rope_kind_key: kind}
    # Some models read the scaling from `rope_parameters`, and not from `rope_scaling`.
    # The kind "default" scales nothing, so it need not be stated there.
    if build.scaling_key == rope.NESTED_ROPE_KEY and kind != "default":
        settings[rope.NESTED_ROPE_KEY] = rope.nest_rope_settings(config)
    return settings


def add_measured_sizes(model: Model, family: Family, mapping: HuggingFace) -> Config:
    """Returns the model's config, plus the sizes that are inferred from its tensors."""
    config = model.config or {}
    for setting in mapping.config:
        size = _measure_setting(setting, model, family)
        if size is not None:
            config = replace_text_setting(config, setting.key, size)
    return config
