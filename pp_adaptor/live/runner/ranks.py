"""Connects the tensor-parallel ranks, which are forked processes, to each other and to pp-adapt."""

from __future__ import annotations

import threading
from dataclasses import dataclass, field
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import TypeVar

from .channel import Channel

T = TypeVar("T")


@dataclass(eq=False)
class Rank:
    """A rank is one of the processes that each hold a part of the model."""

    number: int
    count: int
    channel: Channel
    """This is the rank's channel to pp-adapt."""
    links: list[Connection] = field(default_factory=list)
    """Rank 0 has a link to every other rank. Any other rank has just one link, to rank 0."""

    def exchange(self, value: T) -> list[T]:
        """Returns every rank's value, in the order of the ranks. Every rank must call it."""
        try:
            return self._exchange_through_first_rank(value)
        except (EOFError, ConnectionError):
            # Another rank has died. pp-adapt reports that, and ends this one.
            threading.Event().wait()
            raise

    def _exchange_through_first_rank(self, value: T) -> list[T]:
        if self.number > 0:
            self.links[0].send(value)
            values: list[T] = self.links[0].recv()
            return values
        values = [value, *(link.recv() for link in self.links)]
        for link in self.links:
            link.send(values)
        return values

    def close(self) -> None:
        for connection in [self.channel.connection, *self.links]:
            connection.close()


def connect_ranks(channels: list[Channel]) -> list[Rank]:
    """Returns a rank for each channel. The ranks are to be forked afterwards."""
    ranks = [Rank(number, len(channels), channel) for number, channel in enumerate(channels)]
    for rank in ranks[1:]:
        first_ranks_end, own_end = Pipe()
        ranks[0].links.append(first_ranks_end)
        rank.links.append(own_end)
    return ranks
