"""Checks that optimizer state lies on the sharding ranks where its job will look for it."""

from __future__ import annotations

from collections.abc import Sequence

from ..conventions.keys import each_tensor_once
from ..conventions.names import is_buffer
from ..extract import Extraction
from ..model import steps
from ..model.model import Adapter, Parameter
from ..model.sharding import (
    OwnerRule,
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
from .sharding_rules import Lengths, predict_lengths

_OWNER_RULES: tuple[OwnerRule, ...] = ("sorted", "trainable", "unsorted", "all")
_USUAL_BUCKET_MB = 256
_BUCKET_SIZES_MB = (_USUAL_BUCKET_MB, *(2**power for power in range(13)))


def check_owners(target: Extraction, source: Extraction | None, findings: Findings) -> None:
    """`source` is the checkpoint that the target was converted from, if that is at hand."""
    if not _shows_owners(target):
        return
    faults = []
    for rule in _list_expected_rules(target, source):
        fault = _find_misplaced_state(target, rule)
        if fault is None:
            return
        faults.append(fault)
    if target.manifest and find_step(target.manifest.list_steps(), steps.FillExample):
        reason = "which sharding rank holds each state, since the target job has decided that"
        findings.leave_unchecked(reason)
    else:
        findings.differ(faults[0])


def select_optimized(parameters: Sequence[Parameter], rule: ShardingPlan) -> list[Parameter]:
    """Returns the parameters that a job gives its optimizer, where its code does not show them."""
    if get_owner_rule(rule) == "trainable":
        return [parameter for parameter in parameters if parameter.is_trained]
    return [parameter for parameter in parameters if not is_buffer(parameter)]


def _shows_owners(checkpoint: Extraction) -> bool:
    job = checkpoint.job
    if job.sharding.value == 1 or isinstance(job.sharding_plan.value, Stage3):
        return False
    if job.layout == "trainer" and isinstance(checkpoint.model, Adapter):
        return False  # Its frozen weights count for the owners, and are not in the files.
    return any(stage.lengths for stage in checkpoint.storage.stage_states)


def _list_possible_rules(checkpoint: Extraction) -> list[ShardingPlan]:
    """Returns the rules that the form of the state and the user's flags leave open."""
    kind = checkpoint.job.sharding_plan.value.kind
    hints = checkpoint.storage.hints
    if kind == "v2":
        sizes = [hints.bucket_mb] if hints.bucket_mb else _BUCKET_SIZES_MB
        return [ShardingV2(size) for size in sizes]
    rules = [make_sharding_plan(kind, owners) for owners in _OWNER_RULES]
    if not hints.src_sharding_kind and checkpoint.job.pp.value == 1:
        # Without master weights, the files of stage 2 look like those of stage 1.
        rules += [Stage2(), ShardingV1()]
    return rules


def _list_expected_rules(target: Extraction, source: Extraction | None) -> list[ShardingPlan]:
    """Returns the rules of which one must explain the target, with the likeliest first."""
    request = target.manifest.request if target.manifest else None
    kind = target.job.sharding_plan.value.kind
    if request is None:
        return _list_possible_rules(target)
    if kind == "v2" and request.bucket_mb:
        return [ShardingV2(request.bucket_mb)]
    if kind != "v2" and request.owners:
        return [make_sharding_plan(kind, request.owners)]
    if source is None or request.like or request.model:
        return _list_possible_rules(target)

    rules = [make_sharding_plan(kind, bucket_mb=_USUAL_BUCKET_MB)]
    if _shows_owners(source) and source.job.sharding_plan.value.kind == kind:
        possible = [rule for rule in _list_possible_rules(source) if rule.kind == kind]
        rules = [rule for rule in possible if not _find_misplaced_state(source, rule)] or rules
    elif kind == "v2" and source.storage.hints.bucket_mb:
        rules = [ShardingV2(source.storage.hints.bucket_mb)]
    if kind != "v2":  # Any job finds its state if every rank has all of it.
        rules.append(make_sharding_plan(kind, "all"))
    return rules


def _find_misplaced_state(checkpoint: Extraction, rule: ShardingPlan) -> str | None:
    for stage in checkpoint.storage.stage_states:
        tensors = each_tensor_once((parameter.key, parameter) for parameter in stage.parameters)
        parameters = select_optimized([parameter for _, parameter in tensors], rule)
        predicted: Lengths = predict_lengths(parameters, checkpoint.job.sharding.value, rule)
        for parameter in parameters:
            held = stage.lengths.get(parameter.name)
            expected = predicted.get(parameter.name, {})
            if not held:
                continue
            if held.keys() != expected.keys():
                return (
                    f"{stage.place}: the state of {parameter.key} lies on sharding ranks "
                    f"{list(held)}, but the job looks for it on {list(expected)}"
                )
            if isinstance(rule, ShardingV2) and held != expected:
                return (
                    f"{stage.place}: the state of {parameter.key} is in slices of "
                    f"{list(held.values())} elements, but the job's have {list(expected.values())}"
                )
    return None
