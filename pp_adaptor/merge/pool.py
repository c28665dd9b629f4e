"""Merge workers on this machine.

multiprocess.Pool waits for ever on a worker that was killed, so each worker has its own pipe.
"""

from __future__ import annotations

import os
import signal
from collections import defaultdict, deque
from collections.abc import Generator, Sequence
from contextlib import suppress
from typing import Any

import msgspec
import multiprocess
from multiprocess.connection import wait

from ..errors import WriteError
from .copying import Receipt, carry_out
from .tasks import Task
from .workers import Encode

MOST_BY_DEFAULT = 16


def default_count() -> int:
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(usable or 1, MOST_BY_DEFAULT)


def _serve(pipe: Any, parents_ends: list[Any]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    for end in parents_ends:  # Or this worker would never see its parent die.
        end.close()
    with suppress(EOFError, ConnectionError):
        while True:
            pipe.send_bytes(carry_out(pipe.recv_bytes()))


class LocalPool:
    """Starts at once, while the parent is small and holds no lock for a worker to inherit."""

    are_remote = False

    def __init__(self, count: int | None) -> None:
        self.count = count or default_count()
        self._workers: dict[Any, Any] = {}
        self._start()

    def _start(self) -> None:
        context = multiprocess.get_context("fork")
        for _ in range(self.count):
            ours, theirs = context.Pipe()
            process = context.Process(
                target=_serve, args=(theirs, [*self._workers, ours]), daemon=True
            )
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
        waiting: dict[int, deque[Task]] = defaultdict(deque)
        for task in tasks:
            waiting[task.chunks[-1].file].append(task)
        busy: dict[Any, int] = {}
        pipe = None
        try:
            while waiting or busy:
                for pipe in self._workers:
                    if waiting and pipe not in busy:
                        # Writes to one file queue on its lock, so prefer a file that is free.
                        file = next(
                            (f for f in waiting if f not in busy.values()), next(iter(waiting))
                        )
                        busy[pipe] = file
                        pipe.send_bytes(encode(waiting[file].popleft()))
                        if not waiting[file]:
                            del waiting[file]
                for pipe in wait(list(self._workers)):
                    receipt = msgspec.msgpack.decode(pipe.recv_bytes(), type=Receipt)
                    del busy[pipe]
                    yield receipt
        except (EOFError, ConnectionError):
            raise WriteError(self._death(pipe)) from None
        finally:
            if busy:
                self.close()

    def _death(self, pipe: Any) -> str:
        process = self._workers[pipe]
        process.join(5)
        code = process.exitcode or 0
        how = (
            f"was killed by {signal.Signals(-code).name}"
            if code < 0
            else f"ended with status {code}"
        )
        return f"merge worker {process.pid} {how}\nIf memory ran out, pass fewer --workers."
