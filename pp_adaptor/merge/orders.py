"""What a worker is sent, and what it sends back."""

from __future__ import annotations

from msgspec import Struct

from ..errors import InputError
from .tasks import Task


class Order(Struct, frozen=True):
    """A task, with all that a worker on any machine needs to know for it."""

    task: Task
    files: dict[int, tuple[str, int]]
    """Path and size, by number. The files exist already."""
    checksum: bool
    sync: bool
    """The worker flushes its own writes, because no other machine can."""
    may_share: bool = True


class Receipt(Struct, frozen=True):
    task: int
    size: int = 0
    crcs: dict[int, int] = {}
    """For each file, a share of its CRC-32. The XOR of all shares is that of the file."""
    overflowed: int = 0
    shared: int = 0
    """How many of its bytes lie in the source's own blocks."""
    problems: tuple[str, ...] = ()
    os_error: tuple[int | None, str | None, str | None] | None = None
    traceback: str = ""

    def raise_failure(self) -> None:
        if self.problems:
            raise InputError(*self.problems)
        if self.os_error:
            raise OSError(*self.os_error)
        if self.traceback:
            raise RuntimeError(f"a merge worker failed:\n{self.traceback}")
