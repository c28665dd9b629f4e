"""Decides what each target rank holds: from one Checkpoint to another, with no byte moved."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec.structs import replace

from ..errors import InputError
from ..layouts import LAYOUTS
from ..model.checkpoint import Checkpoint
from ..model.notes import Notes
from ..options import AdaptOptions, Hints
from ..rules import model_keys, reform
from ..rules.family import family_of, recognise
from ..rules.flag_values import parse_table
from ..rules.numbering import Numbering
from ..rules.patterns import expert_of
from ..rules.rules_file import Rule, apply_rules
from . import completion, key_styles, like, naming, precision, tensor_parallel, ties, vocabulary
from .replicas import Replicas
from .stages import restaged
from .target import Target


def reformed(
    checkpoint: Checkpoint, rules: Sequence[Rule], hints: Hints, notes: Notes
) -> Checkpoint:
    """Applies rules. New keys may be those of another family."""
    checkpoint = apply_rules(checkpoint, rules, notes)
    if not any(rule.rename for rule in rules) or hints.family:
        return checkpoint
    family = recognise((key for key, _ in checkpoint.parameters()), None)
    checkpoint = replace(checkpoint, family=family.origin if family else "")
    return checkpoint if checkpoint.indexed else model_keys.regroup(checkpoint, family)


class Segmenter:
    def __init__(
        self, target: Target, options: AdaptOptions, hints: Hints, replicas: Replicas, notes: Notes
    ) -> None:
        self.target, self.options, self.hints = target, options, hints
        self.replicas, self.notes = replicas, notes
        self.numbering: Numbering | None = None

    def segment(self, source: Checkpoint, rules: Sequence[Rule]) -> Checkpoint:
        target, notes = self.target, self.notes
        if source.layout != target.layout.name or source.layout != "flex":
            notes.assume(source.guesses.get("form"))
        notes.assume(source.guesses.get("experts"))
        if target.degrees.ep > 1 and not any(expert_of(key) for key, _ in source.parameters()):
            raise InputError(f"ep is {target.degrees.ep}, but no key has `experts.<number>.` in it")
        checkpoint = self._split_anew(source, rules)
        if self.options.dtype:
            checkpoint = precision.cast(
                checkpoint, self.options.dtype, self.options.cast_all, notes
            )
        if target.like:
            checkpoint = self._as_target(
                like.dressed(checkpoint, target.like, self.replicas, notes)
            )
        else:
            checkpoint = self._placed(source, checkpoint)
        return self._with_needed_state(checkpoint)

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

    def _split_anew(self, source: Checkpoint, rules: Sequence[Rule]) -> Checkpoint:
        """Changes the model's form, and splits it over the target's mp ranks."""
        target, notes, mp = self.target, self.notes, self.target.degrees.mp
        size = self.options.dst_vocab_size or (
            like.vocabulary_of(target.like) if target.like else None
        )
        family = family_of(source)
        fused = reform.fused_sublayers(target.like, family) if target.like else None
        whole_experts = target.degrees.ep > 1 and "dp" in target.layout.degrees
        is_same = mp == source.degrees.mp and not whole_experts
        is_same &= not any(rule.needs_whole_tensors for rule in rules)
        is_same &= fused in (None, reform.fused_sublayers(source, family))
        is_same &= size in (None, like.vocabulary_of(source)) if size else True
        if is_same and not source.joined and not target.layout.joins_ranks(source):
            return reformed(source, rules, self.hints, notes)
        shows_axes = source.layout == "flex" and source.sharding.kind != "stage3"
        if is_same and shows_axes and not any(expert_of(key) for key, _ in source.parameters()):
            return reformed(tensor_parallel.as_saved(source), rules, self.hints, notes)
        whole = reformed(
            tensor_parallel.gathered(source, self.replicas, notes), rules, self.hints, notes
        )
        if fused is not None and (family := family_of(whole)):
            whole = reform.with_fusion(
                whole, family, reform.fused_sublayers(target.like or whole, family)
            )
        if size:
            whole = vocabulary.resized(whole, size, notes)
        elif mp != source.degrees.mp:
            vocabulary.advise_padding(whole, source.degrees.mp, mp, notes)
        return tensor_parallel.scattered(whole, mp, notes, whole_experts=whole_experts)

    def _with_key_style(self, checkpoint: Checkpoint) -> Checkpoint:
        layout, asked = self.target.layout, self.options.dst_keys
        if asked == "pipeline" and layout.keys == "model":
            raise InputError(f"the {layout.name} layout always has the unpipelined model's keys")
        style = asked or layout.keys
        if style == "model if known":
            style = (
                "model"
                if not checkpoint.indexed or key_styles.knows_model_keys(checkpoint)
                else "any"
            )
        if (
            style == "pipeline"
            and not asked
            and (
                self.target.degrees.pp == 1
                or (checkpoint.layout == layout.name and checkpoint.degrees.pp > 1)
            )
        ):
            style = "any"
        if style == "model":
            checkpoint = key_styles.with_model_keys(checkpoint, self.replicas, self.notes)
        elif style == "pipeline":
            checkpoint = key_styles.with_pipeline_keys(checkpoint, self.replicas, self.notes)
        is_library_model = layout.is_for_trainer or (
            checkpoint.config is not None and checkpoint.layout != layout.name
        )
        return (
            ties.with_head_key(checkpoint)
            if is_library_model and not checkpoint.indexed
            else checkpoint
        )

    def _placed(self, source: Checkpoint, checkpoint: Checkpoint) -> Checkpoint:
        """Gives the layers to stages, under the keys and names that they have there."""
        target, notes, method = self.target, self.notes, self.options.segment_method
        before = self._with_key_style(checkpoint)
        before = replace(before, degrees=replace(before.degrees, mp=source.degrees.mp))
        restyled = before.indexed != source.indexed
        keeps_cuts = not restyled and LAYOUTS[source.layout].records_degrees
        placed = restaged(before, target, method, notes, may_keep_cuts=keeps_cuts)
        placed = self._as_target(placed)
        steps = parse_table(self.hints.name_steps, "name_steps")
        self.numbering = Numbering(before, {prefix: step[0] for prefix, step in steps.items()})
        are_names_needed = target.keeps_optimizer and target.layout.keyed_by_name(placed)
        try:
            placed = naming.named(
                before, placed, self.numbering, restyled, notes if are_names_needed else Notes()
            )
        except InputError:
            if are_names_needed:
                raise
            placed = naming.unnamed(placed)
        everywhere = target.layout.stores_shared_once and target.degrees.vp == 1
        placed = ties.merged_shared(placed, self.replicas, notes, everywhere=everywhere)
        return ties.merged_ties(placed, self.replicas, notes)

    def _with_needed_state(self, checkpoint: Checkpoint) -> Checkpoint:
        target = self.target
        if not target.keeps_optimizer:
            if checkpoint.has_optimizer:
                self.notes.loss(
                    "the optimizer state is left out, so training cannot resume exactly"
                )
            return precision.without_optimizer(checkpoint)
        if checkpoint.masters_omitted and target.layout.keyed_by_name(checkpoint):
            checkpoint = completion.with_masters(checkpoint, self.notes)
        if target.degrees.sharding > 1 and not (target.like and target.like.has_optimizer):
            checkpoint = completion.with_unused_state(checkpoint, self.hints, self.notes)
        return checkpoint
