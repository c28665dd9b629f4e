"""Decides what each rank of the target job holds. No byte is moved."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from msgspec.structs import replace

from ..changes import averages, dequantising, optimizer_state, precision
from ..changes.adapters import NO_MODEL, holds_base, holds_lora
from ..changes.lora_jobs import drop_frozen_base
from ..changes.transformers import to_transformers
from ..changes.untying import note_missing_head, untie_as_configured
from ..conventions.config import dtype_of, with_torch_dtype_alone
from ..conventions.experts import is_of_experts
from ..conventions.names import is_semi_automatic
from ..errors import InputError
from ..evidence import model_keys
from ..evidence.family import build_of, usual_library
from ..evidence.fused_orders import doubt_fused_orders, find_fused_orders
from ..evidence.names import Naming, unnamed
from ..evidence.owners import doubt_owners
from ..families.catalog import TRANSFORMERS, family_of, is_translatable, left_fused, libraries
from ..families.pipe_entries import in_pipe_order
from ..families.spelling import spelling_of
from ..model.facts import assumed
from ..model.job import Job
from ..model.model import Model
from ..model.notes import Notes
from . import adapter, keys, like, ties
from .example_form import orient_head_like_example
from .form import Form, in_paddles_form, job_in_paddle, moves_to_another_library, reshaped
from .like import Example
from .own_stage import without_foreign_blocks
from .replicas import Replicas
from .settings import with_settings_carried
from .stages import StageCutter

_NO_STATE = "the optimizer state is left out, so training cannot resume exactly"


def _refuse_empty_model(model: Model) -> None:
    if not any(parameter.state for _, parameter in model.parameters()):
        raise InputError(
            "the source has optimizer state but no weights, so the target would be empty\n"
            "Leave out --weights_only, or pass a folder that has the weights too."
        )


@dataclass(frozen=True)
class Segmenter:
    target: Job
    """With its degrees. Its cuts, blocks and names are still to be worked out."""
    form: Form
    example: Example | None
    segment_method: str | None
    replicas: Replicas
    notes: Notes

    def segment(self, model: Model, source: Job) -> tuple[Model, Job]:
        if self.target.ep.value > 1 and not any(map(is_of_experts, model.full_keys())):
            raise InputError(
                f"ep is {self.target.ep.value}, but the model has no experts: no key has "
                "`experts.<number>.` in it\nLeave out --dst_ep."
            )
        self.notes.rely_on(source.experts)
        model = self._with_true_weights(model, source)
        if self.target.holds == "an adapter":
            return self._adapter_alone(model, source)
        if source.holds == "an adapter":
            return self._placed_model(*self._from_peft(model, source))
        if self.form.merges_lora and source.library.value == TRANSFORMERS:
            return self._with_merge_done(model, source)
        return self._placed_model(model, source)

    def _with_true_weights(self, model: Model, source: Job) -> Model:
        """Settles which values the weights have, before anything moves them."""
        form = self.form
        if form.from_ema:
            model = averages.from_ema(model, self.notes)
        if not self.target.keeps_ema:
            model = averages.without_ema(model, Notes() if form.from_ema else self.notes)
        if form.dtype and source.library.value == TRANSFORMERS:
            model = dequantising.dequantised(model, form.dtype, self.notes)
            if self.target.holds != "parts to serve":  # whose rules name each scale
                dequantising.refuse_quantised(model)
        if form.merges_lora:
            self.notes.loss("a merged model has no optimizer state, so no job can resume from it")
            model = optimizer_state.without_optimizer(model)
        return model

    def _with_merge_done(self, model: Model, source: Job) -> tuple[Model, Job]:
        """In PyTorch's own form, which takes no family."""
        form = self.form
        dequantising.refuse_quantised(model)
        model = adapter.with_adapter_merged(
            model, source, form.lora, form.lora_alpha, self.replicas, self.notes
        )
        rest = dataclasses.replace(self, form=dataclasses.replace(form, merges_lora=False))
        return rest._placed_model(model, source)

    def _adapter_alone(self, model: Model, source: Job) -> tuple[Model, Job]:
        if self.form.merges_lora or not holds_lora(model):
            raise InputError(
                f"the {self.target.layout} layout holds a LoRA, and this model has none\n"
                "Pass --dst_layout huggingface for a whole model."
            )
        if source.holds == "an adapter":
            return self._left_in_their_form(model, source)
        model, source = reshaped(
            model, source, self.target, self.form, None, self.replicas, self.notes
        )
        if model.has_optimizer:
            self.notes.loss(_NO_STATE)
        model = adapter.as_peft(model, source, self.form.lora_alpha, self.replicas, self.notes)
        model, job = model_keys.decoded_anew(model, self.target, None, 1)
        return self._cast(model), job

    def _from_peft(self, model: Model, source: Job) -> tuple[Model, Job]:
        if self.target.library.value == TRANSFORMERS or self.form.merges_lora:
            raise InputError(NO_MODEL)
        built = job_in_paddle(model, source, self.form.library)
        model = with_settings_carried(model, source, self.target, self.form, self.notes)
        lora = adapter.Lora(model, source)
        return adapter.from_peft(lora, built, self.form.lora_alpha, self.replicas, self.notes)

    def _placed_model(self, model: Model, source: Job) -> tuple[Model, Job]:
        if source.library.value == TRANSFORMERS:
            model = self._untied_if_asked(model, source)
        builders = {source.library.value, self.target.library.value}
        is_translated = self.example or (self.form.changes_structure and is_translatable(model))
        if builders == {TRANSFORMERS} and not (is_translated or left_fused(model)):
            return self._left_in_their_form(model, source)
        model = with_settings_carried(model, source, self.target, self.form, self.notes)
        example = self.example
        if example:
            in_form, job = in_paddles_form(example.model, example.job, Notes())
            example = example._replace(model=in_form, job=job)
        is_import = source.library.value == TRANSFORMERS != self.target.library.value
        model, source = self._bring_to_paddles_form(model, source, example)
        # Another library's form is worked out from the whole model.
        changes_library = moves_to_another_library(model, source, self.form)
        if example and not changes_library:
            model = without_foreign_blocks(model, source, example)
        model, source = reshaped(
            model, source, self.target, self.form, example, self.replicas, self.notes
        )
        if example and (is_import or changes_library):
            model = self._rebuilt_for_example(model, source, example)
        self._doubt_tensor_degree(model, source)
        model = self._cast(self._as_trained(model) if is_import else model)
        if example:
            if not holds_base(example.model):
                model = self._without_frozen_base(model)
            model, job = like.after_example(
                model,
                source,
                self.target,
                example,
                self.form.casts_to_fit,
                self.replicas,
                self.notes,
            )
        else:
            model, job = self._placed(model, source, has_moved=len(builders) > 1)
        model = self._without_frozen_base(model)  # Only now, since the base counts for the names.
        model = self._with_needed_state(model, job, source.sharding.value > 1)
        _refuse_empty_model(model)
        doubt_owners(model, job, self.notes)
        if job.library.value == TRANSFORMERS:
            family = build_of(model, source)
            if model.family.basis != "assumed":  # Otherwise the whole family is doubted.
                doubt_fused_orders(model, family, self.notes)
            model = to_transformers(model, family, self.notes)
        return model, job

    def _bring_to_paddles_form(
        self, model: Model, source: Job, example: Example | None
    ) -> tuple[Model, Job]:
        """Also tells the user where a Hugging Face folder's head does not fit its config."""
        checks_head = source.library.value == TRANSFORMERS and not example
        if checks_head:
            note_missing_head(model, source, self.notes)
        model, job = in_paddles_form(model, source, self.notes, self.form.library, example)
        if checks_head:
            model = ties.drop_contradicting_head(model, job, self.replicas, self.notes)
        return model, job

    def _rebuilt_for_example(self, model: Model, source: Job, example: Example) -> Model:
        """The model has a library's form, but the example may be a model of the user's own."""
        family = family_of(model, source)
        model = replace(model, follows_family=example.model.follows_family)
        doubt_fused_orders(model, family, self.notes)
        return orient_head_like_example(model, family, example)

    def _doubt_tensor_degree(self, model: Model, source: Job) -> None:
        """A loader takes a fused weight at any tensor degree, and scrambles it at a wrong one."""
        if self.target.mp.doubt is None or is_semi_automatic(model):
            return
        if find_fused_orders(model, build_of(model, source)):
            self.notes.rely_on(self.target.mp)

    def _left_in_their_form(self, model: Model, source: Job) -> tuple[Model, Job]:
        if self.form.changes_structure:
            model, source = reshaped(
                model, source, self.target, self.form, None, self.replicas, self.notes
            )
        has_no_dtype = dtype_of(model.config or {}) is None
        model = self._cast(model)
        if has_no_dtype and model.config:
            model = replace(model, config=with_torch_dtype_alone(model.config))
        return model, replace(self.target, blocks=source.blocks, cuts=source.cuts)

    def _without_frozen_base(self, model: Model) -> Model:
        if self.target.keeps_frozen_base:
            return model
        return drop_frozen_base(model, self.notes)

    def _untied_if_asked(self, model: Model, source: Job) -> Model:
        if not self.form.unties_head:
            return model
        spelling = spelling_of(model, source, build_of(model, source))
        return untie_as_configured(model, source, spelling, self.notes)

    def _cast(self, model: Model) -> Model:
        if self.form.dtype is None:
            return model
        is_trained_on = model.has_optimizer and self.target.finds_state != "never"
        family = family_of(model, self.target)
        return precision.cast(
            model, family, self.form.dtype, self.form.cast_all, is_trained_on, self.notes
        )

    def _as_trained(self, model: Model) -> Model:
        """Published models have every weight in one type, which is not how jobs hold them."""
        family = family_of(model, self.target)
        if self.example or self.form.cast_all or family is None or family.build.old_imports:
            return model
        return (
            precision.with_wide_routers(model, family, self.notes)
            if family.library.layout
            else model
        )

    def _placed(self, model: Model, source: Job, has_moved: bool) -> tuple[Model, Job]:
        """Gives the layers to stages, under the keys and names that they have there."""
        self.notes.rely_on(source.is_whole)
        was_pipeline = model.has_pipeline_keys
        model = self._untied_if_asked(model, source)
        before, source = keys.restyled(model, source, self.target, self.replicas, self.notes)
        if was_pipeline:  # Its output layer has had no key until now.
            before = self._untied_if_asked(before, source)
        job = self.target
        is_new_pipeline = before.has_pipeline_keys and not was_pipeline
        if is_new_pipeline and libraries()[job.library.value].trainer:  # None saves such keys.
            job = replace(job, library=assumed(usual_library(model, trainer=False)))
        cutter = StageCutter(
            before,
            source,
            self.segment_method,
            has_same_keys=before.has_pipeline_keys == was_pipeline,
            has_same_library=source.library.value == job.library.value and not has_moved,
            notes=self.notes,
        )
        model, job, pipe_cut = cutter.cut(job)
        naming = Naming(in_pipe_order(before, source), source, self.notes)
        model, job = self._named(naming, model, job)
        if pipe_cut:
            model, job = pipe_cut.number_layers(model, job)
        has_one_copy = job.saves == "whole tensors" and job.vp.value == 1
        model = ties.merged_shared(model, self.replicas, self.notes, everywhere=has_one_copy)
        return ties.merged_ties(model, self.replicas, self.notes), job

    def _named(self, naming: Naming, model: Model, job: Job) -> tuple[Model, Job]:
        job = naming.numbering.noted_in(job)
        if model.has_optimizer and job.finds_state == "by name":
            return naming.named(model, job), job
        try:
            naming.notes = Notes()
            return naming.named(model, job), job
        except InputError:  # Nothing is found by name here, and no name is better than a wrong one.
            return unnamed(model), job

    def _with_needed_state(self, model: Model, job: Job, was_sharded: bool) -> Model:
        if not model.has_optimizer or job.finds_state == "never":
            if model.has_optimizer:
                self.notes.loss(_NO_STATE)
            return optimizer_state.without_optimizer(model)
        if model.masters_omitted and job.finds_state == "by name":
            model = optimizer_state.with_masters(model, self.notes)
        if self.example and self.example.is_live:
            is_sharded = job.sharding.value > 1
            return optimizer_state.as_the_job_trains(
                model, is_sharded, self.form.trainable, self.notes
            )
        if job.sharding.value > 1 and not (self.example and self.example.model.has_optimizer):
            model = optimizer_state.with_unused_state(
                model, self.form.trainable, self.form.frozen, was_sharded, self.notes
            )
        return model
