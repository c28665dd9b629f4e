"""Lets verify compare several tensors at once. NumPy and the reads release Python's lock."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import ExitStack
from typing import TypeVar

from ..model.resources import share_of_limit, usable_cpus
from ..model.tensor import Tensor
from ..model.values import Reader, Values

T = TypeVar("T")
R = TypeVar("R")
MOST_THREADS = 4
_AHEAD = 256
"""How many items may wait for a thread."""


class Threads:
    """A few threads, each with its own open files."""

    def __init__(self) -> None:
        count = share_of_limit(min(usable_cpus(), MOST_THREADS), 64)
        self._pool, self._own = ThreadPoolExecutor(count), threading.local()
        self._readers, self._has_ended = ExitStack(), False

    def __enter__(self) -> Threads:
        return self

    def __exit__(self, *_: object) -> None:
        self._has_ended = True
        self._pool.shutdown(cancel_futures=True)
        self._readers.close()

    def values(self, tensor: Tensor) -> Values:
        if self._has_ended:  # Ctrl-C must not wait for the rest of a large tensor.
            raise CancelledError
        if not hasattr(self._own, "reader"):
            self._own.reader = self._readers.enter_context(Reader())
        reader: Reader = self._own.reader
        return reader.values(tensor)

    def map(self, work: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
        """In the items' order."""
        for start in range(0, len(items), _AHEAD):
            yield from self._pool.map(work, items[start : start + _AHEAD])
