"""Remembers which tasks are safely on disk, so that a second run need not repeat them."""

from __future__ import annotations

import os
import queue
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path

import msgspec

from .durable import sync, write_durably
from .orders import Receipt
from .tasks import Task

FIRST_WAIT, LONGEST_WAIT = 0.05, 10.0
"""Seconds between flushes. Each stalls the disk, so they get rarer as the run goes on."""


class Journal:
    """One line a receipt. A line is written only after its files have been flushed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.crcs: dict[tuple[int, int], int] = {}
        """By task and file."""
        self.shared_bytes = self.overflowed = 0
        lines = path.read_bytes().splitlines() if path.exists() else []
        for line in lines:
            try:
                self._note(msgspec.json.decode(line, type=Receipt))
            except msgspec.DecodeError:  # a line that a crash cut short
                continue

    def _note(self, receipt: Receipt) -> None:
        self.crcs |= {(receipt.task, file): crc for file, crc in receipt.crcs.items()}
        self.shared_bytes += receipt.shared
        self.overflowed += receipt.overflowed

    def unwritten(self, tasks: Iterable[Task]) -> list[Task]:
        """What is left of the tasks. A cluster's workers each do a task's share of some files."""
        left = (
            Task(task.number, [c for c in task.chunks if (task.number, c.file) not in self.crcs])
            for task in tasks
        )
        return [task for task in left if task.chunks]

    def record(self, receipts: Sequence[Receipt]) -> None:
        lines = b"".join(b"\n" + msgspec.json.encode(receipt) for receipt in receipts)
        write_durably(self.path, lines, os.O_APPEND)
        for receipt in receipts:
            self._note(receipt)


class Flusher:
    """Flushes and journals beside the workers, so that they never wait for the disk."""

    def __init__(self, journal: Journal, paths: Sequence[str] | None) -> None:
        """`paths` is None where the workers have flushed their own writes."""
        self._journal, self._paths = journal, paths
        self._receipts: queue.SimpleQueue[Receipt] = queue.SimpleQueue()
        self._ending = threading.Event()
        self._failure: BaseException | None = None
        self._thread = threading.Thread(target=self._run, daemon=True)

    def __enter__(self) -> Flusher:
        self._thread.start()
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self._ending.set()
        self._thread.join()
        if self._failure and failure is None:
            raise self._failure

    def add(self, receipt: Receipt) -> None:
        if self._failure:
            raise self._failure
        self._receipts.put(receipt)

    def _run(self) -> None:
        try:
            wait = FIRST_WAIT
            while not self._ending.wait(wait):
                if self._flush():
                    wait = min(4 * wait, LONGEST_WAIT)
            self._flush()
        except BaseException as failure:
            self._failure = failure

    def _flush(self) -> bool:
        """Returns whether there was anything to flush."""
        receipts = [self._receipts.get() for _ in range(self._receipts.qsize())]
        if not receipts:
            return False
        if self._paths is not None:
            for file in {file for receipt in receipts for file in receipt.crcs}:
                sync(self._paths[file])
        self._journal.record(receipts)
        return True
