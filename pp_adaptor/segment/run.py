"""Carries out a plan's steps, in order, on a model whose tensors are still unread.

A *step* is a record of one action, such as a cast or a tensor-parallel join. Its function updates a
`Work`, which holds the model and the source and target jobs. `rely_on` and the `doubt_` functions
tell the user of any assumption that the result depends on.

The *example* is the target job's own model, if the user supplied one, as with --like or --model. A
job's fields hold a value with how it is known, and `.value` unwraps it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from msgspec.structs import replace

from ..changes.optimizer_state import drop_optimizer_state, drop_uncuttable_slots
from ..evidence.owners import doubt_owners
from ..families.serving import ServingPlan
from ..model import steps
from ..model.job import Job
from ..model.model import Model
from ..model.notes import Notes
from ..model.request import Request
from ..model.values import Reader
from . import form_steps, lora_steps, placement_steps, split_steps, value_steps
from .average_step import average_weights
from .plan import Plan
from .replicas import Replicas, list_roles_of_weights
from .settings import carry_config_settings
from .using_splits import STEPS_THAT_CHANGE_FORM, forget_splits
from .work import Checkpoint, Work

STEP_FUNCTIONS: dict[type, Callable[[Any, Work], None]] = {
    steps.ChooseCopies: value_steps.choose_copies,
    steps.Average: average_weights,
    steps.TakeEma: value_steps.take_ema,
    steps.DropEma: value_steps.drop_ema,
    steps.Dequantise: value_steps.dequantise,
    steps.Cast: value_steps.cast_weights,
    steps.WidenRouters: value_steps.widen_routers,
    steps.DropOptimizer: value_steps.drop_optimizer,
    steps.CompleteOptimizerState: value_steps.complete_optimizer_state,
    steps.MergeLora: lora_steps.merge_lora,
    steps.FromPeft: lora_steps.import_from_peft,
    steps.ToPeft: lora_steps.export_to_peft,
    steps.DropFrozenBase: lora_steps.drop_base,
    steps.CarrySettings: carry_config_settings,
    steps.FromTransformers: form_steps.import_from_transformers,
    steps.ToTransformers: form_steps.export_to_transformers,
    steps.KeepTransformersFormat: form_steps.keep_transformers_format,
    steps.ApplyRules: form_steps.run_rules,
    steps.ChangeLibrary: form_steps.change_library,
    steps.MatchFusions: form_steps.match_fusions,
    steps.ResizeVocabulary: form_steps.resize_vocabulary,
    steps.UntieHead: form_steps.untie_head,
    steps.CheckSplits: split_steps.check_splits,
    steps.JoinTensorParallel: split_steps.join_parts,
    steps.SplitTensorParallel: split_steps.split_tensors,
    steps.CutForServing: split_steps.cut_for_serving,
    steps.SpellKeys: placement_steps.convert_key_style,
    steps.PlaceOnStages: placement_steps.place_on_stages,
    steps.KeepOwnStage: placement_steps.keep_own_stage,
    steps.FillExample: placement_steps.fill_example,
}
_STEPS_THAT_READ_MASTERS = (steps.Cast, steps.WidenRouters, steps.Average)


class PlanResult(NamedTuple):
    """The result is the model as the target job holds it, ready to be written to files."""

    model: Model
    job: Job
    serving_plan: ServingPlan | None = None
    """This says how the weights are cut for inference, if the target is for serving."""


def run_plan(
    plan: Plan,
    source: Checkpoint,
    request: Request,
    reader: Reader,
    notes: Notes,
    adapter: Checkpoint | None = None,
) -> PlanResult:
    """Runs the plan's steps on the source, and returns the model as the target job holds it.

    The steps use `reader` only to tell whether copies of a tensor are equal, or were trained.
    `adapter` is the LoRA that a step is to merge, if it is not part of the source.
    """
    work = start_work(plan, source, request, reader, notes, adapter)
    run_steps(plan.steps, work)
    return finish_work(work)


def start_work(
    plan: Plan,
    source: Checkpoint,
    request: Request,
    reader: Reader,
    notes: Notes,
    adapter: Checkpoint | None = None,
) -> Work:
    """Returns the state of a conversion before its first step."""
    model = source.model
    if plan.example and model.heads is None:  # `heads` are the numbers of attention heads.
        model = replace(model, heads=plan.example.model.heads)
    # This compares copies of a tensor. The ChooseCopies step sets the choice from --replicas.
    replicas = Replicas(reader, choice=None, notes=notes)
    if steps.find_step(plan.steps, steps.DropOptimizer):
        # That step comes late, and those before it must refuse nothing that it drops.
        model = drop_uncuttable_slots(model)
        casts = any(isinstance(step, _STEPS_THAT_READ_MASTERS) for step in plan.steps)
        replicas.needed_roles = list_roles_of_weights(casts=casts, takes_ema=request.from_ema)
    work = Work(
        model=model,
        source=source.job,
        target=plan.target,
        request=request,
        example=plan.example,
        adapter=adapter,
        earlier_weights=plan.earlier_weights,
        replicas=replicas,
        notes=notes,
        had_pipeline_keys=model.has_pipeline_keys,
        part_count=source.job.mp.value,  # Split tensors start with one part for each mp rank.
    )
    notes.rely_on(source.job.experts)  # Every target depends on how the experts were numbered.
    return work


def run_steps(planned_steps: Iterable[steps.Step], work: Work) -> None:
    for step in planned_steps:
        STEP_FUNCTIONS[type(step)](step, work)
        if isinstance(step, STEPS_THAT_CHANGE_FORM):
            work.model = forget_splits(work.model)
            work.has_changed_form = True


def finish_work(work: Work) -> PlanResult:
    """Returns the result of a conversion whose steps have all run."""
    if not work.model.has_optimizer:
        work.model = drop_optimizer_state(work.model)  # This drops the LR scheduler's state too.
    split_steps.refuse_slots_that_ranks_would_cut(work)
    # Report a guessed mp degree, and a guessed assignment of optimizer state to sharding ranks.
    split_steps.doubt_tensor_degree(work)
    doubt_owners(work.model, work.target, work.notes)
    return PlanResult(work.model, work.target, work.serving_plan)
