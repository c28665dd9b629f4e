"""Learns from --model how tensor parallelism (mp) splits each tensor, so that no family is needed.

The *example* is the target job's model, as the --model function builds it. A model's *form* is its
keys and shapes. If a conversion changes the form, the source was built by other code than the
example, so only the target's splits can be learned. A *semi-automatic* job uses Paddle's
DistTensors, which are always split into plain slices.
"""

from __future__ import annotations

from collections.abc import Sequence

from ..conventions.names import is_semi_automatic
from ..errors import InputError
from ..families.catalog import load_job_family
from ..families.splits import Splits
from ..live.splits import ModelFunction, find_splits_by_running
from ..model import steps
from ..model.notes import Notes
from ..model.steps import Step, find_step
from ..segment.example import Example
from ..segment.found_splits import FoundSplits, SplitModels, choose_splits
from ..segment.using_splits import STEPS_THAT_CHANGE_FORM, give_example_proved_splits
from ..segment.work import Checkpoint
from .listener import Listener

_SAME_DEGREE = "the model has not been run at another degree"


def refuse_inputs_without_model(inputs: str | None, function: str | None) -> None:
    if inputs and not function:
        raise InputError("--inputs is for the model of --model\nPass --model too, or leave it out.")


def needs_splits(plan: Sequence[Step], example: Example) -> bool:
    """Tells whether the plan joins or splits tensors in a way that the example's code decides."""
    if is_semi_automatic(example.model):
        return False
    return any(isinstance(s, steps.JoinTensorParallel | steps.SplitTensorParallel) for s in plan)


def keeps_form(plan: Sequence[Step], source: Checkpoint) -> bool:
    """Tells whether the source's tensors are those that the example's code would have built."""
    if is_semi_automatic(source.model):
        return False
    return not any(isinstance(step, STEPS_THAT_CHANGE_FORM) for step in plan)


def learn_splits(
    code: ModelFunction,
    source: Checkpoint,
    example: Example,
    plan: Sequence[Step],
    notes: Notes,
    listener: Listener,
) -> SplitModels:
    """Returns the two models with their splits. The model is run only if mp changes."""
    source_mp = source.job.mp.value
    target_mp = example.job.mp.value
    if not keeps_form(plan, source):
        if target_mp not in (1, source_mp):
            found = run_model(code, source, [target_mp], listener)
            example = give_example_proved_splits(example, found, notes)
        return SplitModels(source, example)

    if source_mp != target_mp:
        found = run_model(code, source, [source_mp, target_mp], listener)
    elif any(step.needs_whole_tensors for step in plan):
        # Such a step depends on the order within fused weights, so it needs a family's splits.
        return SplitModels(source, example)
    else:
        found = FoundSplits(failure=_SAME_DEGREE)
    resizing = find_step(plan, steps.ResizeVocabulary)
    return choose_splits(source, example, found, resizing.size if resizing else None)


def run_model(
    code: ModelFunction, source: Checkpoint, degrees: Sequence[int], listener: Listener
) -> FoundSplits:
    current_degree = 0

    def report_progress(degree: int, done: int, total: int) -> None:
        nonlocal current_degree
        if degree != current_degree:
            listener.on_running_end()
            current_degree = degree
        listener.on_running(f"model at mp={degree}", done, total)

    try:
        return find_splits_by_running(code, degrees, _list_family_widths(source), report_progress)
    finally:
        listener.on_running_end()


def _list_family_widths(source: Checkpoint) -> list[tuple[int, ...]]:
    """Returns the relative widths of the parts of each weight that the family calls fused."""
    splits = Splits(source.model, load_job_family(source.model, source.job))
    widths = set()
    for key, parameter in source.model.parameters():
        split = splits.describe_family_split(key, parameter)
        if split and len(split.widths) > 1:
            widths.add(split.widths)
    return sorted(widths)
