"""States which degrees and batches a job can start with, whatever its model is.

The *world size* is the number of GPUs. A job's file leaves one degree *open*, which takes the ranks
that the others leave. Each broken rule is a sentence that names the keys as the job's file does.
"""

from __future__ import annotations

from collections.abc import Iterator

from msgspec.structs import replace

from ..errors import InputError, format_gpus
from ..families.catalog import load_libraries
from ..model.arguments import JobArguments
from .spellings import get_spelling

_DEGREES_THAT_ADD_RANKS = ("mp", "pp", "sharding", "dp", "sep")


def settle_world_size(arguments: JobArguments, gpus: int) -> JobArguments:
    """Returns the arguments with their open degree filled in, or refuses a count that cannot be."""
    open_degree = arguments.open_degree
    rank_groups, spare_ranks = divmod(gpus, arguments.world_size)
    if open_degree and not spare_ranks:
        arguments = arguments.replace_degrees(**{open_degree: rank_groups})
        return replace(arguments, open_degree=None)
    if gpus == arguments.world_size:
        return arguments

    factors = [name for name in _DEGREES_THAT_ADD_RANKS if _get_degree(arguments, name) > 1]
    product = " × ".join(quote_degree(arguments, name) for name in factors or ["dp"])
    needed = f"a multiple of {arguments.world_size}" if open_degree else arguments.world_size
    raise InputError(
        f"{arguments.origin}: the job cannot start on {format_gpus(gpus)}, "
        f"since {product} needs {needed}\n"
        f"`pp-adapt plan CHECKPOINT --gpus {gpus}` lists the jobs that can."
    )


def find_fewest_gpus(arguments: JobArguments) -> int:
    """Returns the smallest world size at which the job's degrees fit together, if there is one."""
    if arguments.open_degree != "sharding":
        return arguments.world_size
    # The rules need sharding to be a multiple of a divisor of ep × cp, so the search ends there.
    for sharding in range(1, arguments.degrees.ep * arguments.cp + 1):
        candidate = settle_world_size(arguments, arguments.world_size * sharding)
        if not find_broken_degree_rules(candidate):
            return candidate.world_size
    return arguments.world_size


def find_broken_rules(arguments: JobArguments) -> list[str]:
    """Returns every reason why a job cannot start. Its world size must have been settled."""
    return [
        *find_broken_degree_rules(arguments),
        *find_broken_batch_rules(arguments),
        *find_doubtful_rules(arguments),
    ]


def find_broken_degree_rules(arguments: JobArguments) -> list[str]:
    return [
        *_find_broken_sharding_rules(arguments),
        *_find_broken_expert_rules(arguments),
        *_find_broken_context_rules(arguments),
    ]


def find_broken_batch_rules(arguments: JobArguments) -> Iterator[str]:
    batch = arguments.batch
    steps = arguments.accumulation_steps
    if batch is None or steps is None:
        return
    samples_at_a_time = batch.micro_batch_size * arguments.data_rank_count
    if batch.fixed_global_size and batch.fixed_global_size % samples_at_a_time:
        yield (
            f"{arguments.get_key('global_batch_size')}={batch.fixed_global_size} must be a "
            f"multiple of {samples_at_a_time}, which is {arguments.data_rank_count} data ranks × "
            f"{arguments.get_key('micro_batch_size')}={batch.micro_batch_size}"
        )
        return

    pp = arguments.degrees.pp
    if pp == 1 or steps >= 2 * pp:
        return
    steps_key = arguments.keys.get("accumulation_steps", "the micro-batches of a step")
    pipeline = quote_degree(arguments, "pp")
    if "use_dualpipev" in arguments.switches:
        yield f"with use_dualpipev and {pipeline}, {steps_key} must be {2 * pp} or more"
        return
    # With vp above 1 and fewer than 2 × pp accumulation steps, Paddle has two schedules. One is for
    # exactly pp steps. The other is for more than pp, and needs best_unbalanced_scheduler.
    has_schedule = steps == pp or (steps > pp and "best_unbalanced_scheduler" in arguments.switches)
    if arguments.degrees.vp > 1 and not has_schedule:
        yield (
            f"with {quote_degree(arguments, 'vp')} and {pipeline}, {steps_key} must be {pp}, "
            f"or {2 * pp} or more, and not {steps}"
        )


def find_doubtful_rules(arguments: JobArguments) -> Iterator[str]:
    """Yields the broken rules that apply only with some Paddle releases or other arguments."""
    for name, cause in arguments.degrees_held_at_one.items():
        if _get_degree(arguments, name) > 1:
            yield f"{cause} can rule out {quote_degree(arguments, name)}"
    for switch in arguments.needed_switches:
        is_on = switch.name in arguments.switches
        if _get_degree(arguments, switch.degree) > 1 and is_on != switch.is_on:
            yield (
                f"with {switch.cause}, {quote_degree(arguments, switch.degree)} needs "
                f"{switch.name}: {str(switch.is_on).lower()}"
            )
    if arguments.needs_hybrid and arguments.world_size == arguments.degrees.dp:
        yield f"{arguments.needs_hybrid} needs tensor, pipeline or sharding parallelism"
    if arguments.degrees.vp > 1 and arguments.degrees.pp == 2:
        yield (
            f"Paddle 3.3 runs {quote_degree(arguments, 'vp')} only on more than 2 stages, and the "
            f"job has {quote_degree(arguments, 'pp')}"
        )


def quote_degree(arguments: JobArguments, name: str) -> str:
    """Returns a degree under its key, such as `tensor_parallel_degree=2`."""
    return f"{arguments.get_key(name)}={_get_degree(arguments, name)}"


def _get_degree(arguments: JobArguments, name: str) -> int:
    degrees = arguments.degrees.as_dict() | {"sep": arguments.sep, "cp": arguments.cp}
    return degrees[name]


def _find_broken_sharding_rules(arguments: JobArguments) -> Iterator[str]:
    degrees = arguments.degrees
    if degrees.sharding == 1:
        library = load_libraries()[arguments.library]
        # A library that extends this one builds models for the same Trainer, so its flag counts.
        flags = {
            other.launch.flag_requiring_sharding
            for other in load_libraries().values()
            if other is library or other.extends == arguments.library
        }
        for flag in flags & arguments.switches:
            if arguments.world_size > 1:
                yield f"{flag} on several ranks needs {arguments.get_key('sharding')} above 1"
        return
    if arguments.sharding_kind is None:
        yield (
            f"{quote_degree(arguments, 'sharding')} needs a stage, such as "
            f"{arguments.get_key('stage')}: stage1"
        )
    if arguments.sharding_kind in ("stage2", "stage3") and degrees.pp > 1:
        yield (
            f"{arguments.get_key('stage')} is {arguments.sharding_kind}, which allows no pipeline, "
            f"but the job has {quote_degree(arguments, 'pp')}"
        )


def _find_broken_expert_rules(arguments: JobArguments) -> Iterator[str]:
    degrees = arguments.degrees
    if degrees.ep == 1:
        return
    ep = quote_degree(arguments, "ep")
    sharding = quote_degree(arguments, "sharding")
    if degrees.dp > 1:
        yield (
            f"{ep} allows no data parallelism, but {sharding} leaves dp={degrees.dp} "
            f"on {arguments.world_size} GPUs"
        )
    needs_v2 = load_libraries()[arguments.library].launch.shards_experts_only_as_v2
    if needs_v2 and degrees.sharding > 1 and arguments.sharding_kind != "v2":
        yield f"{ep} with {sharding} needs sharding stage 1 with split_param: true"
    if get_spelling(arguments.library).ep_divides_sharding:
        if degrees.sharding % degrees.ep:
            yield f"{ep} must divide {sharding}"
        return
    mp = quote_degree(arguments, "mp")
    if degrees.ep % degrees.mp:
        yield f"{mp} must divide {ep}"
    stage_rank_count = arguments.world_size // degrees.pp
    if stage_rank_count % degrees.ep:
        yield f"{ep} must divide the ranks of a stage, and {mp} × {sharding} is {stage_rank_count}"


def _find_broken_context_rules(arguments: JobArguments) -> Iterator[str]:
    if arguments.cp == 1:
        return
    cp = quote_degree(arguments, "cp")
    if arguments.sep > 1:
        yield f"{cp} does not go with {quote_degree(arguments, 'sep')}"
    if arguments.degrees.sharding % arguments.cp:
        yield f"{cp} must divide {quote_degree(arguments, 'sharding')}"
    if arguments.degrees.dp > 1:
        yield f"{cp} allows no data parallelism, but the job has dp={arguments.degrees.dp}"
