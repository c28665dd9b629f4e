"""Exit statuses, and the progress of a conversion."""

from __future__ import annotations

import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import typer

from ..api.listener import Listener
from ..api.reports import AdaptReport
from ..errors import AdaptError, InputError, human_bytes
from . import printing

FAILED, BAD_INPUT = 1, 2
LOG_SECONDS = 10


class Terminated(KeyboardInterrupt):
    """SIGTERM, which ends a run as Ctrl-C does."""


@contextmanager
def exiting(as_json: bool, writes: bool = True) -> Iterator[None]:
    try:
        yield
    except AdaptError as error:
        printing.errors(error.problems)
        if as_json:
            printing.json({"status": "failed", "error": str(error)})
        raise typer.Exit(BAD_INPUT if isinstance(error, InputError) else FAILED) from None
    except KeyboardInterrupt as interrupt:
        printing.errors(
            ["interrupted" + "\nNo target is half written. Run the same command to go on." * writes]
        )
        stopped_by = signal.SIGTERM if isinstance(interrupt, Terminated) else signal.SIGINT
        raise typer.Exit(128 + stopped_by) from None


class Console(Listener):
    """A bar on a terminal, and elsewhere an occasional line."""

    def __init__(self) -> None:
        self._bar: Any = None
        self._logged = 0.0

    def planned(self, plan: AdaptReport) -> None:
        printing.headline(plan, is_message=True)
        printing.notes(plan, is_message=True)
        self._logged = 0.0

    def noted(self, text: str) -> None:
        printing.message(f"note: {text}")

    def advanced(self, done: int, total: int) -> None:
        if sys.stderr and sys.stderr.isatty():
            self._draw(done, total)
        elif not self._logged and not done:
            self._logged = time.monotonic()
        elif time.monotonic() - self._logged >= LOG_SECONDS:
            self._logged = time.monotonic()
            printing.message(
                f"{done * 100 // total}% written: {human_bytes(done)} of {human_bytes(total)}"
            )

    def _draw(self, done: int, total: int) -> None:
        from tqdm import tqdm

        if self._bar is None:
            self._bar = tqdm(total=total, initial=done, unit="B", unit_scale=True, leave=False)
        self._bar.update(done - self._bar.n)

    def ended(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None
