"""resume: the segmenter fills a running rank's own model, and nothing is written."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from ..conventions.keys import stage_keys
from ..errors import InputError, reading
from ..extract import extract
from ..hints import Hints
from ..live.describing import bare_model, describe, is_a
from ..live.example import example_of
from ..live.loading import Loader
from ..live.rank import this_rank
from ..model.notes import Notes
from ..model.values import Reader
from ..paths import AnyPath
from ..segment import Segmenter
from ..segment.replicas import Replicas, refuse_disagreeing_overlaps
from .options import AdaptOptions
from .request import form_of


def run_resume(
    model: Any, optimizer: Any, path: AnyPath | Sequence[AnyPath], family: AnyPath | None
) -> tuple[int | None, int | None]:
    if is_a(bare_model(model), "GroupShardedStage2", "GroupShardedStage3"):
        raise InputError("a stage 2 or 3 model is not supported\nConvert with adapt instead.")
    stage, rank, notes = describe(model, optimizer, 0), this_rank(), Notes()
    with reading(), Reader() as reader:
        found = extract(
            path, Hints(family=family), notes, needs_optimizer=optimizer is not None, has_model=True
        )
        notes.assume(found.model.caveat)
        refuse_disagreeing_overlaps(reader, found.source.overlaps)
        is_split = found.job.mp.value > 1 or any(held.is_split for held in stage.tensors)
        degrees = replace(
            rank.degrees,
            pp=(len(stage.cuts) - 1) // stage.vp if stage.entries else 1,
            mp=rank.degrees.mp if is_split else 1,
        )
        example = example_of([stage], degrees, found.model, found.job)
        target = replace(example.job, finds_state="never" if optimizer is None else "by key")
        form = form_of(AdaptOptions(path), found.source.hints, example, None)
        form = dataclasses.replace(form, casts_to_fit=True)
        replicas = Replicas(reader, None, notes)
        filled, job = Segmenter(target, form, example, None, replicas, notes).segment(
            found.model, found.job
        )
        keys = stage_keys(filled, job, stage.number)
        Loader(filled, keys, rank, reader, notes).load(model, optimizer)
    losses = notes.losses if optimizer is not None else []
    for label, texts in (("assumed", notes.assumptions), ("lossy", losses)):
        for text in texts:
            warnings.warn(f"pp-adapt: {label}: {text}", stacklevel=3)
    for notice in notes.notices:
        if notice.startswith("warning:"):
            warnings.warn(f"pp-adapt: {notice}", stacklevel=3)
    return found.model.step, found.model.epoch
