"""This module relates the keys of a pipeline's entries to those of the unpipelined model.

A pipeline is a list of *entries*, and its keys start with an entry's index: `3.mlp.up_proj.weight`.
The unpipelined model calls the same weight `model.layers.2.mlp.up_proj.weight`. A family's
`pipeline` section says which part of the model each entry is. (A *family* is a YAML description of
an architecture.) A `Layer` holds one entry's parameters, and has that entry's index.

The *blocks* are the repeated transformer layers, and their *stem* is what stands before their
numbers, here `model.layers.`. The *outer* entries are the others, such as the embedding and the
output layer. The *root* is the first component of the keys, here `model`.
"""

from __future__ import annotations

from collections.abc import Iterable

from msgspec.structs import replace

from ..conventions import patterns
from ..conventions.keys import find_commonest_stem, find_numbered_prefixes
from ..errors import InputError, list_some
from ..model.model import LOSS_INDEX, Layer, Model, Parameter
from .family import Family
from .schema import FamilyEntry

PIPELINE_ADVICE = (
    "Pass --like with a checkpoint of the target job, or a --family with a pipeline section."
)


def _get_blocks_key(family: Family) -> str:
    """Returns the key of the family's list of blocks, or "" if the family has no pipeline."""
    for entry in family.file.pipeline:
        if entry.blocks:
            return entry.model
    return ""


def find_block_stem(keys: Iterable[str], family: Family | None) -> str | None:
    """Returns the stem of the blocks among these keys, or None if no key has a number."""
    keys = list(keys)
    if family and family.file.pipeline:
        # The family's stem is preferred to the commonest one, since a vision tower's numbered
        # layers may have more keys than the language model's blocks.
        family_stem = f"{_get_blocks_key(family)}."
        block_keys = [key for key in keys if key.startswith(family_stem)]
        if block_keys:
            return find_commonest_stem(block_keys)
    return find_commonest_stem(keys)


def find_block_numbers(model: Model, family: Family | None, with_sublayer: str = "") -> set[int]:
    """Returns the numbers of an unpipelined model's blocks.

    If `with_sublayer` is given, only the blocks with a key that matches that pattern count.
    """
    keys = list(model.full_keys())
    stem = find_block_stem(keys, family)
    if with_sublayer:
        keys = [key for key in keys if patterns.find_in_key(with_sublayer, key)]
    prefixes = set(find_numbered_prefixes(keys))
    return {numbered.number for numbered in prefixes if numbered and numbered.stem == stem}


def move_to_model_root(key: str, family: Family, stem: str | None) -> str:
    """Replaces the root of a key from the family file with the root that the model uses.

    If the family has `llama.layers` but the stem is `model.layers.`, then `llama.norm` becomes
    `model.norm`.
    """
    family_root = family.file.root
    if not family_root or not stem or not key.startswith(f"{family_root}."):
        return key
    stem_after_root = _get_blocks_key(family).removeprefix(family_root) + "."
    if not stem.endswith(stem_after_root):  # The two differ in more than their roots.
        return key
    model_root = stem.removesuffix(stem_after_root)
    return model_root + key.removeprefix(family_root)


def list_outer_entries(
    family: Family | None, stem: str | None
) -> tuple[list[FamilyEntry], list[FamilyEntry]]:
    """Returns the family's entries before and after the blocks, renamed to the stem's root."""
    if family is None:
        return [], []
    entries_before: list[FamilyEntry] = []
    entries_after: list[FamilyEntry] = []
    current_side = entries_before
    for entry in family.file.pipeline:
        if entry.blocks:
            current_side = entries_after
        else:
            model_key = move_to_model_root(entry.model, family, stem)
            current_side.append(FamilyEntry(model=model_key, entry=entry.entry))
    return entries_before, entries_after


def find_table_and_head_keys(model: Model, family: Family | None) -> tuple[str, str] | None:
    """Returns the keys of the embedding table and the output layer, if the family can tie them."""
    if family is None or family.file.tied is None:
        return None
    stem = find_block_stem(model.full_keys(), family)
    table_key = move_to_model_root(family.file.tied.table, family, stem)
    return table_key, family.file.tied.head


def sort_in_family_order(model: Model, family: Family, mp: int) -> Model:
    """Returns the model with each layer's parameters in the order in which they are built.

    That order can depend on `mp`, the tensor-parallel degree.
    """
    layers = []
    for layer in model.layers:
        parameters = sorted(layer.parameters, key=lambda p: family.make_sort_key(p.key, mp))
        layers.append(layer.replace_parameters(parameters))
    return model.replace_layers(layers)


def find_unpipelined_keys(
    model: Model, blocks: tuple[int, ...], family: Family
) -> dict[int, list[str]]:
    """Returns, for each entry's index, the keys of its parameters in the unpipelined model.

    `blocks` are the indexes of the entries that are blocks. A layer that several entries share is
    listed only for the first of them.
    """
    entries_before, entries_after = list_outer_entries(family, stem=None)
    blocks_key = _get_blocks_key(family)
    block_number_by_index = {index: number for number, index in enumerate(blocks)}
    first_block_index = min(blocks, default=0)
    seen_shared_names = set()
    keys_by_index = {}
    for layer in model.layers:
        if layer.shared_name in seen_shared_names:
            continue
        if layer.shared_name:
            seen_shared_names.add(layer.shared_name)
        if layer.index in block_number_by_index:
            block_key = f"{blocks_key}.{block_number_by_index[layer.index]}"
            keys = [f"{block_key}.{parameter.key}" for parameter in layer.parameters]
        elif layer.index == LOSS_INDEX:  # A loss layer is no entry, so no family describes it.
            raise _make_no_place_error(layer, family)
        elif layer.index < first_block_index:
            keys = _take_outer_entry(layer, entries_before, family)
        else:
            keys = _take_outer_entry(layer, entries_after, family)
        keys_by_index[layer.index] = keys
    return keys_by_index


def _take_outer_entry(layer: Layer, unused_entries: list[FamilyEntry], family: Family) -> list[str]:
    """Returns a layer's unpipelined keys under the first entry that fits all its parameters.

    That entry and those before it are removed from `unused_entries`. The layers come in the order
    of the family's entries, so no later layer can be one of them.
    """
    while unused_entries:
        entry = unused_entries.pop(0)
        keys = []
        for parameter in layer.parameters:
            key = _find_key_under_entry(parameter, entry, family)
            if key is not None:
                keys.append(key)
        if len(keys) == len(layer.parameters):
            return keys
    raise _make_no_place_error(layer, family)


def _make_no_place_error(layer: Layer, family: Family) -> InputError:
    keys = list_some(layer.prefix + parameter.key for parameter in layer.parameters)
    return InputError(f"the unpipelined {family.name} has no place for {keys}\n{PIPELINE_ADVICE}")


def _find_key_under_entry(parameter: Parameter, entry: FamilyEntry, family: Family) -> str | None:
    """Returns the parameter's unpipelined key if it can belong to this outer entry, or None."""
    # `entry.model` is the entry's prefix in the unpipelined model. `match` finds a key's rule.
    entry_match = family.match(f"{entry.model}.weight")
    if entry_match is None:
        # The entry has no weight of its own, so it is a container of sublayers.
        key = f"{entry.model}.{parameter.key}"
        return key if family.match(key) else None

    # The entry is one sublayer, such as `model.norm`. Its key is `norm.weight`, or just `weight`.
    _, _, sublayer_name = entry.model.rpartition(".")
    leaf = parameter.key.removeprefix(f"{sublayer_name}.")
    if "." in leaf:  # The parameter lies in some other sublayer.
        return None
    if leaf == parameter.key:
        # The key names no sublayer, so only the shape tells a norm from an output layer. A norm's
        # weight is a vector, and its rule replicates it over the tensor-parallel ranks.
        expects_vector = entry_match.rule.split == "replicated" or leaf == "bias"
        is_vector = len(parameter.shape) == 1
        if is_vector != expects_vector:
            return None
    return f"{entry.model}.{leaf}"


def move_into_entry(parameter: Parameter, entries: list[FamilyEntry], family: Family) -> Parameter:
    """Renames an unpipelined model's parameter to the key that it has within its outer entry.

    The prefix `entry.model` is replaced with `entry.entry`. For example, `model.norm.weight`
    becomes `norm.weight`, or just `weight` if `entry.entry` is empty.
    """
    for entry in entries:
        if parameter.key.startswith(f"{entry.model}."):
            prefix_in_entry = entry.entry
            key = prefix_in_entry + parameter.key.removeprefix(entry.model)
            # An empty prefix leaves a dot in front, as in `.weight`.
            return replace(parameter, key=key.removeprefix("."))
    raise InputError(
        f"a pipeline of {family.name} has no place for {parameter.key}\n{PIPELINE_ADVICE}"
    )
