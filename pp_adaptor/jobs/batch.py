"""Runs a file of jobs, each of which is one conversion.

The list is checked as a whole before anything is written. A job may read another's target, and then
it runs after that one, wherever the two stand in the file.
"""

from __future__ import annotations

import graphlib
import heapq
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..api.adapt import provide_workers
from ..api.listener import Listener
from ..api.options import AdaptOptions, RunOptions
from ..api.reports import JobRecord
from ..errors import InputError
from .batch_clashes import describe_clash, refuse_clashes
from .batch_entries import BatchEntry, WriterIndex, make_entry
from .job_file import read_jobs
from .runner import make_record, run_job


def run_batch(
    job_file: Path, flags: Mapping[str, Any], listener: Listener
) -> Iterator[tuple[int, JobRecord]]:
    """Runs the jobs, and yields each one's number in the file with the record of how it ended."""
    entries = _read_entries(job_file, flags)
    refuse_clashes(job_file, entries)
    writers = WriterIndex(entries)
    needed_jobs = {entry: writers.find_needed_jobs(entry) for entry in entries}
    ordered_entries = _order_jobs(job_file, needed_jobs)

    record_by_number: dict[int, JobRecord] = {}
    with provide_workers(_choose_pool_options(entries)) as workers:
        for entry in ordered_entries:
            needed_records = {
                other.number: record_by_number[other.number] for other in needed_jobs[entry]
            }
            record = _hold_back_if_input_is_unwritten(entry.options, needed_records)
            if record is None:
                record = _hold_back_if_new_target_clashes(entry, entries)
            if record is None:
                record = run_job(entry.options, workers, listener)
            record_by_number[entry.number] = record
            yield entry.number, record


def _read_entries(job_file: Path, flags: Mapping[str, Any]) -> list[BatchEntry]:
    """Returns the file's jobs, with as many of their targets named as can be before any runs."""
    entries = []
    for number, job in enumerate(read_jobs(job_file, flags), start=1):
        entries.append(make_entry(number, job.line, job.options))
    writers = WriterIndex(entries)
    for entry in entries:
        # A default name depends on the source, so it must wait if another job writes that.
        if not writers.find_needed_jobs(entry):
            entry.find_default_targets()
    return entries


def _choose_pool_options(entries: Sequence[BatchEntry]) -> RunOptions:
    """Returns the options for the one pool of workers. The jobs are known to agree on it."""
    options = entries[0].options
    is_dry_run = all(entry.options.dry_run for entry in entries)
    return RunOptions(workers=options.workers, scheduler=options.scheduler, dry_run=is_dry_run)


def _order_jobs(
    job_file: Path, needed_jobs: Mapping[BatchEntry, Sequence[BatchEntry]]
) -> list[BatchEntry]:
    """Returns the jobs in the file's order, except that each comes after those that it needs."""
    sorter = graphlib.TopologicalSorter(needed_jobs)
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        _message, cycle = error.args
        line_numbers = sorted({entry.line for entry in cycle})
        lines = ", ".join(str(number) for number in line_numbers)
        raise InputError(
            f"{job_file}: the jobs on lines {lines} read each other's targets"
        ) from None
    ordered_entries: list[BatchEntry] = []
    ready_heap: list[tuple[int, BatchEntry]] = []
    while sorter.is_active():
        for entry in sorter.get_ready():
            heapq.heappush(ready_heap, (entry.number, entry))
        _number, earliest_entry = heapq.heappop(ready_heap)
        ordered_entries.append(earliest_entry)
        sorter.done(earliest_entry)
    return ordered_entries


def _hold_back_if_input_is_unwritten(
    options: AdaptOptions, needed_records: Mapping[int, JobRecord]
) -> JobRecord | None:
    """Returns the record of a job that cannot run, since a job that it needs has written nothing.

    `needed_records` says how those jobs ended, by number. "planned" is how a dry run ends.
    """
    for number, record in needed_records.items():
        was_only_planned = record.status == "planned" and not options.dry_run
        if record.error or was_only_planned:
            cause = f"it reads the target of job {number}, which was not written"
            return make_record(options, "skipped", error=cause)
    for number, record in needed_records.items():
        if record.status == "planned":  # This job is a dry run too, so that is no error.
            notice = f"it reads the target of job {number}, so it is checked once that is written"
            return make_record(options, "planned", notices=[notice])
    return None


def _hold_back_if_new_target_clashes(
    entry: BatchEntry, entries: Sequence[BatchEntry]
) -> JobRecord | None:
    """Names a target that could not be named at the start, and returns a refusal if it clashes."""
    if entry.targets:
        return None
    entry.find_default_targets()
    for other in entries:
        if other is entry:
            continue
        clash = describe_clash(entry, other)
        if clash:
            return make_record(entry.options, "refused", error=clash)
    return None
