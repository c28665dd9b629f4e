"""Tells how a checkpoint is sharded, by predicting its own owners from its parameters."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from ..conventions.keys import each_tensor_once
from ..conventions.names import is_buffer
from ..conventions.sharding import Share, shares
from ..errors import InputError
from ..hints import Hints
from ..model.facts import Fact, assumed, contradicted, given, proved
from ..model.job import OwnerRule, Sharding, ShardingKind
from ..model.model import MASTER, Model, Parameter
from ..model.notes import Notes

BUCKET_SIZES_MB = (256, 128, 512, 64, 1024, 32, 2048, 16, 4096, 8, 4, 2, 1)


@dataclass(frozen=True)
class Holdings:
    """One stage's parameters in key order, and how many elements each rank has of each name."""

    place: str
    parameters: Sequence[Parameter]
    lengths: dict[str, dict[int, int]]

    def predicted(self, degree: int, sharding: Sharding) -> Iterator[tuple[Parameter, Share]]:
        distinct = [p for _, p in each_tensor_once((p.key, p) for p in self.parameters)]
        return zip(distinct, shares(distinct, degree, sharding))

    def misplaced(self, degree: int, sharding: Sharding) -> str:
        for parameter, share in self.predicted(degree, sharding):
            found = self.lengths.get(parameter.name)
            whole = parameter.first.size
            expected = {rank: r[1] - r[0] if r else whole for rank, r in share.items()}
            if found and (
                found != expected if sharding.kind == "v2" else found.keys() != share.keys()
            ):
                return (
                    f"{self.place}: the state of {parameter.key} lies on sharding ranks "
                    f"{list(found)}, but the job looks for it on {list(share)}"
                )
        return ""


def told_dealing(hints: Hints, kind: ShardingKind | None = None) -> Fact[Sharding]:
    """For files that do not show who holds what."""
    kind = hints.src_sharding_kind or kind or "v1"
    dealing = Sharding(kind, hints.owners or "sorted", hints.bucket_mb or 256)
    return given(dealing) if hints.owners or hints.bucket_mb else assumed(dealing)


def source_dealing(
    stages: Sequence[Holdings], degree: int, shown: ShardingKind | None, hints: Hints
) -> tuple[Fact[Sharding], str]:
    """Also names any state that lies where no known job would look for it.

    `shown` is the kind that the names or shapes of the state give away.
    """

    def misplaced(sharding: Sharding) -> str:
        return next(filter(None, (stage.misplaced(degree, sharding) for stage in stages)), "")

    if hints.sharding is None and shown is None:
        _refuse_missing_ranks(stages, degree)
    if degree == 1 or not any(stage.lengths for stage in stages):
        return told_dealing(hints), ""
    kind = _kind(shown, hints.src_sharding_kind, not misplaced(Sharding(owners="all")))
    if kind == "stage3":
        return proved(told_dealing(hints, kind).value), ""
    candidates = _candidates(stages, kind, hints)
    if found := next((candidate for candidate in candidates if not misplaced(candidate)), None):
        return proved(replace(found, owners=hints.owners or found.owners)), ""
    fault, fallback = misplaced(candidates[0]), replace(candidates[0], owners=hints.owners or "all")
    if kind == "v2":
        text = f"no bucket size gives the source's own slices: {fault}"
        return contradicted(fallback, text, "--bucket_mb, or --dst_sharding_kind v1"), fault
    text = "no known rule gives the source's own owners, so every rank gets all the state"
    return given(fallback) if hints.owners else assumed(fallback, text, "--owners"), fault


def _kind(
    shown: ShardingKind | None, told: ShardingKind | None, is_everywhere: bool
) -> ShardingKind | None:
    if shown == "stage2" and is_everywhere and told != "stage2":
        shown = "stage3"
    if told and told != shown and (shown or told == "v2"):
        raise InputError(f"--src_sharding_kind is {told}, but the files are {shown or 'not'}")
    return told or shown


def _candidates(
    stages: Sequence[Holdings], kind: ShardingKind | None, hints: Hints
) -> list[Sharding]:
    """The likeliest first."""
    if kind == "v2":
        sizes = [hints.bucket_mb] if hints.bucket_mb else BUCKET_SIZES_MB
        return [Sharding(kind, hints.owners or "sorted", size) for size in sizes]
    rules = [
        Sharding(),
        Sharding("stage2"),
        Sharding(owners="unsorted"),
        Sharding(kind or "v1", "all"),
    ]
    # Stage 2 has no pipeline, and its master weights would have shown it by their names.
    has_masters = any(MASTER in p.state for stage in stages for p in stage.parameters)
    kind = kind or ("v1" if len(stages) > 1 or has_masters or hints.owners else None)
    return [rule for rule in rules if kind in (None, rule.kind)]


def _refuse_missing_ranks(stages: Sequence[Holdings], degree: int) -> None:
    """Without its last sharding ranks, a checkpoint looks like one with frozen parameters."""
    is_partial = any(not (p.is_trained or is_buffer(p)) for s in stages for p in s.parameters)
    if not is_partial or not any(stage.lengths for stage in stages):
        return
    for larger in range(degree + 1, 2 * degree + 7):
        if all(_are_first_ranks(stage, degree, larger) for stage in stages):
            raise InputError(
                f"{stages[0].place}: the optimizer state is just what the first {degree} of "
                f"{larger} sharding ranks would hold: the files of the others seem to be missing\n"
                f"If the parameters without state are frozen, pass --sharding {degree}."
            )


def _are_first_ranks(stage: Holdings, degree: int, larger: int) -> bool:
    return all(
        set(stage.lengths.get(parameter.name, ())) == {rank for rank in share if rank < degree}
        for parameter, share in stage.predicted(larger, Sharding())
        if not is_buffer(parameter)
    )


def target_dealing(
    known: Fact[Sharding], kind: ShardingKind, owners: OwnerRule | None, bucket_mb: int | None
) -> Fact[Sharding]:
    """`known` is the source's, or that of --like. `owners` and `bucket_mb` are the flags."""
    is_same_kind = kind == known.value.kind
    rule = known.value.owners if is_same_kind else owners or "sorted"
    dealing = Sharding(kind, rule, bucket_mb or known.value.bucket_mb)
    if is_same_kind and known.doubt:
        return replace(known, value=dealing)
    if bucket_mb if kind == "v2" else owners or rule == "all":
        return given(dealing)
    if kind == "v2":
        return assumed(dealing, f"the job's buckets are of {dealing.bucket_mb} MB", "--bucket_mb")
    order = "by size" if (kind, rule) == ("v1", "sorted") else "in key order"
    text = f"the job shards as {kind}, and deals its parameters to ranks {order}"
    return assumed(dealing, text, "--dst_sharding_kind, --owners")


def relied_on(dealing: Fact[Sharding], model: Model, notes: Notes) -> Fact[Sharding]:
    """For a target whose ranks will each look for their own share of the state."""
    if model.lora is None:
        notes.rely_on(dealing)
        return dealing
    if dealing.value.kind == "v2":
        raise InputError(
            "a LoRA's V2 slices depend on its base model\nPass --dst_sharding_kind v1."
        )
    notes.notice("a LoRA's owners depend on its base model, so every rank gets all the state")
    return proved(replace(dealing.value, owners="all"))
