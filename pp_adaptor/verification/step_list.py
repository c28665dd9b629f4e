"""Decides which steps verify replays.

A step is one operation of a conversion, such as a cast, and a plan is a list of steps. A target
that pp-adapt wrote has its plan in its manifest, pp-adapt.json. But a target may have none, or a
user may compare C with A after converting A to B to C. So verify adds the steps that the two
checkpoints imply, and its command-line options override the recorded steps.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from ..extract import Extraction
from ..formats.manifest import Manifest
from ..model import steps
from ..model.rule import Rule
from ..model.steps import Step, find_step
from .sides import is_peft_adapter
from .untying import is_untied_by_config_flag

_INITIAL_STEPS = (steps.ChooseCopies, steps.TakeEma, steps.DropEma, steps.Dequantise)
"""These steps come before any others that a conversion has.

They choose among differing copies of a tensor, use or drop the weights' exponential moving averages
(EMA), and dequantise FP8 weights.
"""


@dataclass(frozen=True)
class StepFlags:
    """These are the flags by which the user tells verify what was done to the source."""

    rules: list[Rule] | None = None
    merge_lora: str | None = None
    lora_alpha: float | None = None
    weights_only: bool = False


def choose_steps(source: Extraction, target: Extraction, flags: StepFlags) -> list[Step]:
    manifest = find_own_manifest(source, target)
    plan = list_recorded_steps(manifest)
    if flags.merge_lora:
        _set_merged_adapter(plan, flags.merge_lora)
    if flags.rules is not None:
        _replace_rules(plan, flags.rules)
    if flags.weights_only or flags.merge_lora:  # Merging a LoRA drops the optimizer state too.
        plan.append(steps.DropOptimizer())
    _add_implied_steps(plan, source, target)
    if flags.lora_alpha is not None:
        _replace_alpha(plan, flags.lora_alpha)
    return plan


def find_own_manifest(source: Extraction, target: Extraction) -> Manifest | None:
    """Returns the target's manifest, or None if it is only a copy of the source's manifest."""
    if target.manifest == source.manifest:
        return None
    return target.manifest


def list_recorded_steps(manifest: Manifest | None) -> list[Step]:
    """Returns a manifest's steps, plus any dequantising or resizing that they should include.

    An added step changes nothing if the converter was right to leave it out.
    """
    if manifest is None:
        return []
    plan = manifest.list_steps()

    # FP8 weights must be multiplied by their scales before a cast. The step skips other weights.
    cast = find_step(plan, steps.Cast)
    if cast and not find_step(plan, steps.Dequantise):
        _insert_after(plan, _INITIAL_STEPS, steps.Dequantise(cast.dtype))

    # The converter records no resize where it finds the vocabulary of the right size already.
    requested_size = manifest.request.dst_vocab_size if manifest.request else None
    if requested_size and not find_step(plan, steps.ResizeVocabulary):
        plan.append(steps.ResizeVocabulary(requested_size))
    return plan


def _set_merged_adapter(plan: list[Step], adapter: str) -> None:
    """Makes the plan merge this adapter, in place of any that the manifest names."""
    recorded_merge = find_step(plan, steps.MergeLora)
    if recorded_merge:
        plan[plan.index(recorded_merge)] = replace(recorded_merge, adapter=adapter)
    else:
        _insert_after(plan, _INITIAL_STEPS, steps.MergeLora(adapter))


def _replace_rules(plan: list[Step], rules: list[Rule]) -> None:
    """Replaces the recorded rules, which come from a rules file, with these."""
    recorded_rules = find_step(plan, steps.ApplyRules)
    if recorded_rules:
        plan.remove(recorded_rules)
    if not rules:
        return
    # The converter applies the rules before it resizes the vocabulary, so keep that order.
    resize = find_step(plan, steps.ResizeVocabulary)
    position = plan.index(resize) if resize else len(plan)
    plan.insert(position, steps.ApplyRules(rules))


def _replace_alpha(plan: list[Step], alpha: float) -> None:
    for position, step in enumerate(plan):
        if isinstance(step, steps.MergeLora | steps.FromPeft | steps.ToPeft):
            plan[position] = replace(step, alpha=alpha)


def _add_implied_steps(plan: list[Step], source: Extraction, target: Extraction) -> None:
    """Adds the steps that can be inferred from the two checkpoints, even without a manifest."""
    if not target.job.files.can_hold_ema and not find_step(plan, steps.DropEma):
        plan.append(steps.DropEma())
    if is_peft_adapter(source) != is_peft_adapter(target):
        _add_peft_conversion(plan, target)
    elif is_untied_by_config_flag(source, target) and not find_step(plan, steps.UntieHead):
        # Both verify's --config and the target's config say that the output layer is not tied to
        # the embedding, so the target has a separate tensor for it.
        _insert_after(plan, (*_INITIAL_STEPS, steps.MergeLora), steps.UntieHead())


def _add_peft_conversion(plan: list[Step], target: Extraction) -> None:
    """Adds the step between PEFT's adapter and a Paddle library's, unless the plan has one."""
    if find_step(plan, steps.FromPeft) or find_step(plan, steps.ToPeft):
        return
    if is_peft_adapter(target):
        plan.append(steps.ToPeft())
    else:
        plan.append(steps.FromPeft(target.job.library.value))


def _insert_after(plan: list[Step], earlier_kinds: Sequence[type], new_step: Step) -> None:
    """Inserts a step after the last one that is of these kinds, or else at the start."""
    position = 0
    for number, step in enumerate(plan, start=1):
        if type(step) in earlier_kinds:
            position = number
    plan.insert(position, new_step)
