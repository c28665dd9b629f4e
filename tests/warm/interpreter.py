"""This is the warm interpreter. It imports the modules that its arguments name, and then serves.

Its stdin is a socket. Each request is a program to run, followed by the descriptors that the
program is to have. The answers are the program's process id, and later its exit status.
"""

import fcntl
import gc
import importlib
import os
import pkgutil
import runpy
import signal
import socket
import sys
import tempfile
from multiprocessing.connection import Connection
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SECONDS_BETWEEN_LOOKS = 0.005


def import_modules(names):
    """Imports each module. A name that ends in `.*` stands for a package with all that is in it."""
    for name in names:
        module = importlib.import_module(name.removesuffix(".*"))
        if name.endswith(".*"):
            for inner in pkgutil.walk_packages(module.__path__, f"{module.__name__}."):
                importlib.import_module(inner.name)


def wait_for_status(process_id, connection):
    """Returns a program's exit status. It kills the program if the test's process ends first."""
    while not connection.poll(SECONDS_BETWEEN_LOOKS):
        ended_id, status = os.waitpid(process_id, os.WNOHANG)
        if ended_id:
            return os.waitstatus_to_exitcode(status)
    os.killpg(process_id, signal.SIGKILL)
    raise SystemExit


def fork_for_each_request():
    """Returns only in a forked process, with its request and its descriptors."""
    with Connection(os.dup(0)) as connection, socket.socket(fileno=os.dup(0)) as carrier:
        while True:
            try:
                request = connection.recv()
            except EOFError:
                os._exit(0)  # An ordinary exit would spend a second on freeing the modules.
            _, descriptors, _, _ = socket.recv_fds(carrier, 1, len(request["numbers"]))
            process_id = os.fork()
            if process_id == 0:
                os.setsid()
                connection.send(os.getpid())
                return request, descriptors
            for descriptor in descriptors:
                os.close(descriptor)
            connection.send(wait_for_status(process_id, connection))


def renumber_descriptors(descriptors, numbers):
    # One descriptor may have the number that another is to get, so all are moved away first.
    spares = []
    for descriptor in descriptors:
        spares.append(fcntl.fcntl(descriptor, fcntl.F_DUPFD, max(numbers) + 1))
        os.close(descriptor)
    for spare, number in zip(spares, numbers):
        os.dup2(spare, number)
        os.close(spare)


def forget_random_state():
    """Gives the process seeds of its own. Shared ones would hide code that fails to set a seed."""
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    if "paddle" in sys.modules:
        sys.modules["paddle"].base.core.default_cpu_generator().seed()


def run_program(words):
    """Runs what follows `python` in a command: a file or `-m MODULE`, and then its arguments."""
    if words[0] == "-m":
        sys.argv = words[1:]
        sys.path.insert(0, os.getcwd())
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = words
        sys.path.insert(0, os.path.dirname(words[0]))
        runpy.run_path(words[0], run_name="__main__")


def main():
    sys.path[0] = str(ROOT)
    gc.disable()
    import_modules(sys.argv[1:])
    gc.freeze()
    gc.enable()
    sys.path.remove(str(ROOT))

    request, descriptors = fork_for_each_request()

    renumber_descriptors(descriptors, request["numbers"])
    os.chdir(request["folder"])
    os.umask(request["umask"])
    for name in request["removed_variables"]:
        os.environ.pop(name, None)
    os.environ.update(request["changed_variables"])
    tempfile.tempdir = None  # It is then chosen anew, by the program's own environment.
    forget_random_state()
    run_program(request["words"])


if __name__ == "__main__":
    main()
