"""Lets verify compare several tensors at once. NumPy and the reads release the GIL."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import ExitStack
from typing import TypeVar

from ..model.panels import MOST_LOCAL_PANEL_BYTES
from ..model.resources import cap_by_file_limit, count_usable_cpus
from ..model.tensor import Tensor
from ..model.values import Reader, Values

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")

MOST_THREADS = 4
_FILES_PER_THREAD = 64
"""Each thread is budgeted this many file descriptors, out of the process's limit."""
_BATCH_SIZE = 256
"""At most this many items wait for a thread at one time."""


class Threads:
    """Runs a few threads, and gives each its own open files."""

    def __init__(self) -> None:
        useful_count = min(count_usable_cpus(), MOST_THREADS)
        self._pool = ThreadPoolExecutor(cap_by_file_limit(useful_count, _FILES_PER_THREAD))
        self._per_thread = threading.local()
        self._readers = ExitStack()
        self._has_ended = False

    def __enter__(self) -> Threads:
        return self

    def __exit__(self, *_: object) -> None:
        self._has_ended = True
        self._pool.shutdown(cancel_futures=True)
        self._readers.close()

    def read_values(self, tensor: Tensor) -> Values:
        """Reads a tensor with the calling thread's own file handles."""
        if self._has_ended:  # Ctrl-C must not wait for the rest of a large tensor.
            raise CancelledError
        if not hasattr(self._per_thread, "reader"):
            self._per_thread.reader = self._readers.enter_context(Reader(MOST_LOCAL_PANEL_BYTES))
        reader: Reader = self._per_thread.reader
        return reader.read_values(tensor)

    def map(self, function: Callable[[Item], Outcome], items: Sequence[Item]) -> Iterator[Outcome]:
        """Calls the function on the threads, and yields its results in the items' order."""
        for start in range(0, len(items), _BATCH_SIZE):
            yield from self._pool.map(function, items[start : start + _BATCH_SIZE])
