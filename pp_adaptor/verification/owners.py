"""Checks that optimizer state lies on the sharding ranks where its job will look for it.

A sharded job divides its optimizer state among its ranks by a sharding plan, and each rank loads
only its own file. A plan has a kind (v1, v2, stage2 or stage3), with a bucket size for v2, or a
rule for choosing the rank that owns each parameter. The files do not record the size or the rule,
so this check lists the plans that the job may have, and one of them must explain the files.

The kinds v1 and v2 are Paddle's two optimizers for sharding stage 1. The owner rule is "sorted"
(largest parameter first), "unsorted", "trainable" (frozen parameters are left out), or "all" (every
rank holds all the state).

An `Extraction` is an indexed checkpoint. If pp-adapt wrote it, its *manifest* (pp-adapt.json) has
the conversion's steps and its `request`: the options used. Job settings are read through `.value`.
"""

from __future__ import annotations

from collections.abc import Sequence

from ..conventions.keys import group_keys_by_tensor
from ..conventions.names import is_buffer
from ..extract import Extraction
from ..model import steps
from ..model.model import Adapter, Parameter
from ..model.request import Request
from ..model.sharding import (
    OwnerRule,
    ShardingKind,
    ShardingPlan,
    ShardingV1,
    ShardingV2,
    Stage2,
    Stage3,
    get_owner_rule,
    make_sharding_plan,
)
from ..model.steps import find_step
from .findings import Findings
from .sharding_rules import predict_lengths

_OWNER_RULES: tuple[OwnerRule, ...] = ("sorted", "trainable", "unsorted", "all")
_USUAL_BUCKET_MB = 256
_LIKELY_BUCKET_SIZES_MB = (_USUAL_BUCKET_MB, 1, 2, 4, 8, 16, 32, 64, 128, 512, 1024, 2048, 4096)


def check_owners(target: Extraction, source: Extraction | None, findings: Findings) -> None:
    """Records a difference if no plan that the target's job may have explains where its state is.

    `source` is the checkpoint that the target was converted from, if that is at hand.
    """
    if not _shows_owners(target):
        return
    faults = []
    for plan in _list_expected_plans(target, source):
        fault = _find_misplaced_state(target, plan)
        if fault is None:
            return
        faults.append(fault)
    if target.manifest and find_step(target.manifest.list_steps(), steps.FillExample):
        # The conversion copied the owners from an existing checkpoint (--like) or from the job's
        # own code (--model). That job may use a rule that is not known here.
        findings.leave_unchecked(
            "which sharding rank holds each state, since the target job has decided that"
        )
    else:
        findings.differ(faults[0])


def select_optimized(parameters: Sequence[Parameter], plan: ShardingPlan) -> list[Parameter]:
    """Returns the parameters that we assume a job passes to its optimizer under this plan."""
    if get_owner_rule(plan) == "trainable":
        return [parameter for parameter in parameters if parameter.is_trained]
    return [parameter for parameter in parameters if not is_buffer(parameter)]


def _shows_owners(checkpoint: Extraction) -> bool:
    """Tells whether the files have sharded state, and all that is needed to work out its ranks."""
    job = checkpoint.job
    # There is no owner to choose with one rank, or in stage 3, which slices every parameter.
    if job.sharding.value == 1 or isinstance(job.sharding_plan.value, Stage3):
        return False
    if job.layout == "trainer" and isinstance(checkpoint.model, Adapter):
        # The frozen base weights affect who owns what, but a Trainer saves only the adapter.
        return False
    # `state_sizes_by_name` says how many elements of each parameter's state each rank has saved.
    return any(stage.state_sizes_by_name for stage in checkpoint.storage.stage_states)


def _list_possible_plans(checkpoint: Extraction) -> list[ShardingPlan]:
    """Returns the plans that the form of the state and the user's flags leave open."""
    kind = checkpoint.job.sharding_plan.value.kind
    hints = checkpoint.storage.hints  # These are the flags that describe the checkpoint.
    if kind == "v2" and hints.bucket_mb:
        return [ShardingV2(hints.bucket_mb)]
    if kind == "v2":
        return [ShardingV2(size) for size in _LIKELY_BUCKET_SIZES_MB]
    plans = [make_sharding_plan(kind, rule) for rule in _OWNER_RULES]
    if not hints.src_sharding_kind and checkpoint.job.pp.value == 1:
        # Without master weights, the files of stage 2 look like those of stage 1. So try both,
        # unless the user has named the kind, or the job has a pipeline, which rules out stage 2.
        plans += [Stage2(), ShardingV1()]
    return plans


def _list_expected_plans(target: Extraction, source: Extraction | None) -> list[ShardingPlan]:
    """Returns the plans of which one must explain the target, with the likeliest first."""
    if target.manifest is None or target.manifest.request is None:
        return _list_possible_plans(target)
    request = target.manifest.request
    kind = target.job.sharding_plan.value.kind
    requested_plan = _find_requested_plan(request, kind)
    if requested_plan is not None:
        return [requested_plan]
    # The source's plan is no guide if it is not at hand, or if --like or --model gave the job.
    if source is None or request.like or request.model:
        return _list_possible_plans(target)

    plans = _list_inherited_plans(source, kind)
    if not plans:
        plans = [make_sharding_plan(kind, bucket_mb=_USUAL_BUCKET_MB)]
    if kind != "v2":  # A job with any owner rule finds its state if every rank has all the state.
        plans.append(make_sharding_plan(kind, owners="all"))
    return plans


def _find_requested_plan(request: Request, kind: ShardingKind) -> ShardingPlan | None:
    """Returns the plan that the conversion's --bucket_mb or --owners asked for, if either did."""
    if kind == "v2" and request.bucket_mb:
        return ShardingV2(request.bucket_mb)
    if kind != "v2" and request.owners:
        return make_sharding_plan(kind, request.owners)
    return None


def _list_inherited_plans(source: Extraction, kind: ShardingKind) -> list[ShardingPlan]:
    """Returns the plans of this kind that the source's job may have had, which a target keeps."""
    if _shows_owners(source) and source.job.sharding_plan.value.kind == kind:
        plans = [plan for plan in _list_possible_plans(source) if plan.kind == kind]
        return [plan for plan in plans if _find_misplaced_state(source, plan) is None]
    if kind == "v2" and source.storage.hints.bucket_mb:
        return [ShardingV2(source.storage.hints.bucket_mb)]
    return []


def _find_misplaced_state(checkpoint: Extraction, plan: ShardingPlan) -> str | None:
    """Describes the first state that is not where this plan puts it, or returns None."""
    for stage in checkpoint.storage.stage_states:
        # A tied parameter has several keys, but the optimizer lists it once.
        keyed_parameters = ((parameter.key, parameter) for parameter in stage.parameters)
        distinct_parameters = [parameter for _, parameter in group_keys_by_tensor(keyed_parameters)]
        parameters = select_optimized(distinct_parameters, plan)
        expected_lengths = predict_lengths(parameters, checkpoint.job.sharding.value, plan)
        for parameter in parameters:
            saved_by_rank = stage.state_sizes_by_name.get(parameter.name)
            if not saved_by_rank:
                continue
            expected_by_rank = expected_lengths.get(parameter.name, {})
            if saved_by_rank.keys() != expected_by_rank.keys():
                return (
                    f"{stage.files_label}: the state of {parameter.key} lies on sharding ranks "
                    f"{list(saved_by_rank)}, but the job looks for it on {list(expected_by_rank)}"
                )
            if isinstance(plan, ShardingV2) and saved_by_rank != expected_by_rank:
                return (
                    f"{stage.files_label}: the state of {parameter.key} is in slices of "
                    f"{list(saved_by_rank.values())} elements, "
                    f"but the job's have {list(expected_by_rank.values())}"
                )
    return None
