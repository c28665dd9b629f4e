"""Turns adapt's options into the small records that the stages work from."""

from __future__ import annotations

from pathlib import Path, PurePath

from ..changes import vocabulary
from ..changes.rules import read_rules
from ..errors import InputError
from ..extract import Extraction, extract
from ..families.catalog import family_of
from ..hints import Hints
from ..layouts import LAYOUTS, single
from ..layouts.common.layout import Layout
from ..layouts.common.wishes import FileStyle, Wishes
from ..model.job import Degrees, Job
from ..model.notes import Notes
from ..paths import expanded
from ..segment.form import Form
from ..segment.like import Example
from .options import AdaptOptions


def example_of(options: AdaptOptions) -> Example | None:
    if not options.like:
        return None
    hints = Hints(family=options.family, src_sharding_kind=options.dst_sharding_kind)
    found = extract(options.like, hints, Notes())
    return Example(found.model, found.job)


def wishes_of(options: AdaptOptions, example: Example | None) -> Wishes:
    told = {name: getattr(options, f"dst_{name}") for name in Degrees().as_dict()}
    return Wishes(
        degrees={name: degree for name, degree in told.items() if degree},
        world_size=options.dst_world_size,
        keys=options.dst_keys,
        sharding_kind=options.dst_sharding_kind,
        owners=options.owners,
        bucket_mb=options.bucket_mb,
        experts=options.dst_experts,
        weights_only=options.weights_only,
        has_example=example is not None,
    )


def file_style(options: AdaptOptions) -> FileStyle:
    name = PurePath(options.dst_path or "").name
    # A source's form is kept, unless --dst_layout asks for the plain one.
    asks_for_plain = options.dst_layout and not options.like
    return FileStyle(
        file_name=name if name.lower().endswith(single.SUFFIXES) else None,
        file_format=options.dst_format,
        no_rank_folder=options.no_rank_folder,
        sharded_model=options.save_sharded_model or (False if asks_for_plain else None),
        max_shard_size=options.max_shard_size,
        reset_rng=options.reset_rng,
    )


def target_layout(options: AdaptOptions, pattern: Job) -> Layout:
    implied = single.Single.name if file_style(options).file_name else None
    name = options.dst_layout or implied or pattern.layout
    if implied not in (None, name):
        raise InputError(f"--dst_path names one file, but the {name} layout is a folder")
    return LAYOUTS[name]


def form_of(options: AdaptOptions, hints: Hints, example: Example | None) -> Form:
    size = options.dst_vocab_size
    if example and not size:
        size = vocabulary.whole_size(example.model, family_of(*example))
    rules = read_rules(expanded(options.rules)) if options.rules else []
    return Form(rules, size, options.dtype, options.cast_all, hints.trainable, hints.frozen)


def default_path(options: AdaptOptions, found: Extraction, target: Job) -> Path:
    """Beside the source, named after it and after what changes."""
    old, root = found.job.degrees.as_dict(), found.source.roots[0]
    words = [target.layout] * (target.layout != found.job.layout)
    starts_from_one = words or target.saves == "whole tensors"
    degrees = target.degrees.as_dict().items()
    words += [f"{name}{n}" for name, n in degrees if n != (1 if starts_from_one else old[name])]
    words += filter(None, [options.dtype, "weights" * options.weights_only])
    return root.parent / "_".join(
        [root.stem if root.is_file() else root.name, *(words or ["adapted"])]
    )


def unused_flags(options: AdaptOptions, layout: Layout, job: Job) -> list[str]:
    """Those that were given, and that this target has no use for."""
    is_sharded = job.sharding.value > 1 and job.finds_state != "never"
    has_use = {
        "no_rank_folder": layout.obeys("no_rank_folder"),
        "save_sharded_model": layout.obeys("sharded_model") and is_sharded,
        "max_shard_size": layout.obeys("max_shard_size"),
        "dst_format": layout.obeys("file_format"),
        "reset_rng": layout.obeys("reset_rng"),
        "cast_all": bool(options.dtype),
        "dst_experts": job.ep.value > 1,
        "dst_sharding_kind": is_sharded or job.saves == "whole tensors",
        "owners": is_sharded and job.dealing.value.kind != "v2",
        "bucket_mb": is_sharded and job.dealing.value.kind == "v2",
    }
    return [
        f"--{name}" for name, is_used in has_use.items() if getattr(options, name) and not is_used
    ]
