"""The target as an explicit record, from the flags, the source and --like."""

from __future__ import annotations

from dataclasses import dataclass

from msgspec.structs import replace

from ..errors import InputError, Problems, either
from ..layouts import LAYOUTS
from ..layouts.layout import Layout
from ..layouts.single import target_file
from ..model.checkpoint import Checkpoint, Degrees, Sharding
from ..model.notes import Guess, Notes
from ..options import MOST_RANKS, AdaptOptions, ExpertNumbers


@dataclass(frozen=True)
class Target:
    layout: Layout
    degrees: Degrees
    sharding: Sharding
    experts: ExpertNumbers
    keeps_optimizer: bool
    like: Checkpoint | None


def resolve_target(
    source: Checkpoint, like: Checkpoint | None, options: AdaptOptions, notes: Notes
) -> Target:
    model = like or source
    layout = _layout(model, options)
    degrees = _degrees(model, layout, options, notes)
    sharding = _sharding(model, layout, options, notes)
    degrees = _with_world_size(degrees, layout, model, sharding, options)
    if (ranks := degrees.world_size * (1 if "dp" in layout.degrees else degrees.ep)) > MOST_RANKS:
        raise InputError(f"{degrees} is {ranks:,} ranks, and at most {MOST_RANKS:,} are written")
    keeps_optimizer = (
        source.has_optimizer and not options.weights_only and layout.holds_optimizer(options)
    )
    if keeps_optimizer and degrees.sharding > 1 and layout.records_degrees:
        sharding = _with_known_owners(sharding, model, options, notes)
    experts = _experts(model, layout, options)
    are_experts_new = degrees.ep > 1 and source.degrees.ep == 1
    if are_experts_new and layout.records_degrees and not (options.dst_experts or like):
        notes.assume(Guess(f"the target job's expert numbers are {experts}", "--dst_experts"))
    return Target(layout, degrees, sharding, experts, keeps_optimizer, like)


def _layout(model: Checkpoint, options: AdaptOptions) -> Layout:
    """Here and below, `model` is the --like checkpoint, or else the source."""
    implied = "single" if target_file(options) else None
    layout: Layout = LAYOUTS[options.dst_layout or implied or model.layout]
    if implied and layout.name != implied:
        raise InputError(f"--dst_path names one file, but the {layout.name} layout is a folder")
    return layout


def _experts(model: Checkpoint, layout: Layout, options: AdaptOptions) -> ExpertNumbers:
    if layout.name != "flex":
        return options.dst_experts or model.experts
    if options.dst_experts == "local":
        raise InputError(
            "a flex key names one tensor for all ranks, so expert numbers cannot be local\n"
            "Choose --dst_experts global or replicated."
        )
    return options.dst_experts or ("global" if model.experts == "local" else model.experts)


def _degrees(model: Checkpoint, layout: Layout, options: AdaptOptions, notes: Notes) -> Degrees:
    is_recorded = layout.records_degrees and LAYOUTS[model.layout].records_degrees
    kept = model.degrees if is_recorded or options.like else Degrees()
    if model.lora is not None and layout.name == "unified":
        kept = Degrees(mp=model.degrees.mp)
    problems, found = Problems(), {}
    for name, usual in kept.as_dict().items():
        told = getattr(options, f"dst_{name}")
        found[name] = (told or usual) if name in layout.degrees else 1
        given = f"--dst_{name} is {told}"
        if told not in (None, found[name]):
            problems.add(f"{given}, but the {layout.name} layout has no {name} degree")
        elif options.like and told not in (None, usual) and (is_recorded or name in ("mp", "vp")):
            problems.add(f"{given}, but the --like checkpoint has {name}={usual}")
    if found["pp"] == 1 and found["vp"] > 1:
        if options.dst_vp:
            problems.add(f"--dst_vp {options.dst_vp} needs a pipeline\nPass --dst_pp 2 or more.")
        notes.notice("vp becomes 1: a single stage has no virtual stages")
        found["vp"] = 1
    problems.raise_any()
    return Degrees(**found)


def _with_world_size(
    degrees: Degrees, layout: Layout, model: Checkpoint, sharding: Sharding, options: AdaptOptions
) -> Degrees:
    world = options.dst_world_size
    if "dp" not in layout.degrees:
        if world not in (None, ranks := degrees.world_size * degrees.ep):
            raise InputError(
                f"--dst_world_size is {world}, but {degrees} is {ranks} ranks\n"
                f"In the {layout.name} layout, name the degrees themselves."
            )
        return degrees
    if world is None and options.like and "ranks" in model.dialect:
        world = int(model.dialect["ranks"])
    if world is not None:
        degrees = _filling(world, degrees, sharding, options)
    if (stage_ranks := degrees.world_size // degrees.pp) % degrees.ep:
        raise InputError(
            f"ep={degrees.ep} does not divide the {stage_ranks} ranks of a stage\n"
            "ep is no factor of the world size: raise --dst_world_size or --dst_dp."
        )
    return degrees


def _filling(world: int, degrees: Degrees, sharding: Sharding, options: AdaptOptions) -> Degrees:
    """The ranks that no degree accounts for shard a stage 3 job, and replicate any other."""
    spare, odd = divmod(world, degrees.world_size)
    if not odd and sharding.kind == "stage3" and options.dst_sharding is None:
        return replace(degrees, sharding=degrees.sharding * spare)
    if not odd and (options.dst_dp is None or spare == 1):
        return replace(degrees, dp=degrees.dp * spare)
    factors = (degrees.dp, degrees.sharding, degrees.pp, degrees.mp)
    raise InputError(
        f"the world size is {world}, but dp × sharding × pp × mp is "
        f"{' × '.join(map(str, factors))} = {degrees.world_size}"
    )


def _sharding(model: Checkpoint, layout: Layout, options: AdaptOptions, notes: Notes) -> Sharding:
    sharding, told = model.sharding, options.dst_sharding_kind
    if told and told not in layout.sharding_kinds:
        raise InputError(
            f"the {layout.name} layout is not written as {told}\n"
            f"Choose --dst_sharding_kind {either(layout.sharding_kinds)}."
        )
    kind = told or sharding.kind
    if not told and not _can_keep_kind(model, layout, options):
        if "sharding" in layout.degrees:
            notes.notice(f"the source is sharded as {kind}, and the target as stage 1 V1")
        kind = "v1"
    owners = sharding.owners if kind == sharding.kind else options.owners or "sorted"
    return Sharding(kind, owners, options.bucket_mb or sharding.bucket_mb)


def _can_keep_kind(model: Checkpoint, layout: Layout, options: AdaptOptions) -> bool:
    kind = model.sharding.kind
    if kind in ("stage2", "stage3") and (options.dst_pp or 1) > 1:
        return False
    # In flex, stage3 means a ShardingStage3 job. A group-sharded one loads state as V1 keys it.
    if kind == "stage3" and layout.name == "flex" and model.layout != "flex":
        return False
    return kind in layout.sharding_kinds


def _with_known_owners(
    sharding: Sharding, model: Checkpoint, options: AdaptOptions, notes: Notes
) -> Sharding:
    if model.lora is not None:
        if sharding.kind == "v2":
            raise InputError(
                "a LoRA's V2 slices depend on its base model\nPass --dst_sharding_kind v1."
            )
        notes.notice("a LoRA's owners depend on its base model, so every rank gets all the state")
        return replace(sharding, owners="all")
    if sharding.kind == "v2":
        notes.assume(model.guesses.get("buckets"))
        if not options.bucket_mb:
            notes.assume(Guess(f"the job's buckets are of {sharding.bucket_mb} MB", "--bucket_mb"))
    elif sharding.owners == "all":
        notes.assume(model.guesses.get("owners"))
    elif not options.owners:
        is_sorted = sharding.kind == "v1" and sharding.owners == "sorted"
        order = "by size" if is_sorted else "in key order"
        text = f"the job shards as {sharding.kind}, and deals its parameters to ranks {order}"
        notes.assume(Guess(text, "--dst_sharding_kind, --owners"))
    return sharding
