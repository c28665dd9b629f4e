"""Defines what pp-adapt needs of remote storage in order to read from it.

Such storage holds *objects*, each under a *key* such as `run/checkpoint-500/config.json`. A folder
is only a common prefix of some keys. A method raises FileNotFoundError for a missing object,
InputError for what only the user can mend, and StorageFailure once its client has given up.
"""

from __future__ import annotations

import hashlib
from typing import NamedTuple, Protocol

_STAMP_BYTES = 7
"""A stamp of this size fits the signed 64-bit integers of any JSON reader."""


class Entry(NamedTuple):
    """An entry is what a listing says of one name. The `st_` fields are named as in `os.stat`."""

    st_size: int = 0
    st_mtime: float = 0.0
    stamp: int = 0
    """The stamp changes whenever the object is written."""
    is_folder: bool = False


FOLDER = Entry(is_folder=True)


def make_stamp(*versions: object) -> int:
    """Returns a hash of an object's ETag, or of whatever else identifies its version."""
    digest = hashlib.blake2b(repr(versions).encode(), digest_size=_STAMP_BYTES)
    return int.from_bytes(digest.digest(), "big")


class RemoteStorage(Protocol):
    """This is one bucket, or whatever a scheme has in its place."""

    def list_folder(self, key: str) -> dict[str, Entry]:
        """Returns the objects and folders directly in a folder, by name. A missing one is empty."""

    def list_below(self, key: str) -> dict[str, Entry]:
        """Returns the objects at any depth in a folder, by their keys relative to it."""

    def describe_object(self, key: str) -> Entry | None:
        """Returns an object's entry, or None if there is no such object."""

    def read_range(self, key: str, start: int, stop: int) -> bytes:
        """Returns an object's bytes from `start` up to `stop`, or as many of those as it has."""
