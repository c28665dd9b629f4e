"""Checks a checkpoint against the job that is to load it, as --model or --like shows that job."""

from __future__ import annotations

from msgspec.structs import replace

from ..conventions.keys import each_tensor_once, stage_keys
from ..errors import some
from ..extract import Extraction
from ..model.job import Job
from ..model.model import Model, Parameter
from ..model.sharding import ShardingPlan, ShardingV2, replace_owner_rule
from .findings import Findings
from .owners import select_optimized
from .sharding_rules import predict_lengths


def check_against_job(target: Extraction, model: Model, job: Job, findings: Findings) -> None:
    """`model` and `job` are the target job's own, so nothing is left to assumption."""
    is_by_rank = target.job.files.is_per_rank and job.files.is_per_rank
    for name in ("pp", "vp", "mp", "sharding") if is_by_rank else ():
        found, wanted = getattr(target.job, name).value, getattr(job, name).value
        if found != wanted and (name != "sharding" or model.has_optimizer):
            findings.differ(f"the target has {name}={found}, and its job {name}={wanted}")
            return
    stages = [[n] for n in range(job.pp.value)] if is_by_rank else [None]
    for stage in stages:
        ours, theirs = _keys(target.model, target.job, stage), _keys(model, job, stage)
        if odd := ours.keys() ^ theirs.keys():
            place = f"stage {stage[0]}" if stage else "the target"
            findings.differ(f"{place} and its job do not both have {some(sorted(odd))}")
            continue
        for key, held in ours.items():
            _check_tensor(key, held, theirs[key], target.job, findings)
            if target.model.has_optimizer:
                _check_slots(key, held, theirs[key], findings)
        if stage and target.model.has_optimizer and target.job.sharding.value > 1:
            _check_owners(target, stage[0], ours, theirs, job, findings)


def _keys(model: Model, job: Job, stages: list[int] | None) -> dict[str, Parameter]:
    return {k: p for n in stages or range(job.pp.value) for k, p in stage_keys(model, job, n)}


def _check_tensor(key: str, held: Parameter, own: Parameter, job: Job, findings: Findings) -> None:
    if held.shape != own.shape:
        findings.differ(f"{key} is {held.main_tensor}, but its job has {own.main_tensor}")
    elif held.is_trained and job.files.finds_state_by_name and held.name != own.name:
        findings.differ(f"{key} is named {held.name}, but its job looks for {own.name}")


def _check_slots(key: str, held: Parameter, own: Parameter, findings: Findings) -> None:
    found, wanted = (p.slots for p in (held, own))
    if (
        own.optimizer_entry and own.optimizer_entry.is_trainable and found
    ):  # Without any, it may be unused.
        wanted = found if own.optimizer_entry.slots is None else set(own.optimizer_entry.slots)
    if lacking := wanted - found:
        findings.differ(f"{key} lacks {some(sorted(lacking))}, which its job looks for")


def _check_owners(
    target: Extraction,
    stage: int,
    ours: dict[str, Parameter],
    theirs: dict[str, Parameter],
    job: Job,
    findings: Findings,
) -> None:
    if stage >= len(target.storage.stage_states):
        return
    listed = [
        replace(ours[keys[0]], key=keys[0], optimizer_entry=own.optimizer_entry)
        for keys, own in each_tensor_once(theirs.items())
    ]
    plan = job.sharding_plan.value
    if job.sharding_plan.is_assumed:  # A model does not show how fleet will shard it.
        plan = replace_owner_rule(target.job.sharding_plan.value, "sorted")
    lengths = target.storage.stage_states[stage].lengths
    if not lengths:
        return
    optimized = _list_as_the_optimizer_does(listed, plan)
    predicted = predict_lengths(optimized, target.job.sharding.value, plan)
    for parameter in optimized:
        held = lengths.get(parameter.name, {})
        expected = predicted.get(parameter.name, {})
        is_needed = (
            parameter.optimizer_entry.is_trainable
            if parameter.optimizer_entry
            else parameter.is_trained
        )
        if not is_needed:
            continue
        if not expected.keys() <= held.keys():
            findings.differ(
                f"the state of {parameter.key} lies on sharding ranks {list(held)}, "
                f"but its job looks for it on {list(expected)}"
            )
        elif isinstance(plan, ShardingV2) and held != expected:
            findings.differ(
                f"the state of {parameter.key} is in slices of {list(held.values())} elements, "
                f"but its job's have {list(expected.values())}"
            )


def _list_as_the_optimizer_does(parameters: list[Parameter], rule: ShardingPlan) -> list[Parameter]:
    """The job's own optimizer has shown its list, unless only the model was built."""
    by_place = {}
    for parameter in parameters:
        if parameter.optimizer_entry and parameter.optimizer_entry.place is not None:
            by_place[parameter.optimizer_entry.place] = parameter
    if by_place:
        return [by_place[place] for place in sorted(by_place)]
    return select_optimized(parameters, rule)
