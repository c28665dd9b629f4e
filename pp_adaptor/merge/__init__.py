"""Writes the target: tasks for the workers, a journal of what is on disk, and a rename."""

from __future__ import annotations

import errno
import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Protocol

import msgspec
from msgspec.structs import replace

from ..errors import WriteError, human_bytes
from ..formats.manifest import FileRecord
from ..model.fingerprints import changed, refuse_changes
from ..model.stores import naming
from ..options import RunOptions
from ..version import __version__
from .cluster import Cluster
from .copying import Order
from .delivery import Delivery
from .durable import sync, write_durably
from .journal import Flusher, Journal
from .pool import LocalPool
from .tasks import Task, plan_tasks
from .workers import Workers
from .workspace import Workspace, free_bytes


class Progress(Protocol):
    def advanced(self, done: int, total: int) -> None: ...

    def ended(self) -> None: ...


@contextmanager
def workers_for(options: RunOptions, shared: Workers | None = None) -> Iterator[Workers | None]:
    """None for a dry run."""
    if options.dry_run:
        yield None
    elif shared:
        yield shared
    else:
        workers = Cluster(options.scheduler) if options.scheduler else LocalPool(options.workers)
        with closing(workers):
            yield workers


@contextmanager
def explaining_failures(target: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        cause = f"the disk is full ({error.strerror})" if is_full else error.strerror or error
        where = f", at {error.filename}" if error.filename else ""
        advice = "Free some space, then run" if is_full else "Run"
        raise WriteError(
            f"writing {target} failed: {cause}{where}\n{advice} the same command to go on."
        ) from None


def merge(
    workspace: Workspace,
    deliveries: Sequence[Delivery],
    workers: Workers,
    options: RunOptions,
    progress: Progress,
) -> int:
    """Writes those that are not there yet. Returns the bytes that this run wrote."""
    due = [delivery for delivery in deliveries if not delivery.is_there(options.checksum)]
    if not options.overwrite:
        for delivery in due:
            delivery.refuse_other()
    written = _Merge(workspace, due, options).run(workers, progress) if due else 0
    workspace.is_resumable = False
    return written


class _Merge:
    def __init__(self, workspace: Workspace, due: Sequence[Delivery], options: RunOptions) -> None:
        self.workspace, self.due, self.options = workspace, due, options
        identity = [__version__, options.checksum, *((d.path.name, d.digest) for d in due)]
        key = hashlib.blake2b(repr(identity).encode(), digest_size=8).hexdigest()
        # A worker that outlives its run can only write under its own plan's key.
        self.staged = workspace.folder / key
        self.journal_path = self.staged.with_suffix(".journal")
        self.files = [file for delivery in due for file in delivery.files]
        self.paths = [str(d.root(self.staged) / file.path) for d in due for file in d.files]
        self.fingerprints = due[0].fingerprints

    def run(self, workers: Workers, progress: Progress) -> int:
        workspace = self.workspace
        workspace.check_rename()
        sizes = {path: size for path, (size, _) in self.fingerprints.items()}
        workers.check(sizes, str(workspace.folder))
        journal = self._resume() if self._is_staged() else self._begin()
        tasks = journal.unwritten(plan_tasks(self.files))
        left = sum(task.size for task in tasks)
        try:
            self._write(tasks, journal, workers, progress, left)
        finally:
            progress.ended()
            workspace.is_resumable = bool(journal.crcs) and not changed(self.fingerprints)
            # Whatever else went wrong, a changed source is the cause to tell.
            refuse_changes(self.fingerprints)
        self._commit(journal)
        return left

    def _is_staged(self) -> bool:
        """Whether an earlier run of this same plan has made every file."""
        return all(
            os.path.isfile(path) and os.path.getsize(path) == file.size
            for path, file in zip(self.paths, self.files)
        )

    def _resume(self) -> Journal:
        self.workspace.clear(keep=[self.staged, self.journal_path])
        return Journal(self.journal_path)

    def _begin(self) -> Journal:
        self.workspace.is_resumable = False
        self.workspace.clear()
        needed, free = sum(file.size for file in self.files), free_bytes(self.workspace.folder)
        if needed > free:
            raise WriteError(
                f"the disk is too full for {self.workspace.target}: "
                f"it needs {human_bytes(needed)}, and {human_bytes(free)} is free"
            )
        for path, file in zip(self.paths, self.files):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(path, "wb") as made, naming(path):
                os.ftruncate(made.fileno(), file.size)
        return Journal(self.journal_path)

    def _write(
        self, tasks: list[Task], journal: Journal, workers: Workers, progress: Progress, left: int
    ) -> None:
        total = sum(file.size for file in self.files)
        done = total - left

        def advance(count: int) -> None:
            nonlocal done
            done += count
            progress.advanced(done, total)

        def encode(task: Task) -> bytes:
            files = {file: (self.paths[file], self.files[file].size) for file in task.files}
            order = Order(task, files, self.options.checksum, workers.are_remote)
            return msgspec.msgpack.encode(order)

        advance(0)
        flusher = Flusher(journal, None if workers.are_remote else self.paths, advance)
        with flusher, closing(workers.run(tasks, encode)) as receipts:
            for receipt in receipts:
                receipt.raise_failure()
                flusher.add(receipt)

    def _write_manifests(self, journal: Journal) -> None:
        crcs = [0] * len(self.files)
        for (_, file), share in journal.crcs.items():
            crcs[file] ^= share
        in_order = iter(f"{crc:08x}" if self.options.checksum else None for crc in crcs)
        for delivery in self.due:
            records = {file.path: FileRecord(file.size, next(in_order)) for file in delivery.files}
            manifest = replace(delivery.manifest, conversion=delivery.digest, files=records)
            write_durably(delivery.manifest_path(self.staged), manifest.encoded())

    def _commit(self, journal: Journal) -> None:
        self._write_manifests(journal)
        for folder, _, _ in os.walk(self.staged):
            sync(folder)
        for delivery in self.due:
            if not self.options.overwrite:
                delivery.refuse_other()
            self.workspace.commit(self.staged, delivery.names)
