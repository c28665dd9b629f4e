"""Keeps a target as private as its source, and as the target that it replaces."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path


def withheld_bits(paths: Iterable[Path | str], group: int) -> int:
    """The permissions that a file of `group` must lack, to have no reader that these lack."""
    bits = 0
    for path in filter(os.path.exists, paths):
        found = os.stat(path)
        opening = 0o011 if stat.S_ISDIR(found.st_mode) else 0o044
        if not found.st_mode & opening & stat.S_IRWXO:
            is_open_to_group = found.st_mode & opening & stat.S_IRWXG and found.st_gid == group
            bits |= stat.S_IRWXO if is_open_to_group else stat.S_IRWXO | stat.S_IRWXG
    return bits


def withhold(path: Path | str, bits: int) -> bool:
    """False where the file system has no modes to set, as on some network mounts."""
    mode = stat.S_IMODE(os.stat(path).st_mode)
    if mode & bits:
        with suppress(OSError):
            os.chmod(path, mode & ~bits)
        return not os.stat(path).st_mode & bits
    return True


def take_after(old: Path, new: Path) -> None:
    """Gives a new folder the group and the mode that someone chose for the one it replaces."""
    if old.is_dir():
        found = old.stat()
        with suppress(OSError):  # Only a member may give a folder to a group.
            os.chown(new, -1, found.st_gid)
            os.chmod(new, stat.S_IMODE(found.st_mode) | stat.S_IRWXU)
