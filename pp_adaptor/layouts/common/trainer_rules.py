"""This module warns of a target whose degrees the library's Trainer would refuse to start with.

These are warnings and not errors, because a target that stores whole tensors also loads at other
degrees, and because libraries change. The library is the code that runs the job, such as
PaddleFormers. The *launch degrees* are those that its Trainer is started with: one that takes an ep
argument requires dp=1, so dp=2 with sharding=4 is launched as sharding=8.
"""

from __future__ import annotations

from collections.abc import Iterator

from ...families.catalog import load_libraries
from ...families.library_schema import Library
from ...model.job import Degrees, Job
from ...model.sharding import Stage2, Stage3
from .layout import WriteContext
from .trainer_advice import compute_launch_degrees, has_ep_argument


def warn_of_broken_rules(context: WriteContext) -> None:
    """Adds a warning, with its remedy, for each rule of the Trainer that the target breaks."""
    library = load_libraries()[context.job.library.value]
    broken_rules = [
        *_find_broken_expert_rules(context.job, library),
        *_find_broken_sharding_rules(context, library),
        *_find_broken_pipeline_rules(context.degrees),
    ]
    for rule in broken_rules:
        context.notes.add_notice(f"warning: {rule}")


def _find_broken_expert_rules(job: Job, library: Library) -> Iterator[str]:
    degrees = job.degrees
    if degrees.ep == 1 or not has_ep_argument(job):
        return
    if degrees.dp > 1:
        sharding = compute_launch_degrees(job).sharding
        yield (
            f"{library.title} needs dp=1 with ep, and the target has dp={degrees.dp}\n"
            f"A job with sharding={sharding} loads it. To write that job's own files, pass "
            f"--dst_sharding {sharding} and no other number of ranks."
        )
    if degrees.ep % degrees.mp != 0:
        yield (
            f"{library.title} needs tp to divide ep, so it cannot start with tp={degrees.mp} "
            f"and ep={degrees.ep}\nPass a --dst_ep that is a multiple of --dst_mp."
        )


def _find_broken_sharding_rules(context: WriteContext, library: Library) -> Iterator[str]:
    degrees = context.degrees
    is_sharded = compute_launch_degrees(context.job).sharding > 1
    plan = context.job.sharding_plan.value
    if is_sharded and isinstance(plan, Stage2 | Stage3) and degrees.pp > 1:
        yield (
            f"{library.title} has no pipeline with {plan.kind} sharding, so it cannot start "
            f"with pp={degrees.pp}\nPass --dst_sharding_kind v1 or v2."
        )

    config = context.model.config or {}
    # The library may have a config flag that requires sharding in any job of several ranks.
    flag_name = library.launch.flag_requiring_sharding
    if config.get(flag_name) and degrees.world_size > 1 and not is_sharded:
        yield (
            f"{library.title} needs sharding for {flag_name} on several ranks, and the target has "
            "none\nPass --dst_sharding 2 or more."
        )


def _find_broken_pipeline_rules(degrees: Degrees) -> Iterator[str]:
    if degrees.vp > 1 and degrees.pp == 2:
        yield (
            "Paddle 3.3's interleaved schedule needs pp above 2, so it cannot train pp=2 with "
            f"vp={degrees.vp}\nUnless your Paddle can, pass --dst_vp 1 or a larger --dst_pp."
        )
