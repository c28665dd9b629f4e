"""Keeps the ranks of a job in step while they resume.

A rank that raised by itself would leave the others waiting in their next collective call. So the
ranks tell each other how each part of the work has gone, and all of them go on or all of them stop.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import paddle

from ...errors import AdaptError, InputError, list_some

T = TypeVar("T")


def gather_from_ranks(value: T) -> list[T]:
    """Returns every rank's value, in the order of the ranks. Every rank must call it."""
    if paddle.distributed.get_world_size() == 1:
        return [value]
    values: list[T] = []
    paddle.distributed.all_gather_object(values, value)
    return values


@contextmanager
def failing_together() -> Iterator[None]:
    """Raises on every rank if the block has raised on any. Every rank must enter it."""
    try:
        yield
    except Exception as error:
        gather_from_ranks(_describe_error(error))
        raise
    failures = gather_from_ranks("")  # An empty text reports success.
    failed_ranks = [rank for rank, failure in enumerate(failures) if failure]
    if failed_ranks:
        first_rank = failed_ranks[0]
        raise InputError(f"rank {first_rank} cannot resume: {failures[first_rank]}")


def refuse_disagreement(own_start: str) -> None:
    """Raises on every rank unless all pass the same `own_start`, a text such as "at step 2"."""
    ranks_by_start: dict[str, list[int]] = {}
    for rank, start in enumerate(gather_from_ranks(own_start)):
        ranks_by_start.setdefault(start, []).append(rank)
    if len(ranks_by_start) == 1:
        return
    starts = [f"{start} (rank {list_some(ranks)})" for start, ranks in ranks_by_start.items()]
    raise InputError(
        f"the ranks would start differently: {'; '.join(starts)}\n"
        "Give every rank the same checkpoint, on storage that all of them can read."
    )


def _describe_error(error: Exception) -> str:
    if isinstance(error, AdaptError):
        return str(error)
    return f"{type(error).__name__}: {error}"
