"""Manages the hidden folder beside a target that is written in place.

For a target named `out` it is `.out.pp-adapt`, and it holds none of the target's own files:

    lease-*        Only the run that holds the lease may write the target.
    out.uploads    In a bucket, this lists the uploads that will become the target's files.
    joint-*        In a bucket, such a scratch object exists while the server assembles one part.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ...errors import InputError
from ...storage.locations import Location, exists
from ...storage.urls import S3, Url
from ..workspace import locate_workspace
from .lease import Lease


def check_remote_target(target: Url) -> None:
    """Refuses a URL at which no target can be written."""
    if target.scheme != S3:
        raise InputError(
            f"cannot write {target}: {target.scheme}:// can only be a source\n"
            "Pass a local folder or an s3:// URL as the target."
        )
    if not target.key:
        raise InputError(f"{target} is a whole bucket\nName a folder in it as the target.")


class InPlaceWorkspace:
    """A workspace holds the lease for the length of a `with` block."""

    def __init__(self, target: Location, on_waiting: Callable[[str], None]) -> None:
        self.folder = locate_workspace(target)
        self.lease = Lease(self.folder, target, on_waiting)
        self.notices: list[str] = []
        """These messages are shown to the user once the run is over."""
        self._new_folders: list[Path] = []
        if isinstance(self.folder, Path):
            new_parents = [path for path in self.folder.parents if not exists(path)]
            self._new_folders = [self.folder, *new_parents]

    def __enter__(self) -> InPlaceWorkspace:
        self.lease.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self.lease.__exit__()
        for folder in self._new_folders:
            with suppress(OSError):  # A folder that still holds something stays.
                folder.rmdir()
