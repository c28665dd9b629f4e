"""Turns adapt's options into the small records that the stages work from."""

from __future__ import annotations

import dataclasses
from pathlib import Path, PurePath

from ..changes import vocabulary
from ..changes.rules import read_rules
from ..conventions import cuts
from ..errors import InputError
from ..evidence.blocks import explains
from ..evidence.cuts import Cutter, parse_method
from ..evidence.family import library_named
from ..extract import Extraction, extract
from ..families.catalog import TRANSFORMERS, family_of
from ..hints import Hints
from ..layouts import LAYOUTS, single
from ..layouts.common.layout import Layout
from ..layouts.common.wishes import FileStyle, Wishes
from ..live import asking
from ..live import example as live_examples
from ..model.job import Degrees, Job
from ..model.notes import Notes
from ..paths import AnyPath, expanded
from ..segment.adapter import Lora
from ..segment.example_form import find_example_library
from ..segment.form import Form
from ..segment.like import Example
from .options import AdaptOptions


def like_example(like: AnyPath | None, function: str | None, hints: Hints) -> Example | None:
    if like and function:
        raise InputError("--like and --model both describe the target job\nPass one of them.")
    if not like:
        return None
    found = extract(like, hints, Notes(), has_model=True)  # It is the job's word for itself.
    return Example(found.model, found.job)


def live_example(function: str, degrees: Degrees, source: Extraction) -> Example:
    stages = asking.ask(function, degrees)
    return live_examples.example_of(stages, degrees, source.model, source.job)


def as_the_model_has_it(wishes: Wishes, live: Example) -> Wishes:
    vp = live.job.vp.value
    if wishes.degrees.get("vp", vp) != vp:
        raise InputError(f"--dst_vp is {wishes.degrees['vp']}, but the job's model has vp={vp}")
    degrees = wishes.degrees | {"vp": vp}
    return dataclasses.replace(wishes, degrees=degrees, keys=live.job.keys.value)


def check_against_example(options: AdaptOptions, found: Example) -> None:
    """The example decides the keys and the cuts, so a flag can only agree with it."""
    job, method = found.job, options.segment_method
    if options.dst_keys not in (None, job.keys.value):
        raise InputError(f"--dst_keys is {options.dst_keys}, but {found.title} has other keys")
    if method is None or job.pp.value == 1:
        return
    if found.is_live and parse_method(method) == "layer":
        return  # Any of its classes may be the one that it counts.
    bounds = Cutter(found.model, job, job, Notes()).as_told(method)
    rivals = [cuts.by_layer(b, bounds[-1], len(bounds) - 1) for b in job.blocks.others]
    if not any(explains(found.model, job, c) for c in [bounds, *rivals * (method == "layer")]):
        raise InputError(
            f"--segment_method {method} cuts at {list(bounds)}, "
            f"but {found.title} is cut at {list(job.cuts.value)}\nLeave the flag out."
        )


def wishes_of(options: AdaptOptions, example: Example | None) -> Wishes:
    told = {name: getattr(options, f"dst_{name}") for name in Degrees().as_dict()}
    return Wishes(
        degrees={name: degree for name, degree in told.items() if degree},
        world_size=options.dst_world_size,
        library=options.dst_library and library_named(options.dst_library),
        keys=options.dst_keys,
        sharding_kind=options.dst_sharding_kind,
        owners=options.owners,
        bucket_mb=options.bucket_mb,
        experts=options.dst_experts,
        no_sequence_parallel=options.no_sequence_parallel,
        weights_only=options.weights_only or bool(options.merge_lora),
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
        raise InputError(
            f"--dst_path names one file, but the {name} layout is a folder\n"
            "Name a folder, or leave out --dst_layout."
        )
    return LAYOUTS[name]


def form_of(
    options: AdaptOptions, hints: Hints, example: Example | None, adapter: Extraction | None
) -> Form:
    size = options.dst_vocab_size
    if example and not example.is_live and not size:
        size = vocabulary.whole_size(example.model, family_of(example.model, example.job))
    rules = read_rules(expanded(options.rules)) if options.rules else []
    library = _library(options, example)
    return Form(
        rules,
        size,
        options.dtype,
        options.cast_all,
        hints.trainable,
        hints.frozen,
        library,
        from_ema=options.from_ema,
        merges_lora=bool(options.merge_lora),
        lora=Lora(adapter.model, adapter.job) if adapter else None,
        lora_alpha=options.lora_alpha,
    )


def _library(options: AdaptOptions, example: Example | None) -> str | None:
    told = options.dst_library and library_named(options.dst_library)
    shown = find_example_library(example) if example else None
    if not example or not shown:
        return told
    if told and told != shown:
        raise InputError(f"--dst_library is {told}, but {example.title} has the keys of {shown}")
    return shown


def default_path(options: AdaptOptions, found: Extraction, target: Job) -> Path:
    """Beside the source, named after it and after what changes."""
    old, root = found.job.degrees.as_dict(), found.source.roots[0]
    words = [target.layout] * (target.layout != found.job.layout)
    starts_from_one = words or target.saves == "whole tensors"
    degrees = target.degrees.as_dict().items()
    words += [f"{name}{n}" for name, n in degrees if n != (1 if starts_from_one else old[name])]
    words += ["merged"] * bool(options.merge_lora) + ["ema"] * options.from_ema
    words += filter(None, [options.dtype, "weights" * options.weights_only])
    return root.parent / "_".join(
        [root.stem if root.is_file() else root.name, *(words or ["adapted"])]
    )


def unused_flags(options: AdaptOptions, layout: Layout, source: Job, job: Job) -> list[str]:
    """Those that were given, and that this target has no use for."""
    is_sharded = job.sharding.value > 1 and job.finds_state != "never"
    has_use = {
        "no_rank_folder": layout.obeys("no_rank_folder"),
        "save_sharded_model": layout.obeys("sharded_model") and is_sharded,
        "max_shard_size": layout.obeys("max_shard_size"),
        "dst_format": layout.obeys("file_format"),
        "reset_rng": layout.obeys("reset_rng"),
        "dst_library": job.library.value != TRANSFORMERS,
        "lora_alpha": bool(options.merge_lora) or "an adapter" in (source.holds, job.holds),
        "cast_all": bool(options.dtype),
        **dict.fromkeys(("names", "name_steps"), not (options.like or options.model)),
        "no_sequence_parallel": job.mp.value > 1 and not (options.like or options.model),
        "dst_experts": job.ep.value > 1,
        "dst_sharding_kind": is_sharded or job.saves == "whole tensors",
        "owners": is_sharded and job.dealing.value.kind != "v2",
        "bucket_mb": is_sharded and job.dealing.value.kind == "v2",
    }
    return [
        f"--{name}" for name, is_used in has_use.items() if getattr(options, name) and not is_used
    ]
