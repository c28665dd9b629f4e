"""Indexes the files of a remote checkpoint ahead of time, in parallel.

Indexing a pickle takes a round trip for each large tensor, and a layout reads its files one after
another. So when the layout reads one rank's file, threads start on the next ranks' files, which are
those whose names differ only in their numbers.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from ...storage.locations import REQUESTS_SIDE_BY_SIDE, Location

T = TypeVar("T")

_Reading = tuple[str, Callable[[Location], Any]]
"""A reading is a file's name, and the function that reads it."""


class ReadAhead:
    """This reads files ahead. A `reader` must have no side effects, since it may run in vain."""

    def __init__(self, files: Mapping[str, Location]) -> None:
        self._files = files
        self._names_by_pattern: dict[str, list[str]] = defaultdict(list)
        for name in files:
            self._names_by_pattern[_mask_numbers(name)].append(name)
        self._threads = ThreadPoolExecutor(REQUESTS_SIDE_BY_SIDE)
        self._started_readings: set[_Reading] = set()
        self._futures: dict[_Reading, Future[Any]] = {}

    def read_file(self, name: str, reader: Callable[[Location], T]) -> T:
        self._started_readings.add((name, reader))
        similar_names = self._names_by_pattern[_mask_numbers(name)]
        later_names = similar_names[similar_names.index(name) + 1 :]
        for later_name in later_names[:REQUESTS_SIDE_BY_SIDE]:
            reading = (later_name, reader)
            if reading not in self._started_readings:
                self._started_readings.add(reading)
                self._futures[reading] = self._threads.submit(reader, self._files[later_name])

        future: Future[T] | None = self._futures.pop((name, reader), None)
        if future is None:
            return reader(self._files[name])
        return future.result()


def _mask_numbers(name: str) -> str:
    return re.sub(r"\d+", "#", name)
