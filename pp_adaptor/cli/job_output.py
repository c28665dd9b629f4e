"""Prints how the jobs of `batch` and `watch` end. A job is one conversion."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from ..api.reports import JobRecord
from ..errors import format_bytes
from .printing import format_count, print_errors, print_json, print_line, print_message


def print_job(record: JobRecord, as_json: bool) -> None:
    """Prints a job's result on stdout, and any error, or its reason to wait, on stderr."""
    if as_json:
        print_json(record)
    elif record.status != "waiting":
        _print_result(record)
    if not record.error:
        return
    if record.status == "waiting":
        print_message(f"waiting: {_take_first_line(record.error)}")
        return
    if record.traceback:
        for line in record.traceback.splitlines():
            print_message(line)
    print_errors([record.error])


def _print_result(record: JobRecord) -> None:
    text = f"{record.status}: {_name_job(record)}"
    if not record.error:
        text += f" ({format_bytes(record.bytes)}, {record.seconds:.1f} s)"
    print_line(text)
    if record.status == "planned":  # A job that writes has shown its notices as it started.
        for notice in record.notices:
            print_line(f"  note: {notice}")


def print_batch_summary(record_by_number: Mapping[int, JobRecord], to_stderr: bool) -> None:
    """Prints how many jobs ended in each way, and then the cause of each error once more."""
    count_by_status = Counter(record.status for record in record_by_number.values())
    counts = ", ".join(f"{count} {status}" for status, count in count_by_status.items())
    print_line(f"{format_count(len(record_by_number), 'job')}: {counts}", to_stderr)
    for number, record in sorted(record_by_number.items()):
        if record.error:
            cause = _take_first_line(record.error)
            print_line(f"  job {number} ({_name_job(record)}): {cause}", to_stderr)


def _name_job(record: JobRecord) -> str:
    sources = ", ".join(record.source)
    if record.target:
        return f"{sources} -> {record.target}"
    return sources


def _take_first_line(error: str) -> str:
    """Returns the line that names an error's cause. The other lines are advice."""
    return error.splitlines()[0]
