"""Merge workers on a Dask cluster that shares the file system. Only orders and receipts travel."""

from __future__ import annotations

import os
import time
from collections import Counter, defaultdict, deque
from collections.abc import Generator, Iterable, Sequence
from contextlib import suppress
from typing import Any

import msgspec

from ..errors import InputError, Problems, WriteError, some
from ..version import __version__
from .copying import Receipt, carry_out
from .tasks import Task, first_read
from .workers import Encode

CONNECT_SECONDS = 10
POLL_SECONDS = 0.5


def survey(sources: dict[str, int], folder: str) -> list[str]:
    """Runs on a worker, and says what it cannot reach."""
    unseen = [
        path
        for path, size in sources.items()
        if not os.access(path, os.R_OK) or os.path.getsize(path) != size
    ]
    faults = [f"cannot see the source: {some(unseen, 2)}"] if unseen else []
    return faults if os.access(folder, os.W_OK) else [*faults, f"cannot write in {folder}"]


def assign_files(tasks: Iterable[Task], count: int) -> list[set[int]]:
    """Whole files for each of `count` writers: about equal bytes, and like sources together."""
    sizes: Counter[int] = Counter()
    sources: dict[int, Counter[str]] = defaultdict(Counter)
    for chunk in (chunk for task in tasks for chunk in task.chunks):
        sizes[chunk.file] += chunk.size
        sources[chunk.file][first_read(chunk)[0][0]] += chunk.size
    groups: list[set[int]] = [set() for _ in range(count)]
    total, before = sizes.total(), 0
    for file in sorted(sizes, key=lambda file: (sources[file].most_common(1)[0][0], file)):
        groups[(before + sizes[file] // 2) * count // (total + 1)].add(file)
        before += sizes[file]
    return groups


class Cluster:
    are_remote = True

    def __init__(self, address: str) -> None:
        try:
            import distributed
        except ImportError:
            raise InputError("--scheduler needs Dask\nInstall pp-adapt[cluster].") from None
        self.address, self._dask = address, distributed
        try:
            self._client = distributed.Client(
                address, timeout=CONNECT_SECONDS, set_as_default=False
            )
        except (OSError, ValueError) as error:
            raise InputError(f"no Dask scheduler answers at {address}: {error}") from None
        self._checked: list[str] = []

    def close(self) -> None:
        self._client.close()

    def _threads(self) -> dict[str, int]:
        threads: dict[str, int] = self._client.nthreads()
        return threads

    def check(self, sources: dict[str, int], folder: str) -> None:
        def version() -> str:
            # Nested, so that it travels as code: the worker may not have this package at all.
            try:
                from pp_adaptor.version import __version__ as theirs
            except ImportError:
                return "no pp-adapt"
            return f"pp-adapt {theirs}"

        self._checked = sorted(self._threads())
        if not self._checked:
            raise InputError(f"the Dask scheduler at {self.address} has no workers")
        problems = Problems()
        for worker, found in self._client.run(version, workers=self._checked).items():
            if found != f"pp-adapt {__version__}":
                problems.add(
                    f"worker {worker} has {found}, and this is {__version__}\nInstall the same on each."
                )
        problems.raise_any()
        for worker, faults in self._client.run(
            survey, sources, folder, workers=self._checked
        ).items():
            for fault in faults:
                problems.add(f"worker {worker} {fault}\nEach needs the same paths as this machine.")
        problems.raise_any()

    def run(self, tasks: Sequence[Task], encode: Encode) -> Generator[Receipt, None, None]:
        waiting = {
            worker: deque(part for task in tasks if (part := task.only(files)).chunks)
            for worker, files in zip(self._checked, assign_files(tasks, len(self._checked)))
        }
        running: dict[Any, tuple[str, Task]] = {}
        threads, polled = self._threads(), time.monotonic()
        try:
            while running or any(waiting.values()):
                if time.monotonic() - polled > POLL_SECONDS:
                    threads, polled = self._threads(), time.monotonic()
                for lost in waiting.keys() - threads.keys():
                    self._hand_over(lost, waiting, running)
                self._submit(waiting, running, threads, encode)
                with suppress(TimeoutError, self._dask.TimeoutError):
                    self._dask.wait(list(running), POLL_SECONDS, "FIRST_COMPLETED")
                yield from self._receipts(waiting, running)
        except OSError as error:
            raise WriteError(f"lost the Dask scheduler at {self.address}: {error}") from None
        finally:
            with suppress(Exception):
                self._client.cancel(list(running))

    def _submit(
        self,
        waiting: dict[str, deque[Task]],
        running: dict[Any, tuple[str, Task]],
        threads: dict[str, int],
        encode: Encode,
    ) -> None:
        loads = Counter(worker for worker, _ in running.values())
        for worker, queue in waiting.items():
            for _ in range(min(len(queue), threads.get(worker, 0) + 1 - loads[worker])):
                task = queue.popleft()
                future = self._client.submit(carry_out, encode(task), workers=[worker], pure=False)
                running[future] = worker, task

    def _receipts(
        self, waiting: dict[str, deque[Task]], running: dict[Any, tuple[str, Task]]
    ) -> Generator[Receipt, None, None]:
        for future in [future for future in running if future.done()]:
            worker, task = running.pop(future)
            try:
                encoded = future.result(CONNECT_SECONDS)
            except Exception as error:
                if worker in self._threads():
                    raise WriteError(f"worker {worker} failed: {error!r}") from None
                waiting[worker].append(task)
            else:
                yield msgspec.msgpack.decode(encoded, type=Receipt)

    def _hand_over(
        self, lost: str, waiting: dict[str, deque[Task]], running: dict[Any, tuple[str, Task]]
    ) -> None:
        """One worker takes all that a lost one had left, so each file still has one writer."""
        left = waiting.pop(lost)
        for future in [future for future, (worker, _) in running.items() if worker == lost]:
            left.append(running.pop(future)[1])
            future.cancel()
        if not waiting:
            raise WriteError(f"every worker of the Dask cluster at {self.address} is gone")
        min(waiting.values(), key=len).extend(left)
