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
from ..model.job import Job
from ..model.model import MASTER, Adapter, Model, Parameter
from ..model.notes import Notes
from ..model.sharding import (
    OwnerRule,
    ShardingKind,
    ShardingPlan,
    ShardingV1,
    ShardingV2,
    Stage2,
    Stage3,
    get_owner_rule,
    make_sharding_plan,
    replace_owner_rule,
)

BUCKET_SIZES_MB = (256, 128, 512, 64, 1024, 32, 2048, 16, 4096, 8, 4, 2, 1)


@dataclass(frozen=True)
class StageState:
    """One stage's parameters in key order, and how many elements each rank has of each name."""

    place: str
    parameters: Sequence[Parameter]
    lengths: dict[str, dict[int, int]]

    def predicted(self, degree: int, sharding: ShardingPlan) -> Iterator[tuple[Parameter, Share]]:
        distinct = [p for _, p in each_tensor_once((p.key, p) for p in self.parameters)]
        return zip(distinct, shares(distinct, degree, sharding))

    def misplaced(self, degree: int, sharding: ShardingPlan) -> str:
        for parameter, share in self.predicted(degree, sharding):
            found = self.lengths.get(parameter.name)
            whole = parameter.main_tensor.size
            expected = {rank: r[1] - r[0] if r else whole for rank, r in share.items()}
            if found and (
                found != expected
                if isinstance(sharding, ShardingV2)
                else found.keys() != share.keys()
            ):
                return (
                    f"{self.place}: the state of {parameter.key} lies on sharding ranks "
                    f"{list(found)}, but the job looks for it on {list(share)}"
                )
        return ""


def make_hinted_plan(hints: Hints, kind: ShardingKind | None = None) -> Fact[ShardingPlan]:
    """For files that do not show who holds what."""
    kind = hints.src_sharding_kind or kind or "v1"
    plan = make_sharding_plan(kind, hints.owners, hints.bucket_mb)
    return given(plan) if hints.owners or hints.bucket_mb else assumed(plan)


def infer_source_plan(
    stages: Sequence[StageState], degree: int, shown: ShardingKind | None, hints: Hints
) -> Fact[ShardingPlan]:
    """Returns the rule that explains which ranks hold the state.

    `shown` is the kind that the names or shapes of the state give away.
    """

    def misplaced(sharding: ShardingPlan) -> str:
        return next(filter(None, (stage.misplaced(degree, sharding) for stage in stages)), "")

    if hints.sharding is None and shown is None:
        _refuse_missing_ranks(stages, degree)
    if degree == 1 or not any(stage.lengths for stage in stages):
        return make_hinted_plan(hints)
    kind = _kind(shown, hints.src_sharding_kind, not misplaced(ShardingV1("all")))
    if kind == "stage3":
        return proved(Stage3())
    candidates = _candidates(stages, kind, hints)
    if fitting := [candidate for candidate in candidates if not misplaced(candidate)]:
        if hints.owners:
            return given(replace_owner_rule(fitting[0], hints.owners))
        return Fact(fitting[0], "proved", alternatives=tuple(fitting[1:]))
    fault = misplaced(candidates[0])
    fallback = replace_owner_rule(candidates[0], hints.owners or "all")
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
    stages: Sequence[StageState], kind: ShardingKind | None, hints: Hints
) -> list[ShardingPlan]:
    """The likeliest first."""
    if kind == "v2":
        sizes = [hints.bucket_mb] if hints.bucket_mb else BUCKET_SIZES_MB
        return [ShardingV2(size) for size in sizes]
    rules: list[ShardingPlan] = [
        ShardingV1(),
        Stage2(),
        ShardingV1("trainable"),
        ShardingV1("unsorted"),
        make_sharding_plan(kind or "v1", "all"),
    ]
    # Stage 2 has no pipeline, and its master weights would have shown it by their names.
    has_masters = any(MASTER in p.state for stage in stages for p in stage.parameters)
    kind = kind or ("v1" if len(stages) > 1 or has_masters or hints.owners else None)
    return [rule for rule in rules if kind in (None, rule.kind)]


def _refuse_missing_ranks(stages: Sequence[StageState], degree: int) -> None:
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


def _are_first_ranks(stage: StageState, degree: int, larger: int) -> bool:
    return all(
        set(stage.lengths.get(parameter.name, ())) == {rank for rank in share if rank < degree}
        for parameter, share in stage.predicted(larger, ShardingV1())
        if not is_buffer(parameter)
    )


def choose_target_plan(
    known: Fact[ShardingPlan], kind: ShardingKind, owners: OwnerRule | None, bucket_mb: int | None
) -> Fact[ShardingPlan]:
    """`known` is the source's, or that of --like. `owners` and `bucket_mb` are the flags."""
    is_same_kind = kind == known.value.kind
    plan = known.value if is_same_kind else make_sharding_plan(kind)
    if owners:
        plan = replace_owner_rule(plan, owners)
    if bucket_mb and isinstance(plan, ShardingV2):
        plan = ShardingV2(bucket_mb)
    if bucket_mb if kind == "v2" else owners:
        return given(plan)
    if is_same_kind and (known.doubt or not known.is_assumed):
        return replace(known, value=plan)
    return assumed(plan, _in_words(plan), _remedy(plan))


def _in_words(plan: ShardingPlan) -> str:
    if isinstance(plan, ShardingV2):
        return f"the job's sharding buckets are of {plan.bucket_mb} MB"
    kind = {"v1": "stage 1 V1", "stage2": "stage 2", "stage3": "stage 3"}[plan.kind]
    listed = "only the trainable" if get_owner_rule(plan) == "trainable" else "all"
    return f"the job shards as {kind}, and gives its optimizer {listed} parameters in order"


def _remedy(plan: ShardingPlan) -> str:
    if isinstance(plan, ShardingV2):
        return "If its comm_buffer_size_MB is another, pass --bucket_mb."
    return (
        "If it shards otherwise, pass --dst_sharding_kind. --owners all suits any list of "
        f"parameters, but gives every rank all the state. {OR_MODEL}"
    )


def doubt_owners(model: Model, job: Job, notes: Notes) -> None:
    """Says so if the target's ranks may look for other shares of the state than they get."""
    plan, degree = job.sharding_plan, job.sharding.value
    if not model.has_optimizer or degree == 1 or job.files.has_whole_tensors:
        return
    notes.refuse_if_contradicted(plan)
    entries = [p.optimizer_entry for _, p in model.parameters() if p.optimizer_entry]
    is_listed = any(entry.place is not None for entry in entries)
    if not isinstance(plan.value, ShardingV2) and is_listed:
        return
    others = list(plan.alternatives)
    if entries and plan.doubt:  # The job's own model, without its optimizer.
        if isinstance(plan.value, ShardingV2):
            others = [ShardingV2(size) for size in BUCKET_SIZES_MB]
        else:
            others = [replace_owner_rule(plan.value, "trainable")]
    elif plan.doubt:
        notes.rely_on(plan)
        return
    for stage in range(job.pp.value):
        held = [p for _, p in each_tensor_once(stage_keys(model, job, stage))]
        used, *rivals = (
            [share for p, share in zip(held, shares(held, degree, rule)) if p.is_trained]
            for rule in (plan.value, *others)
        )
        if any(rival != used for rival in rivals):
            notes.assume(Doubt(_in_words(plan.value), _remedy(plan.value)))


def relied_on(plan: Fact[ShardingPlan], model: Model, notes: Notes) -> Fact[ShardingPlan]:
    """For a target whose ranks will each look for their own share of the state."""
    if not isinstance(model, Adapter):
        if get_owner_rule(plan.value) == "all" and plan.basis == "proved":
            notes.add_notice(
                "no known rule gives the source's optimizer state to its sharding ranks, "
                "so every rank gets all the state"
            )
        return plan
    if isinstance(plan.value, ShardingV2):
        raise InputError(
            "a LoRA's V2 slices depend on its base model\nPass --dst_sharding_kind v1."
        )
    notes.add_notice(
        "which sharding rank needs a LoRA's state depends on its base model, so every rank gets "
        "all the state"
    )
    return proved(replace_owner_rule(plan.value, "all"))
