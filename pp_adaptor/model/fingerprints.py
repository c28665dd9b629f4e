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


def refuse_changes(fingerprints: Fingerprints) -> None:
    if paths := changed(fingerprints):
        raise InputError(
            f"{some(paths)} changed during the conversion\n"
            "Wait until the job has finished saving, then run the command again."
        )
