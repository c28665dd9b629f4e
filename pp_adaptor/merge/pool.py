"""Merge workers on this machine.

multiprocess.Pool waits for ever on a worker that was killed, so each worker has its own pipe.
"""

from __future__ import annotations

import errno
import importlib
import os
import signal
import tempfile
from collections import defaultdict, deque
from collections.abc import Collection, Generator, Sequence
from contextlib import suppress
from types import ModuleType
from typing import Any

import msgspec

from ..errors import WriteError
from ..model.resources import share_of_limit, usable_cpus
from .copying import carry_out
from .orders import Receipt
from .tasks import Task
from .workers import Encode

MOST_BY_DEFAULT = 16
_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM}


def _import_multiprocess() -> ModuleType:
    """As it is imported, dill asks for the temporary folder, although we never have it use one."""
    chosen_folder = tempfile.tempdir
    tempfile.tempdir = chosen_folder or os.environ.get("TMPDIR") or "/tmp"
    try:
        importlib.import_module("multiprocess.connection")
        return importlib.import_module("multiprocess")
    finally:
        tempfile.tempdir = chosen_folder


multiprocess = _import_multiprocess()


def _serve(pipe: Any, parents_ends: list[Any]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
    for end in parents_ends:  # Or this worker would never see its parent die.
        end.close()
    with suppress(EOFError, ConnectionError):
        while True:
            pipe.send_bytes(carry_out(pipe.recv_bytes()))


class LocalPool:
    """Starts at once, while the parent is small and holds no lock for a worker to inherit."""

    are_remote = False

    def __init__(self, count: int | None) -> None:
        count = count or min(usable_cpus(), MOST_BY_DEFAULT)
        self.count = share_of_limit(count, 8)  # Each takes three descriptors.
        self._workers: dict[Any, Any] = {}
        self._start()

    def _start(self) -> None:
        # Held back until each worker has dropped its parent's handlers.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
        try:
            for _ in range(self.count):
                self._start_one()
        except OSError as error:
            self.close()
            remedy = "Raise `ulimit -n`" if error.errno == errno.EMFILE else "Pass fewer --workers"
            raise WriteError(
                f"cannot start {self.count} merge workers: {error.strerror}\n{remedy}."
            ) from None
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _start_one(self) -> None:
        context = multiprocess.get_context("fork")
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs, [*self._workers, ours]), daemon=True)
        process.start()
        theirs.close()
        self._workers[ours] = process

    def close(self) -> None:
        for pipe, process in self._workers.items():
            process.kill()
            process.join()
            pipe.close()
        self._workers.clear()

    def check(self, sources: dict[str, int], folder: str) -> None:
        """These workers see what their parent sees."""

    def run(self, tasks: Sequence[Task], encode: Encode) -> Generator[Receipt, None, None]:
        if not self._workers or not all(process.is_alive() for process in self._workers.values()):
            self.close()
            self._start()
        backlog = _Backlog(tasks)
        busy: dict[Any, int] = {}  # the file that each worker is writing
        pipe = None
        try:
            while backlog or busy:
                for pipe in self._workers:
                    if backlog and pipe not in busy:
                        busy[pipe], task = backlog.take(busy.values())
                        pipe.send_bytes(encode(task))
                for pipe in multiprocess.connection.wait(list(self._workers)):
                    receipt = msgspec.msgpack.decode(pipe.recv_bytes(), type=Receipt)
                    del busy[pipe]
                    yield receipt
        except (EOFError, OSError):
            raise WriteError(_death_of(self._workers[pipe])) from None
        finally:
            if busy:
                self.close()


class _Backlog:
    """The tasks that no worker has had yet, by the last file that each writes."""

    def __init__(self, tasks: Sequence[Task]) -> None:
        self._queues: dict[int, deque[Task]] = defaultdict(deque)
        for task in tasks:
            self._queues[task.chunks[-1].file].append(task)

    def __bool__(self) -> bool:
        return bool(self._queues)

    def take(self, busy_files: Collection[int]) -> tuple[int, Task]:
        """Writes to one file queue on its lock, so this prefers a file that is free."""
        free_files = (file for file in self._queues if file not in busy_files)
        file = next(free_files, next(iter(self._queues)))
        task = self._queues[file].popleft()
        if not self._queues[file]:
            del self._queues[file]
        return file, task


def _death_of(process: Any) -> str:
    process.join(5)
    code = process.exitcode or 0
    names = {-number: number.name for number in signal.Signals}
    how = f"was killed by {names[code]}" if code in names else f"ended with status {code}"
    return (
        f"merge worker {process.pid} {how}\n"
        "Run the same command to go on. If memory ran out, pass fewer --workers."
    )
