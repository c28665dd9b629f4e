"""Merge workers on a Dask cluster that shares the file system. Only orders and receipts travel."""

from __future__ import annotations

import logging
import os
import time
import traceback
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue
from typing import Any

import msgspec

from ..errors import AdaptError, InputError, Problems, WriteError, some
from ..version import __version__
from .chunks import Chunk, first_read
from .orders import Receipt
from .tasks import Task
from .workers import Encode

CONNECT_SECONDS = 10
POLL_SECONDS = 0.5
REPLACEMENT_SECONDS = 30
"""How long to wait for a new worker when all are gone. A nanny starts one in a few seconds."""


def survey(sources: dict[str, int], folder: str) -> list[str]:
    """Runs on a worker, and says what it cannot reach."""
    unseen = [
        path
        for path, size in sources.items()
        if not os.access(path, os.R_OK) or os.path.getsize(path) != size
    ]
    faults = [f"cannot see the source: {some(unseen, 2)}"] if unseen else []
    if not os.access(folder, os.W_OK):
        faults.append(f"cannot write in {folder}")
    return faults


def _portable() -> tuple[Callable[[], str], Callable[[bytes], bytes | str]]:
    """Nested functions travel as code, so the scheduler need not have this package."""

    def installed() -> str:
        try:
            from ..version import __version__ as version
        except ImportError:
            return "no pp-adapt"
        return f"pp-adapt {version}"

    def merge_task(order: bytes) -> bytes | str:
        import traceback

        try:
            from .copying import carry_out

            return carry_out(order)
        except Exception:  # As text: Dask can lose an error that it fails to pickle.
            return traceback.format_exc()

    return installed, merge_task


_installed, _merge_task = _portable()


def assign_files(tasks: Iterable[Task], count: int) -> dict[int, int]:
    """Gives each file one of `count` writers: about equal bytes, and like sources together."""
    sources: dict[int, Counter[str]] = defaultdict(Counter)
    for task in tasks:
        for chunk in task.chunks:
            path, _ = first_read(chunk).store
            sources[chunk.file][path] += chunk.size
    main_source = {file: read.most_common(1)[0][0] for file, read in sources.items()}
    total = sum(read.total() for read in sources.values())
    writers, before = {}, 0
    for file in sorted(sources, key=lambda file: (main_source[file], file)):
        size = sources[file].total()
        writers[file] = (before + size // 2) * count // (total + 1)
        before += size
    return writers


def deal(tasks: Sequence[Task], workers: Sequence[str]) -> dict[str, deque[Task]]:
    """Each worker's share of each task: the chunks of the files that it writes."""
    writers = assign_files(tasks, len(workers))
    queues: dict[str, deque[Task]] = {worker: deque() for worker in workers}
    for task in tasks:
        shares: dict[str, list[Chunk]] = defaultdict(list)
        for chunk in task.chunks:
            shares[workers[writers[chunk.file]]].append(chunk)
        for worker, chunks in shares.items():
            queues[worker].append(Task(task.number, chunks))
    return queues


def _quieten_dask() -> None:
    """It logs a traceback for each lost connection or result, and we tell the cause ourselves."""
    logging.getLogger("distributed.client").setLevel(logging.CRITICAL)
    logging.getLogger("asyncio").addFilter(_is_not_a_lost_result)


def _is_not_a_lost_result(record: logging.LogRecord) -> bool:
    return "exception=AllExit()" not in record.getMessage()


def _comes_from_dask(error: Exception) -> bool:
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_globals["__name__"].startswith("distributed") for frame, _ in frames)


class Cluster:
    are_remote = True

    def __init__(self, address: str) -> None:
        try:
            from distributed import Client
            from distributed.comm import normalize_address, resolve_address
        except ImportError:
            raise InputError("--scheduler needs Dask\nInstall pp-adapt[cluster].") from None
        _quieten_dask()
        try:
            resolve_address(normalize_address(address))  # A half-made Client is noisy as it goes.
            self.client = Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise InputError(f"no Dask scheduler answers at {address}: {error}") from None
        self.address = address
        self._needs: tuple[dict[str, int], str] = {}, ""
        self._checked: list[str] = []

    def close(self) -> None:
        with suppress(Exception):  # The scheduler may be gone.
            self.client.close()

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        """Dask raises errors of many kinds when a connection is lost."""
        try:
            yield
        except AdaptError:
            raise
        except Exception as error:
            if not _comes_from_dask(error):
                raise
            raise WriteError(
                f"lost the Dask cluster at {self.address}: {error}\nRun the same command to go on."
            ) from None

    def threads(self) -> dict[str, int]:
        """For each worker that is there now."""
        return dict(self.client.nthreads())

    def check(self, sources: dict[str, int], folder: str) -> None:
        self._needs = sources, folder
        with self._explaining():
            self._checked = sorted(self.threads())
            if not self._checked:
                raise InputError(f"the Dask scheduler at {self.address} has no workers")
            self._vet(self._checked)

    def _vet(self, workers: list[str]) -> None:
        problems = Problems()
        for worker, found in self.client.run(_installed, workers=workers).items():
            if found != f"pp-adapt {__version__}":
                advice = "Install the same version on every machine."
                problems.add(f"worker {worker} has {found}, and this is {__version__}\n{advice}")
        problems.raise_any()
        for worker, faults in self.client.run(survey, *self._needs, workers=workers).items():
            for fault in faults:
                problems.add(f"worker {worker} {fault}\nEach needs the same paths as this machine.")
        problems.raise_any()

    def replacements(self) -> list[str]:
        """Waits for new workers, and checks them as the first ones were."""
        deadline = time.monotonic() + REPLACEMENT_SECONDS
        while not (workers := sorted(self.threads())):
            if time.monotonic() > deadline:
                raise WriteError(
                    f"every worker of the Dask cluster at {self.address} is gone\n"
                    "Start some, then run the same command to go on."
                )
            time.sleep(POLL_SECONDS)
        self._vet(workers)
        return workers

    def run(self, tasks: Sequence[Task], encode: Encode) -> Generator[Receipt, None, None]:
        dispatch = _Dispatch(self, deal(tasks, self._checked), encode)
        try:
            with self._explaining():
                yield from dispatch.receipts()
        finally:
            dispatch.cancel()


class _Dispatch:
    """Pins each task to the writer of its files, and keeps each writer's threads busy."""

    def __init__(self, cluster: Cluster, waiting: dict[str, deque[Task]], encode: Encode) -> None:
        self.cluster, self.waiting, self.encode = cluster, waiting, encode
        self.running: dict[Any, tuple[str, Task]] = {}
        self.ended: SimpleQueue[Any] = SimpleQueue()
        self.threads: dict[str, int] = {}

    def receipts(self) -> Iterator[Receipt]:
        next_poll = 0.0
        while self.running or any(self.waiting.values()):
            if time.monotonic() >= next_poll:
                self._poll()
                next_poll = time.monotonic() + POLL_SECONDS
            try:
                future = self.ended.get(timeout=POLL_SECONDS)
            except Empty:
                continue
            if future in self.running and (receipt := self._collect(future)):
                yield receipt

    def cancel(self) -> None:
        if self.running:
            with suppress(Exception):  # The scheduler may be gone.
                self.cluster.client.cancel(list(self.running))

    def _poll(self) -> None:
        self.threads = self.cluster.threads()
        for lost in sorted(self.waiting.keys() - self.threads.keys()):
            self._hand_over(lost)
        loads = Counter(worker for worker, _ in self.running.values())
        for worker in self.waiting.keys() & self.threads.keys():
            # One more than it has threads, so that it never waits for us.
            for _ in range(self.threads[worker] + 1 - loads[worker]):
                self._submit_next(worker)

    def _submit_next(self, worker: str) -> None:
        if self.waiting[worker]:
            task = self.waiting[worker].popleft()
            future = self.cluster.client.submit(
                _merge_task, self.encode(task), workers=[worker], pure=False
            )
            self.running[future] = worker, task
            future.add_done_callback(self.ended.put)

    def _collect(self, future: Any) -> Receipt | None:
        worker, task = self.running.pop(future)
        try:
            answer = future.result(CONNECT_SECONDS)
        except Exception as error:
            if worker not in self.cluster.threads():
                self.waiting[worker].append(task)
                return None
            raise WriteError(
                f"worker {worker} failed: {error!r}\nRun the same command to go on."
            ) from None
        if isinstance(answer, str):
            return Receipt(task.number, traceback=answer)
        self._submit_next(worker)
        return msgspec.msgpack.decode(answer, type=Receipt)

    def _hand_over(self, lost: str) -> None:
        """One worker takes all that a lost one had left, so each file still has one writer."""
        left = self.waiting.pop(lost)
        for future, (worker, task) in list(self.running.items()):
            if worker == lost:
                del self.running[future]
                future.cancel()
                left.append(task)
        if not self.waiting:
            self.waiting = {worker: deque() for worker in self.cluster.replacements()}
        min(self.waiting.values(), key=len).extend(left)
