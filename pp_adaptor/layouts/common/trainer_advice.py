"""This module tells the user how a library's Trainer resumes from a target.

A library is the code that runs the job, such as PaddleNLP or PaddleFormers. Each has its own names
for the Trainer's arguments, and those come from the library's YAML file.

A target is the converted checkpoint, and its layout is the format of its files. Sharding V1 gives a
rank the optimizer state of whole parameters, and V2 (split_param) a slice of each bucket.

Many fields of a `Job` wrap a `.value` together with how that value is known.
"""

from __future__ import annotations

from collections.abc import Sequence

from msgspec.structs import replace

from ...families.catalog import load_libraries
from ...families.library_schema import Library
from ...model.job import Degrees, Job
from ...model.sharding import ShardingV1, ShardingV2
from .advice import KEEP_BATCH, Advice, phrase_launch, spell_arguments
from .layout import WriteContext
from .trainer_files import keeps_random_state

PIPELINE_STEP = "In the job's YAML or its model's config, set"
"""The line for the pipeline's settings starts with these words."""


def advise_on_resuming(context: WriteContext, layout_settings: Sequence[str] = ()) -> Advice:
    """Returns the advice for a target that the Trainer loads with resume_from_checkpoint.

    Each of `layout_settings` is a phrase such as "load_sharded_model=True". Like the parallel
    degrees, they are Trainer arguments, so both are printed on one line.
    """
    settings = list(layout_settings)
    if format_arguments := choose_format_arguments(context):
        settings.insert(0, spell_arguments(format_arguments))

    degrees_line, *other_steps = list_launch_steps(context)
    arguments_line = degrees_line
    if settings:
        arguments_line += f" Set {'; '.join(settings)}."

    setting_lines = [f"Set {setting}." for setting in settings]
    return Advice(
        next_steps=[arguments_line, *other_steps],
        all_lines=[degrees_line, *other_steps, *setting_lines, *list_resuming_remarks(context)],
    )


def list_launch_steps(context: WriteContext) -> list[str]:
    """Returns a line with the degrees, and then any for the environment and the pipeline."""
    job = context.job
    library = load_libraries()[job.library.value]
    steps = [_describe_degrees(context, library)]

    # By default Paddle sorts the parameters by size before it assigns each to a sharding rank, its
    # owner. The order matters only with several ranks, and if the job cannot reshard on load.
    is_unsorted = job.sharding_plan.value == ShardingV1(owners="unsorted")
    if is_unsorted and compute_launch_degrees(job).sharding > 1 and _needs_same_owners(context):
        steps.append("Put FLAGS_sharding_sort_parameters=0 in the job's environment.")
    # Even with one stage, a pipeline setting can matter: leading empty layers (which have no
    # parameters) shift the layer numbers in the keys.
    if job.pp.value > 1 or job.pipeline.pipe_settings:
        steps.append(_describe_pipeline(job, library))
    return steps


def list_resuming_remarks(context: WriteContext) -> list[str]:
    """Returns the general remarks on the batch size and on the RNG state."""
    if not context.model.has_optimizer:
        return []
    if keeps_random_state(context):
        return [KEEP_BATCH, "Random state is copied."]
    return [
        KEEP_BATCH,
        "Random state cannot be converted and is left out: the job starts it from its seed.",
    ]


def choose_format_arguments(context: WriteContext) -> dict[str, str]:
    """Returns the arguments with which resume_from_checkpoint reads the target's layout."""
    launch = load_libraries()[context.job.library.value].launch
    arguments = launch.layouts.get(context.job.layout, {})
    if context.model.has_optimizer:
        return arguments
    return arguments | launch.without_optimizer


def has_ep_argument(job: Job) -> bool:
    """Returns whether the job's Trainer takes the expert degree as an argument.

    Such a Trainer spreads the experts over the ranks of a stage. A job that saves per-rank files
    has no such argument: its ep is its number of data-parallel ranks, and with ep its files' names
    end in moeNN.
    """
    saves_per_rank_files = not job.files.has_whole_tensors
    return not saves_per_rank_files and load_libraries()[job.library.value].has_expert_degree


def compute_launch_degrees(job: Job) -> Degrees:
    """Returns the degrees that the Trainer is to be started with.

    A Trainer that is given ep allows no dp. It loads the same files if the data-parallel ranks
    become sharding ranks, so dp=2 with sharding=4 is started as sharding=8.
    """
    degrees = job.degrees
    if degrees.ep > 1 and has_ep_argument(job):
        return replace(degrees, dp=1, sharding=degrees.sharding * degrees.dp)
    return degrees


def _describe_degrees(context: WriteContext, library: Library) -> str:
    """Returns the line that names the degrees, and the number of ranks if dp or ep is above 1."""
    degrees = compute_launch_degrees(context.job)
    argument_names = library.arguments
    arguments: dict[str, object] = {
        argument_names["mp"]: degrees.mp,
        argument_names["pp"]: degrees.pp,
        argument_names["sharding"]: degrees.sharding,
    }
    if degrees.sharding > 1:
        arguments |= _choose_sharding_arguments(context, library)
    has_ep = degrees.ep > 1 and has_ep_argument(context.job)
    if has_ep:
        arguments[argument_names["ep"]] = degrees.ep
        arguments |= library.launch.with_ep

    launch = phrase_launch(context.model, arguments)
    if has_ep or degrees.dp > 1:
        return f"{launch}, on {degrees.world_size} ranks."
    return f"{launch}."


def _choose_sharding_arguments(context: WriteContext, library: Library) -> dict[str, object]:
    """Returns the arguments that choose the stage of sharding, its kind and its bucket size."""
    plan = context.job.sharding_plan.value
    has_ep = context.degrees.ep > 1 and has_ep_argument(context.job)
    if has_ep and library.launch.shards_experts_only_as_v2 and isinstance(plan, ShardingV1):
        plan = ShardingV2()  # Such a job has no V1, and loads the same flex files under V2.
    arguments: dict[str, object] = dict(library.launch.sharding[plan.kind])
    is_stage_1 = isinstance(plan, ShardingV1 | ShardingV2)
    if is_stage_1 and not context.model.has_optimizer:
        # V1 and V2 differ only in their optimizer state, so either of them loads the weights.
        return {"sharding": arguments["sharding"]}
    if isinstance(plan, ShardingV2) and _needs_same_owners(context):
        arguments[library.launch.bucket_size] = plan.bucket_mb
    return arguments


def _needs_same_owners(context: WriteContext) -> bool:
    """Returns whether the job must assign optimizer state to its ranks as the target does.

    A job that finds its state by Paddle's generated tensor names depends on how the state was
    divided among the ranks. A job that finds it by state dict key can reshard it on load.
    """
    return context.model.has_optimizer and context.job.files.finds_state_by_name


def _describe_pipeline(job: Job, library: Library) -> str:
    """Returns the line for vp and the pipeline's cut, which are not in TrainingArguments."""
    settings: dict[str, object] = {library.arguments["vp"]: job.vp.value}
    for name, value in job.pipeline.pipe_settings.items():
        settings[name] = f'"{value}"' if isinstance(value, str) else value
    return f"{PIPELINE_STEP} {spell_arguments(settings)}."
