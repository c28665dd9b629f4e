"""Lists the jobs that a number of GPUs could run, before any rule is applied to them.

A *candidate* is the old job's arguments with other degrees, and with the switches and the batch
that go with those. The *data ranks* are the dp × sharding ranks, which read different samples.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import product
from math import gcd, isqrt

from msgspec.structs import replace

from ..arguments.rules import find_broken_batch_rules
from ..errors import list_alternatives
from ..model.arguments import Batch, JobArguments
from ..model.job import Degrees
from ..model.sharding import ShardingKind
from ..option_types import MOST_DEGREE
from .job_settings import find_library_of_keys
from .old_job import OldJob

_V2_SWITCH = "split_param"
_MOST_MP = 16
"""Tensor parallelism needs the fast links within a node, and few nodes have more GPUs than this."""


@dataclass(frozen=True)
class ModelFacts:
    """These facts about the model narrow the degrees that are worth a trial."""

    layer_count: int
    """This counts the transformer layers. A plan's pp is at most this, or the old job's pp."""
    expert_counts: frozenset[int]
    is_half_precision: bool
    has_uncounted_heads: bool
    """The number of attention heads is unknown, so only divisors of the old mp are safe."""


@cache
def list_divisors(count: int) -> list[int]:
    small_divisors = [number for number in range(1, isqrt(count) + 1) if count % number == 0]
    return sorted({*small_divisors, *(count // number for number in small_divisors)})


def list_candidates(
    old_job: OldJob, model: ModelFacts, gpus: int, keeps_batch: bool = False
) -> Iterator[JobArguments]:
    """Yields the candidates on this many GPUs. With `keeps_batch`, only those that can keep it."""
    old = old_job.arguments
    batch_size = old_job.global_batch_size
    for degrees in _list_degrees(old, model, gpus):
        data_rank_count = max(degrees.dp * degrees.sharding // old.cp, 1)
        if keeps_batch and batch_size and batch_size % data_rank_count:
            continue
        candidate = _make_candidate(old, degrees, model)
        if candidate and batch_size:
            yield _choose_batch(candidate, batch_size)
        elif candidate:
            yield candidate


def _list_degrees(old: JobArguments, model: ModelFacts, gpus: int) -> Iterator[Degrees]:
    """Yields the combinations of degrees whose world size is `gpus`. sep and cp do not change."""
    rank_count, spare_ranks = divmod(gpus, old.sep)
    if spare_ranks:
        return
    for mp, pp in product(list_divisors(rank_count), repeat=2):
        data_rank_count, spare_ranks = divmod(rank_count, mp * pp)
        if spare_ranks or pp > max(model.layer_count, old.degrees.pp):
            continue
        divides_old_mp = old.degrees.mp % mp == 0
        if not divides_old_mp and (mp > _MOST_MP or model.has_uncounted_heads):
            continue
        for sharding, vp in product(list_divisors(data_rank_count), _list_vps(old, pp)):
            degrees = Degrees(pp, vp, mp, sharding, dp=data_rank_count // sharding)
            if sharding > MOST_DEGREE or _raises_held_degree(old, degrees):
                continue
            yield degrees
            for ep in _list_expert_degrees(old, model, degrees):
                yield replace(degrees, ep=ep)


def describe_held_degrees(old: JobArguments) -> list[str]:
    """Returns a sentence for each cause that keeps degrees at 1 in every candidate."""
    names_by_cause: dict[str, list[str]] = {}
    for name, cause in old.degrees_held_at_one.items():
        names_by_cause.setdefault(cause, []).append(name)
    return [
        f"no plan has {list_alternatives(names)} above 1 ({cause})"
        for cause, names in names_by_cause.items()
    ]


def _raises_held_degree(old: JobArguments, degrees: Degrees) -> bool:
    """Tells whether any degree is above 1 although the job's other arguments require it to be 1."""
    return any(getattr(degrees, name) > 1 for name in old.degrees_held_at_one)


def _list_vps(old: JobArguments, pp: int) -> list[int]:
    """Returns 1, the old vp, and the vp that keeps the old number of chunks."""
    old_vp = old.degrees.vp
    if "use_dualpipev" in old.switches:  # That schedule has its own number of chunks on a stage.
        return [old_vp] if pp > 1 else []
    if pp == 1 or old_vp == 1:
        return [1]
    chunk_count = old.degrees.pp * old_vp
    vps = {1, old_vp}
    if chunk_count % pp == 0:
        vps.add(chunk_count // pp)
    return sorted(vps)


def _list_expert_degrees(old: JobArguments, model: ModelFacts, degrees: Degrees) -> list[int]:
    """Returns the degrees above 1 that divide both the experts and the ranks of a stage."""
    can_use_ep = old.degrees.ep > 1 or find_library_of_keys(old).has_expert_degree
    if not model.expert_counts or not can_use_ep or degrees.dp > 1:
        return []
    stage_rank_count = degrees.mp * degrees.sharding * old.sep
    common_divisors = list_divisors(gcd(stage_rank_count, *model.expert_counts))
    return [ep for ep in common_divisors if ep > 1]


def _make_candidate(old: JobArguments, degrees: Degrees, model: ModelFacts) -> JobArguments | None:
    """Returns the job with these degrees and the switches they need, or None if it cannot shard."""
    launch = find_library_of_keys(old).launch
    switches = set(old.switches)
    deals_experts_over_dp = old.deals_experts_over_dp
    if degrees.ep > 1:
        switches.update(launch.with_ep)
    elif old.degrees.ep > 1:
        switches.difference_update(launch.with_ep)
        deals_experts_over_dp = False
    if degrees.mp == 1 and old.degrees.mp > 1:
        switches.difference_update(launch.switches_needing_mp)

    needed = [switch for switch in old.needed_switches if getattr(degrees, switch.degree) > 1]
    switches.update(switch.name for switch in needed if switch.is_on)
    switches.difference_update(switch.name for switch in needed if not switch.is_on)

    kind = old.sharding_kind
    if degrees.sharding > 1:
        kind = _choose_sharding_kind(replace(old, switches=frozenset(switches)), degrees, model)
        if kind is None:
            return None
        for key, value in launch.sharding.get(kind, {}).items():
            if value == "True":
                switches.add(key)
            elif value == "False":
                switches.discard(key)
    elif degrees.world_size * old.sep == 1 and find_library_of_keys(old).trainer:
        kind = None  # A Trainer of one rank refuses any stage of sharding.
    return replace(
        old,
        degrees=degrees,
        open_degree=None,
        sharding_kind=kind,
        switches=frozenset(switches),
        deals_experts_over_dp=deals_experts_over_dp,
    )


def _choose_sharding_kind(
    old: JobArguments, degrees: Degrees, model: ModelFacts
) -> ShardingKind | None:
    """Returns how a job with these degrees shards, or None if it cannot."""
    launch = find_library_of_keys(old).launch
    kind = old.sharding_kind
    has_run_with_kind = kind is not None and old.degrees.sharding > 1
    may_have_run_with_kind = has_run_with_kind or old.open_degree == "sharding"
    needs_v2 = degrees.ep > 1 and launch.shards_experts_only_as_v2
    if kind in ("stage2", "stage3") and may_have_run_with_kind:
        return None if needs_v2 else kind
    if has_run_with_kind and (kind == "v2" or not needs_v2):
        return kind

    # V2 needs master gradients, which only a job in half precision has.
    asks_for_v2 = kind == "v2" or _V2_SWITCH in old.switches
    if model.is_half_precision and (asks_for_v2 or needs_v2):
        return "v2"
    can_turn_v2_off = _V2_SWITCH in launch.sharding.get("v1", {})
    if needs_v2 or (_V2_SWITCH in old.switches and not can_turn_v2_off):
        return None
    return "v1"


def _choose_batch(candidate: JobArguments, batch_size: int) -> JobArguments:
    """Returns the candidate with the batch that comes nearest to this global size.

    A larger micro-batch would take memory for activations that nobody has counted. So the
    micro-batch stays, or else shrinks as little as it can.
    """
    old_batch = candidate.batch
    if old_batch is None:
        return candidate
    data_rank_count = candidate.data_rank_count
    # A rank size is one data rank's samples in a step. If the ranks cannot share the batch equally,
    # the size is rounded both ways, and the nearer one is tried first.
    samples_rounded_down = batch_size // data_rank_count
    rank_sizes = [size for size in (samples_rounded_down, samples_rounded_down + 1) if size > 0]
    rank_sizes.sort(key=lambda size: abs(size * data_rank_count - batch_size))
    if batch_size % data_rank_count == 0:
        rank_sizes = rank_sizes[:1]

    attempts = []
    for rank_size in rank_sizes:
        for micro_size in reversed(list_divisors(rank_size)):
            if micro_size > old_batch.micro_batch_size:
                continue
            batch = Batch(micro_batch_size=micro_size, accumulation_steps=rank_size // micro_size)
            if old_batch.fixed_global_size:
                batch = replace(batch, fixed_global_size=rank_size * data_rank_count)
            attempts.append(replace(candidate, batch=batch))
            if not any(find_broken_batch_rules(attempts[-1])):
                return attempts[-1]
    return attempts[0]  # The search refuses it, with the rule that it breaks.
