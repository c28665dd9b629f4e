"""This module merges a family file into the one that it extends, and applies a library's build.

A family file describes an architecture under *plain* keys, which no library has renamed and which
start with `model`. Its *rules* say how tensor parallelism splits the sublayers whose keys match a
pattern. A *build* says what one library, such as PaddleNLP, does differently: its *root*, which is
the first component of its keys, its other changes to the keys, its tensor names, and its own rules.

The *parts* of a fused sublayer are those that it replaces, as `q_proj` is a part of `qkv_proj`.
"""

from __future__ import annotations

import dataclasses
from dataclasses import replace
from typing import TypeVar

from ..conventions.config import TIE_KEY
from ..conventions.patterns import replace_patterns
from .argument_schema import Spelling
from .family import HEAD_KEY
from .library_schema import Launch, Library
from .schema import PLAIN_ROOT, Build, FamilyFile, HuggingFace, TensorRule

_Record = TypeVar("_Record", Build, Launch, Library, FamilyFile, Spelling)


def overlay_fields(base: _Record, overlay: _Record) -> _Record:
    """Returns the base, overridden by the fields that the overlay sets.

    Dicts are merged, `builds` and `launch` are merged recursively, and tensor rules are appended.
    Any other value replaces the base's, unless it is empty, zero or false.
    """
    changes = {}
    for field in dataclasses.fields(overlay):
        value = getattr(overlay, field.name)
        if not value:
            continue
        base_value = getattr(base, field.name)
        if isinstance(value, dict):
            value = base_value | value
        elif field.name in ("builds", "launch"):
            value = overlay_fields(base_value, value)
        elif field.name == "tensors":
            value = base_value + value
        changes[field.name] = value
    return replace(base, **changes)


def extend_family(base: FamilyFile, extension: FamilyFile) -> FamilyFile:
    """Returns the family that a file describes together with the base that it extends."""
    file = overlay_fields(base, extension)
    # A checkpoint's family is recognised by its config's model type, or by the key patterns in
    # `signature`. If these were inherited, a checkpoint of the base would match the extension too.
    file = replace(file, model_types=extension.model_types, signature=extension.signature)
    if extension.root and extension.root != base.root:
        # The base's `huggingface` section maps keys under the old root, so it is not inherited.
        file = replace(file, huggingface=extension.huggingface, export_only=extension.export_only)
    if extension.libraries:
        builds = {}
        for name, build in extension.libraries.items():
            builds[name] = overlay_fields(base.libraries.get(name, Build()), build)
        file = replace(file, libraries=builds)
    return file


def apply_build(file: FamilyFile, library: Library, build: Build) -> FamilyFile:
    """Returns the family with a library's root, rules and settings.

    A rule with several patterns is expanded into one rule per pattern. The `_with_mp` fields apply
    only under tensor parallelism: the order in which sublayers are constructed, and an assumption
    to print. The vocabulary is padded to a multiple of `vocab_multiple` times mp.
    """
    rules = []
    for rule in _add_rules_for_parts([*file.tensors, *build.tensors]):
        for pattern in rule.match:
            rules.append(_apply_build_to_rule(rule, pattern, library, build))

    never_ties_embeddings = build.fixed_settings.get(TIE_KEY) is False
    if never_ties_embeddings:
        file = replace(file, tied=None)
    library_root = library.root.replace("{family}", file.name)
    root = build.root or file.root or library_root or PLAIN_ROOT
    return replace(
        _move_family_to_root(file, root),
        tensors=rules,
        architecture=_choose_class_name(file, build),
        order_with_mp=build.order_with_mp or file.order_with_mp,
        assumed_with_mp=build.assumed_with_mp or file.assumed_with_mp,
        vocab_multiple=file.vocab_multiple or library.vocab_multiple,
    )


def _choose_class_name(file: FamilyFile, build: Build) -> str:
    """Returns the name of the model's class, which by default is the same as in transformers."""
    class_name = build.architecture or file.architecture
    if not class_name and file.huggingface:
        return file.huggingface.architecture
    return class_name


def _apply_build_to_rule(
    rule: TensorRule, pattern: str, library: Library, build: Build
) -> TensorRule:
    """Returns the rule for just one of its patterns, with the build's overrides for it."""
    is_output_layer = HEAD_KEY.startswith(f"{pattern}.")
    if is_output_layer and rule.split == "vocab" and library.head == "hidden_by_vocab":
        # This library's output layer is [hidden, vocabulary], so its columns are what is split.
        # `vocabulary=True` records that one of its axes is still the vocabulary.
        rule = replace(rule, split="column", vocabulary=True)
    # The plain pattern stays, since a model has plain keys on its way to or from another library.
    patterns = [pattern]
    library_pattern = replace_patterns(pattern, build.keys.items())
    if library_pattern != pattern:
        patterns.append(library_pattern)
    return replace(
        rule,
        match=patterns,
        whole_if_indivisible=rule.whole_if_indivisible or pattern in build.whole_if_indivisible,
        config_flag=build.config_flags.get(pattern, rule.config_flag),
        trainer_name=build.names.get(pattern, rule.trainer_name),
        trainer_pipe_name=build.pipe_names.get(pattern, rule.trainer_pipe_name),
    )


def _add_rules_for_parts(rules: list[TensorRule]) -> list[TensorRule]:
    """Adds a rule for each part that has none, which splits it like its fused sublayer."""
    listed_patterns = set()
    # One rule's `parts` apply to every fused sublayer of the same name, such as an expert's.
    parts_by_name = {}
    for rule in rules:
        listed_patterns.update(rule.match)
        if rule.parts:
            for pattern in rule.match:
                _, _, fused_name = pattern.rpartition(".")
                parts_by_name[fused_name] = rule.parts

    all_rules = []
    for rule in rules:
        all_rules.append(rule)
        if rule.fused:
            all_rules += _make_part_rules(rule, parts_by_name, listed_patterns)
    return all_rules


def _make_part_rules(
    fused_rule: TensorRule, parts_by_name: dict[str, list[str]], listed_patterns: set[str]
) -> list[TensorRule]:
    """Returns rules for those parts of one rule's fused sublayers that are not listed already."""
    part_rules = []
    for pattern in fused_rule.match:
        _, _, fused_name = pattern.rpartition(".")
        for position, part_name in enumerate(parts_by_name.get(fused_name, [])):
            part_pattern = pattern.removesuffix(fused_name) + part_name
            if part_pattern in listed_patterns:
                continue
            heads = fused_rule.heads
            if heads and position == 0:  # The first part of fused attention holds the queries.
                heads = "query"
            part_rules.append(TensorRule([part_pattern], fused_rule.split, heads=heads))
    return part_rules


def _move_family_to_root(file: FamilyFile, root: str) -> FamilyFile:
    """Returns the family with another first component in all the full keys that it names.

    These are the key prefix of each pipeline entry (`entry.model`), the key of the tied embedding
    (`tied.table`), and the keys of the `huggingface` section.
    """
    old_root = file.root or PLAIN_ROOT
    pipeline = []
    for entry in file.pipeline:
        pipeline.append(replace(entry, model=replace_key_root(entry.model, old_root, root)))
    tied = file.tied
    if tied:
        tied = replace(tied, table=replace_key_root(tied.table, old_root, root))
    huggingface = file.huggingface
    if huggingface and root != old_root:
        huggingface = _move_huggingface_keys_to_root(huggingface, old_root, root)
    return replace(file, root=root, pipeline=pipeline, tied=tied, huggingface=huggingface)


def _move_huggingface_keys_to_root(
    huggingface: HuggingFace, old_root: str, root: str
) -> HuggingFace:
    """Returns the `huggingface` section, with the Paddle side of its key map under the new root."""
    keys = {}
    for paddle_key, transformers_key in huggingface.keys.items():
        keys[replace_key_root(paddle_key, old_root, root)] = transformers_key
    if not keys or old_root in keys:
        # Paddle's keys and transformers' differ in nothing but the root, as in {llama: model}.
        keys = {root: PLAIN_ROOT}
    return replace(huggingface, keys=keys)


def replace_key_root(key: str, old_root: str, new_root: str) -> str:
    """Replaces a leading `old_root` with `new_root`. If either is empty, the key is unchanged."""
    if old_root and new_root and key.startswith(f"{old_root}."):
        return new_root + key.removeprefix(old_root)
    return key
