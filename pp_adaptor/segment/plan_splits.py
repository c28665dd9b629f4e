"""Puts the tensor-parallel join and split around the steps that need whole tensors.

Where it can, a plan leaves each rank's part as it is, since a join has two costs. It needs a
*family*, or description of the architecture, that covers every tensor. And it keeps only one value
of a replicated tensor whose copies have drifted apart.

A *layout* is a format of checkpoint files. In a *per-rank* layout each rank loads its own files. A
layout of *whole tensors*, such as flex, has all ranks' parts side by side under one key. `mp.value`
is the tensor-parallel degree, and is only a guess if `mp.doubt` is set. An *example* is the target
job, as --like or --model shows it.

The *form steps* are those that change the model itself, such as its library or its vocabulary. In a
*semi-automatic* job Paddle does the splitting, and cuts a fused weight into plain slices. Model
code instead gives each rank its share of every fused part, such as Q, K and V.
"""

from __future__ import annotations

from ..conventions.experts import is_expert_key
from ..conventions.names import is_semi_automatic
from ..families.catalog import TRANSFORMERS, load_job_family, load_libraries
from ..families.splits import refuse_partial_heads
from ..model import steps
from ..model.job import Job
from ..model.model import Adapter
from ..model.sharding import Stage3
from ..model.steps import Step
from .example import Example
from .work import Checkpoint


def add_join_and_split(
    form_steps: list[Step], source: Checkpoint, target: Job, example: Example | None
) -> list[Step]:
    """Returns the form steps, between a join and a split unless the ranks' parts can be kept."""
    if can_keep_parts(form_steps, source, target, example):
        return form_steps
    source_mp = source.job.mp.value
    target_mp = target.mp.value
    plan: list[Step] = []
    if source_mp != target_mp:  # The family's split rules are validated against the tensors first.
        plan.append(steps.CheckSplits())
    if source_mp > 1 or source.job.mp.doubt:  # A guess of mp=1 also goes through the join.
        is_undone = not form_steps and _keeps_sections(source, target, example)
        plan.append(steps.JoinTensorParallel(source_mp, is_undone))
    elif source.job.library.value != TRANSFORMERS:
        # There is nothing to join, but a Paddle library may have saved just one rank's heads.
        refuse_partial_heads(source.model, load_job_family(source.model, source.job))
    plan += form_steps
    if target_mp > 1:
        split = steps.SplitTensorParallel(
            target_mp,
            whole_experts=_keeps_experts_whole(target, example),
            keeps_axes=_are_recorded_axes_valid(form_steps, source.job),
            plain_slices=_is_target_semi_automatic(form_steps, source, target, example),
        )
        plan.append(split)
    return plan


def can_keep_parts(
    form_steps: list[Step], source: Checkpoint, target: Job, example: Example | None
) -> bool:
    """Tells whether each target rank can take the part that the same source rank has."""
    if source.job.mp.value != target.mp.value or source.job.mp.doubt:
        return False
    if any(step.needs_whole_tensors for step in form_steps):
        return False
    if _keeps_experts_whole(target, example):
        return False
    if target.mp.value > 1:
        is_target_semi_automatic = _is_target_semi_automatic(form_steps, source, target, example)
        if is_target_semi_automatic != is_semi_automatic(source.model):
            return False
    return _can_layout_take_parts(source, target)


def _keeps_sections(source: Checkpoint, target: Job, example: Example | None) -> bool:
    """Tells whether each rank will hold the same sections of a fused weight as it does now."""
    has_same_degree = source.job.mp.value == target.mp.value and not source.job.mp.doubt
    if not has_same_degree or not _are_recorded_axes_valid([], source.job):
        return False
    if is_semi_automatic(source.model):
        return False
    return not _is_target_semi_automatic([], source, target, example)


def _can_layout_take_parts(source: Checkpoint, target: Job) -> bool:
    """Tells whether the source's files yield mp parts that the target's files can take as such."""
    if source.job.files.has_whole_tensors:
        # The pieces in such files can be taken for mp's parts only if nothing else has cut the
        # tensors. Sharding stage 3 and expert parallelism do cut them.
        has_experts = any(is_expert_key(key) for key in source.model.full_keys())
        return not isinstance(source.job.sharding_plan.value, Stage3) and not has_experts
    # The source is per-rank, so its files do not record the axis of each split. A target that puts
    # the parts side by side needs that axis. A layout of whole tensors does so, and so does a
    # Trainer's save of a LoRA, even in the per-rank layout.
    is_trainers_lora = (
        isinstance(source.model, Adapter) and load_libraries()[target.library.value].trainer
    )
    return target.files.is_per_rank and not is_trainers_lora


def _keeps_experts_whole(target: Job, example: Example | None) -> bool:
    """Tells whether the tensor-parallel ranks each get whole experts, and not parts of all.

    In a layout of whole tensors, such as flex, expert parallelism (ep) adds no ranks of its own. It
    distributes the experts over the tensor-parallel ranks. Otherwise only the job's own model
    shows that it leaves them whole.
    """
    if target.ep.value == 1:
        return False
    if target.files.has_whole_tensors:
        return True
    if example is None or not example.is_live or target.mp.value == 1:
        return False
    experts = [parameter for key, parameter in example.model.parameters() if is_expert_key(key)]
    return all(parameter.part_count == 1 for parameter in experts)


def _are_recorded_axes_valid(form_steps: list[Step], source_job: Job) -> bool:
    """Tells whether the source's files show mp's axes, and no step gives a tensor another shape."""
    # At mp=1 there is no split to record. Sharding stage 3 adds cuts that are not mp's.
    if source_job.mp.value == 1 or isinstance(source_job.sharding_plan.value, Stage3):
        return False
    return not any(isinstance(s, steps.ApplyRules | steps.ChangeLibrary) for s in form_steps)


def _is_target_semi_automatic(
    form_steps: list[Step], source: Checkpoint, target: Job, example: Example | None
) -> bool:
    """Tells whether the target job is semi-automatic, from the example or else the source."""
    if example:
        return is_semi_automatic(example.model)
    changes_library = any(isinstance(step, steps.ChangeLibrary) for step in form_steps)
    # The target is assumed to be the source's kind of job only with the same library and layout.
    if changes_library or target.layout != source.job.layout:
        return False
    return is_semi_automatic(source.model)
