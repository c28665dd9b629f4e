"""Writes the target: tasks for the workers, a journal of what is on disk, and a rename."""

from __future__ import annotations

from contextlib import closing
from typing import NamedTuple, Protocol

import msgspec

from ..model.fingerprints import changed, refuse_changes
from .cluster import Cluster
from .handover import Handover, Removal
from .journal import Flusher, Journal
from .orders import Order
from .pool import LocalPool
from .staging import Staging
from .tasks import Task, plan_tasks
from .workers import Workers
from .workspace import Workspace


class Progress(Protocol):
    def advanced(self, done: int, total: int) -> None: ...

    def ended(self) -> None: ...


class Written(NamedTuple):
    bytes: int
    """By this run."""
    shared: int
    """By any run: the bytes of the target that lie in the source's own blocks."""
    overflowed: int
    """How many finite values a cast has made infinite."""


def open_workers(count: int | None, scheduler: str | None) -> Workers:
    return Cluster(scheduler) if scheduler else LocalPool(count)


def merge(
    workspace: Workspace, handover: Handover, workers: Workers, progress: Progress, may_share: bool
) -> Written:
    written = Written(0, 0, 0)
    if handover.due:
        staging = Staging(workspace, handover.due, handover.checksum, may_share)
        written = _stage(staging, workspace, workers, progress)
        _hand_over(staging, workspace, handover)
    workspace.is_resumable = False
    return written


def _stage(staging: Staging, workspace: Workspace, workers: Workers, progress: Progress) -> Written:
    fingerprints = staging.origin.fixed
    workspace.check_rename()
    workers.check({path: size for path, (size, _) in fingerprints.items()}, str(workspace.folder))
    journal = staging.open()
    tasks = journal.unwritten(plan_tasks(staging.files))
    try:
        _write(staging, tasks, journal, workers, progress)
    finally:
        progress.ended()
        workspace.is_resumable = bool(journal.crcs) and not changed(fingerprints)
        # Whatever else went wrong, a changed source is the cause to tell.
        refuse_changes(fingerprints)
    size = sum(task.size for task in tasks) + staging.finish(journal)
    return Written(size, journal.shared_bytes, journal.overflowed)


def _write(
    staging: Staging, tasks: list[Task], journal: Journal, workers: Workers, progress: Progress
) -> None:
    total = sum(file.size for file in staging.files)
    done = total - sum(task.size for task in tasks)

    def encode(task: Task) -> bytes:
        files = {file: (staging.paths[file], staging.files[file].size) for file in task.files}
        order = Order(task, files, staging.checksum, workers.are_remote, staging.may_share)
        return msgspec.msgpack.encode(order)

    progress.advanced(done, total)
    flusher = Flusher(journal, None if workers.are_remote else staging.paths)
    with flusher, closing(workers.run(tasks, encode)) as receipts:
        for receipt in receipts:
            receipt.raise_failure()
            flusher.add(receipt)
            done += receipt.size
            progress.advanced(done, total)


def _hand_over(staging: Staging, workspace: Workspace, handover: Handover) -> None:
    def set_aside_if_kept(removal: Removal | None) -> None:
        if removal and removal.why_kept:
            if (notice := str(removal)) not in handover.notices:
                workspace.notices.append(notice)
            removal.set_aside()

    for delivery in handover.due:
        set_aside_if_kept(handover.making_way_for(delivery))
        workspace.commit(staging.folder, delivery.names)
    for folder in handover.surplus:
        set_aside_if_kept(handover.removal_of(folder))
        workspace.discard(folder)
