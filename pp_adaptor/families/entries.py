"""A family's pipeline: which of the unpipelined model's keys belong to which entry."""

from __future__ import annotations

from collections.abc import Iterable

from msgspec.structs import replace

from ..conventions import patterns
from ..conventions.keys import NUMBERED, block_stem
from ..errors import InputError, some
from ..model.model import LOSS_INDEX, Layer, Model, Parameter
from .family import Family
from .schema import Entry

ADVICE = "Pass --like with a checkpoint of the target job, or a --family with a pipeline section."


def stem_of(keys: Iterable[str], family: Family | None) -> str | None:
    """What stands before the blocks' numbers. A vision tower may have more keys than they."""
    keys, pipeline = list(keys), family.file.pipeline if family else []
    own = next((f"{entry.model}." for entry in pipeline if entry.blocks), "")
    return block_stem([key for key in keys if key.startswith(own)] or keys)


def block_numbers(model: Model, family: Family | None, holding: str = "") -> set[int]:
    """As an unpipelined model's keys have them: of all blocks, or of those with that sublayer."""
    stem = stem_of(model.full_keys(), family)
    keys = (key for key in model.full_keys() if not holding or patterns.find(holding, key))
    return {int(found[2]) for found in map(NUMBERED.fullmatch, keys) if found and found[1] == stem}


def rooted(key: str, family: Family, stem: str | None) -> str:
    """One of the family's keys under this model's own root: some libraries call it `model`."""
    root = family.file.root
    blocks = next((e.model for e in family.file.pipeline if e.blocks), "")
    tail = blocks.removeprefix(root) + "."
    if root and stem and stem.endswith(tail) and key.startswith(root + "."):
        return stem.removesuffix(tail) + key.removeprefix(root)
    return key


def outer_entries(family: Family | None, stem: str | None) -> tuple[list[Entry], list[Entry]]:
    """The family's entries before the blocks, and after them."""
    if not family or not family.file.pipeline:
        return [], []
    entries = [
        Entry(rooted(e.model, family, stem), e.entry, e.blocks) for e in family.file.pipeline
    ]
    at = next(n for n, entry in enumerate(entries) if entry.blocks)
    return entries[:at], entries[at + 1 :]


def tied_keys(model: Model, family: Family | None) -> tuple[str, str] | None:
    """The keys of the word table and of the output layer that can be tied to it."""
    if not family or not family.file.tied:
        return None
    return rooted(
        family.file.tied.table, family, stem_of(model.full_keys(), family)
    ), family.file.tied.head


def in_family_order(model: Model, family: Family, mp: int) -> Model:
    """Lists each layer's parameters as the family's model does."""
    return model.replace_layers(
        layer.replace_parameters(sorted(layer.parameters, key=lambda p: family.position(p.key, mp)))
        for layer in model.layers
    )


def unpipelined_keys(model: Model, blocks: tuple[int, ...], family: Family) -> dict[int, list[str]]:
    """For each entry's index, its parameters' keys. A shared layer's later uses have none."""
    before, after = outer_entries(family, None)
    stem = next(entry.model for entry in family.file.pipeline if entry.blocks)
    numbers = {index: number for number, index in enumerate(blocks)}
    first_block, keys, shared = min(numbers, default=0), {}, set()
    for layer in model.layers:
        if layer.shared_name in shared:
            continue
        shared |= {layer.shared_name} - {""}
        if layer.index in numbers:
            keys[layer.index] = [f"{stem}.{numbers[layer.index]}.{p.key}" for p in layer.parameters]
            continue
        entries = before if layer.index < first_block else after
        keys[layer.index] = _outer_keys(layer, [] if layer.index == LOSS_INDEX else entries, family)
    return keys


def _outer_keys(layer: Layer, entries: list[Entry], family: Family) -> list[str]:
    """Takes entries off the list, up to the first that all of the layer's parameters fit."""
    while entries:
        entry = entries.pop(0)
        found = [key for p in layer.parameters if (key := _unpipelined_key(entry, p, family))]
        if len(found) == len(layer.parameters):
            return found
    held = some(layer.prefix + p.key for p in layer.parameters)
    raise InputError(f"the unpipelined {family.name} has no place for {held}\n{ADVICE}")


def _unpipelined_key(entry: Entry, parameter: Parameter, family: Family) -> str | None:
    """None if the parameter cannot be of this entry."""
    own = family.match(f"{entry.model}.weight")
    if own is None:  # The entry has sublayers.
        key = f"{entry.model}.{parameter.key}"
        return key if family.match(key) else None
    leaf = parameter.key.removeprefix(entry.model.rpartition(".")[2] + ".")
    is_vector_wanted = own.rule.split == "replicated" or leaf == "bias"
    is_sure = leaf != parameter.key or is_vector_wanted == (len(parameter.shape) == 1)
    return f"{entry.model}.{leaf}" if "." not in leaf and is_sure else None


def in_its_entry(parameter: Parameter, entries: list[Entry], family: Family) -> Parameter:
    """The other way: the parameter under the key that it has within a pipeline's entry."""
    for entry in entries:
        if parameter.key.startswith(f"{entry.model}."):
            key = entry.entry + parameter.key.removeprefix(entry.model)
            return replace(parameter, key=key.removeprefix("."))
    raise InputError(f"a pipeline of {family.name} has no place for {parameter.key}\n{ADVICE}")
