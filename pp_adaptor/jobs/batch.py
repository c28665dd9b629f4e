"""Checks a list of jobs as a whole, and runs each after those whose targets it reads."""

from __future__ import annotations

import graphlib
import heapq
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from ..api.adapt import target_paths, workers_for
from ..api.listener import Listener
from ..api.options import AdaptOptions, RunOptions
from ..api.reports import JobRecord
from ..errors import InputError, Problems
from ..formats.file_kinds import holds_tensors
from ..paths import absolute, as_list
from .job_file import read_jobs
from .runner import record_of, run_job


@dataclass(eq=False)
class _Entry:
    number: int
    line: int
    options: AdaptOptions
    sources: list[Path]
    inputs: list[Path]
    targets: list[Path]
    """Empty while the target is to be named after a source that another job has yet to write."""

    def reads_from(self, other: _Entry) -> bool:
        return other is not self and any(map(other.may_write, [*self.sources, *self.inputs]))

    def may_write(self, path: Path) -> bool:
        if self.targets or not self.sources:
            return any(map(path.is_relative_to, self.targets))
        return str(path).startswith(f"{self.stem}_")

    @property
    def stem(self) -> Path:
        """A target that has no path of its own is named after this one."""
        source = self.sources[0]
        return source.with_suffix("") if holds_tensors(source.name) else source


class _Writers:
    """Finds the jobs that may write a path, without trying every job."""

    def __init__(self, entries: Sequence[_Entry]) -> None:
        self._by_start: dict[str, list[_Entry]] = defaultdict(list)
        for entry in entries:
            starts = [entry.stem] if entry.sources and not entry.targets else entry.targets
            for start in starts:
                self._by_start[str(start)].append(entry)

    def find_needed_jobs(self, entry: _Entry) -> list[_Entry]:
        """The result has the jobs whose targets this one reads, in the file's order."""
        candidates: set[_Entry] = set()
        for path in map(str, [*entry.sources, *entry.inputs]):
            for boundary in re.finditer(r"[/_]|$", path):
                candidates.update(self._by_start.get(path[: boundary.start()], ()))
        return sorted(filter(entry.reads_from, candidates), key=lambda other: other.number)


def run_batch(
    path: Path, flags: Mapping[str, Any], listener: Listener
) -> Iterator[tuple[int, JobRecord]]:
    """Yields each job's number in the file, and how it ended."""
    jobs = read_jobs(path, flags)
    entries = [_entry(number, *job) for number, job in enumerate(jobs, 1)]
    writers = _Writers(entries)
    for entry in entries:
        if not writers.find_needed_jobs(entry):
            _find_targets(entry)
    _refuse_clashes(path, entries)
    writers = _Writers(entries)  # More of the targets are known now.
    needs = {entry: writers.find_needed_jobs(entry) for entry in entries}
    ordered, first = _in_order(path, needs), entries[0].options
    is_dry = all(entry.options.dry_run for entry in entries)
    records: dict[_Entry, JobRecord] = {}
    pool = RunOptions(workers=first.workers, scheduler=first.scheduler, dry_run=is_dry)
    with workers_for(pool) as workers:
        for entry in ordered:
            awaited = {other.number: records[other] for other in needs[entry]}
            records[entry] = _held_back(entry, awaited, entries) or run_job(
                entry.options, workers, listener
            )
            yield entry.number, records[entry]


def _entry(number: int, line: int, options: AdaptOptions) -> _Entry:
    sources, inputs, targets = [], [], []
    with suppress(InputError):  # The job says so itself when its turn comes.
        sources = [absolute(path) for path in as_list(options.src_path)]
        inputs = options.other_inputs()
        targets = target_paths(options) if options.dst_path else []
    return _Entry(number, line, options, sources, inputs, targets)


def _find_targets(entry: _Entry) -> None:
    with suppress(InputError):
        entry.targets = entry.targets or target_paths(entry.options)


def _refuse_clashes(path: Path, entries: Sequence[_Entry]) -> None:
    problems = Problems()
    for first, second in _find_nested_pairs(entries):
        if clash := _clash(first, second):
            problems.add(f"{path}, line {second.line}: the job on line {first.line} {clash}")
    problems.raise_any()


def _find_nested_pairs(entries: Sequence[_Entry]) -> list[tuple[_Entry, _Entry]]:
    """Two jobs can clash only where one's target is, or lies in, a path of the other."""
    users: dict[Path, list[int]] = defaultdict(list)
    for index, entry in enumerate(entries):
        for path in (*entry.targets, *entry.sources):
            users[path].append(index)
    pairs = set()
    for index, entry in enumerate(entries):
        places = {place for target in entry.targets for place in (target, *target.parents)}
        others = {other for place in places for other in users.get(place, ())} - {index}
        pairs |= {(min(index, other), max(index, other)) for other in others}
    return [(entries[first], entries[second]) for first, second in sorted(pairs)]


def _clash(first: _Entry, second: _Entry) -> str:
    for theirs, ours in product(first.targets, second.targets):
        if theirs == ours:
            return f"has the same dst_path, {theirs}"
        if theirs.is_relative_to(ours) or ours.is_relative_to(theirs):
            return f"writes {theirs} and this one {ours}, but no target may hold another"
    for target, source in product(first.targets, second.sources):
        if source in target.parents:
            return f"writes {target}, inside this one's source"
    for target, source in product(second.targets, first.sources):
        if source in target.parents:
            return f"reads {source}, and this one writes inside it"
    return ""


def _in_order(path: Path, needs: Mapping[_Entry, Sequence[_Entry]]) -> list[_Entry]:
    """The file's order, as far as the jobs' needs allow."""
    sorter = graphlib.TopologicalSorter(needs)
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        lines = ", ".join(map(str, sorted({entry.line for entry in error.args[1]})))
        raise InputError(f"{path}: the jobs on lines {lines} read each other's targets") from None
    ordered: list[_Entry] = []
    ready: list[tuple[int, _Entry]] = []
    while sorter.is_active():
        for entry in sorter.get_ready():
            heapq.heappush(ready, (entry.number, entry))
        _, earliest = heapq.heappop(ready)
        ordered.append(earliest)
        sorter.done(earliest)
    return ordered


def _held_back(
    entry: _Entry, awaited: Mapping[int, JobRecord], entries: Sequence[_Entry]
) -> JobRecord | None:
    """The record of a job that is not to be run."""
    options = entry.options
    for number, record in awaited.items():
        if record.error or (record.status == "planned" and not options.dry_run):
            cause = f"it reads the target of job {number}, which was not written"
            return record_of(options, "skipped", error=cause)
    for number, record in awaited.items():
        if record.status == "planned":
            notice = f"it reads the target of job {number}, so it is checked once that is written"
            return record_of(options, "planned", notices=[notice])
    if not entry.targets:
        _find_targets(entry)
        for other in entries:
            if other is not entry and (clash := _clash(other, entry)):
                return record_of(options, "refused", error=f"the job on line {other.line} {clash}")
    return None
