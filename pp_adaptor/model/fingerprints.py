"""Notices a source file that changes between indexing it and copying from it."""

import os
from collections.abc import Iterable
from pathlib import Path

from ..errors import InputError, some

Fingerprints = dict[str, tuple[int, int]]
"""For each path, its size and the nanosecond of its last change."""


def take_fingerprints(paths: Iterable[Path | str]) -> Fingerprints:
    return {str(path): ((stat := os.stat(path)).st_size, stat.st_mtime_ns) for path in paths}


def changed(fingerprints: Fingerprints) -> list[str]:
    now = take_fingerprints(filter(os.path.exists, fingerprints))
    return [path for path, before in fingerprints.items() if now.get(path) != before]


def find_deleted(paths: Iterable[str]) -> list[str]:
    """A file on storage that fails for a moment does not count as deleted."""
    deleted = []
    for path in sorted(paths):
        try:
            os.lstat(path)
        except FileNotFoundError:
            deleted.append(path)
        except OSError:
            continue
    return deleted


def refuse_changes(fingerprints: Fingerprints) -> None:
    paths = changed(fingerprints)
    if deleted := find_deleted(paths):
        raise InputError(
            f"these were deleted or moved during the conversion: {some(deleted)}\n"
            "If the trainer deletes its old saves, have it keep more of them."
        )
    if paths:
        raise InputError(
            f"{some(paths)} changed during the conversion\n"
            "Wait until the job has finished saving, then run the command again."
        )
