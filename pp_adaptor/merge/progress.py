"""Defines what the *merge*, the stage that writes the target, reports to its caller."""

from typing import NamedTuple, Protocol


class Progress(Protocol):
    """A progress object is told how far the writing has come."""

    def on_progress(self, done: int, total: int) -> None:
        """Receives the number of bytes written so far, and the size of the whole target."""

    def on_writing_end(self) -> None:
        """This is called when the writing stops, for whatever reason."""


class MergeCounts(NamedTuple):
    """These are the figures that a merge adds to the conversion's report."""

    bytes_written: int
    """`bytes_written` counts this run alone, and not an interrupted one that it resumes."""
    bytes_shared: int
    """`bytes_shared` counts all the target's bytes that are reflinked instead of copied."""
    overflow_count: int
    """`overflow_count` is the number of finite values that a cast has made infinite."""
