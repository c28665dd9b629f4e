"""Tells how a library's Trainer goes on from a target. Its words come from the library's file."""

from __future__ import annotations

from collections.abc import Mapping

from msgspec.structs import replace

from ...families.catalog import libraries
from ...families.schema import Library
from ...model.job import Degrees, Job
from ...model.sharding import ShardingV1, ShardingV2
from .layout import WriteContext


def spell_arguments(arguments: Mapping[str, object]) -> str:
    return ", ".join(f"{name}={value}" for name, value in arguments.items())


def deals_experts_over_stage(job: Job) -> bool:
    """Whether ep is a degree of the Trainer's. In moeNN files it counts data-parallel ranks."""
    return job.files.has_whole_tensors and libraries()[job.library.value].has_expert_degree


def startable_degrees(job: Job) -> Degrees:
    """A Trainer with ep has no dp. It loads the same boxes with those ranks as sharding ranks."""
    degrees = job.degrees
    if degrees.ep > 1 and deals_experts_over_stage(job):
        return replace(degrees, dp=1, sharding=degrees.sharding * degrees.dp)
    return degrees


def advise_on_degrees(context: WriteContext) -> list[str]:
    """Names the Trainer's arguments, and then the settings of its model."""
    job = context.job
    library = libraries()[job.library.value]
    degrees = startable_degrees(job)
    spelling = library.arguments
    arguments: dict[str, object] = {spelling["mp"]: degrees.mp, spelling["pp"]: degrees.pp}
    arguments[spelling["sharding"]] = degrees.sharding
    if degrees.sharding > 1:
        arguments |= _sharding_arguments(context, library)
    has_ep = degrees.ep > 1 and deals_experts_over_stage(job)
    if has_ep:
        arguments[spelling["ep"]] = degrees.ep
        arguments |= library.launch.with_ep
    verb = "Resume" if context.model.has_optimizer else "Load it in a job"
    ranks = f", on {degrees.world_size} ranks" if has_ep or degrees.dp > 1 else ""
    lines = [f"{verb} with {spell_arguments(arguments)}{ranks}."]
    is_unsorted = job.sharding_plan.value == ShardingV1(owners="unsorted")
    if is_unsorted and degrees.sharding > 1 and _has_state_by_rank(context):
        lines.append("Put FLAGS_sharding_sort_parameters=0 in the job's environment.")
    return [*lines, *_advise_on_pipeline(job, library)]


def _has_state_by_rank(context: WriteContext) -> bool:
    return context.model.has_optimizer and context.job.files.finds_state_by_name


def _sharding_arguments(context: WriteContext, library: Library) -> dict[str, object]:
    sharding = context.job.sharding_plan.value
    is_stage_1 = isinstance(sharding, ShardingV1 | ShardingV2)
    arguments: dict[str, object] = dict(library.launch.sharding[sharding.kind])
    if is_stage_1 and not context.model.has_optimizer:  # V1 and V2 hold the weights alike.
        return {"sharding": arguments["sharding"]}
    if isinstance(sharding, ShardingV2) and _has_state_by_rank(context):
        arguments[library.launch.bucket_size] = sharding.bucket_mb
    return arguments


def _advise_on_pipeline(job: Job, library: Library) -> list[str]:
    """These are no fields of TrainingArguments."""
    if job.pp.value == 1 and not job.pipeline.pipe_settings:
        return []
    settings: dict[str, object] = {library.arguments["vp"]: job.vp.value}
    for name, value in job.pipeline.pipe_settings.items():
        settings[name] = f'"{value}"' if isinstance(value, str) else value
    return [f"In the job's YAML or its model's config, set {spell_arguments(settings)}."]


def advise_on_format(context: WriteContext) -> list[str]:
    arguments = format_arguments(context)
    return [f"Set {spell_arguments(arguments)}."] if arguments else []


def format_arguments(context: WriteContext) -> dict[str, str]:
    """Returns the arguments with which resume_from_checkpoint reads the target's layout."""
    launch = libraries()[context.job.library.value].launch
    arguments = launch.layouts.get(context.job.layout, {})
    return arguments if context.model.has_optimizer else arguments | launch.without_optimizer
