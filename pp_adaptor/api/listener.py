"""Who is told of a conversion while it runs."""

from .reports import AdaptReport


class Listener:
    """Hears nothing. The command line's prints."""

    def planned(self, plan: AdaptReport) -> None:
        """Is called before the first byte is written."""

    def advanced(self, done: int, total: int) -> None:
        """Is called as bytes are written."""

    def ended(self) -> None:
        """Is called when the writing stops, for whatever reason."""

    def noted(self, text: str) -> None:
        """Is called with news that the plan did not have."""
