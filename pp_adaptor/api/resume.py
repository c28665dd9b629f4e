"""resume: the steps of a conversion fill a running rank's own model, and nothing is written."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from ..conventions.keys import stage_keys
from ..errors import InputError, reading
from ..extract import extract
from ..hints import Hints
from ..live.describing import bare_model, describe, is_a
from ..live.description import Stage
from ..live.example import example_of
from ..live.loading import Loader
from ..live.rank import RunningRank, this_rank
from ..model.notes import Notes
from ..model.request import Request
from ..model.values import Reader
from ..paths import AnyPath
from ..segment.like import Example
from ..segment.plan import plan_conversion
from ..segment.replicas import refuse_disagreeing_overlaps
from ..segment.run import run_plan
from ..segment.work import Checkpoint

_USERS_FRAME = 4
"""A warning points at the line that has called pp_adaptor.resume, this many frames up."""


def run_resume(
    model: Any, optimizer: Any, path: AnyPath | Sequence[AnyPath], family: AnyPath | None
) -> tuple[int | None, int | None]:
    if is_a(bare_model(model), "GroupShardedStage2", "GroupShardedStage3"):
        raise InputError("a stage 2 or 3 model is not supported\nConvert with adapt instead.")
    has_optimizer = optimizer is not None
    stage = describe(model, optimizer, 0)
    rank = this_rank()
    notes = Notes()
    with reading(), Reader() as reader:
        extraction = extract(
            path, Hints(family=family), notes, needs_optimizer=has_optimizer, has_live_model=True
        )
        source = Checkpoint(extraction.model, extraction.job)
        notes.assume(source.model.caveat)
        refuse_disagreeing_overlaps(reader, extraction.storage.overlaps)

        example = _make_example(stage, rank, source)
        request = Request(weights_only=not has_optimizer)
        plan = plan_conversion(source, example.job, request, example)
        result = run_plan(plan, source, request, reader, notes)

        keys = stage_keys(result.model, result.job, stage.number)
        Loader(result.model, keys, rank, reader, notes).load(model, optimizer)
    _warn_of_notes(notes, has_optimizer)
    return source.model.step, source.model.epoch


def _make_example(stage: Stage, rank: RunningRank, source: Checkpoint) -> Example:
    """The model itself says what its degrees are: it need not use every group that fleet has."""
    pp = 1
    if stage.entries:
        chunk_count = len(stage.cuts) - 1
        pp = chunk_count // stage.vp
    mp = 1
    if source.job.mp.value > 1 or any(tensor.is_split for tensor in stage.tensors):
        mp = rank.degrees.mp
    degrees = replace(rank.degrees, pp=pp, mp=mp)
    example = example_of([stage], degrees, source.model, source.job)
    return example._replace(is_running=True)


def _warn_of_notes(notes: Notes, has_optimizer: bool) -> None:
    messages = [f"assumed: {text}" for text in notes.assumptions]
    if has_optimizer:  # Whoever loads the weights alone knows that training will not go on exactly.
        messages += [f"lossy: {text}" for text in notes.losses]
    messages += [text for text in notes.notices if text.startswith("warning:")]
    for message in messages:
        warnings.warn(f"pp-adapt: {message}", stacklevel=_USERS_FRAME)
