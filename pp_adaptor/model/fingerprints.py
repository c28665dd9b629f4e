"""This module notices a source file that changes between indexing it and copying from it.

Lazy tensors point at offsets in the source's files. If a running job rewrote one of those files,
the offsets would give wrong bytes without any error.
"""

import os
from collections.abc import Iterable
from pathlib import Path

from ..errors import InputError, list_some

Fingerprints = dict[str, tuple[int, int]]
"""Fingerprints map each path to the file's size and its modification time in nanoseconds."""


def take_fingerprints(paths: Iterable[Path | str]) -> Fingerprints:
    fingerprints = {}
    for path in paths:
        status = os.stat(path)
        fingerprints[str(path)] = (status.st_size, status.st_mtime_ns)
    return fingerprints


def find_changed_files(fingerprints: Fingerprints) -> list[str]:
    """Returns the paths of the files that have changed or gone since they were fingerprinted."""
    current = take_fingerprints(path for path in fingerprints if os.path.exists(path))
    return [path for path, earlier in fingerprints.items() if current.get(path) != earlier]


def find_deleted(paths: Iterable[str]) -> list[str]:
    """Returns the paths that certainly no longer exist, in sorted order."""
    deleted_paths = []
    for path in sorted(paths):
        try:
            os.lstat(path)
        except FileNotFoundError:
            deleted_paths.append(path)
        except OSError:
            # The storage may be failing only for a moment, with the file still on it.
            continue
    return deleted_paths


def refuse_changes(fingerprints: Fingerprints) -> None:
    """Refuses to go on if any file has changed or gone since it was fingerprinted."""
    changed_paths = find_changed_files(fingerprints)
    deleted_paths = find_deleted(changed_paths)
    if deleted_paths:
        raise InputError(
            f"these were deleted or moved during the conversion: {list_some(deleted_paths)}\n"
            "If the trainer deletes its old saves, have it keep more of them."
        )
    if changed_paths:
        raise InputError(
            f"{list_some(changed_paths)} changed during the conversion\n"
            "Wait until the job has finished saving, then run the command again."
        )
