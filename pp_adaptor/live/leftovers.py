"""Runs a user's script so that no process of it outlives it."""

from __future__ import annotations

import os
import signal
import subprocess
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

_MARK_VARIABLE = "PP_ADAPT_MODEL_RUN"


def run_and_clean_up(command: Sequence[str], environment: Mapping[str, str], log: IO[bytes]) -> int:
    """The result is the exit status. `log` is a file, since a child could hold a pipe open."""
    mark = uuid.uuid4().hex
    process = subprocess.Popen(
        command,
        env={**environment, _MARK_VARIABLE: mark},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=log,
        start_new_session=True,
    )
    try:
        return process.wait()
    finally:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        _kill_marked_processes(mark)


def _kill_marked_processes(mark: str) -> None:
    """A child that has started a session of its own is known by the environment it inherited."""
    entry = f"{_MARK_VARIABLE}={mark}".encode()
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # The process has ended, or is another user's.
            if entry in (path / "environ").read_bytes().split(b"\0"):
                os.kill(int(path.name), signal.SIGKILL)
