"""Tells verify how tensor parallelism (mp) splits the two checkpoints' tensors, without a family.

The target's manifest records the splits that the conversion found. If any split is missing or was
only assumed, `verify --model` finds the splits by running the model. Verify then joins the ranks'
parts with its own code.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from ..conventions.names import is_semi_automatic
from ..evidence.recorded_splits import restore_splits
from ..extract import Extraction
from ..live.splits import ModelFunction
from ..model import steps
from ..model.model import Model
from ..model.notes import Notes
from ..model.steps import Step, find_step
from ..segment.example import Example
from ..segment.found_splits import choose_splits
from ..segment.using_splits import note_unproved_splits
from ..segment.work import Checkpoint
from ..verification.step_list import find_own_manifest
from .listener import Listener
from .model_splits import keeps_form, run_model
from .options import VerifyOptions


def settle_splits(
    source: Extraction,
    target: Extraction,
    plan: Sequence[Step],
    options: VerifyOptions,
    listener: Listener,
) -> tuple[Extraction, Extraction, Notes]:
    """Returns both checkpoints with splits on their parameters, and notes on unproved splits."""
    notes = Notes()
    if manifest := find_own_manifest(source, target):
        source = _replace_model(source, restore_splits(source.model, manifest.source_splits))
    if not options.model or not _is_worth_running(source, target, plan):
        return source, target, notes

    code = ModelFunction(function=options.model, inputs=options.inputs, pp=target.job.pp.value)
    checkpoint = Checkpoint(source.model, source.job)
    found = run_model(code, checkpoint, [source.job.mp.value, target.job.mp.value], listener)
    resizing = find_step(plan, steps.ResizeVocabulary)
    models = choose_splits(
        checkpoint,
        Example(target.model, target.job),
        found,
        resizing.size if resizing else None,
    )
    note_unproved_splits(models.source.model, notes)
    source = _replace_model(source, models.source.model)
    return source, _replace_model(target, models.example.model), notes


def _is_worth_running(source: Extraction, target: Extraction, plan: Sequence[Step]) -> bool:
    if source.job.mp.value == target.job.mp.value or is_semi_automatic(target.model):
        return False
    if not keeps_form(plan, Checkpoint(source.model, source.job)):
        return False
    splits = [parameter.split for _, parameter in target.model.parameters()]
    return not all(split and split.is_proved for split in splits)


def _replace_model(checkpoint: Extraction, model: Model) -> Extraction:
    return dataclasses.replace(checkpoint, model=model)
