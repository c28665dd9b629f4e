"""Warns of a target whose degrees the library's Trainer would refuse to start with.

None of these is an error: whole tensors load at other degrees too, and libraries change.
"""

from __future__ import annotations

from collections.abc import Iterator

from ...families.catalog import libraries
from ...model.sharding import Stage2, Stage3
from .layout import WriteContext
from .trainer_advice import compute_launch_degrees, has_ep_argument


def warn_of_broken_rules(context: WriteContext) -> None:
    for rule in _find_broken_rules(context):
        context.notes.add_notice(f"warning: {rule}")


def _find_broken_rules(context: WriteContext) -> Iterator[str]:
    job = context.job
    library = libraries()[job.library.value]
    degrees = context.degrees
    sharding = compute_launch_degrees(job).sharding
    if degrees.ep > 1 and has_ep_argument(job):
        if degrees.dp > 1:
            yield (
                f"{library.title} needs dp=1 with ep, and the target has dp={degrees.dp}\n"
                f"A job with sharding={sharding} loads it. To write that job's own files, pass "
                f"--dst_sharding {sharding} and no other number of ranks."
            )
        if degrees.ep % degrees.mp:
            yield (
                f"{library.title} needs tp to divide ep, so it cannot start with tp={degrees.mp} "
                f"and ep={degrees.ep}\nPass a --dst_ep that is a multiple of --dst_mp."
            )
    plan = job.sharding_plan.value
    if isinstance(plan, Stage2 | Stage3) and sharding > 1 and degrees.pp > 1:
        yield (
            f"{library.title} has no pipeline with {plan.kind} sharding, so it cannot start "
            f"with pp={degrees.pp}\nPass --dst_sharding_kind v1 or v2."
        )
    setting = library.launch.needs_sharding
    if (context.model.config or {}).get(setting) and degrees.world_size > 1 and sharding == 1:
        yield (
            f"{library.title} needs sharding for {setting} on several ranks, and the target has "
            "none\nPass --dst_sharding 2 or more."
        )
    if degrees.vp > 1 and degrees.pp == 2:
        yield (
            "Paddle 3.3's interleaved schedule needs pp above 2, so it cannot train pp=2 with "
            f"vp={degrees.vp}\nUnless your Paddle can, pass --dst_vp 1 or a larger --dst_pp."
        )
