"""Turns a request into the list of steps that meets it. adapt, resume and split all plan here.

Planning is pure: it looks at keys, shapes and configs, and reads and writes no file. So it is
cheap to plan for many targets.

A model's *form* is its keys and shapes, which differ between libraries. Most steps work on Paddle's
form, so a model in PyTorch's (transformers, or PEFT for a LoRA) is imported first and exported
last. An *example* is the target job's own model without values, from --like, --model or resume. To
*fill* it is to put the source's values under its keys. The *EMA* is the moving average of the
weights. A *family* describes an architecture, a *library* is the code base that builds it, such as
PaddleNLP, and a *build* is the family as one library has it. A LoRA's *base* is the frozen model
that it adapts.

mp, pp, vp and ep are the tensor, pipeline, virtual-pipeline and expert-parallel degrees. Settings
like these are read through `.value`, since each also records how it is known.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..changes import vocabulary
from ..changes.adapters import LORA_IN_EXPORT_MESSAGE, has_base_weights, has_lora
from ..changes.dequantising import refuse_quantised
from ..changes.untying import needs_untying
from ..conventions.block_scales import read_block_size
from ..conventions.experts import is_expert_key
from ..errors import InputError
from ..evidence.family import choose_default_library
from ..families.catalog import (
    TRANSFORMERS,
    find_fusions_unknown_to_transformers,
    is_translatable,
    load_family,
    load_job_family,
)
from ..families.serving import SIZE_NAMES
from ..model import steps
from ..model.files import PeftFiles, ServingFiles
from ..model.job import Job
from ..model.model import EMA, Value
from ..model.request import Request
from ..model.rule import Rule
from ..model.steps import Step
from .example import Example
from .example_form import choose_library, convert_example_to_paddle
from .form_steps import changes_library, find_fusions_of_example
from .plan_splits import add_join_and_split, can_keep_parts
from .work import Checkpoint


@dataclass(frozen=True)
class Plan:
    """A plan is the steps of one conversion, with the job that they are for."""

    steps: list[Step]
    target: Job
    example: Example | None
    """This is the example that the steps fill, in Paddle's form even if it was not saved so."""
    earlier_weights: Sequence[Mapping[str, Value]] = ()
    """These are the weights of an average's other sources, by the keys of the source."""


def plan_conversion(
    source: Checkpoint,
    target: Job,
    request: Request,
    example: Example | None = None,
    rules: Sequence[Rule] = (),
    adapter_path: str = "",
) -> Plan:
    """Returns the steps from the source to the target job, or refuses what cannot be done."""
    has_experts = any(is_expert_key(key) for key in source.model.full_keys())
    if target.ep.value > 1 and not has_experts:
        raise InputError(
            f"ep is {target.ep.value}, but the model has no experts: no key has "
            "`experts.<number>.` in it\nLeave out --dst_ep."
        )
    planner = _Planner(source, target, request, example, rules, adapter_path)
    return Plan(planner.list_steps(), target, planner.example)


class _Planner:
    """Each `_plan_` method returns the steps for one part of the conversion, which may be none."""

    def __init__(
        self,
        source: Checkpoint,
        target: Job,
        request: Request,
        example: Example | None,
        rules: Sequence[Rule],
        adapter_path: str,
    ) -> None:
        self.source = source
        self.model = source.model
        self.target = target
        self.request = request
        self.rules = list(rules)
        self.merge_step = steps.MergeLora(adapter_path, request.lora_alpha)
        self.is_from_pytorch = source.job.library.value == TRANSFORMERS
        self.is_for_pytorch = target.library.value == TRANSFORMERS
        self.library = choose_library(request, example)
        self.vocabulary_size = _choose_vocabulary_size(request, example)
        self.example = None
        if example and not isinstance(target.files, PeftFiles):
            self.example = convert_example_to_paddle(example)

    def list_steps(self) -> list[Step]:
        plan = self._plan_values()
        if isinstance(self.target.files, PeftFiles):
            return plan + self._plan_peft_target()
        if isinstance(self.source.job.files, PeftFiles):
            return plan + self._plan_peft_source()
        if self.is_from_pytorch:
            return plan + self._plan_pytorch_source()
        return plan + self._plan_paddle_source()

    def _plan_values(self) -> list[Step]:
        """Plans the steps that choose which saved values to use, and that dequantise them."""
        request = self.request
        plan: list[Step] = []
        # These options say which copy of a tensor to use, among ranks and among pipeline stages.
        if request.replicas or request.shared_copy:
            plan.append(steps.ChooseCopies(request.replicas, request.shared_copy))
        if request.from_ema:
            plan.append(steps.TakeEma())
        if self._drops_ema():
            plan.append(steps.DropEma())
        plan += self._plan_dequantising()
        # A LoRA's optimizer state is for its factors, which a merge leaves no place for.
        if request.merge_lora and self.model.has_optimizer:
            plan.append(steps.DropOptimizer())
        return plan

    def _plan_dequantising(self) -> list[Step]:
        """Plans to undo FP8 block scales for --dtype, and refuses other quantised weights."""
        dtype = self.request.dtype
        if not dtype or not self.is_from_pytorch:
            return []
        if read_block_size(self.model.config):
            return [steps.Dequantise(dtype)]
        # A serving target may stay quantised, since its rules also say how to split the scales.
        if not isinstance(self.target.files, ServingFiles):
            refuse_quantised(self.model)
        return []

    def _plan_peft_target(self) -> list[Step]:
        if self.request.merge_lora:
            raise InputError(
                f"the {self.target.layout} layout holds a LoRA, and after a merge this model has "
                "none\nPass --dst_layout huggingface for a whole model."
            )
        if not has_lora(self.model):
            raise InputError(
                f"the {self.target.layout} layout holds a LoRA, and this model has none\n"
                "Pass --dst_layout huggingface for a whole model."
            )
        if isinstance(self.source.job.files, PeftFiles):
            return self._plan_staying_in_pytorch()
        plan = self._plan_form()
        plan.append(steps.ToPeft(self.request.lora_alpha))
        plan += self._plan_cast()
        if self.model.has_optimizer:
            plan.append(steps.DropOptimizer())
        return plan

    def _plan_peft_source(self) -> list[Step]:
        if self.is_for_pytorch or self.request.merge_lora:
            raise InputError(LORA_IN_EXPORT_MESSAGE)
        library = self._choose_library_of_import()
        plan = self._plan_settings(library)
        plan.append(steps.FromPeft(library, self.request.lora_alpha))
        plan += self._plan_form()
        plan += self._plan_cast()
        plan += self._plan_placement()
        return plan

    def _plan_pytorch_source(self) -> list[Step]:
        plan: list[Step] = []
        # The merge precedes the import, since in PyTorch's own form it needs no family.
        if self.request.merge_lora:
            plan.append(self.merge_step)
        if self._unties_head():
            plan.append(steps.UntieHead())
        if self.is_for_pytorch and not self._needs_paddles_form():
            return plan + self._plan_staying_in_pytorch() + self._plan_serving()

        library = self._choose_library_of_import()
        if not self.is_for_pytorch:
            plan += self._plan_settings(library)
        plan.append(steps.FromTransformers(library))
        plan += self._plan_own_stage()
        plan += self._plan_form()
        if self._widens_routers():
            plan.append(steps.WidenRouters())
        plan += self._plan_cast()
        plan += self._plan_placement()
        if self.is_for_pytorch:
            plan.append(steps.ToTransformers())
        plan += self._plan_serving()
        return plan

    def _plan_paddle_source(self) -> list[Step]:
        is_for_other_library = changes_library(self.model, self.source.job, self.library)
        plan: list[Step] = []
        if self.is_for_pytorch:
            plan += self._plan_settings(TRANSFORMERS)
        elif self.library and is_for_other_library:
            plan += self._plan_settings(self.library)
        # A change of library needs the whole model, so then no stage's layers are left out.
        if not is_for_other_library:
            plan += self._plan_own_stage()
        plan += self._plan_form()
        plan += self._plan_cast()
        plan += self._plan_placement()
        plan += self._plan_optimizer_state()
        if self.is_for_pytorch:
            plan.append(steps.ToTransformers())
        return plan

    def _plan_staying_in_pytorch(self) -> list[Step]:
        """Plans a conversion that never takes Paddle's form.

        Only an adapter, or a model that no family can translate, comes here with rules or a new
        vocabulary size. Those are then applied to PyTorch's keys as they are. So are the rules for
        a family that has `edits_as_in_0_2_0`.
        """
        plan: list[Step] = []
        if self.rules or self.vocabulary_size:
            plan += self._plan_form()
        plan.append(steps.KeepTransformersFormat())
        return plan + self._plan_cast()

    def _plan_settings(self, library: str) -> list[Step]:
        """Plans to adjust the config for the library that will read it, if the family says how."""
        if self.model.config is None or not is_translatable(self.model):
            return []
        return [steps.CarrySettings(library)]

    def _plan_own_stage(self) -> list[Step]:
        """Plans to leave out the other stages' layers, when a running rank loads only its own."""
        if self.example is None or self.example.only_stage is None:
            return []
        return [steps.KeepOwnStage()]

    def _plan_form(self) -> list[Step]:
        """Plans the changes of form, and any tensor-parallel join before and split after them."""
        plan: list[Step] = []
        if self.request.merge_lora and not self.is_from_pytorch:
            plan.append(self.merge_step)
        if self.rules:
            plan.append(steps.ApplyRules(self.rules))
        if self.library and self._may_change_library(plan):
            plan.append(steps.ChangeLibrary(self.library))
        if self.example and self._may_be_fused_differently(self.example, plan):
            plan.append(steps.MatchFusions())
        if self.vocabulary_size and self._may_need_resizing(plan):
            plan.append(steps.ResizeVocabulary(self.vocabulary_size))
        return add_join_and_split(plan, self.source, self.target, self.example)

    def _should_plan_speculatively(self, earlier_steps: list[Step]) -> bool:
        """Tells whether a later step should be planned just in case.

        If earlier steps change the keys, the source's keys cannot show whether the later step is
        needed. It is then planned anyway, and does nothing if it finds nothing to do.

        The exception is a plan that can so far leave the tensor-parallel parts unjoined. One more
        step would force a join, which can fail if no family describes the model.
        """
        if self.is_from_pytorch:  # The import is such an earlier step, though it is not listed.
            return True
        if not any(isinstance(s, steps.ApplyRules | steps.ChangeLibrary) for s in earlier_steps):
            return False
        if self.source.job.mp.value == 1:
            return True
        return not can_keep_parts(earlier_steps, self.source, self.target, self.example)

    def _may_change_library(self, earlier_steps: list[Step]) -> bool:
        renames_keys = any(rule.rename for rule in self.rules)
        if renames_keys and self._should_plan_speculatively(earlier_steps):
            return True
        if self.is_from_pytorch:  # The import has already led to the right library.
            return False
        return changes_library(self.model, self.source.job, self.library)

    def _may_be_fused_differently(self, example: Example, earlier_steps: list[Step]) -> bool:
        if self._should_plan_speculatively(earlier_steps):
            return True
        family = load_job_family(self.model, self.source.job)
        if family is None:
            return False
        fused_in_source = family.find_fused_sublayers(self.model.full_keys())
        return find_fusions_of_example(self.model, family, example) != fused_in_source

    def _may_need_resizing(self, earlier_steps: list[Step]) -> bool:
        if self._should_plan_speculatively(earlier_steps):
            return True
        if self.request.merge_lora:  # The adapter may bring a vocabulary of another size.
            return True
        family = load_job_family(self.model, self.source.job)
        return self.vocabulary_size != vocabulary.measure_total_vocabulary(self.model, family)

    def _plan_cast(self) -> list[Step]:
        if self.request.dtype is None:
            return []
        return [steps.Cast(self.request.dtype, self.request.cast_all)]

    def _plan_placement(self) -> list[Step]:
        """Plans to assign the layers to stages, and to drop a LoRA's base where that is due."""
        placement: list[Step]
        if self.example:
            placement = [steps.FillExample()]
        else:
            placement = self._plan_keys()
            degrees = self.target.degrees
            method = self.request.segment_method
            placement.append(
                steps.PlaceOnStages(degrees.pp, degrees.vp, method, self.request.pipe_settings)
            )

        if self.target.files.keeps_frozen_base or not has_base_weights(self.model):
            return placement
        if self.example and not has_base_weights(self.example.model):
            # The example has no keys for the base, so the base must go before it is filled.
            return [steps.DropFrozenBase(), *placement]
        # Otherwise the base goes afterwards, since Paddle's generated tensor names are numbered
        # over all the parameters that the job builds, the frozen ones too.
        return [*placement, steps.DropFrozenBase()]

    def _plan_keys(self) -> list[Step]:
        """Plans to respell the keys for the target, and to untie the output layer if that is due.

        A PipelineLayer's keys start with a layer's index (`3.linear1.weight`), and the unpipelined
        model's do not. Untying works on the unpipelined model's keys, so it comes after the
        respelling if the source is a pipeline, and otherwise before it.
        """
        spell_keys = steps.SpellKeys(self.target.key_style.value)
        if self.model.has_pipeline_keys and spell_keys.style == "pipeline":
            return []
        is_untied_already = self.is_from_pytorch  # Such a model is untied before its import.
        if is_untied_already or not self._unties_head():
            return [spell_keys]
        if self.model.has_pipeline_keys:
            return [spell_keys, steps.UntieHead()]
        return [steps.UntieHead(), spell_keys]

    def _plan_optimizer_state(self) -> list[Step]:
        optimizer = self.model.optimizer
        if optimizer is None or self.request.merge_lora:  # For a merge, `_plan_values` drops it.
            return []
        if self._drops_optimizer():
            return [steps.DropOptimizer()]
        has_live_example = self.example is not None and self.example.is_live
        # The target job may look for state that the source has not saved: if master weights were
        # left out of the save, if the example is the job's own running model, or if it is sharded.
        if optimizer.omits_masters or has_live_example or self.target.sharding.value > 1:
            return [steps.CompleteOptimizerState(self.request.trainable, self.request.frozen)]
        return []

    def _plan_serving(self) -> list[Step]:
        """Plans the cut of the `split` command, with a degree each for attn, moe and embed."""
        files = self.target.files
        if not isinstance(files, ServingFiles):
            return []
        sizes = {name: files.sizes[f"{name}_tp_size"] for name in SIZE_NAMES}
        return [steps.CutForServing(sizes)]

    def _drops_optimizer(self) -> bool:
        if self.request.weights_only or not self.target.files.can_hold_optimizer:
            return True
        # If the optimizer's state is nothing but the EMA, dropping the EMA leaves it empty.
        has_other_state = any(parameter.is_trained for _, parameter in self.model.parameters())
        return self._drops_ema() and not has_other_state

    def _drops_ema(self) -> bool:
        has_ema = any(EMA in parameter.state for _, parameter in self.model.parameters())
        return has_ema and not self.target.files.can_hold_ema

    def _unties_head(self) -> bool:
        """Tells whether --config asks for an output layer that is not tied to the embedding."""
        if not self.request.config or self.example:
            return False
        return needs_untying(self.model, self.source.job, self.target)

    def _needs_paddles_form(self) -> bool:
        """Tells whether a conversion within transformers must pass through Paddle's form.

        --rules, families and examples are all expressed in Paddle's keys and axes.
        """
        if self.example or find_fusions_unknown_to_transformers(self.model):
            return True
        if not (self.rules or self.vocabulary_size) or not is_translatable(self.model):
            return False
        family = load_family(self.model.family.value)
        return bool(self.vocabulary_size) or not family.file.edits_as_in_0_2_0

    def _choose_library_of_import(self) -> str:
        return self.library or choose_default_library(self.model, trainer=True)

    def _widens_routers(self) -> bool:
        """Tells whether an imported model has weights, such as routers, that must become float32.

        A published model has one dtype throughout, but a job trains some weights in float32.
        """
        if self.is_for_pytorch or self.example or self.request.cast_all:
            return False
        if not self.model.family.value:
            return False
        family = load_family(self.model.family.value, self.target.library.value)
        # Version 0.1.0 imported these builds without widening, and the output must not change.
        if family.build.imports_as_in_0_1_0:
            return False
        if not family.library.keeps_float32_weights:
            return False
        return any(rule.float32 for rule in family.file.tensors)


def _choose_vocabulary_size(request: Request, example: Example | None) -> int | None:
    """Returns the size that the vocabulary is to have, or None to leave it as it is.

    A --like checkpoint shows the size to which the target job pads its vocabulary, so that size is
    taken. A live example (from --model or resume) causes no resizing.
    """
    if request.dst_vocab_size or example is None or example.is_live:
        return request.dst_vocab_size
    return vocabulary.measure_total_vocabulary(
        example.model, load_job_family(example.model, example.job)
    )
