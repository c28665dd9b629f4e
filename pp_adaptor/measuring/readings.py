"""Reads and measures tensors in a pool of workers.

A *reading* is some tensors of one shape that are measured side by side. A large one is cut into
*portions*, and an *order* is the portions that a worker gets at once. The cuts depend only on the
tensors, and the results are kept in order, so no figure depends on the number of workers.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Generic, TypeVar

import msgspec
import numpy as np
from msgspec import Struct

from ..errors import AdaptError, InputError, refusing_unreadable_files
from ..merge.pool import LocalPool
from ..model.tensor import Tensor
from ..model.values import Reader
from .blocks import cut_alike

_PORTION_LENGTH = 1 << 24
_BYTES_IN_FULL_ORDER = 1 << 25
_PORTIONS_IN_FULL_ORDER = 512

Result = TypeVar("Result")
OnProgress = Callable[[int, int], None]
"""Such a function receives the number of bytes read so far, and the number there are to read."""


class Reading(Struct, frozen=True, array_like=True, gc=False):
    tensors: tuple[Tensor, ...]
    is_second_moment: bool = False
    """If this is set, a negative value is a fault."""

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)


class _Portion(Struct, frozen=True, array_like=True, gc=False):
    reading_number: int
    reading: Reading


class _Reply(Struct, Generic[Result], frozen=True, array_like=True):
    results: list[tuple[int, Result]]
    """Each result comes with the number of its reading."""
    nbytes: int
    problem: str = ""


class MeasuringPool(Generic[Result]):
    """This is a pool of workers that each apply one function to the readings that they are sent.

    It forks its workers immediately, so it is best created before any checkpoint is indexed.
    """

    def __init__(
        self, measure: Callable[[Reader, Reading], Result], result_type: Any, count: int | None
    ) -> None:
        self._decoder = msgspec.msgpack.Decoder(_Reply[result_type])
        self._pool = LocalPool(count, partial(_execute_order, measure))

    def close(self) -> None:
        self._pool.close()

    def measure(self, readings: Sequence[Reading], on_progress: OnProgress) -> list[list[Result]]:
        """Returns, for each reading, the results of its portions."""
        total_bytes = sum(reading.nbytes for reading in readings)
        read_bytes = 0
        on_progress(read_bytes, total_bytes)
        results: list[list[Result]] = [[] for _ in readings]
        for message in self._pool.run_orders(_encode_orders(readings)):
            reply = self._decoder.decode(message)
            if reply.problem:
                raise InputError(reply.problem)
            for reading_number, result in reply.results:
                results[reading_number].append(result)
            read_bytes += reply.nbytes
            on_progress(read_bytes, total_bytes)
        return results


def _encode_orders(readings: Sequence[Reading]) -> Iterator[bytes]:
    portions: list[_Portion] = []
    bytes_in_order = 0
    for number, reading in enumerate(readings):
        for tensors in cut_alike(reading.tensors, _PORTION_LENGTH):
            portion = _Portion(number, Reading(tuple(tensors), reading.is_second_moment))
            portions.append(portion)
            bytes_in_order += portion.reading.nbytes
            if bytes_in_order >= _BYTES_IN_FULL_ORDER or len(portions) >= _PORTIONS_IN_FULL_ORDER:
                yield msgspec.msgpack.encode(portions)
                portions = []
                bytes_in_order = 0
    if portions:
        yield msgspec.msgpack.encode(portions)


def _execute_order(measure: Callable[[Reader, Reading], Result], order: bytes) -> bytes:
    """Runs in a worker, and returns its encoded reply."""
    portions = msgspec.msgpack.decode(order, type=list[_Portion])
    try:
        with refusing_unreadable_files(), Reader() as reader, np.errstate(all="ignore"):
            results = [(p.reading_number, measure(reader, p.reading)) for p in portions]
    except AdaptError as error:
        return msgspec.msgpack.encode(_Reply(results=[], nbytes=0, problem=str(error)))
    nbytes = sum(portion.reading.nbytes for portion in portions)
    return msgspec.msgpack.encode(_Reply(results, nbytes))
