"""What the user asked of a conversion, as a manifest records it."""

from __future__ import annotations

from msgspec import Struct

from ..model.job import OwnerRule


class Request(Struct, frozen=True, omit_defaults=True):
    """The options of a conversion, under their own names. An option that was not given is absent.

    Nothing here comes from the plan, so verify can tell when the plan has ignored an option.
    """

    dst_pp: int | None = None
    dst_vp: int | None = None
    dst_mp: int | None = None
    dst_sharding: int | None = None
    dst_ep: int | None = None
    dst_dp: int | None = None
    dst_world_size: int | None = None
    segment_method: str | None = None
    dst_layout: str | None = None
    dst_library: str | None = None
    dst_sharding_kind: str | None = None
    owners: OwnerRule | None = None
    bucket_mb: int | None = None
    dst_experts: str | None = None
    dst_keys: str | None = None
    dst_format: str | None = None
    no_rank_folder: bool = False
    save_sharded_model: bool = False
    max_shard_size: str | None = None
    reset_rng: bool = False
    weights_only: bool = False
    dtype: str | None = None
    cast_all: bool = False
    from_ema: bool = False
    dst_vocab_size: int | None = None

    # These options name files. The manifest records only that they were given.
    config: bool = False
    rules: bool = False
    merge_lora: bool = False
    like: bool = False
    model: bool = False
