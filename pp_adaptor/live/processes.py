"""Starts the runner, which is the program in `runner/`, and listens to its ranks.

However the run ends, with a result, an error, a crash or a hang, none of its processes is left.
"""

from __future__ import annotations

import os
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing import Pipe
from multiprocessing.connection import wait
from pathlib import Path
from typing import IO, Any

from ..errors import InputError
from .leftovers import running_and_cleaning_up
from .runner.channel import Channel, Message
from .user_processes import (
    explain_crash,
    explain_hang,
    make_environment,
    make_temporary_folder,
    read_patience,
)

_START_FILE = Path(__file__).with_name("runner") / "start.py"
_POLL_INTERVAL_S = 1.0


class RunnerFailure(InputError):
    """The runner could not do its task."""

    def __init__(self, problem: str, is_final: bool = False, is_import_error: bool = False) -> None:
        super().__init__(problem)
        self.is_final = is_final
        """This is set if building the model without LazyGuard would fail in the same way."""
        self.is_import_error = is_import_error
        """This is set if a Python with other packages might succeed."""


class Runner:
    """This is a runner at work. `channels` has one channel for each of its ranks."""

    def __init__(
        self, process: subprocess.Popen[bytes], channels: list[Channel], log: IO[bytes]
    ) -> None:
        self.channels = channels
        self._process = process
        self._log = log

    def listen(self) -> Iterator[tuple[int, Message]]:
        """Yields each message with its rank's number, until every rank has sent its "done".

        The caller must answer a message that asks for something before it takes the next.
        """
        number_by_connection: dict[Any, int] = {
            channel.connection: number for number, channel in enumerate(self.channels)
        }
        while number_by_connection:
            connection = self._wait_for_any(list(number_by_connection))
            number = number_by_connection[connection]
            message = self.channels[number].receive()
            if message["kind"] == "failed":
                is_import_error = message["is_import_error"]
                raise RunnerFailure(message["problem"], message["is_final"], is_import_error)
            if message["kind"] == "done":
                del number_by_connection[connection]
            yield number, message

    def _wait_for_any(self, connections: list[Any]) -> Any:
        patience = read_patience()
        deadline = time.monotonic() + patience
        while time.monotonic() < deadline:
            if ready_connections := wait(connections, _POLL_INTERVAL_S):
                return ready_connections[0]
            # A process that the user's code has started may keep a dead rank's connection open.
            if self._process.poll() is not None:
                raise EOFError
        raise RunnerFailure(explain_hang(self._process, self._log, patience), is_final=True)


@contextmanager
def start_runner(python: str, request: Message, rank_count: int) -> Iterator[Runner]:
    """Starts the request's task on this many tensor-parallel ranks, with this Python."""
    with ExitStack() as stack:
        folder = stack.enter_context(make_temporary_folder())
        log = stack.enter_context(Path(folder, "log").open("w+b"))
        pipes = [Pipe() for _ in range(rank_count)]
        channels = [Channel(stack.enter_context(own_end)) for own_end, _ in pipes]
        descriptors = [stack.enter_context(other_end).fileno() for _, other_end in pipes]

        # -B stops Python from writing bytecode, since the user's file may lie in a checkpoint.
        command = [python, "-B", str(_START_FILE), *map(str, descriptors)]
        environment = make_environment(python) | _limit_threads(rank_count)
        environment = _choose_fast_kernels() | environment  # The user's own setting wins.
        process = stack.enter_context(
            running_and_cleaning_up(command, environment, log, descriptors)
        )
        for _, other_end in pipes:  # Otherwise a rank's death would not close its connection.
            other_end.close()
        try:
            channels[0].send("request", **request)
            yield Runner(process, channels, log)
        except (EOFError, ConnectionError):
            raise RunnerFailure(explain_crash(process, log)) from None


def _choose_fast_kernels() -> dict[str, str]:
    """Returns the variable that makes Paddle's MKL use AVX2 on AMD's CPUs, as it does on Intel's.

    It then multiplies matrices three times as fast.
    """
    with suppress(OSError):
        cpu_words = Path("/proc/cpuinfo").read_text().split()
        if "AuthenticAMD" in cpu_words and "avx2" in cpu_words:
            return {"MKL_DEBUG_CPU_TYPE": "5"}
    return {}


def _limit_threads(rank_count: int) -> dict[str, str]:
    """Returns the variable that gives one rank all the CPUs, and several ranks one each."""
    if rank_count > 1:  # OpenMP's threads do not survive a fork.
        return {"OMP_NUM_THREADS": "1"}
    return {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(os.cpu_count() or 1))}
