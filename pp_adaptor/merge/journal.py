"""Remembers which tasks are safely on the disk, so that a second run need not repeat them.

A task writes some *chunks*, which are ranges of the target's files, and its worker answers with a
receipt. The task's files are flushed first, and only then is its receipt added to the journal. So
even after a power cut, the journal lists nothing that the files lack.
"""

from __future__ import annotations

import queue
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path

import msgspec

from .durable import flush_to_disk, write_durably
from .orders import Receipt
from .tasks import Task

# Each flush stalls the disk, so the pauses between flushes grow as the run goes on.
FIRST_PAUSE_SECONDS = 0.05
LONGEST_PAUSE_SECONDS = 10.0
PAUSE_GROWTH = 4


class Journal:
    """The journal is a file with one receipt on each line, as JSON. It may be an earlier run's."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.partial_crcs: dict[tuple[int, int], int] = {}
        """This has a key (task number, file number) for each file that a finished task wrote to.

        The value is the task's partial CRC-32 of that file, or 0 if no checksums are wanted. The
        XOR of all of a file's partial CRCs is its CRC-32.
        """
        self.shared_bytes = 0
        """`shared_bytes` counts the bytes that were reflinked from the source, and not copied."""
        self.overflow_count = 0
        """`overflow_count` is the number of finite values that a cast has made infinite."""
        if path.exists():
            self._read_receipts()

    def _read_receipts(self) -> None:
        for line in self.path.read_bytes().splitlines():
            try:
                receipt = msgspec.json.decode(line, type=Receipt)
            except msgspec.DecodeError:  # The line is empty, or a crash has cut it short.
                continue
            self._add_to_totals(receipt)

    def _add_to_totals(self, receipt: Receipt) -> None:
        for file_number, partial_crc in receipt.crcs.items():
            self.partial_crcs[receipt.task, file_number] = partial_crc
        self.shared_bytes += receipt.shared
        self.overflow_count += receipt.overflowed

    def drop_written_chunks(self, tasks: Iterable[Task]) -> list[Task]:
        """Returns what is left to do of the tasks.

        A task can be done in part, because on a Dask cluster it is divided among workers by file.
        """
        remaining_tasks = []
        for task in tasks:
            unwritten_chunks = []
            for chunk in task.chunks:
                if (task.number, chunk.file_number) not in self.partial_crcs:
                    unwritten_chunks.append(chunk)
            if unwritten_chunks:
                remaining_tasks.append(Task(task.number, unwritten_chunks))
        return remaining_tasks

    def record_receipts(self, receipts: Sequence[Receipt]) -> None:
        """Adds receipts to the file. Their tasks' writes must have been flushed already."""
        # The newline comes first, so that a line that was cut short cannot spoil the next.
        lines = b"".join(b"\n" + msgspec.json.encode(receipt) for receipt in receipts)
        write_durably(self.path, lines, append=True)
        for receipt in receipts:
            self._add_to_totals(receipt)


class Flusher:
    """A flusher is a thread that flushes finished tasks and journals them, so no worker waits.

    It runs for the length of a `with` block. At the end it deals with the last receipts even after
    an error, so that the next run can go on from them.
    """

    def __init__(self, journal: Journal, paths: Sequence[str] | None) -> None:
        """`paths` lists the files by number. It is None if the workers flush their own writes."""
        self._journal = journal
        self._paths = paths
        self._receipts: queue.SimpleQueue[Receipt] = queue.SimpleQueue()
        self._stop_request = threading.Event()
        self._failure: BaseException | None = None
        self._thread = threading.Thread(target=self._flush_until_stopped, daemon=True)

    def __enter__(self) -> Flusher:
        self._thread.start()
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self._stop_request.set()
        self._thread.join()
        if self._failure and error_type is None:  # An error in the `with` body takes precedence.
            raise self._failure

    def add_receipt(self, receipt: Receipt) -> None:
        """Queues a finished task for the next flush, or raises the error of an earlier flush."""
        if self._failure:
            raise self._failure
        self._receipts.put(receipt)

    def _flush_until_stopped(self) -> None:
        try:
            pause = FIRST_PAUSE_SECONDS
            while not self._stop_request.wait(pause):
                if not self._receipts.empty():
                    self._flush_queued_tasks()
                    pause = min(PAUSE_GROWTH * pause, LONGEST_PAUSE_SECONDS)
            if not self._receipts.empty():
                self._flush_queued_tasks()
        except BaseException as failure:
            self._failure = failure

    def _flush_queued_tasks(self) -> None:
        # Only receipts that are queued before the flush are journalled, since the flush might miss
        # the writes of a task that ends while it runs.
        receipts = [self._receipts.get() for _ in range(self._receipts.qsize())]
        if self._paths is not None:
            file_numbers: set[int] = set()
            for receipt in receipts:
                file_numbers.update(receipt.crcs.keys())  # These are the files that it wrote in.
            for file_number in file_numbers:
                flush_to_disk(self._paths[file_number])
        self._journal.record_receipts(receipts)
