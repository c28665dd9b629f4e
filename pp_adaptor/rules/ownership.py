"""Tells how a checkpoint is sharded, by predicting its own owners from its parameters."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from ..conventions.names import is_buffer
from ..conventions.sharding import Share, shares
from ..errors import InputError
from ..model.checkpoint import MASTER, Checkpoint, Parameter, Sharding
from ..model.notes import Guess
from ..options import Hints, ShardingKind
from .stages import each_tensor_once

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


def infer_sharding(
    base: Checkpoint, stages: Sequence[Holdings], shown: ShardingKind | None, hints: Hints
) -> Checkpoint:
    """`shown` is the kind that the names or shapes of the state give away."""
    degree, told = base.degrees.sharding, hints.src_sharding_kind

    def misplaced(sharding: Sharding) -> str:
        return next(filter(None, (stage.misplaced(degree, sharding) for stage in stages)), "")

    if hints.sharding is None and shown is None:
        _refuse_missing_ranks(stages, degree)
    default = Sharding(told or "v1", hints.owners or "sorted", hints.bucket_mb or 256)
    if degree == 1 or not any(stage.lengths for stage in stages):
        return replace(base, sharding=default)
    is_everywhere = not misplaced(Sharding(owners="all"))
    if shown == "stage2" and is_everywhere and told != "stage2":
        shown = "stage3"
    if told and told != shown and (shown or told == "v2"):
        raise InputError(f"--src_sharding_kind is {told}, but the files are {shown or 'not'}")
    kind = told or shown
    if kind == "stage3":
        return replace(base, sharding=replace(default, kind=kind))
    if kind == "v2":
        sizes = [hints.bucket_mb] if hints.bucket_mb else BUCKET_SIZES_MB
        candidates = [replace(default, kind=kind, bucket_mb=size) for size in sizes]
    else:
        candidates = [Sharding(), Sharding("stage2"), Sharding(owners="unsorted")]
        candidates.append(Sharding(kind or "v1", "all"))
        # Stage 2 has no pipeline, and its master weights would have shown it by their names.
        has_masters = any(MASTER in p.state for stage in stages for p in stage.parameters)
        kind = kind or ("v1" if len(stages) > 1 or has_masters or hints.owners else None)
        candidates = [candidate for candidate in candidates if kind in (None, candidate.kind)]
    found = next((candidate for candidate in candidates if not misplaced(candidate)), None)
    fault = "" if found else misplaced(candidates[0])
    guesses = dict(base.guesses)
    if kind == "v2" and found is None:
        text = f"no bucket size gives the source's own slices: {fault}"
        guesses["buckets"] = Guess(text, "--bucket_mb, or --dst_sharding_kind v1", True)
    elif found is None and not hints.owners:
        text = "no known rule gives the source's own owners, so every rank gets all the state"
        guesses["owners"] = Guess(text, "--owners")
    found = found or replace(candidates[0], owners="all")
    owners = hints.owners or found.owners
    return replace(base, sharding=replace(found, owners=owners), misplaced=fault, guesses=guesses)


def _refuse_missing_ranks(stages: Sequence[Holdings], degree: int) -> None:
    """Without its last sharding ranks, a checkpoint looks like one with frozen parameters."""
    is_partial = any(not (p.is_trained or is_buffer(p)) for s in stages for p in s.parameters)
    if not is_partial or not any(stage.lengths for stage in stages):
        return
    for larger in range(degree + 1, 2 * degree + 7):
        if all(
            set(stage.lengths.get(parameter.name, ())) == {rank for rank in share if rank < degree}
            for stage in stages
            for parameter, share in stage.predicted(larger, Sharding())
            if not is_buffer(parameter)
        ):
            raise InputError(
                f"{stages[0].place}: the optimizer state is just what the first {degree} of "
                f"{larger} sharding ranks would hold: the files of the others seem to be missing\n"
                f"If the parameters without state are frozen, pass --sharding {degree}."
            )
