"""Gives a model of Hugging Face transformers the form of a Paddle library.

A *family* describes an architecture, and the `huggingface` section of its file is the *mapping*. It
leads to the family's *plain* form, which is the same for every Paddle library. `built_family` is
the family as one such library builds it, with that library's keys and fusions.

The *root* is the first component of a model's keys, such as `model`, and the *head* is the output
layer. A *tied* head reuses the embedding table. `notes` collects what the user is to be told.
"""

from __future__ import annotations

from msgspec.structs import replace

from ..conventions import patterns
from ..conventions.config import Config, read_head_counts
from ..conventions.keys import NUMBERED_KEY
from ..conventions.stacks import is_stacked
from ..errors import InputError, list_some
from ..families.catalog import find_fusions_unknown_to_transformers, load_family
from ..families.classifiers import is_classifier
from ..families.family import Family
from ..families.schema import HuggingFace
from ..model.facts import Doubt
from ..model.model import Layer, Model
from ..model.notes import Notes
from . import classifiers, transformers_config
from .builds import convert_from_plain
from .dequantising import refuse_quantised
from .editing import drop_parameters, rename_keys
from .fusing import unfuse_all, unfuse_sublayers
from .key_lists import list_key_patterns
from .mtp_blocks import number_mtp_blocks_on
from .native_stacks import import_stacks
from .transformers_mapping import (
    DESCRIBE_THE_MODEL,
    has_place,
    note_library_warning,
    transpose_linear_weights,
)


def convert_from_transformers(
    model: Model, built_family: Family | None, stacks_experts: bool, notes: Notes
) -> Model:
    """Converts a Hugging Face model to the keys, shapes and config of a Paddle library.

    `stacks_experts` asks for each layer's MoE experts in stacked tensors, if the library has those.
    """
    source_config = model.config or {}
    refuse_export_only(built_family)
    if built_family is None or built_family.file.huggingface is None:
        model_type = source_config.get("model_type", "unknown")
        raise InputError(
            f"no family says how Paddle spells a Hugging Face model of type {model_type}\n"
            f"{DESCRIBE_THE_MODEL}"
        )
    mapping = built_family.file.huggingface
    family = built_family.plain
    refuse_quantised(model)
    note_library_warning(built_family, notes)

    paddle_config = transformers_config.import_config(source_config, family, mapping)
    model = drop_parameters(model, lambda key: patterns.has_any_pattern(mapping.ignored, key))
    model = _rename_for_paddle(model, family, mapping)
    if mapping.mtp_blocks:
        model = number_mtp_blocks_on(model, family, mapping.mtp_blocks)
    model = _gather_scattered_blocks(model)
    _check_unknown_matrices(model, family, notes)
    is_saved_by_pytorch = not find_fusions_unknown_to_transformers(model)
    classifier = classifiers.find_classifier(
        model, family, notes, is_saved_by_pytorch=is_saved_by_pytorch
    )
    if classifier:
        paddle_config |= classifiers.import_settings(classifier, paddle_config, family)
        model = classifiers.orient_weight(model, classifier, with_label_rows=False)
    model = _replace_config_and_head_counts(model, paddle_config)
    transposes_head = _will_head_have_vocab_columns(family, paddle_config)
    model = transpose_linear_weights(model, mapping, family.head, transposes_head)
    model = _unfuse_imported_sublayers(model, family, mapping, notes)
    if mapping.stacks:
        model = import_stacks(model, family)
    model = replace(model, config=transformers_config.add_measured_sizes(model, family, mapping))
    return convert_from_plain(model, built_family, stacks_experts)


def refuse_export_only(family: Family | None) -> None:
    """Refuses to give a Hugging Face model the form of a family that can only be exported."""
    if family is None or family.file.huggingface or family.file.export_only is None:
        return
    model_type = family.file.export_only.model_type
    raise InputError(
        f"{family.name} can be exported as {model_type}, but nothing can be imported into it\n"
        "To export it, pass --dst_layout huggingface and no --like. To import the export for a "
        f"job of {model_type}, pass --family {model_type} and no --like."
    )


def _replace_config_and_head_counts(model: Model, config: Config) -> Model:
    """Gives the model this config. Numbers of attention heads that it already has are kept."""
    if model.heads:
        heads = read_head_counts(config, model.heads.query, model.heads.kv)
    else:
        heads = read_head_counts(config, given_query=None, given_kv=None)
    return replace(model, config=config, heads=heads)


def _rename_for_paddle(model: Model, family: Family, mapping: HuggingFace) -> Model:
    renamings = list(mapping.aliases.items())
    # `mapping.keys` is applied in order on export, so it is undone in reverse order.
    for paddle_pattern, transformers_pattern in reversed(mapping.keys.items()):
        renamings.append((transformers_pattern, paddle_pattern))
    missing_root = _find_missing_root(model, family, mapping)
    head_key = patterns.replace_patterns(family.head, mapping.keys.items())

    def rename_key(key: str) -> str:
        if key != head_key:  # The output layer lies outside the root.
            key = missing_root + key
        return patterns.replace_patterns(key, renamings)

    return rename_keys(model, rename_key)


def _find_missing_root(model: Model, family: Family, mapping: HuggingFace) -> str:
    """Returns the prefix, such as `model.`, that the keys lack if only the body was saved.

    The body is the model without its output layer, and transformers loads such a save all the same.
    The result is empty if the keys already start with their root.
    """
    # `aliases` maps other forms of transformers' keys to the usual ones, so it covers this case.
    if mapping.has_several_roots:
        return ""
    first_pattern = next(iter(mapping.keys.values()), family.file.root)
    root_name, _, _ = first_pattern.partition(".")
    root = f"{root_name}."
    if any(key.startswith(root) for key in model.full_keys()):
        return ""
    return root


def _gather_scattered_blocks(model: Model) -> Model:
    """Puts all parameters into one layer if the model has several lists of blocks.

    A `Layer` is a group of parameters, and tensors are fused only within one. Only one list was
    grouped by block, so the files' order may have spread a block of another list over several
    layers. The layers are found anew after the import.
    """
    outer_layers = [layer for layer in model.layers if not layer.prefix]
    outer_keys = (parameter.key for layer in outer_layers for parameter in layer.parameters)
    if not any(map(NUMBERED_KEY.fullmatch, outer_keys)):
        return model
    parameters = [replace(parameter, key=key) for key, parameter in model.parameters()]
    return model.replace_layers([Layer(index=0, stage=0, parameters=tuple(parameters))])


def _check_unknown_matrices(model: Model, family: Family, notes: Notes) -> None:
    """Notes the assumption that matrices which the family does not know need no transposing.

    It refuses an unknown tensor that stacks all of a layer's experts.
    """
    ends_in_classifier = is_classifier(model, family)
    unknown_keys = [
        key
        for key, parameter in model.parameters()
        if len(parameter.shape) > 1 and not has_place(key, family, ends_in_classifier)
    ]
    stack_keys = [key for key in unknown_keys if is_stacked(key)]
    if stack_keys:
        raise InputError(
            f"{list_some(stack_keys, most=2)} hold the experts as transformers does in memory\n"
            "Save the model again with save_pretrained's default, save_original_format=True."
        )
    if unknown_keys:
        text = (
            f"Paddle's model holds {list_key_patterns(unknown_keys)} as transformers does, since "
            f"the family {family.name} has no rule for them"
        )
        notes.assume(Doubt(text, DESCRIBE_THE_MODEL))


def _will_head_have_vocab_columns(family: Family, paddle_config: Config) -> bool:
    """Returns whether Paddle's output layer is [hidden, vocabulary], which a tied one never is."""
    # The config's setting counts only if the family can tie its head (it has a `tied` section).
    if family.file.tied and paddle_config["tie_word_embeddings"]:
        return False
    match = family.match(family.head)
    return match is not None and match.rule.split == "column"


def _unfuse_imported_sublayers(
    model: Model, family: Family, mapping: HuggingFace, notes: Notes
) -> Model:
    """Takes apart what transformers fuses, and what an export by PaddleFormers has left fused."""
    for fused_name, order in mapping.fused.items():
        model = unfuse_sublayers(model, fused_name, family.fusable[fused_name].parts, order)
    leftover_names = find_fusions_unknown_to_transformers(model)
    if not leftover_names:
        return model
    name_list = list_some(sorted(leftover_names))
    notes.add_notice(f"PaddleFormers' export has left {name_list} fused, as it builds them")
    # The order of the fused columns does not depend on the target's library, so the family is
    # loaded from its `origin` (its name or file path) without naming a library.
    return unfuse_all(model, load_family(family.origin))
