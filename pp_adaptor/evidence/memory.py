"""What one conversion knew, kept in its target's manifest for the next."""

from __future__ import annotations

from typing import Any

import msgspec

from ..errors import InputError
from ..families.catalog import shipped_names
from ..formats.manifest import MANIFEST, Memory
from ..formats.number_lists import spell_numbers, spell_table
from ..hints import Hints, Recalled
from ..model.dtypes import TINY_FLOATS
from ..model.facts import Basis, Fact
from ..model.job import Job, Pipeline
from ..model.model import Model
from ..model.sharding import ShardingV2
from ..option_types import describe

_OVERRULED_BY = {"blocks": "transformer_layer_num", "num_kv_heads": "num_heads"}
HintValues = dict[str, str | int]


def remembered(hints: Hints, memory: Memory) -> Hints:
    """The hints, with what the memory has where they are silent."""
    told = {option.name: getattr(hints, option.name) for option in describe(Hints)}
    known = {
        name: value
        for name, value in memory.hints.items()
        if name in told and told[name] is None and not told.get(_OVERRULED_BY.get(name, ""))
        if not (hints.config and name.endswith("heads"))
        # A manifest may name a family that we ship, but its text never becomes a path.
        if name != "config" and (name != "family" or value in shipped_names())
    }
    kinds = {option.name: option.type for option in describe(Hints)}
    bases: dict[str, Basis] = {
        name: "assumed" if name in memory.assumed else "recorded" for name in [*known, "method"]
    }
    method = Fact(memory.method, bases["method"]) if memory.method else hints.source_method()
    try:
        values = {name: msgspec.convert(value, kinds[name]) for name, value in known.items()}
        return Recalled(
            **told | values, bases=bases, method=method, follows_family=memory.follows_family
        )
    except msgspec.ValidationError as error:
        raise InputError(f"{MANIFEST}: its facts are damaged: {error}") from None


def memory_of(model: Model, job: Job) -> Memory:
    """What the files cannot show, as values of the flags that would say so."""
    hints = _of_the_pipeline(job) if model.has_pipeline_keys else {}
    if model.has_optimizer:
        hints |= _of_the_optimizer(model, job)
    if job.files.is_per_rank:
        hints |= {"src_pp": job.pp.value, "sharding": job.sharding.value * model.has_optimizer}
    if job.ep.value > 1:
        hints["src_experts"] = job.experts.value
    if model.heads:
        hints |= {"num_heads": model.heads.query, "num_kv_heads": model.heads.kv}
    if model.has_pipeline_keys and job.is_library_settled:  # Such keys have no root.
        hints["src_library"] = job.library.value
    hints["family"] = model.family.value
    hints = {name: value for name, value in hints.items() if value}
    is_cut = model.has_pipeline_keys and job.pipeline.method != Pipeline().method
    return Memory(
        hints,
        model.step,
        model.epoch,
        job.pipeline.method.value if is_cut else None,
        [name for name in _guesses(model, job) if name in hints or (name == "method" and is_cut)],
        {
            key: p.main_tensor.dtype
            for key, p in model.parameters()
            if p.main_tensor.dtype in TINY_FLOATS
        },
        model.follows_family,
    )


def _guesses(model: Model, job: Job) -> list[str]:
    facts: dict[str, Fact[Any]] = {
        "family": model.family,
        "blocks": job.pipeline.blocks,
        "method": job.pipeline.method,
        "names": job.naming.rule,
        "name_steps": job.naming.steps,
        "num_entries": job.pipeline.entry_count,
        "shared_at": job.pipeline.shared_uses,
    }
    guesses = [name for name, fact in facts.items() if fact.is_assumed]
    return guesses + ["src_pp"] * bool(job.pipeline.is_whole.doubt)


def _holds(*facts: Fact[Any]) -> bool:
    return not any(fact.doubt and fact.doubt.is_contradicted for fact in facts)


def _of_the_pipeline(job: Job) -> HintValues:
    return {
        "src_vp": job.vp.value,
        "blocks": spell_numbers(job.pipeline.blocks.value) * _holds(job.pipeline.blocks),
        "shared_at": spell_table(job.pipeline.shared_uses.value) * _holds(job.pipeline.shared_uses),
        "num_entries": job.pipeline.cuts.value[-1]
        * _holds(job.pipeline.shared_uses, job.pipeline.entry_count),
    }


def _of_the_optimizer(model: Model, job: Job) -> HintValues:
    hints: HintValues = {
        "names": "keep" if job.naming.rule.value == "keep" else "",
        "name_steps": spell_table({prefix: [n] for prefix, n in job.naming.steps.value.items()}),
    }
    if job.sharding.value > 1:
        plan = job.sharding_plan.value
        hints["src_sharding_kind"] = plan.kind
        if isinstance(plan, ShardingV2):
            hints["bucket_mb"] = plan.bucket_mb
    trained = {key for key, parameter in model.parameters() if parameter.is_trained}
    busy = {e.stage for e in model.layers if any(p.is_trained for p in e.parameters)}
    if trained:  # A stage with no state at all would be taken for a damaged one.
        idle = (e.prefix + p.key for e in model.layers if e.stage not in busy for p in e.parameters)
        hints["frozen"] = ",".join(key for key in idle if key not in trained)
    return hints
