"""Prints reports as plain text. Results go to stdout, and messages to stderr."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import TextIO

import orjson

from ..api.reports import AdaptReport, JobRecord, PeekReport, StageSummary, VerifyReport
from ..errors import human_bytes
from ..formats.number_lists import spell_numbers
from . import streams

SHOWN = 40


def _plain(text: object) -> str:
    """Text from a checkpoint must not steer the terminal."""
    line = str(text)
    return (
        line
        if line.isprintable()
        else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)
    )


def line(text: object = "", file: TextIO | None = None) -> None:
    streams.write(_plain(text), file or sys.stdout)


def message(text: str) -> None:
    streams.write(_plain(text), sys.stderr)


def _labelled(label: str, text: str, file: TextIO) -> None:
    """What follows the first line is advice."""
    first, *advice = text.split("\n")
    line(f"{label}: {first}", file)
    for sentence in advice:
        line(f"  {sentence}", file)


def errors(problems: Iterable[str]) -> None:
    for problem in problems:
        _labelled("error", problem, sys.stderr)


def json(record: object) -> None:
    streams.write(orjson.dumps(record).decode(), sys.stdout)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Leaves out a column that is empty. Never wraps a row, so that grep finds it whole."""
    cells = [[_plain(cell) for cell in row] for row in rows]
    used = [n for n in range(len(header)) if any(row[n] for row in cells)]
    widths = {n: max(len(row[n]) for row in [header, *cells]) for n in used}
    for row in [header, *cells] if cells else ():
        line("  ".join(row[n].ljust(widths[n]) for n in used).rstrip())


def _degrees(degrees: Mapping[str, int]) -> str:
    return " ".join(
        f"{name}={n}" for name, n in degrees.items() if n > 1 or name not in ("dp", "ep")
    )


def _stages(stages: Sequence[StageSummary]) -> None:
    rows = (
        (s.stage, spell_numbers(s.entries), s.blocks, f"{s.parameters:,}", human_bytes(s.bytes))
        for s in stages
    )
    table(("stage", "entries", "layers", "parameters", "size"), rows)


def headline(report: AdaptReport, file: TextIO | None = None) -> None:
    source = f"{report.source_layout} {_degrees(report.source_degrees)}".strip()
    libraries = dict.fromkeys(filter(None, (report.source_library, report.library)))
    known = {
        "keys like" if report.is_family_assumed else "family": report.family,
        "library": " -> ".join(libraries),
    }
    about = ", ".join(f"{label}: {value}" for label, value in known.items() if value)
    line(f"{source} -> {report.layout} {_degrees(report.degrees)}{about and f'  ({about})'}", file)


def notes(report: AdaptReport, file: TextIO | None = None) -> None:
    kinds = (("assumed", report.assumptions), ("note", report.notices), ("lossy", report.losses))
    for label, texts in kinds:
        for text in texts:
            _labelled(label, text, file or sys.stderr)


def _sharing(report: AdaptReport, verb: str) -> None:
    if shared := report.bytes_shared:
        line(
            f"{human_bytes(shared)} of it {verb} shared with the source, so it takes "
            f"{human_bytes(report.bytes - shared)} of new disk. For a backup, pass --copy."
        )


def adapted(report: AdaptReport) -> None:
    size = f"{human_bytes(report.bytes)} in {report.files} files"
    if report.status == "planned":
        headline(report)
        _stages(report.stages)
        notes(report, sys.stdout)
        needed = report.bytes - report.bytes_shared
        is_short = " That is not enough." * (needed > report.bytes_free)
        line(
            f"{report.target} needs {size}, and {human_bytes(report.bytes_free)} is free.{is_short}"
        )
        _sharing(report, "will be")
    elif report.status == "unchanged":
        line(f"{report.target} already holds this conversion.")
    else:
        kept = report.bytes - report.bytes_written
        resumed = f" ({human_bytes(kept)} was there already)" * (kept > 0)
        line(f"Wrote {report.target}: {size}{resumed}, in {report.seconds:.1f} s.")
        _sharing(report, "is")
    for text in report.advice:
        line(text)


def peeked(report: PeekReport) -> None:
    extras = [*report.slots, *["master weights"] * report.master_weights]
    extras += ["LR scheduler"] * report.lr_scheduler
    optimizer = report.optimizer and report.optimizer + f" ({', '.join(extras)})" * bool(extras)
    facts = {
        "path": ", ".join(report.path),
        "layout": report.layout,
        "degrees": _degrees(report.degrees),
        "sharding": report.sharding_kind,
        "family": report.family,
        "library": report.library,
        "step": report.step,
        "dtypes": ", ".join(report.dtypes),
        "optimizer": optimizer or ("none" if report.stages else None),
        "size": f"{human_bytes(report.bytes)}, {report.tensor_count} tensors",
    }
    for label, fact in facts.items():
        if fact not in (None, ""):
            line(f"{label:10} {fact}")
    if report.stages:
        line()
        _stages(report.stages)
    if report.values:
        line()
        table(("key", "value"), report.values.items())
    if report.tensors:
        line()
        has_files = report.layout != "file"
        rows = (
            (t.file * has_files, t.key, t.name, t.dtype, t.shape, t.md5 or "")
            for t in report.tensors
        )
        table(("file", "key", "name", "dtype", "shape", "md5"), rows)
    for label, texts in (("assumed", report.assumptions), ("note", report.notices)):
        for text in texts:
            _labelled(label, text, sys.stderr)


def verified(report: VerifyReport, is_alone: bool) -> None:
    for label, texts in (
        ("note", report.notes),
        ("assumed", report.assumptions),
        ("not checked", report.unchecked),
        ("differs", report.differences),
    ):
        for text in texts[:SHOWN]:
            _labelled(label, text, sys.stdout)
        if len(texts) > SHOWN:
            line(f"{label}: and {len(texts) - SHOWN} more; --json lists them all")
    count = len(report.differences)
    if count:
        line(
            f"{'Not sound' if is_alone else 'Not the same'}: {count} difference{'s' * (count > 1)}."
        )
    elif is_alone:
        line(f"Sound: {report.tensors} tensors, complete and consistent.")
    else:
        how = "within the tolerance" if report.sizes else "up to rounding"
        size, how = human_bytes(report.bytes), "bit for bit" if report.is_exact else how
        line(f"Same state: {report.tensors} tensors ({size}) match {how}.")
        if report.unchecked or any("--model" in text for text in report.assumptions):
            line("To check what is listed above as well, pass --model or --like.")


def _job_name(record: JobRecord) -> str:
    return ", ".join(record.source) + (f" -> {record.target}" if record.target else "")


def job(record: JobRecord) -> None:
    if record.status != "waiting":
        size = f" ({human_bytes(record.bytes)}, {record.seconds:.1f} s)" * (not record.error)
        line(f"{record.status}: {_job_name(record)}{size}", sys.stdout)
    for text in record.notices if record.status == "planned" else ():
        line(f"  note: {text}")


def job_summary(records: Mapping[int, JobRecord], as_json: bool) -> None:
    file = sys.stderr if as_json else sys.stdout
    counts = Counter(record.status for record in records.values())
    line(f"{len(records)} jobs: {', '.join(f'{n} {status}' for status, n in counts.items())}", file)
    for number, record in sorted(records.items()):
        if record.error:
            line(f"  job {number} ({_job_name(record)}): {record.error.splitlines()[0]}", file)
