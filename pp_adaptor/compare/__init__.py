"""Says whether two checkpoints hold the same training state. Both are read from disk."""

from __future__ import annotations

import msgspec
from msgspec.structs import replace

from ..errors import some
from ..extract import Extraction
from ..formats.manifest import Changes
from ..model.checkpoint import Checkpoint
from ..model.notes import Notes
from ..model.values import Reader
from ..options import AdaptOptions, VerifyOptions
from ..paths import expanded
from ..rules.model_keys import block_stem
from ..rules.pairing import pair
from ..rules.rules_file import read_rules
from ..segment.replicas import disagreeing
from .expected import comparable
from .findings import Findings
from .names import check_names
from .values import ValueCheck, compare_extras, scalars_of


def check_alone(extraction: Extraction, reader: Reader, findings: Findings) -> None:
    """What must hold within one checkpoint, beyond what reading it has checked."""
    source = extraction.source
    for label in disagreeing(reader, [*source.overlaps, *source.twins]):
        findings.differ(f"{label}: two copies in {source} disagree")
    if extraction.checkpoint.misplaced:
        findings.differ(extraction.checkpoint.misplaced)


def compare(
    source: Extraction, target: Extraction, options: VerifyOptions, findings: Findings
) -> None:
    changes = _changes(source, target, options)
    first, second = source.checkpoint, target.checkpoint
    with_state = first.has_optimizer and second.has_optimizer and not options.weights_only
    if first.has_optimizer and not second.has_optimizer and changes.weights_only:
        findings.accept("lossy: the optimizer state was left out")
    elif first.has_optimizer != second.has_optimizer and not options.weights_only:
        lacking = target if first.has_optimizer else source
        findings.differ(f"{lacking.source} has no optimizer state")
    with Reader() as reader:
        _check_both(source, target, reader, findings)
        notes = Notes()
        first, second = comparable(first, second, changes, source.source.hints, reader, notes)
        for loss in notes.losses:
            findings.accept(f"lossy: {loss}")
        pairing = pair(first, second, same_keys=not changes.like and _spell_alike(first, second))
        for tensors, place in ((pairing.only_first, target), (pairing.only_second, source)):
            if tensors:
                findings.differ(f"{place.source} lacks {some(t.first.key for t in tensors)}")
        check = ValueCheck(reader, findings, with_state, changes, scalars_of(first))
        for ours, theirs in pairing.pairs:
            check.compare(ours, theirs)
    if with_state:
        compare_extras(first, second, findings)
        if changes.like:
            findings.accept("tensor names came from --like, and are not checked")
        elif not findings.differences:
            check_names(source, first, target, pairing, findings)


def _check_both(source: Extraction, target: Extraction, reader: Reader, findings: Findings) -> None:
    """A conversion takes one of the source's copies, so the others may differ. The target's not."""
    for label in disagreeing(reader, [*source.source.overlaps, *source.source.twins]):
        findings.accept(f"{label}: two copies in the source disagree, and the first is compared")
    check_alone(target, reader, findings)


def _changes(source: Extraction, target: Extraction, options: VerifyOptions) -> Changes:
    """What the target's manifest says was asked for. The result is worked out anew from that."""
    changes = target.manifest.changes if target.manifest else Changes()
    if source.manifest == target.manifest:  # a plain copy
        changes = Changes()
    if options.rules:
        rules = msgspec.to_builtins(read_rules(expanded(options.rules)))
        changes = replace(changes, rules=rules)
    if options.weights_only or not target.layout.holds_optimizer(AdaptOptions()):
        changes = replace(changes, weights_only=True)
    return changes


def _spell_alike(first: Checkpoint, second: Checkpoint) -> bool:
    if first.indexed or second.indexed:
        return first.indexed == second.indexed
    return len({block_stem(key for key, _ in c.parameters()) for c in (first, second)}) == 1
