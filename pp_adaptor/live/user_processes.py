"""Prepares a process that is to run the user's code, and explains one that hangs or crashes."""

from __future__ import annotations

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from typing import IO

from ..errors import InputError
from ..paths import find_code_file
from .runner.user_code import is_users_file

_PATIENCE_VARIABLE = "PP_ADAPT_PATIENCE"
_USUAL_PATIENCE_S = 90.0
_TIME_TO_PRINT_A_STACK_S = 0.5
_FRAME_IN_LOG = re.compile(r'^  File "(?P<file>.*)", line (?P<line>\d+) in ', re.MULTILINE)
"""Python's faulthandler prints each frame so, the innermost first."""


def resolve_function(flag: str, function: str) -> str:
    """Checks the value of --model or --inputs, and returns it with any path resolved."""
    module_name, _, function_name = function.rpartition(":")
    file = find_code_file(function)
    is_module_name = all(part.isidentifier() for part in module_name.split("."))
    if not function_name.isidentifier() or not (file or is_module_name):
        raise InputError(f"{flag} {function}: expected FILE.py:FUNCTION or module:function")
    if file is None:
        return function
    if not file.is_file():
        raise InputError(f"{flag} {function}: there is no file {file}")
    return f"{file}:{function_name}"


def make_environment(python: str) -> dict[str, str]:
    """Returns an environment with no GPU, and with no rank in a real job."""
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith("PADDLE_TRAINER")
    }
    environment["CUDA_VISIBLE_DEVICES"] = ""
    if python == sys.executable:  # The child must find the same modules as this process.
        environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    return environment


def make_temporary_folder() -> tempfile.TemporaryDirectory[str]:
    try:
        return tempfile.TemporaryDirectory()
    except OSError as error:
        raise InputError(
            f"running a model's code needs a temporary folder: {error.strerror}\n"
            "Set TMPDIR to a folder that this user may write in."
        ) from None


def read_patience() -> float:
    """Returns for how many seconds the user's code may be silent before it counts as hung."""
    text = os.environ.get(_PATIENCE_VARIABLE, "")
    if not text:
        return _USUAL_PATIENCE_S
    if not text.isdecimal() or int(text) == 0:
        raise InputError(f"{_PATIENCE_VARIABLE} must be a whole number of seconds, not {text!r}")
    return float(text)


def explain_hang(process: subprocess.Popen[bytes], log: IO[bytes], patience: float) -> str:
    """Returns the message for a hung process, with its place in the user's code if known."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGUSR1)  # Each of our processes then prints its stack.
    time.sleep(_TIME_TO_PRINT_A_STACK_S)
    lines = [f"it has shown no progress for {patience:.0f} s, and was ended"]
    lines += _locate_in_users_code(_read_log(log))
    lines.append(f"If it is only slow, set {_PATIENCE_VARIABLE} to more seconds.")
    return "\n".join(lines)


def explain_crash(process: subprocess.Popen[bytes], log: IO[bytes]) -> str:
    """Returns the message for a process that ended without an answer, with a hint from its log."""
    with suppress(subprocess.TimeoutExpired):
        process.wait(_TIME_TO_PRINT_A_STACK_S)
    status = process.returncode
    if status is None:  # The process is rank 0 and is still running, so another rank died.
        lines = ["one of its processes ended"]
    elif status == -signal.SIGKILL:
        lines = ["its process was killed, perhaps for lack of memory"]
    else:
        lines = [f"its process ended with status {status}"]
    text = _read_log(log)
    lines += _locate_in_users_code(text) or text.strip().splitlines()[-1:]
    return "\n".join(lines)


def _read_log(log: IO[bytes]) -> str:
    log.seek(0)
    return log.read().decode(errors="replace")


def _locate_in_users_code(log_text: str) -> list[str]:
    """Returns a line that names the innermost frame of the user's code, if the log has a stack."""
    for frame in _FRAME_IN_LOG.finditer(log_text):
        if is_users_file(frame["file"]):
            return [f"It was at {frame['file']}, line {frame['line']}."]
    return []
