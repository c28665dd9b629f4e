"""Tells how a checkpoint is sharded, by predicting its own owners from its parameters."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from ..conventions.keys import each_tensor_once, stage_keys
from ..conventions.names import is_buffer
from ..conventions.sharding import Share, shares
from ..errors import InputError
from ..hints import Hints
from ..model.facts import OR_MODEL, Doubt, Fact, assumed, contradicted, given, proved
from ..model.job import Job, OwnerRule, Sharding, ShardingKind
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
) -> Fact[Sharding]:
    """Returns the rule that explains which ranks hold the state.

    `shown` is the kind that the names or shapes of the state give away.
    """

    def misplaced(sharding: Sharding) -> str:
        return next(filter(None, (stage.misplaced(degree, sharding) for stage in stages)), "")

    if hints.sharding is None and shown is None:
        _refuse_missing_ranks(stages, degree)
    if degree == 1 or not any(stage.lengths for stage in stages):
        return told_dealing(hints)
    kind = _kind(shown, hints.src_sharding_kind, not misplaced(Sharding(owners="all")))
    if kind == "stage3":
        return proved(told_dealing(hints, kind).value)
    candidates = _candidates(stages, kind, hints)
    if fitting := [candidate for candidate in candidates if not misplaced(candidate)]:
        if hints.owners:
            return given(replace(fitting[0], owners=hints.owners))
        return Fact(fitting[0], "proved", others=tuple(fitting[1:]))
    fault, fallback = misplaced(candidates[0]), replace(candidates[0], owners=hints.owners or "all")
    if kind == "v2":
        text = f"no bucket size explains how the source's state is sliced: {fault}"
        return contradicted(fallback, text, "Pass --bucket_mb, or --dst_sharding_kind v1.")
    return given(fallback) if hints.owners else proved(fallback)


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
        Sharding(owners="trainable"),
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
    rule = owners or (known.value.owners if is_same_kind else "sorted")
    dealing = Sharding(kind, rule, bucket_mb or known.value.bucket_mb)
    if bucket_mb if kind == "v2" else owners:
        return given(dealing)
    if is_same_kind and (known.doubt or known.basis != "assumed"):
        return replace(known, value=dealing)
    return assumed(dealing, _in_words(dealing), _remedy(dealing))


def _in_words(dealing: Sharding) -> str:
    if dealing.kind == "v2":
        return f"the job's sharding buckets are of {dealing.bucket_mb} MB"
    kind = {"v1": "stage 1 V1", "stage2": "stage 2", "stage3": "stage 3"}[dealing.kind]
    listed = "only the trainable" if dealing.owners == "trainable" else "all"
    return f"the job shards as {kind}, and gives its optimizer {listed} parameters in order"


def _remedy(dealing: Sharding) -> str:
    if dealing.kind == "v2":
        return "If its comm_buffer_size_MB is another, pass --bucket_mb."
    return (
        "If it shards otherwise, pass --dst_sharding_kind. --owners all suits any list of "
        f"parameters, but gives every rank all the state. {OR_MODEL}"
    )


def doubt_owners(model: Model, job: Job, notes: Notes) -> None:
    """Says so if the target's ranks may look for other shares of the state than they get."""
    dealing, degree = job.dealing, job.sharding.value
    if not model.has_optimizer or degree == 1 or job.saves != "rank by rank":
        return
    notes.refuse_if_contradicted(dealing)
    listings = [p.listing for _, p in model.parameters() if p.listing]
    is_listed = any(listing.place is not None for listing in listings)
    if dealing.value.kind != "v2" and is_listed:
        return
    others = list(dealing.others)
    if listings and dealing.doubt:  # The job's own model, without its optimizer.
        is_v2 = dealing.value.kind == "v2"
        sizes = [replace(dealing.value, bucket_mb=size) for size in BUCKET_SIZES_MB]
        others = sizes if is_v2 else [replace(dealing.value, owners="trainable")]
    elif dealing.doubt:
        notes.rely_on(dealing)
        return
    for stage in range(job.pp.value):
        held = [p for _, p in each_tensor_once(stage_keys(model, job, stage))]
        used, *rivals = (
            [share for p, share in zip(held, shares(held, degree, rule)) if p.is_trained]
            for rule in (dealing.value, *others)
        )
        if any(rival != used for rival in rivals):
            notes.assume(Doubt(_in_words(dealing.value), _remedy(dealing.value)))


def relied_on(dealing: Fact[Sharding], model: Model, notes: Notes) -> Fact[Sharding]:
    """For a target whose ranks will each look for their own share of the state."""
    if model.lora is None:
        if dealing.value.owners == "all" and dealing.basis == "proved":
            notes.notice(
                "no known rule gives the source's optimizer state to its sharding ranks, "
                "so every rank gets all the state"
            )
        return dealing
    if dealing.value.kind == "v2":
        raise InputError(
            "a LoRA's V2 slices depend on its base model\nPass --dst_sharding_kind v1."
        )
    notes.notice(
        "which sharding rank needs a LoRA's state depends on its base model, so every rank gets "
        "all the state"
    )
    return proved(replace(dealing.value, owners="all"))
