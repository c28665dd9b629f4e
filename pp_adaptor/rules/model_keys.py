"""The keys of an unpipelined model, such as llama.layers.3.mlp.up_proj.weight."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from ..conventions import cuts
from ..errors import InputError
from ..families.family import Family
from ..families.schema import Entry
from ..model.checkpoint import Checkpoint, Layer, Parameter
from ..model.notes import Guess

_NUMBERED = re.compile(r"((?:[^.]+\.)*?)(0|[1-9]\d{0,4})\.(.+)", re.ASCII)
_BEFORE, _BLOCKS, _AFTER = range(3)


class _Group(NamedTuple):
    """Sorts as the layers do."""

    side: int
    place: int
    stage: int
    prefix: str = ""


def block_stem(keys: Iterable[str]) -> str | None:
    """What stands before the blocks' numbers: that of the list which holds the most keys."""
    stems = Counter(found[1] for key in keys if (found := _NUMBERED.fullmatch(key)))
    return stems.most_common(1)[0][0] if stems else None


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


def tied_keys(checkpoint: Checkpoint, family: Family | None) -> tuple[str, str] | None:
    """The keys of the word table and of the output layer that can be tied to it."""
    if not family or not family.file.tied:
        return None
    stem = block_stem(key for key, _ in checkpoint.parameters())
    return rooted(family.file.tied.table, family, stem), family.file.tied.head


def encode(checkpoint: Checkpoint, stage: int) -> Iterator[tuple[str, Parameter]]:
    """A stage's keys in the order of its state dict. A pipeline lists its shared layer first."""
    keys = [(e.prefix + p.key, p) for e in checkpoint.built_on(stage) for p in e.parameters]
    here = {key for key, p in keys if not p.tied_to}
    return iter(sorted(keys, key=lambda pair: not pair[1].tied_to or pair[1].tied_to in here))


def decode(
    base: Checkpoint, stages: Sequence[Sequence[Parameter]], family: Family | None
) -> Checkpoint:
    """Makes layers of each stage's parameters, which come with their full keys."""
    stem = block_stem(p.key for stage in stages for p in stage)
    before, after = outer_entries(family, stem)
    groups = _grouped(_with_tied_copies(stages, family, stem), stem, before, after)
    first_block = len(before) or int(any(group.side == _BEFORE for group in groups))
    count = max((group.place + 1 for group in groups if group.side == _BLOCKS), default=0)
    if base.lora and isinstance(configured := (base.config or {}).get("num_hidden_layers"), int):
        count = max(count, min(configured, 100_000))
    starts = (0, first_block, first_block + count)
    layers = [
        Layer(starts[side] + place, stage, tuple(held), prefix)
        for (side, place, stage, prefix), held in sorted(groups.items())
    ]
    if family and not base.ordered:
        layers = [in_family_order(layer, family, base.degrees.mp) for layer in layers]
    entries = max([starts[_AFTER] + len(after), *(layer.index + 1 for layer in layers)])
    pp = len(stages)
    found_cuts = cuts.observed(((layer.index, layer.stage) for layer in layers), pp, entries)
    guesses = dict(base.guesses)
    guesses.pop("entries", None)
    if not after:
        guesses["entries"] = Guess(f"the pipeline has {entries} entries", "--family or --like")
    return replace(
        base,
        degrees=replace(base.degrees, pp=pp, vp=(len(found_cuts) - 1) // pp),
        layers=tuple(layers),
        indexed=False,
        cuts=found_cuts,
        blocks=tuple(range(first_block, starts[_AFTER])),
        guesses=guesses,
    )


def _grouped(
    placed: Iterable[tuple[int, Parameter]],
    stem: str | None,
    before: list[Entry],
    after: list[Entry],
) -> dict[_Group, list[Parameter]]:
    """A key of no known entry goes with the key before it."""
    groups: dict[_Group, list[Parameter]] = defaultdict(list)
    side, place = _BEFORE, 0
    for stage, parameter in placed:
        if (found := _NUMBERED.fullmatch(parameter.key)) and found[1] == stem:
            side, place = _AFTER, 0
            block = _Group(_BLOCKS, int(found[2]), stage, f"{stem}{found[2]}.")
            groups[block].append(replace(parameter, key=found[3]))
        elif known := _entry_of(parameter.key, before, after):
            place = known[1] if known[0] == side else place
            groups[_Group(*known, stage)].append(parameter)
        else:
            groups[_Group(side, place, stage)].append(parameter)
    return groups


def regroup(checkpoint: Checkpoint, family: Family | None) -> Checkpoint:
    """Decodes the keys anew, after they have changed."""
    stages: list[list[Parameter]] = [[] for _ in range(checkpoint.degrees.pp)]
    for layer in checkpoint.layers:
        stages[layer.stage] += (replace(p, key=layer.prefix + p.key) for p in layer.parameters)
    return decode(checkpoint, stages, family)


def in_family_order(layer: Layer, family: Family, mp: int) -> Layer:
    return layer.holding(sorted(layer.parameters, key=lambda p: family.position(p.key, mp)))


def _entry_of(key: str, before: list[Entry], after: list[Entry]) -> tuple[int, int] | None:
    for side, entries in ((_BEFORE, before), (_AFTER, after)):
        for place, entry in enumerate(entries):
            if key.startswith(entry.model + "."):
                return side, place
    return None


def _with_tied_copies(
    stages: Sequence[Sequence[Parameter]], family: Family | None, stem: str | None
) -> Iterator[tuple[int, Parameter]]:
    """Some pipelines save their output layer under the word table's key."""
    tied = family.file.tied if family else None
    holders: dict[str, int] = {}
    for stage, parameters in enumerate(stages):
        for parameter in parameters:
            if (first := holders.setdefault(parameter.key, stage)) == stage:
                yield stage, parameter
            elif family and tied and parameter.key == rooted(tied.table, family, stem):
                yield stage, replace(parameter, key=tied.head, tied_to=parameter.key)
            else:
                raise InputError(
                    f"stages {first} and {stage} both hold {parameter.key}\n"
                    "If that is a tied word table, pass a --family that says so."
                )
