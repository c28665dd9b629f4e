"""The ways in which a job divides its optimizer state among its sharding ranks.

Each is a type with just the settings that bear on it. Its `kind` is the word for it in flags, in
JSON and in messages.
"""

from __future__ import annotations

from typing import ClassVar, Literal

from msgspec import Struct
from msgspec.structs import replace

ShardingKind = Literal["v1", "v2", "stage2", "stage3"]

OwnerRule = Literal["sorted", "unsorted", "trainable", "all"]
"""An owner rule says how the rank is chosen that holds, or owns, all of a parameter's state.

Each parameter in turn goes to the rank that has the least so far. Stage 1 takes the largest
parameters first, unless the rule is "unsorted". Under "trainable" the optimizer was given no frozen
parameters. Under "all" every rank holds all the state, which suits a job with any other rule.
"""

DEFAULT_BUCKET_MB = 256


class ShardingV1(Struct, frozen=True, tag_field="kind", tag="v1"):
    """Stage 1 V1 gives the whole state of each parameter to one rank."""

    kind: ClassVar[ShardingKind] = "v1"
    owners: OwnerRule = "sorted"


class ShardingV2(Struct, frozen=True, tag_field="kind", tag="v2"):
    """Stage 1 V2 packs the parameters into flat buckets, and gives each rank a slice of each."""

    kind: ClassVar[ShardingKind] = "v2"
    bucket_mb: int = DEFAULT_BUCKET_MB
    """This is the job's `comm_buffer_size_MB`."""


class Stage2(Struct, frozen=True, tag_field="kind", tag="stage2"):
    """Stage 2 gives the whole state of each parameter to one rank, and never sorts them."""

    kind: ClassVar[ShardingKind] = "stage2"
    owners: OwnerRule = "sorted"


class Stage3(Struct, frozen=True, tag_field="kind", tag="stage3"):
    """Stage 3 slices each parameter itself over the ranks, along with its state."""

    kind: ClassVar[ShardingKind] = "stage3"


ShardingPlan = ShardingV1 | ShardingV2 | Stage2 | Stage3


def make_sharding_plan(
    kind: ShardingKind, owners: OwnerRule | None = None, bucket_mb: int | None = None
) -> ShardingPlan:
    """Returns the plan that flags describe. A setting that its kind lacks is ignored."""
    if kind == "v1":
        return ShardingV1(owners or "sorted")
    if kind == "v2":
        return ShardingV2(bucket_mb or DEFAULT_BUCKET_MB)
    if kind == "stage2":
        return Stage2(owners or "sorted")
    return Stage3()


def get_owner_rule(plan: ShardingPlan) -> OwnerRule | None:
    """Returns the plan's owner rule, or None if it slices the state, which then has no owner."""
    if isinstance(plan, ShardingV1 | Stage2):
        return plan.owners
    return None


def replace_owner_rule(plan: ShardingPlan, owners: OwnerRule) -> ShardingPlan:
    """Returns the plan with this owner rule. A plan that slices the state stays as it is."""
    if isinstance(plan, ShardingV1 | Stage2):
        return replace(plan, owners=owners)
    return plan
