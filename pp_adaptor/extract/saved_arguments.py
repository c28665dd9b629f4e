"""Takes what a checkpoint's training_args.bin records about its job, where the files agree.

The tensor files overrule the arguments, since those may have been copied from another save. A
conversion copies them too, so in a target of pp-adapt they are the arguments of the job that
trained the model, and say nothing about how the target is laid out.
"""

from __future__ import annotations

from msgspec.structs import replace

from ..arguments.saved import SAVED_ARGUMENTS, read_saved_arguments
from ..errors import InputError
from ..evidence.owners import confirm_recorded_plan
from ..formats.manifest import MANIFEST
from ..layouts.common.source import Source
from ..model.arguments import JobArguments
from ..model.facts import Fact, assumed, recorded
from ..model.job import Job
from ..model.model import Adapter, Model
from ..model.sharding import ShardingPlan, ShardingV2, Stage2, make_sharding_plan


def find_saved_arguments(source: Source) -> JobArguments | None:
    """Returns the checkpoint's arguments. No tensor depends on them, so a bad file is a notice."""
    if SAVED_ARGUMENTS not in source.files:
        return None
    path = source.files[SAVED_ARGUMENTS]
    try:
        return read_saved_arguments(path)
    except InputError as error:
        reason = error.problems[0].splitlines()[0].removeprefix(f"{path}: ")
    except OSError as error:
        reason = error.strerror or str(error)
    source.notes.add_notice(f"{SAVED_ARGUMENTS} is not used: {reason}")
    return None


def do_arguments_describe_files(
    arguments: JobArguments, model: Model, job: Job, source: Source
) -> bool:
    """Tells whether a job with these arguments saved these files. A mismatch adds a notice."""
    if MANIFEST in source.files:
        return False
    recorded_degrees = arguments.degrees.as_dict()
    for name, degree in collect_shown_degrees(model, job).items():
        if degree != recorded_degrees[name]:
            source.notes.add_notice(
                f"{SAVED_ARGUMENTS} is not used: it has {name}={recorded_degrees[name]}, "
                f"and the files have {name}={degree}"
            )
            return False
    rank_count = job.parallelism.rank_count
    # Ranks that hold only copies may leave no trace, so fewer ranks contradict nothing.
    if rank_count and rank_count.value > arguments.world_size:
        source.notes.add_notice(
            f"{SAVED_ARGUMENTS} is not used: it has a world size of {arguments.world_size}, "
            f"and {rank_count.value} ranks have saved the files"
        )
        return False
    return True


def collect_shown_degrees(model: Model, job: Job) -> dict[str, int]:
    """Returns the degrees that the tensor files show beyond doubt."""
    if job.files.is_per_rank:
        facts = {"pp": job.pp, "mp": job.mp}
        if model.has_optimizer:  # Only the optimizer's files are divided by sharding rank.
            facts["sharding"] = job.sharding
    elif job.parallelism.rank_count:  # Such files show how each tensor was cut.
        facts = {"mp": job.mp}
    else:
        facts = {}
    return {name: fact.value for name, fact in facts.items() if not fact.is_assumed}


def record_arguments(arguments: JobArguments, model: Model, job: Job, source: Source) -> Job:
    """Returns the job with the facts that its own arguments add to those of the files."""
    job = job.replace_pipeline(pipe_settings=arguments.pipe_settings)
    if job.mp.doubt and job.mp.is_assumed and job.mp.value == arguments.degrees.mp:
        job = job.replace_parallelism(mp=recorded(job.mp.value))

    hints = source.hints
    is_plan_given = hints.src_sharding_kind or hints.owners or hints.bucket_mb
    if is_plan_given or arguments.sharding_kind is None or arguments.degrees.sharding == 1:
        return job
    plan = make_sharding_plan(arguments.sharding_kind, bucket_mb=arguments.bucket_mb)
    if job.files.is_per_rank and model.has_optimizer:
        fact = confirm_recorded_plan(
            source.stage_states, job.sharding.value, job.sharding_plan, plan
        )
    else:
        fact = _record_plan_of_whole_tensors(plan, model, job)
    return replace(job, sharding_plan=fact)


def _record_plan_of_whole_tensors(plan: ShardingPlan, model: Model, job: Job) -> Fact[ShardingPlan]:
    """Returns the sharding plan of a job whose files do not show which rank holds which state."""
    # A LoRA's V2 slices depend on its base model, so no target could be written with them.
    if isinstance(plan, ShardingV2) and not isinstance(model, Adapter):
        return recorded(plan)
    if isinstance(plan, Stage2) and not job.parallelism.rank_count:
        # Which rank owns a parameter depends on the optimizer's parameter list, which is not saved.
        return assumed(plan)
    return job.sharding_plan
