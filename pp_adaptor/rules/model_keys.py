"""The keys of an unpipelined model, such as llama.layers.3.mlp.up_proj.weight."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from ..errors import InputError
from ..model.checkpoint import Checkpoint, Layer, Parameter
from ..model.notes import Guess
from . import cuts
from .family import Family
from .family_schema import Entry

_NUMBERED = re.compile(r"((?:[^.]+\.)*?)(0|[1-9]\d{0,4})\.(.+)", re.ASCII)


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
    groups: dict[tuple[int, int, int, str], list[Parameter]] = defaultdict(list)
    holders: dict[str, int] = {}
    side, place = 0, 0
    for stage, parameters in enumerate(stages):
        for parameter in parameters:
            if holders.setdefault(parameter.key, stage) != stage:
                parameter = _tied_copy(parameter, holders[parameter.key], stage, family, stem)
            key = parameter.key
            if (found := _NUMBERED.fullmatch(key)) and found[1] == stem:
                side, place = 2, 0
                group = (1, int(found[2]), stage, f"{stem}{found[2]}.")
                groups[group].append(replace(parameter, key=found[3]))
            elif known := _entry_of(key, before, after):
                place = known[1] if known[0] == side else place
                groups[(*known, stage, "")].append(parameter)
            else:
                groups[side, place, stage, ""].append(parameter)
    first_block = len(before) or int(any(group[0] == 0 for group in groups))
    count = max((group[1] + 1 for group in groups if group[0] == 1), default=0)
    if base.lora and isinstance(configured := (base.config or {}).get("num_hidden_layers"), int):
        count = max(count, min(configured, 100_000))
    starts = (0, first_block, first_block + count)
    layers = [
        Layer(starts[side] + place, stage, tuple(held), prefix)
        for (side, place, stage, prefix), held in sorted(groups.items())
    ]
    if family and not base.ordered:
        layers = [in_family_order(layer, family, base.degrees.mp) for layer in layers]
    entries = max([starts[2] + len(after), *(layer.index + 1 for layer in layers)])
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
        blocks=tuple(range(first_block, starts[2])),
        guesses=guesses,
    )


def regroup(checkpoint: Checkpoint, family: Family | None) -> Checkpoint:
    """Decodes the keys anew, after they have changed."""
    stages: list[list[Parameter]] = [[] for _ in range(checkpoint.degrees.pp)]
    for layer in checkpoint.layers:
        stages[layer.stage] += (replace(p, key=layer.prefix + p.key) for p in layer.parameters)
    return decode(checkpoint, stages, family)


def in_family_order(layer: Layer, family: Family, mp: int) -> Layer:
    return layer.holding(sorted(layer.parameters, key=lambda p: family.position(p.key, mp)))


def _entry_of(key: str, before: list[Entry], after: list[Entry]) -> tuple[int, int] | None:
    for side, entries in ((0, before), (2, after)):
        for place, entry in enumerate(entries):
            if key.startswith(entry.model + "."):
                return side, place
    return None


def _tied_copy(
    parameter: Parameter, first: int, stage: int, family: Family | None, stem: str | None
) -> Parameter:
    """Some pipelines save their output layer under the word table's key."""
    tied = family.file.tied if family else None
    if not family or not tied or rooted(tied.table, family, stem) != parameter.key:
        raise InputError(
            f"stages {first} and {stage} both hold {parameter.key}\n"
            "If that is a tied word table, pass a --family that says so."
        )
    return replace(parameter, key=tied.head, tied_to=parameter.key)
