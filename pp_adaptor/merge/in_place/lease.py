"""Keeps a second run from writing the same target, where there are no locks.

A run writes a small file into the workspace, its *lease*, and then lists the folder. If it finds
no other lease, it is alone: of two runs, the later to write must see the other's file. This needs
only listings that are up to date, and no conditional write, which many services lack.

The holder renews its lease every few seconds, under a new name. A lease that is not renewed was
left by a run that was killed. No clocks are compared, since those of two machines may differ.
"""

from __future__ import annotations

import hashlib
import os
import random
import re
import secrets
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ...errors import AdaptError, InputError, WriteError
from ...storage.locations import Location, list_names, refresh
from ...storage.writing import delete_file, write_file

RENEWAL_SECONDS = 4.0
EXPIRY_SECONDS = 30.0

_POLL_SECONDS = 0.5
_LEASE_NAME = re.compile(r"lease-(?P<machine>\w+)-(?P<process_id>\d{1,9})-\w+-\d+")


class Lease:
    """A lease is held for the length of a `with` block."""

    def __init__(
        self, folder: Location, target: Location, on_waiting: Callable[[str], None]
    ) -> None:
        self._folder = folder
        self._target = target
        self._on_waiting = on_waiting
        self._prefix = f"lease-{_identify_machine()}-{os.getpid()}-{secrets.token_hex(4)}-"
        self._renewal_count = 0
        self._held_name = ""
        self.is_lost = False
        """This is set once another run has presumed this run dead. That run may now be writing."""
        self._renewal_lock = threading.Lock()
        self._stop_request = threading.Event()
        self._thread = threading.Thread(target=self._renew_until_stopped, daemon=True)

    def __enter__(self) -> Lease:
        try:
            while other_names := self._try_to_acquire():
                self._wait_for_expiry(other_names)
            self.confirm()  # A renewal needs permission to delete files, so we fail early.
        except BaseException:
            self._release()
            raise
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_request.set()
        self._thread.join()
        self._release()

    def confirm(self) -> None:
        """Renews the lease now, and raises if it is no longer this run's."""
        self._renew()
        self.raise_if_lost()

    def raise_if_lost(self) -> None:
        if self.is_lost:
            raise WriteError(
                f"another run has taken over {self._target}, as this one was silent for "
                f"{EXPIRY_SECONDS:.0f} s\nLet that run finish it."
            )

    def _try_to_acquire(self) -> set[str]:
        """Returns the names of other runs' leases. If there are none, this run holds the lease."""
        self._held_name = self._write_next_lease()
        other_names = self._list_leases() - {self._held_name}
        if other_names:
            delete_file(self._folder / self._held_name)
        return other_names

    def _wait_for_expiry(self, names: set[str]) -> None:
        """Waits for these leases to vanish or expire, and deletes them. Raises if one renews."""
        start_time = time.monotonic()
        has_told_user = False
        while any(not _is_of_ended_process(name) for name in names):
            # The delay is random, so that two runs that both backed off do not retry together.
            time.sleep(random.uniform(0, 2 * _POLL_SECONDS))
            current_names = self._list_leases()
            if current_names - names:
                raise InputError(f"another run is writing {self._target}\nWait for it to end.")
            names = current_names
            waited_seconds = time.monotonic() - start_time
            if waited_seconds > EXPIRY_SECONDS:
                break
            if waited_seconds > 2 * RENEWAL_SECONDS and not has_told_user:
                has_told_user = True
                self._on_waiting(f"waiting to be sure that no other run is writing {self._target}")
        for name in names:
            delete_file(self._folder / name)

    def _renew_until_stopped(self) -> None:
        while not self._stop_request.wait(RENEWAL_SECONDS):
            # The storage may recover in time. Otherwise `confirm` raises before anything commits.
            with suppress(AdaptError, OSError):
                self._renew()

    def _renew(self) -> None:
        with self._renewal_lock:
            if self.is_lost:
                return
            new_name = self._write_next_lease()
            names = self._list_leases()
            # A run that takes over deletes the old lease before it writes its own.
            self.is_lost = self._held_name not in names
            self._held_name = new_name
            for name in names:
                if name.startswith(self._prefix) and (self.is_lost or name != new_name):
                    delete_file(self._folder / name)

    def _release(self) -> None:
        with suppress(AdaptError, OSError):  # A lease that stays behind expires.
            if self._held_name:
                delete_file(self._folder / self._held_name)

    def _write_next_lease(self) -> str:
        self._renewal_count += 1
        name = f"{self._prefix}{self._renewal_count}"
        # A mount may store an empty file only some time after it is closed.
        write_file(self._folder / name, b"pp-adapt\n")
        return name

    def _list_leases(self) -> set[str]:
        try:
            names = list_names(refresh(self._folder))
        except FileNotFoundError:  # A run that has ended has removed the empty folder.
            return set()
        return {name for name in names if _LEASE_NAME.fullmatch(name)}


def _identify_machine() -> str:
    """Returns an id that two processes share only if each can see the other's process id."""
    marks = [socket.gethostname()]
    with suppress(OSError):  # Only Linux has these.
        marks.append(Path("/proc/sys/kernel/random/boot_id").read_text())
        marks.append(os.readlink("/proc/self/ns/pid"))
    return hashlib.blake2b(repr(marks).encode(), digest_size=6).hexdigest()


def _is_of_ended_process(lease_name: str) -> bool:
    """Tells whether a lease was written on this machine, by a process that is gone."""
    match = _LEASE_NAME.fullmatch(lease_name)
    if match is None or match["machine"] != _identify_machine():
        return False
    try:
        os.kill(int(match["process_id"]), 0)  # Signal 0 only asks whether it exists.
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False
