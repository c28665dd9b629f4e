"""Converts each checkpoint that appears in a folder, once it has been still and reads as whole."""

from __future__ import annotations

import dataclasses
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ..api.listener import Listener
from ..api.reports import JobRecord
from ..errors import InputError
from ..formats.manifest import MANIFEST, read_manifest
from ..layouts import recognise_layout
from ..layouts.source import Source, absolute
from ..merge import workers_for
from ..merge.workers import Workers
from ..model.fingerprints import Fingerprints, take_fingerprints
from ..model.notes import Notes
from ..options import AdaptOptions, Hints
from .readiness import doubt, read_finished
from .runner import run_job

DEEPEST = 3
PATIENCE = 30
"""How many times longer to wait where ranks may be missing, or after a failure."""


@dataclasses.dataclass
class _Candidate:
    files: Fingerprints
    names: set[str]
    due: float | None
    """When to look at it next. None once it is converted."""
    error: str | None = None
    """The last that was reported, which is not reported again."""
    was_doubted: bool = False


class Watcher:
    """Keeps nothing on disk: after a restart, the targets' manifests tell what is done."""

    def __init__(
        self, folder: Path, options: AdaptOptions, settle: float, listener: Listener
    ) -> None:
        self.folder, self.options = absolute(folder), options
        self.settle, self.listener = settle, listener
        self.output = absolute(options.dst_path) if options.dst_path else None
        self._candidates: dict[Path, _Candidate] = {}
        if not self.folder.is_dir():
            raise InputError(f"{self.folder}: no such folder")
        if self.output == self.folder:
            raise InputError("--dst_path is the watched folder\nLeave it out, or choose another.")

    def run(self, interval: float, once: bool) -> Iterator[JobRecord]:
        """With `once`, ends when each checkpoint has been looked at once."""
        with workers_for(self.options) as workers:
            while True:
                self._scan()
                for path, candidate in self._candidates.items():
                    if candidate.due is not None and candidate.due <= time.monotonic():
                        record = self._attempt(path, candidate, workers)
                        if record and (not record.error or record.error != candidate.error):
                            candidate.error = record.error
                            yield record
                        candidate.due = None if once else candidate.due
                if once and all(c.due is None for c in self._candidates.values()):
                    return
                time.sleep(interval)

    def _scan(self) -> None:
        found = {}
        for path in self._checkpoints(self.folder, 1):
            with suppress(InputError, OSError):  # Jobs delete their old checkpoints.
                found[path] = self._candidate(path)
        self._candidates = found

    def _candidate(self, path: Path) -> _Candidate:
        """The one that is known, if its files have not changed."""
        files, known = Source(path, Hints(), Notes()).files, self._candidates.get(path)
        fingerprints = take_fingerprints(files.values())
        if known and known.files == fingerprints:
            return known
        return _Candidate(fingerprints, set(files), time.monotonic() + self.settle)

    def _checkpoints(self, folder: Path, depth: int) -> Iterator[Path]:
        names = []
        with suppress(OSError):
            names = [name for name in os.listdir(folder) if not name.startswith(".")]
        # Shorter first, so that step_20 comes before step_100.
        for path in (folder / name for name in sorted(names, key=lambda name: (len(name), name))):
            with suppress(InputError, OSError):
                if not path.is_dir() or path == self.output or self._is_own_target(path):
                    continue
                if recognise_layout(Source(path, Hints(), Notes())):
                    yield path
                elif depth < DEEPEST:
                    yield from self._checkpoints(path, depth + 1)

    def _is_own_target(self, path: Path) -> bool:
        if not (path / MANIFEST).exists():
            return False
        sources = read_manifest(path / MANIFEST).source.get("paths", ())
        return any(str(source).startswith(f"{self.folder}{os.sep}") for source in sources)

    def _attempt(
        self, path: Path, candidate: _Candidate, workers: Workers | None
    ) -> JobRecord | None:
        def waiting(reason: object) -> JobRecord:
            return JobRecord(source=[str(path)], target=None, status="waiting", error=str(reason))

        # Storage fails now and then, so whatever does not end well is tried again.
        candidate.due = time.monotonic() + PATIENCE * self.settle
        try:
            found = read_finished(path, self.options)
        except InputError as error:
            return waiting(error)
        if found.fingerprints != candidate.files:
            return None  # It changed after the scan, so the next scan starts its wait anew.
        reason = doubt(found, (c.names for c in self._candidates.values()), self.options)
        del found
        if reason and not candidate.was_doubted:
            candidate.was_doubted = True
            return waiting(f"{path}: {reason}")
        target = self.output / path.relative_to(self.folder) if self.output else None
        options = dataclasses.replace(self.options, src_path=path, dst_path=target)
        record = run_job(options, workers, self.listener)
        if not record.error:
            candidate.due = None
        return record
