"""Defines the interface through which a caller follows a conversion while it runs."""

from .reports import AdaptReport


class Listener:
    """A listener is told of a conversion's progress. This base class ignores it all.

    The command line has a subclass that prints.
    """

    def planned(self, plan: AdaptReport) -> None:
        """Receives the plan, before the first byte is written."""

    def advanced(self, done: int, total: int) -> None:
        """Receives the number of bytes written so far, and the number there are to write."""

    def ended(self) -> None:
        """Is called when writing stops, whether it succeeded or not."""

    def noted(self, text: str) -> None:
        """Receives a notice that arose after `planned` was called."""
