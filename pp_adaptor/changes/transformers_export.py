"""Gives a Paddle library's model the form of Hugging Face transformers.

A *family* describes an architecture, and the `huggingface` section of its file is the *mapping*. It
starts from the family's *plain* form, which is the same for every Paddle library. `built_family` is
the family as one such library builds it, with that library's keys and fusions.

The models here have unsplit tensors, under the keys of the model without a pipeline. The *root* is
the first component of those keys, such as `model`, and the *head* is the output layer. A *tied*
head reuses the embedding table. `notes` collects the warnings and assumptions for the user.
"""

from __future__ import annotations

from collections.abc import Iterator

from msgspec.structs import replace

from ..conventions import patterns
from ..conventions.config import Config, keep_only_torch_dtype, replace_config_dtype
from ..errors import InputError, list_some
from ..families import entries
from ..families.family import LORA_LEAVES, Family
from ..families.schema import HuggingFace
from ..families.splits import Splits, refuse_partial_heads
from ..model.facts import Doubt
from ..model.model import WEIGHT, Model, Parameter
from ..model.notes import Notes
from ..model.tensor import Tensor
from . import classifiers, transformers_config
from .adapters import LORA_IN_EXPORT_MESSAGE
from .builds import convert_to_plain, find_root_prefix, replace_prefix
from .classifiers import Classifier
from .config_fit import refuse_mismatched_config
from .editing import EditedParameter, drop_parameters, edit_layers, rename_keys
from .fusing import fuse_sublayers, unfuse_all
from .mtp_blocks import number_mtp_blocks_apart
from .native_stacks import export_stacks
from .rope_pairs import interleave_rope_halves
from .settings_carrier import format_setting
from .transformers_mapping import (
    DESCRIBE_THE_MODEL,
    has_place,
    note_library_warning,
    transpose_linear_weights,
)


def convert_to_transformers(model: Model, built_family: Family | None, notes: Notes) -> Model:
    """Converts a Paddle library's model to the keys, shapes and config of transformers."""
    mapping = built_family.export_mapping if built_family else None
    if built_family is None or mapping is None:
        raise InputError(_explain_missing_mapping(model, built_family))
    if model.config is None:
        raise InputError(
            "the source has no config.json to translate\n"
            "Pass --config with that of the model that the job started from."
        )
    family = built_family.plain
    _check_model_type(model, built_family, mapping, notes)
    model = convert_to_plain(model, built_family)
    note_library_warning(built_family, notes)
    refuse_mismatched_config(model, family)  # The config must fit the weights.
    classifier = classifiers.find_classifier(model, family, notes)
    _refuse_unknown_tensors(model, family, mapping, classifier)
    _refuse_missing_layers(model, family, mapping, classifier)
    refuse_partial_heads(model, family)  # This refuses vectors that lack some attention heads.

    _note_unstated_settings(model.config or {}, mapping, notes)
    if mapping.rope_halves and mapping.rope_halves.is_on(model.config):
        model = interleave_rope_halves(unfuse_all(model, family), mapping.rope_halves)
    config = transformers_config.export_config(model, family, mapping)
    config = replace_config_dtype(config, config["dtype"])  # Nested configs name the type too.
    config = keep_only_torch_dtype(config)
    if classifier:
        config |= classifiers.export_settings(classifier, config, mapping)
        model = classifiers.export_layer(model, classifier, family)
    model = _fuse_for_transformers(model, family, mapping)
    model = _add_router_biases(model, mapping, notes)
    model = _drop_unsaved_tensors(model, family, mapping, notes)
    transposes_head = _has_head_with_vocab_columns(model, family)
    model = transpose_linear_weights(model, mapping, family.head, transposes_head)
    if mapping.stacks:
        model = export_stacks(model, mapping.stacks)
    if mapping.mtp_blocks:
        model = number_mtp_blocks_apart(model, family, mapping.mtp_blocks)
    model = _rename_for_transformers(model, family, mapping)
    return replace(model, config=config)


def _explain_missing_mapping(model: Model, family: Family | None) -> str:
    subject = f"the family {family.name}" if family else "a model of no known family"
    remedy = DESCRIBE_THE_MODEL
    if model.config is None:
        remedy = f"Pass --config, whose model_type names the family. {remedy}"
    return f"{subject} has no Hugging Face form\n{remedy}"


def _check_model_type(model: Model, family: Family, mapping: HuggingFace, notes: Notes) -> None:
    """Refuses a model type that is not the family's, unless the user has named the family.

    Models that have the same keys can still compute different things.
    """
    config = model.config or {}
    model_type = config.get("model_type")
    if model_type in (None, "", mapping.model_type, *family.file.model_types):
        notes.rely_on(model.family)  # This tells the user if the family is only a guess.
    elif model.family.is_given:
        notes.add_notice(
            f"the model type {model_type} becomes {mapping.model_type}, as --family says"
        )
    else:
        raise InputError(
            f"no family gives a Hugging Face form for the model type {model_type} with these keys\n"
            f"{DESCRIBE_THE_MODEL}"
        )


def _refuse_unknown_tensors(
    model: Model, family: Family, mapping: HuggingFace, classifier: Classifier | None
) -> None:
    """Refuses tensors that transformers has no place for, and would skip with a mere warning."""
    keys = list(model.full_keys())
    if any(key.endswith(LORA_LEAVES) for key in keys):
        raise InputError(LORA_IN_EXPORT_MESSAGE)
    if classifier and family.head in keys:
        raise InputError(
            f"a model for {classifier.task} has no place for {family.head}\n"
            "If the job does not use it, drop it with --rules."
        )
    unknown_keys = [
        key
        for key in keys
        if not has_place(key, family, is_classifier=classifier is not None)
        or patterns.has_any_pattern(mapping.refused, key)
    ]
    if unknown_keys:
        raise InputError(
            f"{mapping.architecture} has no place for {list_some(unknown_keys)}\n"
            f"The model is no plain {family.name}. {DESCRIBE_THE_MODEL}"
        )


def _refuse_missing_layers(
    model: Model, family: Family, mapping: HuggingFace, classifier: Classifier | None
) -> None:
    """Refuses a model that lacks a layer outside its transformer blocks, such as the final norm.

    transformers would give that layer its initial weights, with a mere warning.
    """
    keys = list(model.full_keys())
    needs_no_head = model.has_tied_head or classifier is not None
    before_blocks, after_blocks = entries.list_outer_entries(
        family, entries.find_block_stem(keys, family)
    )
    # Each entry is one layer of the family's pipeline, and `entry.model` is the prefix of its keys.
    for entry in [*before_blocks, *after_blocks]:
        is_needless_head = needs_no_head and family.head.startswith(entry.model)
        if not is_needless_head and not any(key.startswith(f"{entry.model}.") for key in keys):
            raise InputError(f"{mapping.architecture} needs {entry.model}, which the source lacks")
    for pattern in mapping.required:
        if not any(patterns.find_in_key(pattern, key) for key in keys):
            raise InputError(
                f"{mapping.architecture} needs {pattern}, which the source lacks\n"
                f"If another family describes the model, pass that as --family."
            )


def _note_unstated_settings(config: Config, mapping: HuggingFace, notes: Notes) -> None:
    """Warns of each setting that the config omits, if transformers lacks Paddle's default."""
    for key, default in mapping.other_defaults.items():
        if key not in config:
            needed = format_setting(key, mapping.fixed_in_transformers.get(key))
            text = (
                f"the job ran with {needed}, as transformers does, though its config does not "
                f"say so and the default is {format_setting(key, default)}"
            )
            notes.assume(Doubt(text, "Pass a --config that states it."))


def _add_router_biases(model: Model, mapping: HuggingFace, notes: Notes) -> Model:
    """Adds a bias of zeros to each router that lacks one. This does not change the routing."""
    if not mapping.router_bias:
        return model

    def add_biases(parameters: list[Parameter]) -> Iterator[EditedParameter]:
        keys = {parameter.key for parameter in parameters}
        for parameter in parameters:
            yield EditedParameter(parameter)
            bias_key = patterns.replace_patterns(parameter.key, mapping.router_bias.items())
            if bias_key not in keys:
                zeros = Tensor("float32", (1, parameter.shape[-1]))
                yield EditedParameter(Parameter(bias_key, name="", state={WEIGHT: (zeros,)}))

    new_model = edit_layers(model, add_biases)
    if set(new_model.full_keys()) != set(model.full_keys()):
        notes.add_notice("each router gets a bias of zeros, since transformers expects one")
    return new_model


def _fuse_for_transformers(model: Model, family: Family, mapping: HuggingFace) -> Model:
    """Fuses just the sublayers that transformers fuses, with the columns in transformers' order.

    If the source's files did not keep the state dict's order, the keys are also sorted into it.
    """
    model = unfuse_all(model, family)
    for fused_name, order in mapping.fused.items():
        model = fuse_sublayers(model, family.fusable[fused_name].parts, fused_name, order)
    if model.has_key_order:
        return model
    return entries.sort_in_family_order(model, family, mp=1)


def _drop_unsaved_tensors(
    model: Model, family: Family, mapping: HuggingFace, notes: Notes
) -> Model:
    """Drops what transformers does not save: a tied output layer, and buffers that it computes."""
    if any(patterns.has_any_pattern(mapping.ignored, key) for key in model.full_keys()):
        notes.add_notice("buffers that transformers computes for itself are left out")

    def is_unsaved(key: str) -> bool:
        if key == family.head:
            return model.has_tied_head
        return patterns.has_any_pattern(mapping.ignored, key)

    return drop_parameters(model, is_unsaved)


def _has_head_with_vocab_columns(model: Model, family: Family) -> bool:
    """Returns whether the model has an output layer that is [hidden, vocabulary]."""
    head = dict(model.parameters()).get(family.head)
    if head is None:
        return False
    return Splits(model, family).find_vocabulary_axis(family.head, head) == 1


def _rename_for_transformers(model: Model, family: Family, mapping: HuggingFace) -> Model:
    # The mapping starts from the root of the family's file, and the job may have used another.
    source_root = find_root_prefix(model, family)
    family_root = f"{family.file.root}."

    def rename_key(key: str) -> str:
        key = replace_prefix(key, source_root, family_root)
        key = patterns.replace_patterns(key, mapping.keys.items())
        return key.removeprefix(family_root) if mapping.omits_root else key

    return rename_keys(model, rename_key)
