"""What the user asks of a target. What is left as None comes from the source, or from --like."""

from __future__ import annotations

from dataclasses import dataclass, field

from ...model.job import ExpertNumbers, KeyStyle, OwnerRule, ShardingKind


@dataclass(frozen=True, kw_only=True)
class Wishes:
    degrees: dict[str, int] = field(default_factory=dict)
    world_size: int | None = None
    library: str | None = None
    keys: KeyStyle | None = None
    sharding_kind: ShardingKind | None = None
    owners: OwnerRule | None = None
    bucket_mb: int | None = None
    experts: ExpertNumbers | None = None
    no_sequence_parallel: bool = False
    weights_only: bool = False
    has_example: bool = False
    """The job that the target takes after is the target job itself, and not the source's."""


@dataclass(frozen=True, kw_only=True)
class FileStyle:
    """How the files are to look. Each layout takes what applies to it."""

    file_name: str | None = None
    """Where the target is one file, and no folder."""
    file_format: str | None = None
    no_rank_folder: bool = False
    sharded_model: bool | None = None
    max_shard_size: str | None = None
    reset_rng: bool = False
