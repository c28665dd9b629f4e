"""Finds and reads the adapter that --merge_lora names."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable
from pathlib import Path

from msgspec.structs import replace

from ..changes.adapters import OWN_ADAPTER, holds_lora
from ..conventions.experts import is_of_experts
from ..errors import InputError
from ..evidence.family import builder_of, libraries_with
from ..extract import Extraction, extract
from ..families.catalog import TRANSFORMERS, libraries
from ..hints import Hints
from ..layouts.common.side_files import CONFIG
from ..layouts.common.source import Source
from ..model.facts import Doubt
from ..model.notes import Notes
from ..paths import AnyPath, absolute


def read_adapter(path: AnyPath, base: Extraction, notes: Notes) -> Extraction | None:
    """None where the base holds the adapter itself. What its files omit, the base supplies."""
    if absolute(path).exists() and any(map(absolute(path).samefile, base.storage.roots)):
        return None
    if holds_lora(base.model):
        raise InputError(OWN_ADAPTER)
    heads = None if CONFIG in Source(path, Hints(), Notes()).top_names else base.model.heads
    hints = Hints(
        family=base.model.family.value or None,
        src_library=base.storage.hints.src_library if _is_pytorch(base) else None,
        num_heads=heads.query if heads else None,
        num_kv_heads=heads.kv if heads else None,
    )
    found = extract(path, hints, Notes(), needs_optimizer=False)
    fitting = libraries_with(found.model.full_keys(), found.model)
    own = None if _is_pytorch(base) else builder_of(base.model, base.job)
    if own in fitting and found.job.library.value not in (own, TRANSFORMERS):
        found = extract(
            path, dataclasses.replace(hints, src_library=own), Notes(), needs_optimizer=False
        )
    elif own not in fitting and len(fitting) > 1 and not hints.src_library:
        _doubt_the_experts(found, notes)
    return _completed(found, base)


def _is_pytorch(found: Extraction) -> bool:
    return found.job.library.value == TRANSFORMERS


def _doubt_the_experts(found: Extraction, notes: Notes) -> None:
    """Libraries with the same keys differ in whether tp splits an expert."""
    model, job = found.model, found.job
    if job.mp.value > 1 and job.ep.value == 1 and any(map(is_of_experts, model.full_keys())):
        title = libraries()[job.library.value].title
        text = f"the adapter's experts are split over tp as in {title}'s own model classes"
        notes.assume(Doubt(text, "Say which library built them with --src_library."))


def _completed(found: Extraction, base: Extraction) -> Extraction:
    model, job = found.model, found.job
    is_same_library = job.library.value == base.job.library.value
    config = base.model.config if model.config is None and is_same_library else model.config
    model = replace(
        model, config=config, family=base.model.family if base.model.family.value else model.family
    )
    if job.mp.doubt:  # The flag that it names would be taken to speak of the base.
        remedy = "If not, convert the adapter first, with --src_mp and --dst_mp 1."
        job = job.replace_parallelism(mp=replace(job.mp, doubt=Doubt(job.mp.doubt.text, remedy)))
    return dataclasses.replace(found, model=model, job=job)


def listed_beside(recorded: str, places: Iterable[Path]) -> Path | None:
    """What a manifest names, if listing the folders that hold these places leads to it.

    A manifest is part of a checkpoint, so its text is never opened as a path.
    """
    for path in (place.parent for place in places):
        while path.is_dir() and os.access(path, os.R_OK):
            inner = (own for own in path.iterdir() if f"{recorded}/".startswith(f"{own}/"))
            if (found := next(inner, None)) is None:
                break
            if str(path := found) == recorded:
                return path
    return None
