"""This package is the command line. It parses and prints, and leaves all else to the API."""

import atexit
import gc
import os
import signal

_NEW_OBJECTS_BETWEEN_COLLECTIONS = 200_000


def main() -> None:
    """Runs `pp-adapt`. The process is set up before the imports, since NumPy reads it then."""
    # The workers use every core already, and idle BLAS threads slow both start-up and fork.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # A checkpoint's index is millions of small objects with no cycles, so collecting garbage often
    # only costs time.
    gc.set_threshold(_NEW_OBJECTS_BETWEEN_COLLECTIONS)
    signal.signal(signal.SIGTERM, _raise_terminated)

    from .commands import app
    from .streams import reporting_lost_output

    atexit.register(gc.freeze)  # Otherwise Python would visit every object once more as it exits.
    with reporting_lost_output():
        app(prog_name="pp-adapt")


def _raise_terminated(*_: object) -> None:
    """Handles SIGTERM with an exception, so that a run tidies up as it does after Ctrl-C."""
    from .running import Terminated

    raise Terminated
