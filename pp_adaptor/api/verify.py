"""verify: two checkpoints against each other, or one on its own."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from ..compare import check_alone, compare
from ..compare.findings import Findings
from ..compare.integrity import check_manifest, open_with_paddle
from ..compare.serving import check_complete, compare_ranks
from ..errors import InputError, Mismatch, reading
from ..extract import extract
from ..formats.manifest import MANIFEST
from ..layouts import find_layout, serving
from ..layouts.source import Source
from ..model.notes import Notes
from ..model.values import Reader
from ..options import AnyPath, Hints, VerifyOptions
from .reports import VerifyReport


def run_verify(options: VerifyOptions) -> VerifyReport:
    findings = Findings()
    with reading():
        if options.dst is None:
            _verify_alone(options, findings)
        else:
            _verify_pair(options, options.dst, findings)
    return VerifyReport(
        ok=not findings.differences,
        differences=list(findings.differences),
        notes=list(findings.accepted),
        tensors=findings.tensors,
        bytes=findings.bytes,
    )


@contextmanager
def _as_differences(kind: type[InputError], findings: Findings) -> Iterator[None]:
    try:
        yield
    except kind as error:
        for problem in error.problems:
            findings.differ(problem.partition("\n")[0])


def _verify_alone(options: VerifyOptions, findings: Findings) -> None:
    source = Source(options.src, options, Notes())
    if ranks := serving.rank_sources(source):
        check_complete(ranks, 0, findings)
        for rank in ranks.values():
            with _as_differences(InputError, findings):
                check_manifest(rank, findings)
                findings.tensors += len(serving.read_rank(rank))
        return
    if MANIFEST not in source.names:
        find_layout(source)  # No checkpoint at all is bad usage, and not a damaged checkpoint.
    with _as_differences(InputError, findings), Reader() as reader:
        check_manifest(source, findings)
        found = extract(options.src, options, Notes(), twins=True)
        findings.tensors = sum(len(p.state) for _, p in found.checkpoint.parameters())
        check_alone(found, reader, findings)
    if options.paddle and not findings.differences:
        open_with_paddle(source, findings)


def _verify_pair(options: VerifyOptions, target: AnyPath, findings: Findings) -> None:
    if ranks := serving.rank_sources(Source(target, Hints(), Notes())):
        model = serving.read_model(Source(options.src, Hints(), Notes()), options.family)
        compare_ranks(model, ranks, findings)
        return
    needs_optimizer = not options.weights_only
    first = extract(options.src, options, Notes(), twins=True, needs_optimizer=needs_optimizer)
    hints = Hints(family=options.family, names=options.names, name_steps=options.name_steps)
    with _as_differences(Mismatch, findings):
        second = extract(target, hints, Notes(), twins=True)
        compare(first, second, options, findings)
        if options.paddle:
            open_with_paddle(second.source, findings)
