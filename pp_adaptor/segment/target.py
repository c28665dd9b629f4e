"""The target as an explicit record, from the flags, the source and --like."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod

from msgspec.structs import replace

from ..errors import InputError, Problems, either
from ..layouts import LAYOUTS
from ..layouts.layout import Layout
from ..layouts.single import target_file
from ..model.checkpoint import Checkpoint, Degrees, Sharding
from ..model.notes import Guess, Notes
from ..options import AdaptOptions, ExpertNumbers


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
    implied = "single" if target_file(options) else None
    layout = LAYOUTS[options.dst_layout or implied or (like or source).layout]
    if implied and layout.name != implied:
        raise InputError(f"--dst_path names one file, but the {layout.name} layout is a folder")
    degrees = _degrees(source, like, layout, options, notes)
    keeps_optimizer = (
        source.has_optimizer and not options.weights_only and layout.holds_optimizer(options)
    )
    sharding = _sharding(source, like, layout, options, notes)
    if keeps_optimizer and degrees.sharding > 1 and layout.records_degrees:
        sharding = _with_known_owners(sharding, like or source, options, notes)
    experts = options.dst_experts or (like or source).experts
    if layout.name == "flex" and experts == "local":
        experts = "global"  # A flex key names one tensor for all ranks.
    if (
        degrees.ep > 1
        and source.degrees.ep == 1
        and not (options.dst_experts or like)
        and layout.records_degrees
    ):
        notes.assume(Guess(f"the target job's expert numbers are {experts}", "--dst_experts"))
    return Target(layout, degrees, sharding, experts, keeps_optimizer, like)


def _degrees(
    source: Checkpoint, like: Checkpoint | None, layout: Layout, options: AdaptOptions, notes: Notes
) -> Degrees:
    problems = Problems()
    model = like or source
    is_recorded = layout.records_degrees and LAYOUTS[model.layout].records_degrees
    kept = model.degrees if is_recorded or like else Degrees()
    if model.lora is not None and layout.name == "unified":
        kept = Degrees(mp=model.degrees.mp)
    found = {}
    for name, usual in kept.as_dict().items():
        told = getattr(options, f"dst_{name}")
        found[name] = (told or usual) if name in layout.degrees else 1
        if told not in (None, found[name]):
            problems.add(
                f"--dst_{name} is {told}, but the {layout.name} layout has no {name} degree"
            )
        elif like and is_recorded and told not in (None, usual):
            problems.add(f"--dst_{name} is {told}, but the --like checkpoint has {name}={usual}")
    if found["pp"] == 1 and found["vp"] > 1:
        if options.dst_vp:
            problems.add(f"--dst_vp {options.dst_vp} needs a pipeline\nPass --dst_pp 2 or more.")
        notes.notice("vp becomes 1: a single stage has no virtual stages")
        found["vp"] = 1
    problems.raise_any()
    return _with_world_size(Degrees(**found), layout, model, options)


def _with_world_size(
    degrees: Degrees, layout: Layout, model: Checkpoint, options: AdaptOptions
) -> Degrees:
    if "dp" not in layout.degrees:
        ranks = degrees.world_size * degrees.ep
        if options.dst_world_size not in (None, ranks):
            raise InputError(
                f"--dst_world_size is {options.dst_world_size}, but {degrees} is {ranks} ranks\n"
                f"In the {layout.name} layout, name the degrees themselves."
            )
        return degrees
    world = options.dst_world_size or (int(model.dialect.get("ranks", 0)) if options.like else 0)
    # The ranks that no degree accounts for shard a stage 3 job, and replicate any other.
    is_stage3 = (options.dst_sharding_kind or model.sharding.kind) == "stage3"
    spare = "sharding" if is_stage3 and options.dst_sharding is None else "dp"
    if world and getattr(options, f"dst_{spare}") is None and world % degrees.world_size == 0:
        degrees = replace(degrees, **{spare: getattr(degrees, spare) * world // degrees.world_size})
    if world and world != degrees.world_size:
        factors = (degrees.dp, degrees.sharding, degrees.pp, degrees.mp)
        raise InputError(
            f"the world size is {world}, but dp × sharding × pp × mp is "
            f"{' × '.join(map(str, factors))} = {prod(factors)}"
        )
    if degrees.world_size // degrees.pp % degrees.ep:
        raise InputError(
            f"ep={degrees.ep} does not divide the {degrees.world_size // degrees.pp} ranks of a "
            "stage\nep is no factor of the world size: raise --dst_world_size or --dst_dp."
        )
    return degrees


def _sharding(
    source: Checkpoint, like: Checkpoint | None, layout: Layout, options: AdaptOptions, notes: Notes
) -> Sharding:
    sharding, told = (like or source).sharding, options.dst_sharding_kind
    if told and told not in layout.sharding_kinds:
        raise InputError(
            f"the {layout.name} layout is not written as {told}\n"
            f"Choose --dst_sharding_kind {either(layout.sharding_kinds)}."
        )
    is_piped = (options.dst_pp or 1) > 1
    kind = told or sharding.kind
    if not told and (kind not in layout.sharding_kinds or (is_piped and kind.startswith("stage"))):
        if "sharding" in layout.degrees:
            notes.notice(f"the source is sharded as {kind}, and the target as stage 1 V1")
        kind = "v1"
    owners = sharding.owners if kind == sharding.kind else options.owners or "sorted"
    return Sharding(kind, owners, options.bucket_mb or sharding.bucket_mb)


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
        order = (
            "by size" if (sharding.kind, sharding.owners) == ("v1", "sorted") else "in key order"
        )
        text = f"the job shards as {sharding.kind}, and deals its parameters to ranks {order}"
        notes.assume(Guess(text, "--dst_sharding_kind, --owners"))
    return sharding
