"""Loads a checkpoint into a running rank's own model, for `pp_adaptor.resume`.

The checkpoint is converted just as `adapt` would convert it, but the result is loaded, and nothing
is written. The running model serves as the *example*, a template that gives the keys, shapes and
dtypes that the result must have.
"""

from __future__ import annotations

import gc
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from msgspec.structs import replace

from ..conventions.keys import find_numbered_prefixes, list_state_dict_items
from ..errors import InputError, refusing_unreadable_files
from ..extract import Extraction, extract
from ..hints import Hints
from ..layouts.common.deferring_reader import DeferringReader
from ..live.describing import describe_stage
from ..live.example import make_live_example
from ..live.experts import WholeStage, add_other_ranks_experts, count_saved_experts
from ..live.loading import Loader
from ..live.lora import check_lora_scale, lend_base_config
from ..live.paddle_objects import unwrap_model
from ..live.rank import RunningRank, find_running_rank
from ..model.files import PeftFiles
from ..model.notes import Notes
from ..model.request import Request
from ..paths import AnyPath
from ..segment.example import Example
from ..segment.plan import plan_conversion
from ..segment.replicas import list_roles_of_weights, refuse_disagreeing_overlaps
from ..segment.resuming_splits import choose_splits_for_resuming
from ..segment.run import run_plan
from ..segment.work import Checkpoint
from .inputs import check_joined_state
from .model_splits import keeps_form, needs_splits

_USERS_FRAME = 3
"""A warning points at the line that has called pp_adaptor.resume, this many frames up."""


def run_resume(
    model: Any, optimizer: Any, path: AnyPath | Sequence[AnyPath], family: AnyPath | None
) -> tuple[int | None, int | None]:
    """Loads the model and the optimizer, and returns the checkpoint's step and epoch."""
    has_optimizer = optimizer is not None
    notes = Notes()
    index = partial(index_checkpoint, path, family, notes, needs_optimizer=has_optimizer)
    extraction = index(for_model=model)
    load_or_retry_whole(
        partial(load_checkpoint, model, optimizer, notes=notes), extraction, index_whole=index
    )
    for message in list_warnings(notes, has_optimizer):
        warnings.warn(message, stacklevel=_USERS_FRAME)
    return extraction.model.step, extraction.model.epoch


def index_checkpoint(
    path: AnyPath | Sequence[AnyPath],
    family: AnyPath | None,
    notes: Notes,
    *,
    needs_optimizer: bool,
    for_model: Any = None,
) -> Extraction:
    """Reads the checkpoint's structure, and none of its tensors.

    With `for_model`, a large checkpoint may be indexed only as far as that rank's model needs.
    """
    hints = Hints(family=family)  # Hints are the options that describe the source.
    own_blocks = None
    if for_model is not None:
        prefixes = find_numbered_prefixes(unwrap_model(for_model).state_dict())
        own_blocks = {numbered.number for numbered in prefixes if numbered}
    with refusing_unreadable_files(), _pausing_garbage_collection():
        return extract(
            path,
            hints,
            notes,
            needs_optimizer=needs_optimizer,
            has_live_model=True,
            own_blocks=own_blocks,
        )


@contextmanager
def _pausing_garbage_collection() -> Iterator[None]:
    """Turns the collector off, since an index is millions of small objects with no cycles."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def load_or_retry_whole(
    load: Callable[[Extraction], None],
    extraction: Extraction,
    index_whole: Callable[[], Extraction],
) -> None:
    """Loads the checkpoint. A partial index may lack something, so its refusal is not final."""
    try:
        load(extraction)
        return
    except InputError:
        if not extraction.storage.is_partly_indexed:
            raise
    load(index_whole())


def load_checkpoint(model: Any, optimizer: Any, extraction: Extraction, notes: Notes) -> None:
    """Loads an indexed checkpoint into the model, and into the optimizer unless that is None."""
    has_optimizer = optimizer is not None
    # A PipelineLayer knows its own stage number. Any other model is the only stage, which is 0.
    stage = describe_stage(model, optimizer, stage_number=0)
    rank = find_running_rank(model)
    with refusing_unreadable_files(), DeferringReader(extraction.storage.deferred_files) as reader:
        source = Checkpoint(extraction.model, extraction.job)
        if isinstance(source.job.files, PeftFiles):
            source = source._replace(model=lend_base_config(source.model, model))
        notes.assume(source.model.caveat)  # A caveat is an assumption made while reading, or None.
        needed_roles = None if has_optimizer else list_roles_of_weights(casts=True, takes_ema=False)
        # Where two files hold the same part of a tensor, their bytes must be equal.
        refuse_disagreeing_overlaps(reader, extraction.storage.overlaps, needed_roles)
        if has_optimizer:
            check_joined_state(extraction, reader, notes)

        whole_stage = add_other_ranks_experts(stage, count_saved_experts(source.model))
        example = _make_example(whole_stage, rank, source)
        request = Request(weights_only=not has_optimizer)
        plan = plan_conversion(source, example.job, request, example)
        if needs_splits(plan.steps, example) and keeps_form(plan.steps, source):
            source, example, _ = choose_splits_for_resuming(source, example)
            plan = plan_conversion(source, example.job, request, example)
        result = run_plan(plan, source, request, reader, notes)
        check_lora_scale(result.model, model)

        stage_items = list_state_dict_items(result.model, result.job, stage.number)
        own_items = whole_stage.select_own_items(stage_items)
        Loader(result.model, own_items, rank, reader, notes).load(model, optimizer)


def _make_example(whole_stage: WholeStage, rank: RunningRank, source: Checkpoint) -> Example:
    """Makes the example of this rank's stage, at the degrees that the model really uses.

    A model need not use every group that fleet has. So pp comes from the model, and fleet's
    tensor-parallel degree, mp, counts only if the source or the model has tensor parallelism.
    """
    stage = whole_stage.description
    mp = 1
    if source.job.mp.value > 1 or any(tensor.is_split for tensor in stage.tensors):
        mp = rank.degrees.mp
    # A source without experts, such as a LoRA of the attention, has nothing for ep to divide.
    ep = whole_stage.ep if count_saved_experts(source.model) else 1
    degrees = replace(rank.degrees, pp=stage.pp, mp=mp, ep=ep)
    example = make_live_example([stage], degrees, source.model, source.job)
    return example._replace(is_resuming=True)


def list_warnings(notes: Notes, has_optimizer: bool) -> list[str]:
    """Words the notes that matter as Python warnings, since a running job gets no report."""
    messages = list(notes.choices)
    messages += [f"assumed: {text}" for text in notes.assumptions]
    # A loss is a reason why training will not resume exactly. That is expected with weights only.
    if has_optimizer:
        messages += [f"lossy: {text}" for text in notes.losses]
    messages += [text for text in notes.notices if text.startswith("warning:")]
    return [f"pp-adapt: {message}" for message in messages]
