"""Brings two checkpoints to one form, so that their tensors can be compared one by one."""

from __future__ import annotations

from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from ..errors import InputError, Mismatch
from ..formats.manifest import MANIFEST, Changes
from ..model.checkpoint import Checkpoint
from ..model.notes import Notes
from ..model.tensor import Tensor
from ..model.values import Reader
from ..options import Hints
from ..rules import reform
from ..rules.family import family_of
from ..rules.rules_file import Rule
from ..segment import like, precision, reformed, tensor_parallel, vocabulary
from ..segment.replicas import Replicas


def comparable(
    source: Checkpoint,
    target: Checkpoint,
    changes: Changes,
    hints: Hints,
    reader: Reader,
    notes: Notes,
) -> tuple[Checkpoint, Checkpoint]:
    """Raises Mismatch where the target's copies of a replicated tensor differ at all."""
    try:
        rules = msgspec.convert(changes.rules, list[Rule])
    except msgspec.ValidationError as error:
        raise InputError(f"{MANIFEST}: its rules are damaged: {error}") from None
    heads = source.heads or target.heads
    source = replace(
        source, heads=heads, family=source.family or (target.family if not rules else "")
    )
    target = replace(target, heads=target.heads or heads, family=target.family or source.family)
    if _must_join(source, target, changes, rules):
        source = tensor_parallel.gathered(source, Replicas(reader, changes.replicas, notes), notes)
        target = tensor_parallel.gathered(target, _Identical(reader, None, notes), notes)
    elif source.joined != target.joined:
        source, target = (tensor_parallel.as_saved(c) if c.joined else c for c in (source, target))
    source = reformed(source, rules, hints, notes)
    if family := family_of(target):
        fused = reform.fused_sublayers(target, family)
        source = reform.with_fusion(source, family, fused)
    if changes.vocab_size and like.vocabulary_of(source) != changes.vocab_size:
        source = vocabulary.resized(source, changes.vocab_size, notes)
        notes.loss(f"the vocabulary is now {changes.vocab_size}")
    if changes.dtype:
        source = precision.cast(source, changes.dtype, changes.cast_all, notes)
    return source, target


def _must_join(source: Checkpoint, target: Checkpoint, changes: Changes, rules: list[Rule]) -> bool:
    if source.degrees.mp != target.degrees.mp or any(rule.needs_whole_tensors for rule in rules):
        return True
    if changes.vocab_size not in (None, like.vocabulary_of(source)):
        return True
    family = family_of(target)
    if reform.fused_sublayers(source, family) != reform.fused_sublayers(target, family):
        return True
    return source.joined != target.joined and family is not None


class _Identical(Replicas):
    def settled(self, label: str, copies: Sequence[Tensor]) -> Tensor:
        if not self.are_equal(copies):
            raise Mismatch(f"{label}: its copies on the target's mp ranks differ")
        return copies[0]
