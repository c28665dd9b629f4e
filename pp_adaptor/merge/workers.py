"""What the merge needs of its workers, wherever they run."""

from collections.abc import Callable, Generator, Sequence
from typing import Protocol

from .orders import Receipt
from .tasks import Task

Encode = Callable[[Task], bytes]


class Workers(Protocol):
    are_remote: bool

    def check(self, sources: dict[str, int], folder: str) -> None:
        """Raises if a worker cannot see these files at these sizes, or cannot write the folder."""

    def run(self, tasks: Sequence[Task], encode: Encode) -> Generator[Receipt, None, None]:
        """Yields a receipt as each task ends. Closing the iterator stops the work."""

    def close(self) -> None: ...
