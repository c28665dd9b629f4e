"""Makes writes survive a power cut, by waiting until they have left the page cache for the disk."""

import errno
import os
from pathlib import Path

from ..errors import naming_file_in_errors

_MODE_BEFORE_UMASK = 0o666


def flush_to_disk(path: Path | str) -> None:
    """Waits until a file's bytes, or the names in a folder, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with naming_file_in_errors(path):
            os.fsync(descriptor)
    except OSError as error:
        # Some network file systems cannot flush a folder, and need not.
        is_unsupported = error.errno in (errno.EINVAL, errno.ENOTSUP)
        if is_unsupported and os.path.isdir(path):
            return
        raise
    finally:
        os.close(descriptor)


def write_durably(path: Path, data: bytes, *, append: bool = False) -> None:
    """Writes a file or adds to it, and returns only once the bytes are on the disk."""
    position_flag = os.O_APPEND if append else os.O_TRUNC
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | position_flag, _MODE_BEFORE_UMASK)
    try:
        with naming_file_in_errors(path):
            while data:
                written_bytes = os.write(descriptor, data)
                data = data[written_bytes:]
            os.fsync(descriptor)
    finally:
        os.close(descriptor)
