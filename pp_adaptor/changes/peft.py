"""Moves a LoRA between the form that Paddle's libraries give it and that of Hugging Face's PEFT.

A `LoraDelta` holds the adapter under *plain* keys, which are the same in every library: its
low-rank `updates`, and in `trained` the tensors that it trained in full. A `Spelling` translates
those keys to one library's, as the *family* that describes the architecture says. The family's
*mapping* says how transformers differs from Paddle. The *table* is the embedding table, and the
*head* is the output layer, but `heads` are the attention head counts. `refit_adapter` splits and
fuses the updates, such as those of q, k and v, to match the target's base model.

This module chooses the target's spelling, and writes the target's keys and LoRA settings.
"""

from __future__ import annotations

import re
from collections import Counter

from msgspec.structs import replace

from ..conventions import lora, patterns
from ..conventions.config import Config, read_whole_number
from ..errors import InputError, list_some
from ..families.catalog import load_libraries
from ..families.family import Family
from ..families.schema import HuggingFace
from ..families.spelling import Spelling, is_tied_by_config
from ..model.model import WEIGHT, Layer, Model, Parameter, make_adapter
from ..model.notes import Notes
from ..model.tensor import Tensor
from .adapters import UNKNOWN_FAMILY_MESSAGE, AreEqual, LoraDelta
from .builds import find_sublayers_fused_on_import
from .classifiers import PEFT_TASK_TYPES, find_adapters_classifier
from .lora_fusing import refit_adapter

_COPIED_SETTINGS = ("lora_dropout", "base_model_name_or_path")
_MERGE_INSTEAD = "Merge it with --merge_lora instead."
_ANY_PARENT_MODULES = r"(.*\.)?"
"""Paddle's libraries take target modules as regular expressions. This matches any parent path."""


def convert_to_peft(
    model: Model, adapter: LoraDelta, family: Family | None, are_equal: AreEqual, notes: Notes
) -> Model:
    """Returns a model that holds just the adapter, with the keys and the settings of PEFT."""
    family, mapping = _require_mapping(family)
    adapter.spelling.refuse_rearranged_weights(adapter.keys)
    spelling = Spelling(family, is_pytorch=True, heads=adapter.spelling.heads)
    adapter = refit_adapter(adapter, spelling, mapping.fused, are_equal, notes)

    trained_keys = [spelling.spell_key(key) for key in adapter.trained]
    unsupported_keys = [key for key in trained_keys if not key.endswith((".weight", ".bias"))]
    if unsupported_keys:
        raise InputError(f"PEFT has no place for {list_some(unsupported_keys)}\n{_MERGE_INSTEAD}")
    trained_modules = _list_modules_with(".weight", trained_keys)
    modules_with_bias = _list_modules_with(".bias", trained_keys)
    # PEFT saves `modules_to_save` whole. A bias trained without its weight needs bias="all".
    has_bias_without_weight = not set(modules_with_bias) <= set(trained_modules)
    bias_setting = "all" if has_bias_without_weight else "none"

    # PEFT assumes that weights are [out, in], unless fan_in_fan_out is set. `is_transposed` returns
    # True for [out, in], False for [in, out], and None if it does not know.
    has_in_out_weights = any(spelling.is_transposed(key) is False for key in adapter.updates)

    classifier = find_adapters_classifier(model, family, task_type=None, notes=notes)
    config = _make_common_settings(adapter) | {
        "peft_type": "LORA",
        "task_type": PEFT_TASK_TYPES[classifier.task] if classifier else "CAUSAL_LM",
        "use_rslora": lora.is_rslora(adapter.config),
        "target_modules": _list_target_modules(adapter, model.config or {}),
        "modules_to_save": trained_modules or None,
        "bias": bias_setting,
        "fan_in_fan_out": has_in_out_weights,
        "inference_mode": True,
    }
    return _make_adapter_model(model, adapter, config)


def _list_modules_with(suffix: str, keys: list[str]) -> list[str]:
    return [key.removesuffix(suffix) for key in keys if key.endswith(suffix)]


def convert_from_peft(
    model: Model, adapter: LoraDelta, family: Family | None, are_equal: AreEqual, notes: Notes
) -> Model:
    """Returns a model that holds just the adapter, as the family's Paddle library saves one."""
    family, _ = _require_mapping(family)
    is_tied = is_tied_by_config(model.config, family)
    spelling = Spelling(family, is_pytorch=False, heads=adapter.spelling.heads, is_tied=is_tied)
    spelling.refuse_rearranged_weights(adapter.keys)
    _refuse_lora_on_table_or_head(adapter, spelling.output_layer_key)
    if is_tied:
        adapter = _fit_to_tied_model(adapter, are_equal)
    base_config = model.config or {}
    fused_names = _choose_fused_layers(base_config, family)
    adapter = refit_adapter(adapter, spelling, fused_names, are_equal, notes)

    target_modules = _list_target_modules(adapter, base_config)
    trained_patterns = [re.escape(spelling.spell_key(key)) for key in adapter.trained]
    first_update = next(iter(adapter.updates.values()))
    config = _make_common_settings(adapter) | {
        "rslora": lora.is_rslora(adapter.config),
        "target_modules": [_ANY_PARENT_MODULES + re.escape(name) for name in target_modules],
        "trainable_modules": trained_patterns or None,
        "dtype": first_update.a.dtype,
    }
    return _make_adapter_model(model, adapter, config)


def _require_mapping(family: Family | None) -> tuple[Family, HuggingFace]:
    """Returns the family and its mapping to transformers, or refuses if either is unknown."""
    if family is None or family.file.huggingface is None:
        raise InputError(UNKNOWN_FAMILY_MESSAGE)
    return family, family.file.huggingface


def _refuse_lora_on_table_or_head(adapter: LoraDelta, head_key: str) -> None:
    keys = [key for key, update in adapter.updates.items() if update.is_of_table or key == head_key]
    if keys:
        raise InputError(f"Paddle's libraries put no LoRA on {list_some(keys)}\n{_MERGE_INSTEAD}")


def _fit_to_tied_model(adapter: LoraDelta, are_equal: AreEqual) -> LoraDelta:
    """Returns an adapter whose embedding table and head are equal, or refuses if they cannot.

    A tied Paddle model has one tensor for both, where PEFT usually trains a copy of each.
    """
    if lora.keeps_tie(adapter.config):
        # With `ensure_weight_tying`, PEFT trained the two as one, so either stands for both.
        adapter = adapter.copy_tied_tensor()
    table = adapter.trained.get(adapter.spelling.word_table_key or "")
    head = adapter.trained.get(adapter.spelling.output_layer_key)
    if table is None and head is None:
        return adapter
    if table is not None and head is not None and are_equal([table, head.transpose()]):
        return adapter
    raise InputError(
        "the adapter gives the word table and the output layer different values, but the config "
        "makes them one tensor\nMerge it with --merge_lora instead, or convert both the base and "
        "the adapter with a --config whose tie_word_embeddings is false."
    )


def _choose_fused_layers(config: Config, family: Family) -> set[str]:
    """Returns the sublayers, such as qkv_proj, that the base model has fused.

    The adapter must fuse the same ones, as a LoRA for a sublayer that the base lacks is ignored.
    A flag in the base's config decides for each. If a Paddle config lacks the flag, the sublayer is
    unfused. If a transformers config lacks it, the sublayer is as our import would make it.
    """
    fused_names = find_sublayers_fused_on_import(family)
    # A library's `config_mark` is a key that it writes into every config.
    has_paddle_mark = any(library.config_mark in config for library in load_libraries().values())
    is_paddle_config = has_paddles_model_type(config, family) or has_paddle_mark
    for name, rule in family.fusable.items():
        if not rule.config_flag:
            continue
        if config.get(rule.config_flag):
            fused_names.add(name)
        elif is_paddle_config or rule.config_flag in config:
            fused_names.discard(name)
    return fused_names


def has_paddles_model_type(config: Config, family: Family) -> bool:
    """Returns whether the config's `model_type` is one that Paddle uses and transformers does not.

    For example, Paddle's "gpt" is transformers' "gpt2". Only a family whose config keys also differ
    between the two is considered, such as GPT.
    """
    _, mapping = _require_mapping(family)
    has_renamed_settings = any(setting.transformers_key for setting in mapping.config)
    model_type = config.get("model_type")
    is_paddle_type = model_type != mapping.model_type and model_type in family.file.model_types
    return has_renamed_settings and is_paddle_type


def _make_common_settings(adapter: LoraDelta) -> Config:
    """Returns the LoRA settings common to PEFT and Paddle. All updates must have the same `r`."""
    update = next(iter(adapter.updates.values()))
    alpha = update.scale * lora.compute_alpha_divisor(update.rank, adapter.config)
    # The scale came from a division. Rounding to 14 digits turns 15.999999999999998 back into 16.
    alpha = float(f"{alpha:.14g}")
    settings = {key: adapter.config[key] for key in _COPIED_SETTINGS if key in adapter.config}
    settings["r"] = update.rank
    settings["lora_alpha"] = int(alpha) if alpha.is_integer() else alpha
    return settings


def _list_target_modules(adapter: LoraDelta, base_config: Config) -> list[str]:
    """Returns the modules that the adapter updates, by short names such as q_proj if possible.

    A short name means every module with that name, so it is right only if the adapter updates
    all of them. Experts get short names in any case, since PEFT finds them by no others.
    """
    modules = [adapter.spelling.spell_module(key) for key in adapter.updates]
    short_name_counts = Counter(module.split(".")[-1] for module in modules)
    block_count = read_whole_number(base_config, "num_hidden_layers")
    is_in_every_block = set(short_name_counts.values()) == {block_count}
    has_vision_tower = "vision_config" in base_config  # Its modules may have the same names.
    has_experts = any(patterns.parse_expert_key(f"{module}.") for module in modules)
    if has_experts or (is_in_every_block and not has_vision_tower):
        return sorted(short_name_counts)
    return sorted(modules, key=patterns.make_natural_sort_key)


def _make_adapter_model(model: Model, adapter: LoraDelta, settings: Config) -> Model:
    """Returns the model with the adapter's tensors as its only layer, and no optimizer state."""
    parameters = []
    for key, tensor in _collect_saved_tensors(adapter).items():
        parameters.append(Parameter(key=key, name="", state={WEIGHT: (tensor,)}))
    layer = Layer(index=0, stage=0, parameters=tuple(parameters))
    return replace(
        make_adapter(model, settings),
        layers=(layer,),
        has_pipeline_keys=False,
        has_key_order=False,  # The tensors are not in the order of a model's state dict.
        optimizer=None,
        lone_scheduler=None,  # This is LR scheduler state that was saved without an optimizer.
    )


def _collect_saved_tensors(adapter: LoraDelta) -> dict[str, Tensor]:
    """Returns the adapter's tensors under the keys of its library."""
    spelling = adapter.spelling
    tensors = {}
    for key, update in adapter.updates.items():
        if len(update.a.shape) != 2:
            raise InputError(f"{key} stacks its experts' adapters\n{_MERGE_INSTEAD}")
        module = spelling.spell_module(key)
        tensors[f"{module}.lora_A"] = update.a
        tensors[f"{module}.lora_B"] = update.b
    for key, tensor in adapter.trained.items():
        if len(tensor.shape) == 2 and spelling.is_transposed(key):
            tensors[spelling.spell_key(key)] = tensor.transpose()
        else:
            tensors[spelling.spell_key(key)] = tensor
    return tensors
