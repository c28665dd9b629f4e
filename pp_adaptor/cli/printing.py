"""Prints reports as plain text. Results go to stdout, and messages to stderr."""

from __future__ import annotations

import io
import re
import sys
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from json import dumps as dumps_in_ascii

import msgspec
import orjson

from ..api.reports import AdaptReport, JobRecord, PeekReport, StageSummary, VerifyReport
from ..errors import human_bytes
from ..formats.number_lists import spell_numbers
from ..text import escape_all_surrogates, escape_controls, is_hidden_character
from . import streams

SHOWN = 40
SHOWN_CAUSES = 3


def _plain(text: object) -> str:
    """Text from a checkpoint must not steer the terminal."""
    return escape_controls(str(text))


def line(text: object = "", is_message: bool = False) -> None:
    streams.write(_plain(text), sys.stderr if is_message else sys.stdout)


def message(text: str) -> None:
    line(text, is_message=True)


def _labelled(label: str, text: str, is_message: bool = False) -> None:
    """What follows the first line is advice."""
    first, *advice = text.split("\n")
    line(f"{label}: {first}", is_message)
    for sentence in advice:
        line(f"  {sentence}", is_message)


def errors(problems: Iterable[str]) -> None:
    """Problems that share a remedy, or that differ only in their numbers, are one error."""
    groups: dict[str, list[str]] = {}
    for problem in problems:
        cause, _, advice = problem.partition("\n")
        groups.setdefault(advice or re.sub(r"\d+", "", cause), []).append(problem)
    for group in groups.values():
        causes = [problem.partition("\n")[0] for problem in group]
        if len(causes) > SHOWN_CAUSES + 1:
            causes[SHOWN_CAUSES:] = [f"and {len(causes) - SHOWN_CAUSES} more like these"]
        _labelled("error", "\n".join([*causes, *group[0].split("\n")[1:]]), is_message=True)


def json(record: object) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # as JSON always is, whatever the locale
    text = orjson.dumps(escape_all_surrogates(msgspec.to_builtins(record))).decode()
    if not text.isprintable():
        text = "".join(map(_spell_in_json, text))
    streams.write(text, sys.stdout)


def _spell_in_json(character: str) -> str:
    """JSON allows some characters that would steer a terminal. A parser reads an escape alike."""
    if not is_hidden_character(character):
        return character
    return dumps_in_ascii(character).strip('"')


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Leaves out a column that is empty. Never wraps a row, so that grep finds it whole."""
    cells = [[_plain(cell) for cell in row] for row in rows]
    used = [n for n in range(len(header)) if any(row[n] for row in cells)]
    widths = {n: max(len(row[n]) for row in [header, *cells]) for n in used}
    for row in [header, *cells] if cells else ():
        line("  ".join(row[n].ljust(widths[n]) for n in used).rstrip())


def _degrees(degrees: Mapping[str, int], also: Collection[str] = ()) -> list[str]:
    """Those above 1, and these others."""
    return [f"{name}={n}" for name, n in degrees.items() if n > 1 or name in also]


def _stages(stages: Sequence[StageSummary]) -> None:
    rows = (
        (
            s.stage,
            *map(spell_numbers, (s.layers, s.entries)),
            f"{s.parameters:,}",
            human_bytes(s.bytes),
        )
        for s in stages
    )
    table(("stage", "layers", "entries", "parameters", "size"), rows)


def headline(report: AdaptReport, is_message: bool = False) -> None:
    source = [report.source_layout, *_degrees(report.source_degrees)]
    was_split = [name for name, n in report.source_degrees.items() if n > 1]
    is_same_layout = report.layout == report.source_layout
    target = [report.layout, *_degrees(report.degrees, was_split * is_same_layout)]
    libraries = dict.fromkeys(filter(None, (report.source_library, report.library)))
    known = {
        "keys like" if report.is_family_assumed else "family": report.family,
        "library": " -> ".join(libraries),
    }
    about = ", ".join(f"{label}: {value}" for label, value in known.items() if value)
    line(" ".join([*source, "->", *target]) + f"  ({about})" * bool(about), is_message)


def notes(report: AdaptReport, is_message: bool = False) -> None:
    kinds = (("assumed", report.assumptions), ("note", report.notices), ("lossy", report.losses))
    for label, texts in kinds:
        for text, following in zip(texts, [*texts[1:], ""]):
            cause, _, advice = text.partition("\n")
            is_said_next = advice == following.partition("\n")[2]
            _labelled(label, cause if is_said_next else text, is_message)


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
        for title, stages in (("Before", report.source_stages), ("After", report.stages)):
            line()
            line(f"{title}:")
            _stages(stages)
        line()
        line("Steps:")
        for number, step in enumerate(report.steps, 1):
            line(f"{number}. {step}")
        line()
        notes(report)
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


def _known_degrees(report: PeekReport) -> str:
    degrees = {name: degree for name, degree in report.degrees.items() if degree is not None}
    known = _degrees(degrees, ("pp", "vp", "mp", "sharding"))
    unknown = [f"{name}=unknown" for name in report.unknown_degrees]
    return " ".join(known + unknown) if known else "unknown"


def peeked(report: PeekReport) -> None:
    extras = ["master weights"] * report.master_weights + ["LR scheduler"] * report.lr_scheduler
    optimizer = report.optimizer or "none"
    if report.optimizer and extras:
        optimizer += f", with {' and '.join(extras)}"
    guess = ", by the look of its keys" * report.is_family_assumed
    of_a_checkpoint = {
        "library": report.library or "unknown",
        "family": report.family + guess if report.family else "unknown",
        "step": "unknown" if report.step is None else report.step,
        "degrees": _known_degrees(report),
        "sharding": report.sharding_kind,
        "optimizer": optimizer,
        "slots": ", ".join(report.slots),
    }
    facts = {
        "path": ", ".join(report.path),
        "layout": report.layout,
        **(of_a_checkpoint if report.stages else {}),
        "dtypes": ", ".join(report.dtypes),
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
            message(f"{label}: {text.splitlines()[0]}")  # The remedies are for a conversion.


def verified(report: VerifyReport, is_alone: bool) -> None:
    for label, texts in (
        ("note", report.notes),
        ("assumed", report.assumptions),
        ("not checked", report.unchecked),
        ("differs", report.differences),
    ):
        for text in texts[:SHOWN]:
            is_labelled = text.startswith(("lossy: ", "warning: "))
            line(text) if is_labelled else _labelled(label, text)
        if len(texts) > SHOWN:
            line(f"{label}: and {len(texts) - SHOWN} more; --json lists them all")
    count = len(report.differences)
    if count:
        line(
            f"{'Not sound' if is_alone else 'Not the same'}: {count} difference{'s' * (count > 1)}."
        )
    elif is_alone:
        if report.assumptions:
            line(f"Consistent, but perhaps not whole: {report.tensors} tensors.")
        else:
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
        line(f"{record.status}: {_job_name(record)}{size}")
    for text in record.notices if record.status == "planned" else ():
        line(f"  note: {text}")


def job_summary(records: Mapping[int, JobRecord], as_json: bool) -> None:
    is_message = as_json  # so that stdout holds nothing but JSON
    counts = Counter(record.status for record in records.values())
    line(
        f"{len(records)} jobs: {', '.join(f'{n} {status}' for status, n in counts.items())}",
        is_message,
    )
    for number, record in sorted(records.items()):
        if record.error:
            line(
                f"  job {number} ({_job_name(record)}): {record.error.splitlines()[0]}", is_message
            )
