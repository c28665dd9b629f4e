"""Has a warm interpreter start a program, and stands in for that program's `subprocess.Popen`."""

import os
import signal
import socket
import subprocess
import tempfile
from multiprocessing.connection import Connection
from pathlib import Path

_PROGRAM = Path(__file__).with_name("interpreter.py")
# Python and the libraries read these only as they start, so other values need another interpreter.
_START_UP_PREFIXES = ("PYTHON", "LANG", "LC_", "OMP_", "MKL_", "CUDA_", "FLAGS_")
_idle_interpreters = {}
os.register_at_fork(after_in_child=_idle_interpreters.clear)


def _read_umask():
    umask = os.umask(0o022)
    os.umask(umask)
    return umask


class _Interpreter:
    """It runs one program at a time, and ends when this process does."""

    def __init__(self, python, modules, environment):
        # pp-adapt ends a run by killing every process that was started with the run's variable.
        self.environment = dict(environment)
        self.environment.pop("PP_ADAPT_MODEL_RUN", None)
        self._carrier, other_end = socket.socketpair()
        self.connection = Connection(os.dup(self._carrier.fileno()))
        command = [python, "-B", _PROGRAM, *modules]
        with other_end:
            self._process = subprocess.Popen(
                command, env=self.environment, stdin=other_end, stdout=subprocess.DEVNULL
            )

    def start_program(self, words, environment, folder, descriptor_by_number):
        """Returns the process id of a program that leads a session of its own."""
        request = {
            "words": words,
            "folder": os.path.abspath(folder),
            "umask": _read_umask(),
            "numbers": list(descriptor_by_number),
            # Only the differences are sent, so that the variables which a library has set stay.
            "removed_variables": self.environment.keys() - environment.keys(),
            "changed_variables": dict(environment.items() - self.environment.items()),
        }
        self.connection.send(request)
        socket.send_fds(self._carrier, [b"!"], list(descriptor_by_number.values()))
        return self.connection.recv()


class ForkedProcess:
    """This has `pid`, `returncode`, `poll` and `wait`, as a Popen has. Its stdin is empty."""

    def __init__(self, command, modules, environment, stdout, stderr, folder=".", pass_fds=()):
        python, *self.args = command
        settings = {item for item in environment.items() if item[0].startswith(_START_UP_PREFIXES)}
        self._kind = (python, modules, frozenset(settings))
        self._interpreter = _idle_interpreters.pop(self._kind, None)
        if self._interpreter is None:
            self._interpreter = _Interpreter(python, modules, environment)

        self.returncode = None
        with open(os.devnull) as stdin:
            descriptors = {0: stdin.fileno(), 1: stdout.fileno(), 2: stderr.fileno()}
            descriptors |= {number: number for number in pass_fds}
            self.pid = self._interpreter.start_program(self.args, environment, folder, descriptors)

    def poll(self):
        self._receive_status(timeout=0)
        return self.returncode

    def wait(self, timeout=None):
        self._receive_status(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def _receive_status(self, timeout):
        if self.returncode is None and self._interpreter.connection.poll(timeout):
            self.returncode = self._interpreter.connection.recv()
            _idle_interpreters[self._kind] = self._interpreter


def run_forked(command, modules, folder, timeout):
    """Returns what `subprocess.run` does, with the output captured as text."""
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        process = ForkedProcess(command, modules, dict(os.environ), stdout, stderr, folder)
        try:
            status = process.wait(timeout)
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        stdout.seek(0)
        stderr.seek(0)
        return subprocess.CompletedProcess(command, status, stdout.read(), stderr.read())
