"""Finds the layers, blocks and cuts in the keys of an unpipelined model.

A pipeline is a list of *entries*. A Layer holds one entry's parameters, and the *cuts* are the
indexes at which the list is divided among the stages.

A library's pipelined model saves each stage under the keys of the plain model, so the keys do not
show the entries' indexes. The *blocks*, which are the transformer layers, have numbers after a
common *stem*, here `llama.layers.`. The model's *family*, a YAML description of its architecture,
lists the *outer* entries, before and after the blocks:

    llama.embed_tokens.weight             entry 0
    llama.layers.0.mlp.up_proj.weight     entry 1
    llama.layers.1.mlp.up_proj.weight     entry 2
    llama.norm.weight                     entry 3
    lm_head.weight                        entry 4

A job's fields are `Fact`s: a `.value` that is marked as given, recorded, proved or assumed.
"""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from ..conventions import cuts
from ..conventions.keys import find_numbered_prefixes
from ..errors import InputError
from ..families.classifiers import is_classifier_key
from ..families.entries import (
    find_block_stem,
    list_outer_entries,
    move_to_model_root,
    sort_in_family_order,
)
from ..families.family import Family
from ..families.pipe_entries import find_blocks_after_norm
from ..families.schema import FamilyEntry
from ..model.facts import Fact, assumed, proved, recorded
from ..model.job import Blocks, Job
from ..model.model import Adapter, Layer, Model, Parameter

# A pipeline has these three sections, in this order.
_BEFORE_BLOCKS = 0
_BLOCKS = 1
_AFTER_BLOCKS = 2

_MAX_CONFIGURED_BLOCKS = 100_000
"""A config's number of layers is capped at this, so that a damaged one cannot fill the memory."""


class _LayerPlace(NamedTuple):
    """A place says which layer a parameter belongs to. Places sort in the pipeline's order."""

    section: int
    offset: int
    """`offset` counts the entries from the start of the section."""
    stage: int
    prefix: str = ""
    """`prefix`, such as `llama.layers.0.`, is stripped from a block's keys. Others have none."""


def decode_model_keys(
    model: Model, job: Job, stages: Sequence[Sequence[Parameter]], family: Family | None
) -> tuple[Model, Job]:
    """Returns the model with its layers, and the job with its entries, blocks and cuts.

    `stages` holds each stage's parameters under their full keys.
    """
    keys = (parameter.key for stage in stages for parameter in stage)
    stem = find_block_stem(keys, family)
    entries_before, entries_after = list_outer_entries(family, stem)
    staged_parameters = list(_iterate_staged_parameters(stages, family, stem))
    groups = _group_by_layer(staged_parameters, stem, entries_before, entries_after, family)

    blocks_start = _count_entries_before_blocks(groups, entries_before)
    blocks_end = blocks_start + _count_blocks(groups, model)
    model = model.replace_layers(_make_layers(groups, blocks_start, blocks_end))
    if family and not model.has_key_order:  # The files did not keep the state dict's order.
        model = sort_in_family_order(model, family, job.mp.value)

    last_index = max((layer.index for layer in model.layers), default=-1)
    entry_count = max(blocks_end + len(entries_after), last_index + 1)
    blocks: Blocks = tuple(range(blocks_start, blocks_end))
    job = job.replace_pipeline(
        entry_count=_assume_entry_count(entry_count, entries_after), blocks=recorded(blocks)
    )
    return model, _infer_cuts(model, job, len(stages))


def decode_changed_keys(
    model: Model, job: Job, family: Family | None, mp: int
) -> tuple[Model, Job]:
    """Finds the layers again, after the model's keys have changed.

    `mp` is the number of tensor-parallel parts that each tensor is now in, which need not be the
    job's degree.
    """
    stages: list[list[Parameter]] = [[] for _ in range(job.pp.value)]
    for layer in model.layers:
        for parameter in layer.parameters:
            stages[layer.stage].append(replace(parameter, key=layer.prefix + parameter.key))
    job_at_present_mp = job.replace_parallelism(mp=proved(mp))
    model, decoded_job = decode_model_keys(model, job_at_present_mp, stages, family)
    return model, decoded_job.replace_parallelism(mp=job.mp)


def _iterate_staged_parameters(
    stages: Sequence[Sequence[Parameter]], family: Family | None, stem: str | None
) -> Iterator[tuple[int, Parameter]]:
    """Yields each parameter with its stage, and refuses a key that two stages hold.

    The exception is the embedding table, under whose key some pipelines save their tied output
    layer. The later stage's copy gets the output layer's own key.
    """
    tie = family.file.tied if family else None
    first_stages: dict[str, int] = {}
    for stage, parameters in enumerate(stages):
        for parameter in parameters:
            first_stage = first_stages.setdefault(parameter.key, stage)
            if first_stage == stage:
                yield stage, parameter
            elif family and tie and parameter.key == move_to_model_root(tie.table, family, stem):
                yield stage, replace(parameter, key=tie.head, tied_to=parameter.key)
            else:
                raise InputError(
                    f"stages {first_stage} and {stage} both hold {parameter.key}\n"
                    "If that is a tied word table, pass a --family that says so."
                )


def _group_by_layer(
    staged_parameters: Sequence[tuple[int, Parameter]],
    stem: str | None,
    entries_before: list[FamilyEntry],
    entries_after: list[FamilyEntry],
    family: Family | None,
) -> dict[_LayerPlace, list[Parameter]]:
    """Sorts the parameters into layers. A key of no known entry goes with the key before it."""
    groups: dict[_LayerPlace, list[Parameter]] = defaultdict(list)
    # These two say where an unknown key would go. Right after a block, that is the next section.
    current_section = _BEFORE_BLOCKS
    current_offset = 0
    numbered_prefixes = find_numbered_prefixes(parameter.key for _, parameter in staged_parameters)
    for (stage, parameter), numbered in zip(staged_parameters, numbered_prefixes):
        if numbered and numbered.stem == stem:
            block = _LayerPlace(_BLOCKS, numbered.number, stage, numbered.prefix)
            # Every block has the same keys, and sharing their text saves memory.
            key_in_block = sys.intern(parameter.key.removeprefix(numbered.prefix))
            groups[block].append(replace(parameter, key=key_in_block))
            current_section = _AFTER_BLOCKS
            current_offset = 0
            continue
        place = _find_outer_entry(parameter.key, stage, entries_before, entries_after)
        if place is None and entries_after and is_classifier_key(parameter.key, family):
            # It stands where the output layer would, whatever the order of the files.
            place = _LayerPlace(_AFTER_BLOCKS, len(entries_after) - 1, stage)
        if place is None:
            place = _LayerPlace(current_section, current_offset, stage)
        elif place.section == current_section:
            current_offset = place.offset
        groups[place].append(parameter)
    return groups


def _find_outer_entry(
    key: str, stage: int, entries_before: list[FamilyEntry], entries_after: list[FamilyEntry]
) -> _LayerPlace | None:
    """Returns the place of the family's entry that has this key, before or after the blocks."""
    for section, entries in ((_BEFORE_BLOCKS, entries_before), (_AFTER_BLOCKS, entries_after)):
        for offset, entry in enumerate(entries):
            key_prefix = entry.model + "."  # An example is `llama.norm.`.
            if key.startswith(key_prefix):
                return _LayerPlace(section, offset, stage)
    return None


def _count_entries_before_blocks(
    places: Iterable[_LayerPlace], entries_before: list[FamilyEntry]
) -> int:
    """Counts the family's entries. Without any, all keys before the blocks make one entry."""
    if entries_before:
        return len(entries_before)
    has_keys_before = any(place.section == _BEFORE_BLOCKS for place in places)
    return 1 if has_keys_before else 0


def _count_blocks(places: Iterable[_LayerPlace], model: Model) -> int:
    count = max((place.offset + 1 for place in places if place.section == _BLOCKS), default=0)
    configured_count = (model.config or {}).get("num_hidden_layers")
    # A LoRA need not touch every block, so its keys may show too few.
    if isinstance(model, Adapter) and isinstance(configured_count, int):
        return max(count, min(configured_count, _MAX_CONFIGURED_BLOCKS))
    return count


def _make_layers(
    groups: dict[_LayerPlace, list[Parameter]], blocks_start: int, blocks_end: int
) -> Iterator[Layer]:
    section_starts = {_BEFORE_BLOCKS: 0, _BLOCKS: blocks_start, _AFTER_BLOCKS: blocks_end}
    for place in sorted(groups):
        index = section_starts[place.section] + place.offset
        yield Layer(index, place.stage, tuple(groups[place]), place.prefix)


def _assume_entry_count(entry_count: int, entries_after: list[FamilyEntry]) -> Fact[int]:
    """Returns the pipeline's length, marked as assumed.

    Unless a family lists the last entries, it carries a warning, shown if the target depends on it.
    """
    if entries_after:
        return assumed(entry_count)
    text = f"the pipeline has {entry_count} entries"
    return assumed(entry_count, text, "If not, pass --family, --model or --like.")


def _infer_cuts(model: Model, job: Job, pp: int) -> Job:
    """Returns the job with the cuts, and the pp and vp, that put its layers on their stages."""
    # Some blocks, such as those for multi-token prediction, run after the final norm. Their
    # indexes come before the norm's, so the stages would seem to go backwards, as with vp > 1.
    late_blocks = find_blocks_after_norm(model, job)
    layers = [layer for layer in model.layers if layer.index not in late_blocks]
    indexes_and_stages = [(layer.index, layer.stage) for layer in layers]
    source_cuts = cuts.infer_cuts_from_stages(
        indexes_and_stages, pp, job.pipeline.entry_count.value
    )
    chunk_count = len(source_cuts) - 1
    if job.pp.value != pp:
        job = job.replace_parallelism(pp=proved(pp))
    job = job.replace_parallelism(vp=proved(chunk_count // pp))
    return job.replace_pipeline(cuts=proved(source_cuts))
