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
from ..rules.rules_file import Rule
from ..segment import precision, tensor_parallel, vocabulary
from ..segment.form import Form
from ..segment.replicas import Replicas


def comparable(
    source: Checkpoint,
    target: Checkpoint,
    changes: Changes,
    hints: Hints,
    reader: Reader,
    notes: Notes,
) -> tuple[Checkpoint, Checkpoint]:
    """Raises Mismatch where the target's copies of a replicated tensor differ."""
    form = Form(_rules(changes), changes.vocab_size, target, not hints.family)
    if not form.rules and not _have_keys_in_common(source, target):
        return source, target
    family = source.family or ("" if form.rules else target.family)
    source = replace(source, heads=source.heads or target.heads, family=family)
    target = replace(target, heads=target.heads or source.heads, family=target.family or family)
    is_split_alike = source.degrees.mp == target.degrees.mp and not form.needs_whole_tensors(source)
    if is_split_alike and source.degrees.mp > 1 and (source.joined or target.joined):
        is_split_alike = not target.family  # The two may have cut different tensors.
    if not is_split_alike:
        source = tensor_parallel.gathered(source, Replicas(reader, changes.replicas, notes), notes)
        target = tensor_parallel.gathered(target, _Identical(reader, None, notes), notes)
    elif source.joined != target.joined:
        source, target = (tensor_parallel.as_saved(c) if c.joined else c for c in (source, target))
    if changes.vocab_size not in (None, vocabulary.whole_size(source)):
        notes.loss(f"the vocabulary now has {changes.vocab_size} rows")
    source = form.applied(source, notes)
    if changes.dtype:
        source = precision.cast(
            source, changes.dtype, changes.cast_all, notes, for_training=target.has_optimizer
        )
    return source, target


def _have_keys_in_common(source: Checkpoint, target: Checkpoint) -> bool:
    """Fusing changes a few of a model's keys. Where most differ, it is another model."""
    ours, theirs = (
        {tuple(key.split(".")[-2:]) for key, _ in c.parameters()} for c in (source, target)
    )
    return source.family == target.family or 2 * len(ours & theirs) >= min(len(ours), len(theirs))


def _rules(changes: Changes) -> list[Rule]:
    try:
        return msgspec.convert(changes.rules, list[Rule])
    except msgspec.ValidationError as error:
        raise InputError(f"{MANIFEST}: its rules are damaged: {error}") from None


class _Identical(Replicas):
    def settled(self, label: str, copies: Sequence[Tensor]) -> Tensor:
        if not self.are_equal(copies):
            raise Mismatch(f"{label}: its copies on the target's mp ranks differ")
        return copies[0]
