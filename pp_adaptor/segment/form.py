"""Changes the model's form, and splits it over the target's mp ranks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from ..conventions.patterns import expert_of
from ..families.catalog import family_of, recognise
from ..layouts import LAYOUTS
from ..model.checkpoint import Checkpoint
from ..model.notes import Notes
from ..rules import model_keys, reform
from ..rules.rules_file import Rule, apply_rules
from . import tensor_parallel, vocabulary
from .replicas import Replicas
from .target import Target


@dataclass(frozen=True)
class Form:
    """What is to change about the model itself."""

    rules: Sequence[Rule]
    vocabulary_size: int | None
    fused_like: Checkpoint | None
    """A checkpoint whose fused sublayers to take after."""
    may_change_family: bool

    def needs_whole_tensors(self, checkpoint: Checkpoint) -> bool:
        if any(rule.needs_whole_tensors for rule in self.rules):
            return True
        if self.vocabulary_size and self.vocabulary_size != vocabulary.whole_size(checkpoint):
            return True
        return self._other_fusion(checkpoint) is not None

    def _other_fusion(self, checkpoint: Checkpoint) -> set[str] | None:
        if self.fused_like is None:
            return None
        family = family_of(checkpoint)
        if family is None:
            return None
        present = reform.fused_sublayers(checkpoint, family)
        theirs = {part for key, _ in self.fused_like.parameters() for part in key.split(".")}
        rules = reform.fusable(family)
        unseen = {whole for whole in present if theirs.isdisjoint(rules[whole].parts)}
        wanted = unseen | (theirs & rules.keys())
        return None if wanted == present else wanted

    def applied(self, checkpoint: Checkpoint, notes: Notes) -> Checkpoint:
        checkpoint = apply_rules(checkpoint, self.rules, notes)
        if self.may_change_family and any(rule.rename for rule in self.rules):
            checkpoint = _recognised_anew(checkpoint)
        family, wanted = family_of(checkpoint), self._other_fusion(checkpoint)
        if family and wanted is not None:
            checkpoint = reform.with_fusion(checkpoint, family, wanted)
        if self.vocabulary_size and self.vocabulary_size != vocabulary.whole_size(checkpoint):
            checkpoint = vocabulary.resized(checkpoint, self.vocabulary_size, notes)
        return checkpoint


def _recognised_anew(checkpoint: Checkpoint) -> Checkpoint:
    family = recognise((key for key, _ in checkpoint.parameters()), None)
    checkpoint = replace(checkpoint, family=family.origin if family else "")
    return checkpoint if checkpoint.indexed else model_keys.regroup(checkpoint, family)


def reshaped(
    source: Checkpoint, form: Form, target: Target, replicas: Replicas, notes: Notes
) -> Checkpoint:
    """Tensors are made whole only where that is needed, since it takes a family."""
    mp = target.degrees.mp
    has_experts = any(expert_of(key) for key, _ in source.parameters())
    # Where ep is no factor of the world size, it takes the mp ranks too.
    whole_experts = target.degrees.ep > 1 and "dp" in target.layout.degrees
    if mp == source.degrees.mp and not whole_experts and not form.needs_whole_tensors(source):
        if not source.joined and not target.layout.joins_ranks(source):
            return form.applied(source, notes)
        is_only_mp = source.sharding.kind != "stage3" and not has_experts
        if LAYOUTS[source.layout].shows_splits and is_only_mp:
            return form.applied(tensor_parallel.as_saved(source), notes)
    whole = form.applied(tensor_parallel.gathered(source, replicas, notes), notes)
    if mp != source.degrees.mp and not form.vocabulary_size:
        vocabulary.advise_padding(whole, source.degrees.mp, mp, notes)
    return tensor_parallel.scattered(whole, mp, notes, whole_experts=whole_experts)
