"""Writes to stdout and stderr. A full disk or a closed pipe there never stops a conversion."""

from __future__ import annotations

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

_stdout_failures: list[OSError] = []


def write(text: str, stream: TextIO | None) -> None:
    if stream is None:  # It was closed before the program started.
        return
    try:
        encoding = stream.encoding or "utf-8"
        print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)
    except OSError as error:
        _give_up(stream, error)


def _give_up(stream: TextIO, error: OSError) -> None:
    """Points the stream at nothing, or Python would fail on it once more as it exits."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    if stream is sys.stdout and error.errno != errno.EPIPE:  # `| head` has had all it wanted.
        _stdout_failures.append(error)
        write(f"error: the output cannot be printed: {error.strerror}", sys.stderr)


@contextmanager
def reporting_lost_output() -> Iterator[None]:
    """Exit 0 would tell a script that it has the whole of the output."""
    try:
        yield
    except OSError as error:  # --help prints for itself.
        if error.errno != errno.ENOSPC or error.filename:
            raise
        _give_up(sys.stdout, error)
        raise SystemExit(1) from None
    except SystemExit as ending:
        raise SystemExit(ending.code or int(bool(_stdout_failures))) from None
