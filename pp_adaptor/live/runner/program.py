"""Runs one task on each tensor-parallel rank, and reports how that has ended.

The arguments are the file descriptors of one connection for each rank. The first message on the
first of them is the request, whose `task` names a module of this package. That module has two
functions:

- `prepare(request)` imports the libraries. It runs once, before the ranks are forked.
- `run(request, rank)` does one rank's work, and returns the fields of its last message.
"""

from __future__ import annotations

import faulthandler
import gc
import importlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from types import ModuleType
from typing import NoReturn

from .channel import Channel, Message, Refusal
from .ranks import Rank, connect_ranks
from .user_code import explain_exception

_ERRORS_THAT_A_RETRY_REPEATS = (Refusal, ImportError, SyntaxError, NameError, SystemExit)


def main() -> None:
    # Before pp-adapt ends a run that hangs, it sends this signal to get each rank's stack.
    faulthandler.register(signal.SIGUSR1, all_threads=False)
    channels = [Channel(Connection(int(descriptor))) for descriptor in sys.argv[1:]]
    request = channels[0].receive()
    threading.Thread(target=_end_with_parent, args=(os.getppid(),), daemon=True).start()

    def prepare_and_run() -> None:
        with _freezing_new_objects():
            task = importlib.import_module(f"{__package__}.{request['task']}")
            task.prepare(request)
        # This makes a crash print its stack. It must follow Paddle's import, which would undo it.
        faulthandler.enable(all_threads=False)
        _fork_ranks(task, request, channels)

    _report_any_failure(prepare_and_run, channels[0])


@contextmanager
def _freezing_new_objects() -> Iterator[None]:
    """Hides the objects that the block makes from the garbage collector, for good.

    Imports leave little garbage, and looking for it takes a sixth of their time. A forked rank
    that looked for it would also copy every page of those objects.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _end_with_parent(parent_id: int) -> None:
    """Ends all the ranks if pp-adapt is killed, and so cannot end them itself."""
    while os.getppid() == parent_id:
        time.sleep(1)
    os.killpg(0, signal.SIGKILL)


def _fork_ranks(task: ModuleType, request: Message, channels: list[Channel]) -> NoReturn:
    """Forks a process for every rank but rank 0, which runs in this process."""
    ranks = connect_ranks(channels)
    own_rank = ranks[0]
    for rank in ranks[1:]:
        if os.fork() == 0:
            own_rank = rank
            break
    # A rank's connections must close when it dies, so no other rank may keep them open.
    for rank in ranks:
        if rank is not own_rank:
            rank.close()
    _report_any_failure(lambda: _run_rank(task, request, own_rank), own_rank.channel)


def _run_rank(task: ModuleType, request: Message, rank: Rank) -> None:
    rank.channel.send("done", **task.run(request, rank))


def _report_any_failure(work: Callable[[], None], channel: Channel) -> NoReturn:
    """Runs `work`, sends any failure to pp-adapt, and then waits to be killed."""
    try:
        work()
    except BaseException as error:
        channel.send(
            "failed",
            problem=explain_exception(error),
            is_final=isinstance(error, _ERRORS_THAT_A_RETRY_REPEATS),
            is_import_error=isinstance(error, ImportError),
        )
    # A rank that ended now would make the others fail, and hide the cause. pp-adapt ends them all.
    threading.Event().wait()
    raise SystemExit
