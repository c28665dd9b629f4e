"""verify: two checkpoints against each other, or one on its own."""

from __future__ import annotations

import dataclasses

from msgspec.structs import replace

from ..changes.adapters import holds_lora
from ..changes.rules import read_rules
from ..errors import InputError, Mismatch, reading
from ..extract import Extraction, extract
from ..families.catalog import load_family
from ..formats.manifest import MANIFEST
from ..formats.manifest_changes import Changes
from ..hints import Hints
from ..layouts import find_layout, serving
from ..layouts.common.source import Source
from ..layouts.huggingface import HuggingFaceLayout
from ..model.job import Job
from ..model.model import Model
from ..model.notes import Notes
from ..paths import AnyPath, expanded
from ..segment.work import Checkpoint
from ..verification import check_alone, compare
from ..verification.findings import Findings
from ..verification.integrity import check_manifest, open_with_paddle
from ..verification.ranks import check_complete, compare_ranks
from .adapters import listed_beside, read_adapter
from .examples import build_live_example, read_like_example
from .options import VerifyOptions, hints_of
from .reports import TensorDifference, VerifyReport


def run_verify(options: VerifyOptions) -> VerifyReport:
    findings = Findings(options.tolerance)
    with reading():
        if options.dst is None:
            _verify_alone(options, findings)
        elif ranks := serving.rank_sources(Source(options.dst, Hints(), Notes())):
            compare_ranks(
                extract(options.src, hints_of(options), Notes(), layout=HuggingFaceLayout()),
                ranks,
                findings,
            )
        else:
            _verify_pair(options, options.dst, findings)
    return VerifyReport(
        ok=not findings.differences,
        differences=findings.worst_first(findings.differences),
        notes=findings.worst_first(findings.accepted),
        sizes=[
            TensorDifference(s.tensor, s.absolute, s.relative, s.differing / max(s.elements, 1))
            for s in map(findings.sizes.__getitem__, findings.worst_first(findings.sizes))
        ],
        is_exact=findings.is_exact,
        assumptions=findings.assumptions,
        unchecked=list(findings.unchecked),
        tensors=findings.tensors,
        bytes=findings.bytes,
    )


def _verify_alone(options: VerifyOptions, findings: Findings) -> None:
    source = Source(options.src, hints_of(options), Notes())
    ranks = serving.rank_sources(source)
    if ranks:
        check_complete(ranks, 0, findings)
    elif MANIFEST not in source.top_names:
        find_layout(source)  # No checkpoint at all is bad usage, and not a damaged checkpoint.
    for part in ranks.values() or [source]:
        with findings.taking(InputError):
            check_manifest(part, findings)
            found = extract(
                part.roots,
                part.hints,
                Notes(),
                wants_duplicates=True,
                has_live_model=bool(options.model),
            )
            check_alone(found, _example(options, found), findings)
    if options.paddle and not findings.differences:
        open_with_paddle(source, findings)


def _verify_pair(options: VerifyOptions, path: AnyPath, findings: Findings) -> None:
    needs_optimizer = not options.weights_only
    source = extract(
        options.src,
        hints_of(options),
        Notes(),
        wants_duplicates=True,
        needs_optimizer=needs_optimizer,
        has_live_model=bool(options.model),
    )
    hints = Hints(family=options.family, names=options.names, name_steps=options.name_steps)
    with findings.taking(Mismatch):
        target = extract(
            path, hints, Notes(), wants_duplicates=True, has_live_model=bool(options.model)
        )
        source, example = _with_family_of(target, source), _example(options, target)
        changes = _changes(source, target, options)
        adapter = _adapter(source, target, changes, options)
        compare(source, target, changes, example, findings, adapter, not options.weights_only)
        if options.paddle:
            open_with_paddle(target.storage, findings)


def _with_family_of(target: Extraction, source: Extraction) -> Extraction:
    """Where the source has no config, and its keys cannot tell its family from the target's."""
    ours, theirs = source.model.family, target.model.family
    if not ours.is_assumed or theirs.is_assumed or not (ours.value and theirs.value):
        return source
    signature, other = (load_family(fact.value).file.signature for fact in (ours, theirs))
    if signature != other:
        return source
    return dataclasses.replace(source, model=replace(source.model, family=theirs))


def _adapter(
    source: Extraction, target: Extraction, changes: Changes, options: VerifyOptions
) -> Extraction | None:
    if changes.merge_lora is None:
        return None
    places = [*source.storage.roots, *target.storage.roots]
    path = options.merge_lora or listed_beside(changes.merge_lora, places)
    if path is None and not holds_lora(source.model):
        raise InputError(
            f"{target.storage} has an adapter merged in, which lay at {changes.merge_lora}\n"
            "Pass that adapter as --merge_lora."
        )
    return read_adapter(path, source, Notes()) if path and not holds_lora(source.model) else None


def _example(options: VerifyOptions, target: Extraction) -> tuple[Model, Job] | None:
    found = read_like_example(options.like, options.model, Hints(family=options.family))
    if options.model:
        checkpoint = Checkpoint(target.model, target.job)
        found = build_live_example(options.model, target.job.degrees, checkpoint)
    return found and (found.model, found.job)


def _changes(source: Extraction, target: Extraction, options: VerifyOptions) -> Changes:
    """What the target's manifest says was asked for. A plain copy has its source's manifest."""
    changes = Changes()
    if target.manifest and target.manifest != source.manifest:
        changes = replace(target.manifest.changes, is_conversion=True)
    rules = read_rules(expanded(options.rules)) if options.rules else changes.rules
    return replace(
        changes,
        rules=rules,
        weights_only=changes.weights_only or options.weights_only or bool(options.merge_lora),
        merge_lora=str(options.merge_lora) if options.merge_lora else changes.merge_lora,
        lora_alpha=changes.lora_alpha if options.lora_alpha is None else options.lora_alpha,
    )
