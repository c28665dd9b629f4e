"""Finds the layers, blocks and cuts in the keys of an unpipelined model."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from ..conventions import cuts
from ..conventions.keys import NUMBERED
from ..errors import InputError
from ..families.entries import in_family_order, outer_entries, rooted, stem_of
from ..families.family import Family
from ..families.pipe_entries import find_blocks_after_norm
from ..families.schema import Entry
from ..model.facts import assumed, proved, recorded
from ..model.job import Job
from ..model.model import Adapter, Layer, Model, Parameter

_BEFORE, _BLOCKS, _AFTER = range(3)


class _LayerPlace(NamedTuple):
    """Sorts as the layers do."""

    side: int
    place: int
    stage: int
    prefix: str = ""


def decode(
    model: Model, job: Job, stages: Sequence[Sequence[Parameter]], family: Family | None
) -> tuple[Model, Job]:
    """Makes layers of each stage's parameters, which come with their full keys."""
    stem = stem_of((p.key for stage in stages for p in stage), family)
    before, after = outer_entries(family, stem)
    groups = _grouped(_with_tied_copies(stages, family, stem), stem, before, after)
    first_block = len(before) or int(any(group.side == _BEFORE for group in groups))
    starts = (0, first_block, first_block + _block_count(groups, model))
    model = model.replace_layers(
        Layer(starts[side] + place, stage, tuple(held), prefix)
        for (side, place, stage, prefix), held in sorted(groups.items())
    )
    if family and not model.has_key_order:
        model = in_family_order(model, family, job.mp.value)
    places, pp = [(layer.index, layer.stage) for layer in model.layers], len(stages)
    entries = max(starts[_AFTER] + len(after), max(places, default=(-1, 0))[0] + 1)
    blocks = recorded(tuple(range(first_block, starts[_AFTER])))
    outlined = job.replace_pipeline(entry_count=assumed(entries), blocks=blocks)
    late_blocks = find_blocks_after_norm(model, outlined)  # Their stages are no further chunks.
    found = cuts.observed((place for place in places if place[0] not in late_blocks), pp, entries)
    text = "" if after else f"the pipeline has {entries} entries"
    return model, job.replace_parallelism(
        pp=job.pp if job.pp.value == pp else proved(pp), vp=proved((len(found) - 1) // pp)
    ).replace_pipeline(
        entry_count=assumed(entries, text, "If not, pass --family, --model or --like."),
        blocks=blocks,
        cuts=proved(found),
    )


def _block_count(groups: Iterable[_LayerPlace], model: Model) -> int:
    count = max((group.place + 1 for group in groups if group.side == _BLOCKS), default=0)
    configured = (model.config or {}).get("num_hidden_layers")
    # A LoRA need not touch every block.
    is_partial = isinstance(model, Adapter) and isinstance(configured, int)
    return max(count, min(configured, 100_000)) if is_partial and configured else count


def _grouped(
    placed: Iterable[tuple[int, Parameter]],
    stem: str | None,
    before: list[Entry],
    after: list[Entry],
) -> dict[_LayerPlace, list[Parameter]]:
    """A key of no known entry goes with the key before it."""
    groups: dict[_LayerPlace, list[Parameter]] = defaultdict(list)
    side, place = _BEFORE, 0
    for stage, parameter in placed:
        if (found := NUMBERED.fullmatch(parameter.key)) and found[1] == stem:
            side, place = _AFTER, 0
            block = _LayerPlace(_BLOCKS, int(found[2]), stage, f"{stem}{found[2]}.")
            groups[block].append(replace(parameter, key=found[3]))
        elif known := _entry_of(parameter.key, before, after):
            place = known[1] if known[0] == side else place
            groups[_LayerPlace(*known, stage)].append(parameter)
        else:
            groups[_LayerPlace(side, place, stage)].append(parameter)
    return groups


def decoded_anew(model: Model, job: Job, family: Family | None, mp: int) -> tuple[Model, Job]:
    """After the keys have changed. `mp` is the number of parts that the tensors are now in."""
    stages: list[list[Parameter]] = [[] for _ in range(job.pp.value)]
    for layer in model.layers:
        stages[layer.stage] += (replace(p, key=layer.prefix + p.key) for p in layer.parameters)
    model, decoded = decode(model, job.replace_parallelism(mp=proved(mp)), stages, family)
    return model, decoded.replace_parallelism(mp=job.mp)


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
