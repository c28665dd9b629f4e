"""Passes what one conversion knew on to the next, through the manifest of its target.

A target may show less than its source did. With pp = 1, for example, no cut shows which entries
of the pipeline are its *blocks*, the transformer layers. So the target's *manifest*, pp-adapt.json,
has a *memory* of what the files do not show.

The memory holds *hints*, the values of flags that describe a source: `{"blocks": "1-4"}` stands for
`--blocks 1-4`. It also lists which hints were guesses, and holds the pipeline's *method* of
cutting, for example by layer, and `follows_family`: whether the model is known to be built as its
*family*, our description of its architecture, says.

A `Fact` is a `.value` with its *basis*, which says how it is known, such as recorded or assumed.
*Pipeline keys* start with the index of an entry in the pipeline's list: `3.linear1.weight`.
"""

from __future__ import annotations

from typing import Any

import msgspec
from msgspec.structs import replace

from ..errors import InputError
from ..families.catalog import list_shipped_names
from ..formats.manifest import MANIFEST, Memory
from ..formats.number_lists import format_number_table, format_numbers
from ..hints import Hints, RecalledHints
from ..model.dtypes import TINY_FLOATS
from ..model.facts import Basis, Fact, given
from ..model.files import FleetFiles, FlexFiles, SingleFiles
from ..model.job import Job, Pipeline
from ..model.model import Model
from ..model.sharding import ShardingV2
from ..option_types import describe_options
from .recorded_splits import list_keyed_splits

_HintValues = dict[str, str | int]

_OVERRIDING_FLAGS = {
    "blocks": ["transformer_layer_num"],
    "num_heads": ["config"],
    "num_kv_heads": ["config", "num_heads"],
}
"""A remembered hint is ignored if the user passes one of these flags, which also determine it."""


def recall_hints(hints: Hints, memory: Memory) -> Hints:
    """Returns the user's hints, with the memory's values as defaults for the unset ones."""
    types = {option.name: option.type for option in describe_options(Hints)}
    values = {name: getattr(hints, name) for name in types}
    bases: dict[str, Basis] = {}
    method = hints.recall_method()
    if memory.method:
        method = Fact(memory.method, basis=_get_recalled_basis("method", memory))
    try:
        for name, value in memory.hints.items():
            if name in types and _is_unset_by_user(name, hints) and _is_safe_to_recall(name, value):
                values[name] = msgspec.convert(value, types[name])
                bases[name] = _get_recalled_basis(name, memory)
    except msgspec.ValidationError as error:
        raise InputError(f"{MANIFEST}: its facts are damaged: {error}") from None
    return RecalledHints(**values, bases=bases, method=method, follows_family=memory.follows_family)


def _is_unset_by_user(name: str, hints: Hints) -> bool:
    """Tells whether the user has passed neither this flag nor one that overrides it."""
    is_overridden = any(getattr(hints, flag) for flag in _OVERRIDING_FLAGS.get(name, []))
    return getattr(hints, name) is None and not is_overridden


def _is_safe_to_recall(name: str, value: str | int) -> bool:
    """Tells whether a remembered value cannot be taken for a path.

    A manifest is untrusted text. --config is a path, and so is a --family that we do not ship.
    """
    if name == "family":
        return value in list_shipped_names()
    return name != "config"


def _get_recalled_basis(name: str, memory: Memory) -> Basis:
    return "assumed" if name in memory.assumed else "recorded"


def make_memory(model: Model, job: Job) -> Memory:
    """Returns what the files of this model and job will not show, for their manifest."""
    hints = _collect_hints(model, job)
    default_method = Pipeline().method
    is_method_known = job.pipeline.method != default_method
    method = None
    remembered_names = set(hints)
    if model.has_pipeline_keys and is_method_known:
        method = job.pipeline.method.value
        remembered_names.add("method")
    return Memory(
        hints=hints,
        step=model.step,
        epoch=model.epoch,
        method=method,
        assumed=[name for name in _list_guessed_hints(model, job) if name in remembered_names],
        float8=_collect_float8_dtypes(model),
        follows_family=model.follows_family,
        splits=list_keyed_splits(model),
        builds_plain_model=_is_said_to_build_plain_model(job),
    )


def _is_said_to_build_plain_model(job: Job) -> bool:
    # Other layouts can hold no other keys, so there the style says nothing about the job.
    has_choice_of_keys = isinstance(job.files, FleetFiles | FlexFiles | SingleFiles)
    return has_choice_of_keys and job.pp.value == 1 and job.key_style == given("model")


def restore_key_style(job: Job, memory: Memory) -> Job:
    """Marks the plain model's keys as given, if the user has told an earlier conversion so."""
    if memory.builds_plain_model and job.key_style.value == "model":
        return replace(job, key_style=given("model"))
    return job


def _collect_hints(model: Model, job: Job) -> _HintValues:
    hints: _HintValues = {}
    if model.has_pipeline_keys:
        hints |= _collect_pipeline_hints(job)
    if model.has_optimizer:
        hints |= _collect_optimizer_hints(model, job)
    hints |= _collect_degree_hints(model, job)
    if model.heads:
        hints["num_heads"] = model.heads.query
        hints["num_kv_heads"] = model.heads.kv
    # A pipeline's keys have no root, such as `llama.`, that could show their library.
    # The library is *settled* if it is more than a guess, or is the default for a Trainer's job.
    if model.has_pipeline_keys and job.is_library_settled:
        hints["src_library"] = job.library.value
    hints["family"] = model.family.value
    return {name: value for name, value in hints.items() if value}


def _collect_pipeline_hints(job: Job) -> _HintValues:
    """Returns the hints about the pipeline's entries, apart from any that the files contradict."""
    pipeline = job.pipeline
    hints: _HintValues = {"src_vp": job.vp.value}
    if not _is_contradicted(pipeline.blocks):
        hints["blocks"] = format_numbers(pipeline.blocks.value)
    # `shared_uses` maps the name of each shared layer to the entries that use it.
    if not _is_contradicted(pipeline.shared_uses):
        hints["shared_at"] = format_number_table(pipeline.shared_uses.value)
        if not _is_contradicted(pipeline.entry_count):
            hints["num_entries"] = pipeline.cuts.value[-1]  # The last cut is the pipeline's end.
    return hints


def _is_contradicted(fact: Fact[Any]) -> bool:
    return fact.doubt is not None and fact.doubt.is_contradicted


def _collect_optimizer_hints(model: Model, job: Job) -> _HintValues:
    hints: _HintValues = {}
    # With "keep", a tensor has the same name on any stage. By default, each stage numbers from 0.
    if job.naming.rule.value == "keep":
        hints["names"] = "keep"
    # A step is how many numbers one block takes in names of one prefix, such as `linear_N.w_0`.
    steps = {prefix: [step] for prefix, step in job.naming.steps.value.items()}
    hints["name_steps"] = format_number_table(steps)
    if job.sharding.value > 1:
        plan = job.sharding_plan.value
        hints["src_sharding_kind"] = plan.kind
        if isinstance(plan, ShardingV2):
            hints["bucket_mb"] = plan.bucket_mb
    hints["frozen"] = ",".join(_list_keys_of_frozen_stages(model))
    return hints


def _list_keys_of_frozen_stages(model: Model) -> list[str]:
    """Returns the keys of stages without optimizer state, which would otherwise look damaged."""
    trained_keys = set()
    trained_stages = set()
    for layer in model.layers:
        for parameter in layer.parameters:
            if parameter.is_trained:
                trained_keys.add(layer.prefix + parameter.key)
                trained_stages.add(layer.stage)
    if not trained_keys:
        return []
    keys = []
    for layer in model.layers:
        if layer.stage not in trained_stages:
            keys += [layer.prefix + parameter.key for parameter in layer.parameters]
    # A shared layer may be trained on another stage.
    return [key for key in keys if key not in trained_keys]


def _collect_degree_hints(model: Model, job: Job) -> _HintValues:
    hints: _HintValues = {}
    if job.files.is_per_rank:  # The layout saves separate files for each rank.
        hints["src_pp"] = job.pp.value
        if model.has_optimizer:
            hints["sharding"] = job.sharding.value
    if job.ep.value > 1:
        # This says if experts are numbered across the ranks or from 0 on each, or are replicated.
        hints["src_experts"] = job.experts.value
    return hints


def _list_guessed_hints(model: Model, job: Job) -> list[str]:
    facts: dict[str, Fact[Any]] = {
        "family": model.family,
        "blocks": job.pipeline.blocks,
        "method": job.pipeline.method,
        "names": job.naming.rule,
        "name_steps": job.naming.steps,
        "num_entries": job.pipeline.entry_count,
        "shared_at": job.pipeline.shared_uses,
    }
    names = [name for name, fact in facts.items() if fact.is_assumed]
    # The source may lack its last stages. If src_pp were recalled as certain, the next conversion
    # would no longer warn of that.
    if job.pipeline.is_whole.doubt:
        names.append("src_pp")
    return names


def _collect_float8_dtypes(model: Model) -> dict[str, str]:
    """Returns, by key, the type of each weight that a pickle can hold only as int8."""
    dtypes = {}
    for key, parameter in model.parameters():
        dtype = parameter.main_tensor.dtype
        if dtype in TINY_FLOATS:
            dtypes[key] = dtype
    return dtypes
