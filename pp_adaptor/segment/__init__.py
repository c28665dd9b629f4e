"""Decides what each target rank holds: from one Checkpoint to another, with no byte moved."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec.structs import replace

from ..conventions.patterns import expert_of
from ..errors import InputError
from ..layouts import LAYOUTS
from ..model.checkpoint import Checkpoint
from ..model.notes import Guess, Notes
from ..options import AdaptOptions, Hints
from ..rules.numbering import Numbering
from ..rules.rules_file import Rule
from . import completion, key_styles, like, naming, precision, ties, vocabulary
from .form import Form, reshaped
from .replicas import Replicas
from .stages import restaged
from .target import Target


class Segmenter:
    def __init__(
        self, target: Target, options: AdaptOptions, hints: Hints, replicas: Replicas, notes: Notes
    ) -> None:
        self.target, self.options, self.hints = target, options, hints
        self.replicas, self.notes = replicas, notes
        self.numbering: Numbering | None = None
        """What was learned of the job's tensor names, for the manifest."""
        self.vocabulary_size = options.dst_vocab_size
        if target.like and not options.dst_vocab_size:
            self.vocabulary_size = vocabulary.whole_size(target.like)

    def segment(self, source: Checkpoint, rules: Sequence[Rule]) -> Checkpoint:
        target, options, notes = self.target, self.options, self.notes
        self._refuse_doubts(source)
        if target.like and source.heads is None:
            source = replace(source, heads=target.like.heads)
        form = Form(rules, self.vocabulary_size, target.like, not self.hints.family)
        checkpoint = reshaped(source, form, target, self.replicas, notes)
        if options.dtype:
            checkpoint = precision.cast(
                checkpoint,
                options.dtype,
                options.cast_all,
                notes,
                for_training=target.keeps_optimizer,
            )
        if target.like:
            dressed = like.dressed(checkpoint, target.like, self.replicas, notes)
            return self._with_needed_state(self._as_target(dressed))
        return self._with_needed_state(self._placed(source, checkpoint))

    def _refuse_doubts(self, source: Checkpoint) -> None:
        layout, ep = self.target.layout, self.target.degrees.ep
        if not (layout.shows_splits and layout.name == source.layout):
            self.notes.assume(source.guesses.get("form"))
        self.notes.assume(source.guesses.get("experts"))
        if ep > 1 and not any(expert_of(key) for key, _ in source.parameters()):
            raise InputError(f"ep is {ep}, but no key has `experts.<number>.` in it")

    def _as_target(self, checkpoint: Checkpoint) -> Checkpoint:
        target = self.target
        model = target.like or checkpoint
        return replace(
            checkpoint,
            layout=target.layout.name,
            degrees=target.degrees,
            sharding=target.sharding,
            experts=target.experts,
            dialect=model.dialect if model.layout == target.layout.name else {},
        )

    def _wants_pipeline_keys(self, checkpoint: Checkpoint) -> bool:
        layout, asked = self.target.layout, self.options.dst_keys
        if layout.keys == "model":
            if asked == "pipeline":
                raise InputError(f"the {layout.name} layout has the unpipelined model's keys")
            return False
        if asked:
            return asked == "pipeline"
        if layout.keys == "model if known":
            return checkpoint.indexed and not key_styles.knows_model_keys(checkpoint)
        # A pipeline that saved the model's keys in this layout maps them itself.
        maps_keys = checkpoint.layout == layout.name and checkpoint.degrees.pp > 1
        needs_them = layout.keys == "pipeline" and self.target.degrees.pp > 1 and not maps_keys
        if layout.keys == "pipeline" and not (checkpoint.indexed or needs_them or maps_keys):
            self.notes.assume(Guess("the job builds the unpipelined model", "--dst_keys pipeline"))
        return checkpoint.indexed or needs_them

    def _with_keys(self, checkpoint: Checkpoint) -> Checkpoint:
        if self._wants_pipeline_keys(checkpoint):
            return key_styles.with_pipeline_keys(checkpoint, self.replicas, self.notes)
        checkpoint = key_styles.with_model_keys(checkpoint, self.replicas, self.notes)
        layout = self.target.layout
        is_library_model = checkpoint.config is not None and checkpoint.layout != layout.name
        if layout.is_for_trainer or is_library_model:
            return ties.with_head_key(checkpoint)
        return checkpoint

    def _placed(self, source: Checkpoint, checkpoint: Checkpoint) -> Checkpoint:
        """Gives the layers to stages, under the keys and names that they have there."""
        target, notes = self.target, self.notes
        before = self._with_keys(checkpoint)
        before = replace(before, degrees=replace(before.degrees, mp=source.degrees.mp))
        restyled = before.indexed != source.indexed
        may_keep_cuts = not restyled and LAYOUTS[source.layout].records_degrees
        method = self.options.segment_method
        placed = restaged(before, target, method, notes, may_keep_cuts=may_keep_cuts)
        placed = self._named(before, self._as_target(placed), restyled)
        everywhere = target.layout.stores_shared_once and target.degrees.vp == 1
        placed = ties.merged_shared(placed, self.replicas, notes, everywhere=everywhere)
        return ties.merged_ties(placed, self.replicas, notes)

    def _named(self, before: Checkpoint, placed: Checkpoint, restyled: bool) -> Checkpoint:
        self.numbering = Numbering(before, self.hints.name_steps)
        if self.target.keeps_optimizer and self.target.layout.keyed_by_name(placed):
            return naming.named(before, placed, self.numbering, restyled, self.notes)
        try:
            return naming.named(before, placed, self.numbering, restyled, Notes())
        except InputError:  # Nothing is found by name here, and no name is better than a wrong one.
            return naming.unnamed(placed)

    def _with_needed_state(self, checkpoint: Checkpoint) -> Checkpoint:
        target, notes = self.target, self.notes
        if not target.keeps_optimizer:
            if checkpoint.has_optimizer:
                notes.loss("the optimizer state is left out, so training cannot resume exactly")
            return precision.without_optimizer(checkpoint)
        if checkpoint.masters_omitted and target.layout.keyed_by_name(checkpoint):
            checkpoint = completion.with_masters(checkpoint, notes)
        if target.degrees.sharding > 1 and not (target.like and target.like.has_optimizer):
            checkpoint = completion.with_unused_state(checkpoint, self.hints, notes)
        return checkpoint
