"""The command line. It parses and prints, and leaves all else to the API."""

import atexit
import gc
import os
import signal


def main() -> None:
    # The workers use every core already, and idle BLAS threads slow both start-up and fork.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # An index is millions of small objects with no cycles. Sweeping them often only costs time.
    gc.set_threshold(200_000)
    signal.signal(signal.SIGTERM, _terminate)
    from .commands import app
    from .streams import reporting_lost_output

    atexit.register(gc.freeze)  # Or Python would sweep them all once more as it exits.
    with reporting_lost_output():
        app(prog_name="pp-adapt")


def _terminate(*_: object) -> None:
    from .running import Terminated

    raise Terminated
