"""Converts each checkpoint that appears in a folder, once it is finished and has been still."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ..api.adapt import workers_for
from ..api.listener import Listener
from ..api.options import AdaptOptions, hints_of
from ..api.reports import JobRecord
from ..errors import InputError, reading, some
from ..extract import extract
from ..formats.file_kinds import holds_tensors, is_loose
from ..hints import Hints
from ..layouts.common.source import Source
from ..merge.workers import Workers
from ..model.fingerprints import Fingerprints, changed, find_deleted, take_fingerprints
from ..model.notes import Notes
from ..paths import AnyPath, absolute
from . import finding
from .readiness import doubt, missing_sign
from .runner import failure, record_of, run_job

PATIENCE = 30
"""How many times longer to wait where ranks may be missing, or after a failure."""
LONGEST_SECONDS = 86_400
NOT_OFFERED = ("src_path", "overwrite")
"""The options of `adapt` that `watch` lacks."""


@dataclasses.dataclass
class _Candidate:
    files: Fingerprints
    names: set[str]
    due: float | None
    """When to look at it next. None once it is converted or deleted."""
    error: str | None = None
    """The last that was reported, which is not reported again."""
    was_doubted: bool = False
    is_converted: bool = False
    earlier_paths: set[str] = dataclasses.field(default_factory=set)
    """Its files at earlier scans, if it has since lost some and gained none."""


@dataclasses.dataclass(frozen=True)
class Pace:
    settle: float
    interval: float
    once: bool

    def __post_init__(self) -> None:
        for flag, seconds in (("settle", self.settle), ("interval", self.interval)):
            if not 0 <= seconds <= LONGEST_SECONDS:
                raise InputError(f"--{flag} must be 0 to {LONGEST_SECONDS:,} s, not {seconds}")


class Watcher:
    """Keeps nothing on disk: after a restart, the targets' manifests tell what is done."""

    def __init__(
        self, folder: AnyPath, options: AdaptOptions, pace: Pace, listener: Listener
    ) -> None:
        self.folder, self.options = absolute(folder), options
        self.pace, self.listener = pace, listener
        self.output = absolute(options.dst_path) if options.dst_path else None
        self._candidates: dict[Path, _Candidate] = {}
        self._mentioned: set[Path] = set()
        with reading():
            if not self.folder.is_dir():
                raise InputError(f"{self.folder}: no such folder")
            next(self.folder.iterdir(), None)  # An unreadable folder would look empty for ever.
        if self.output == self.folder:
            raise InputError("--dst_path is the watched folder\nLeave it out, or choose another.")

    def run(self) -> Iterator[JobRecord]:
        """With `once`, ends when each checkpoint has been looked at once."""
        try:
            with workers_for(self.options) as workers:
                while True:
                    self._scan()
                    if self.pace.once and not self._candidates:
                        self.listener.noted(f"there is no checkpoint in {self.folder}")
                    yield from self._attempts(workers)
                    if self.pace.once and all(c.due is None for c in self._candidates.values()):
                        return
                    self._mention_workspaces()
                    time.sleep(self.pace.interval)
        finally:
            self._mention_workspaces()

    def _attempts(self, workers: Workers | None) -> Iterator[JobRecord]:
        for path, candidate in self._candidates.items():
            if candidate.due is None or candidate.due > time.monotonic():
                continue
            record = self._attempt(path, candidate, workers)
            if record and record.error:
                record = _blame_deletion(record, path, candidate)
            if record and (not record.error or record.error != candidate.error):
                candidate.error = record.error
                yield _without_advice_on_other_flags(record)
            if self.pace.once:
                candidate.due = None

    def _mention_workspaces(self) -> None:
        for path in finding.workspaces(self.output or self.folder):
            if path not in self._mentioned:
                self._mentioned.add(path)
                self.listener.noted(
                    f"{path} holds an unfinished conversion. "
                    "If its checkpoint is gone, nothing will finish it, and you can delete it."
                )

    def _scan(self) -> None:
        inner_output = self.output if self.output not in self.folder.parents else None
        found = {p: self._candidate(p) for p in finding.checkpoints(self.folder, inner_output)}
        for path, candidate in self._candidates.items():
            if path not in found and candidate.due is not None:
                self.listener.noted(f"{path} was deleted or moved before it was converted")
        self._candidates = found

    def _candidate(self, path: Path) -> _Candidate:
        """The one that is known, if its files have not changed. A log may go on growing."""
        names, fingerprints = set(), {}
        with suppress(InputError, OSError):  # Trying it will say what is wrong.
            files = Source(path, Hints(), Notes()).files
            names = set(filter(holds_tensors, files))
            fingerprints = take_fingerprints(p for name, p in files.items() if not is_loose(name))
        known = self._candidates.get(path)
        if known and known.files == fingerprints:
            return known
        candidate = _Candidate(fingerprints, names, time.monotonic() + self.pace.settle)
        if known and fingerprints.items() < known.files.items():  # It has only lost files.
            if known.is_converted:
                return known
            candidate.earlier_paths = known.earlier_paths | known.files.keys()
        return candidate

    def _attempt(
        self, path: Path, candidate: _Candidate, workers: Workers | None
    ) -> JobRecord | None:
        # Storage fails now and then, so whatever does not end well is tried again.
        candidate.due = time.monotonic() + PATIENCE * self.pace.settle
        options = dataclasses.replace(self.options, src_path=path, dst_path=None)
        try:
            with reading():
                reason = self._reason_to_wait(path, candidate)
        except Exception as error:
            # A save that seems finished and cannot be read is damaged, unless it is still flushed.
            if self.pace.once or not isinstance(error, InputError):
                return failure(options, error)
            return record_of(options, "waiting", error=str(error))
        if reason:
            return record_of(options, "waiting", error=f"{path}: {reason}")
        if changed(candidate.files):  # The next scan starts its wait anew.
            waiting = record_of(options, "waiting", error=f"{path}: it is still being written")
            return waiting if self.pace.once or find_deleted(candidate.files) else None
        target = self.output / path.relative_to(self.folder) if self.output else None
        options = dataclasses.replace(options, dst_path=target)
        record = run_job(options, workers, self.listener, self.folder)
        if not record.error:
            candidate.due = None
            candidate.is_converted = True
        return record

    def _reason_to_wait(self, path: Path, candidate: _Candidate) -> str | None:
        if sign := missing_sign(path, self.options):
            return f"it has no {sign} yet"
        needs_optimizer = not self.options.weights_only
        found = extract(path, hints_of(self.options), Notes(), needs_optimizer=needs_optimizer)
        is_expected = needs_optimizer and found.job.files.can_hold_optimizer
        if is_expected and not found.model.has_optimizer:
            raise InputError(
                f"{path}: it has no optimizer state\nPass --weights_only if that is meant."
            )
        if candidate.was_doubted:
            return None
        neighbours = (
            c.names for other, c in self._candidates.items() if other.parent == path.parent
        )
        reason = doubt(found, neighbours, self.options)
        candidate.was_doubted = bool(reason)
        return reason


def _blame_deletion(record: JobRecord, path: Path, candidate: _Candidate) -> JobRecord:
    """Whatever error the loss of a save's files has led to, their deletion is the cause to tell."""
    if find_deleted([str(path)]):
        cause = f"{path} was deleted or moved before its conversion was finished"
    elif lost_paths := find_deleted(candidate.earlier_paths | candidate.files.keys()):
        lost_names = (Path(lost).relative_to(path) for lost in lost_paths)
        cause = f"{path} has lost files to a deletion: {some(lost_names)}"
    else:
        return record
    candidate.due = None  # If files come back, the next scan makes it a new candidate.
    error = f"{cause}\nIf the trainer deletes its old saves, have it keep more of them."
    return dataclasses.replace(record, status="refused", error=error, traceback=None)


def _without_advice_on_other_flags(record: JobRecord) -> JobRecord:
    if record.error is None:
        return record
    cause, *advice = record.error.split("\n")
    useful = (line for line in advice if not any(f"--{name}" in line for name in NOT_OFFERED))
    return dataclasses.replace(record, error="\n".join([cause, *useful]))
