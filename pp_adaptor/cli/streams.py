"""Writes to stdout and stderr. A full disk or a closed pipe there never stops a conversion."""

from __future__ import annotations

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

_stdout_failures: list[OSError] = []
"""This has the errors that have cost the user some output, so the exit status can tell of them."""


def write_line(text: str, stream: TextIO | None) -> None:
    """Writes a line at once, with a backslash escape for anything that the stream cannot encode."""
    if stream is None:  # It was closed before the program started.
        return
    encoding = stream.encoding or "utf-8"
    encodable_text = text.encode(encoding, "backslashreplace").decode(encoding)
    try:
        print(encodable_text, file=stream, flush=True)
    except OSError as error:
        _abandon_stream(stream, error)


def _abandon_stream(stream: TextIO, error: OSError) -> None:
    """Points a failed stream at /dev/null, or Python would fail on it once more as it exits."""
    null_descriptor = os.open(os.devnull, os.O_WRONLY)
    os.dup2(null_descriptor, stream.fileno())
    is_closed_by_reader = error.errno == errno.EPIPE  # As with `| head`, it has all that it wants.
    if stream is sys.stdout and not is_closed_by_reader:
        _stdout_failures.append(error)
        write_line(f"error: the output cannot be printed: {error.strerror}", sys.stderr)


@contextmanager
def reporting_lost_output() -> Iterator[None]:
    """Makes the program exit with 1 if stdout failed, since 0 tells a script that it has it all."""
    try:
        yield
    except OSError as error:
        # Typer prints --help itself, and not through `write_line`.
        is_stdout_full = error.errno == errno.ENOSPC and not error.filename
        if not is_stdout_full:
            raise
        _abandon_stream(sys.stdout, error)
        raise SystemExit(1) from None
    except SystemExit as exit_request:
        if _stdout_failures and not exit_request.code:
            raise SystemExit(1) from None
        raise
