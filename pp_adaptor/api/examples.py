"""Gets an example of the target job: from a checkpoint of it, or from its own code.

An example is the model as that job holds it. It shows the keys and stages that the target must
have.
"""

from __future__ import annotations

from functools import partial

from msgspec.structs import replace

from ..errors import InputError
from ..extract import Extraction, extract
from ..hints import Hints
from ..layouts.common.trainer_advice import compute_launch_degrees
from ..live.asking import describe_job_model
from ..live.example import make_live_example
from ..live.expert_targets import describe_whole_stages
from ..live.experts import count_saved_experts
from ..model.facts import given, recorded
from ..model.job import Degrees, Job
from ..model.notes import Notes
from ..paths import AnyPath
from ..segment.example import Example
from ..segment.example_lora import leave_out_frozen_base
from ..segment.work import Checkpoint


def read_like_example(like: AnyPath | None, function: str | None, hints: Hints) -> Example | None:
    """Reads the checkpoint that --like names, if any.

    `function` is the value of --model, which names a Python function that builds the model. `hints`
    are the command-line options that describe a checkpoint, such as --family.
    """
    if like and function:
        raise InputError("--like and --model both describe the target job\nPass one of them.")
    if not like:
        return None
    # No model is running here. `has_live_model` is passed to skip the checks for missing files,
    # such as a stage with no optimizer state: the target job saved this checkpoint, so we trust it.
    extraction = extract(like, hints, Notes(), has_live_model=True)
    return Example(extraction.model, extraction.job)


def build_live_example(function: str, target: Job, source: Checkpoint) -> Example:
    """Makes the example by calling the --model function, as the target job would.

    `source` is the checkpoint to convert, which supplies the example's architecture, config and
    head counts.
    """
    degrees, has_expert_group = _choose_launch(target)
    describe_stages = partial(
        describe_job_model, function, degrees, has_expert_group=has_expert_group
    )
    first_rank_stages = describe_stages(expert_rank=0)
    last_rank_stages = first_rank_stages
    # A rank's own file must number the experts as that rank does. Whether every expert rank starts
    # again from 0 shows only when the first is compared with another.
    if degrees.ep > 1 and target.files.is_per_rank:
        last_rank_stages = describe_stages(expert_rank=degrees.ep - 1)
    stages, expert_numbering = describe_whole_stages(
        first_rank_stages, last_rank_stages, target, count_saved_experts(source.model)
    )
    example = make_live_example(stages, target.degrees, source.model, source.job)
    return example._replace(job=replace(example.job, experts=given(expert_numbering)))


def build_example_of_target(function: str, target: Extraction) -> Example:
    """Makes the example that `verify --model` checks a target against."""
    job = target.job
    written_degrees = target.manifest.degrees if target.manifest else {}
    if written_degrees.get("ep", 1) > 1 and not job.files.is_per_rank:
        # Files of whole tensors need not show ep, nor the dp and sharding ranks that it runs over.
        # So all three are taken from the manifest.
        names = ("ep", "dp", "sharding")
        job = job.replace_parallelism(**{name: recorded(written_degrees[name]) for name in names})
    example = build_live_example(function, job, Checkpoint(target.model, job))
    if job.files.keeps_frozen_base:
        return example
    return example._replace(model=leave_out_frozen_base(example.model, target.model))


def _choose_launch(target: Job) -> tuple[Degrees, bool]:
    """Returns the degrees that the job gives fleet, and whether fleet has a group for experts."""
    degrees = compute_launch_degrees(target)
    if degrees.ep == 1:
        return degrees, False
    if target.files.is_per_rank:
        # A job that saves per-rank files divides its experts among its data-parallel ranks.
        return replace(degrees, dp=degrees.ep), False
    if degrees.dp > 1:
        # Fleet allows no expert group beside data parallelism, so the dp ranks divide the experts.
        return degrees, False
    if degrees.ep % degrees.mp != 0:
        raise InputError(
            f"--model cannot build a job with mp={degrees.mp} and ep={degrees.ep}, since fleet "
            "needs mp to divide ep\nPass a --dst_ep that is a multiple of --dst_mp."
        )
    # The expert group is made of mp × sharding ranks, so there must be at least ep of those. A save
    # may show its ep without showing its sharding degree.
    sharding = max(degrees.sharding, degrees.ep // degrees.mp)
    return replace(degrees, sharding=sharding), True
