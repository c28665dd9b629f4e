"""Runs a user's script, and then ends every process that the script has left running."""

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
"""Each run has a value of its own in this variable, which all of its processes inherit."""


def run_and_clean_up(command: Sequence[str], environment: Mapping[str, str], log: IO[bytes]) -> int:
    """Runs the command to its end, kills its descendants, and returns its exit status.

    Its stderr goes to the file `log`. A pipe would not do, since a descendant could hold it open.
    """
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
    """Kills descendants that have left the process group, by the mark in their environment."""
    marked_variable = f"{_MARK_VARIABLE}={mark}".encode()
    for process_folder in Path("/proc").glob("[0-9]*"):  # Each is named for a process id.
        with suppress(OSError):  # The process has ended, or is another user's.
            variables = (process_folder / "environ").read_bytes().split(b"\0")
            if marked_variable in variables:
                os.kill(int(process_folder.name), signal.SIGKILL)
