"""Writes that survive a power cut."""

import errno
import os
from pathlib import Path

from ..errors import with_filename


def sync(path: Path | str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with with_filename(path):
            os.fsync(descriptor)
    except OSError as error:
        # Some network file systems cannot flush a folder, and need not.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP) or not os.path.isdir(path):
            raise
    finally:
        os.close(descriptor)


def write_durably(path: Path, data: bytes, mode: int = os.O_TRUNC) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | mode, 0o666)
    try:
        with with_filename(path):
            while data:
                data = data[os.write(descriptor, data) :]
            os.fsync(descriptor)
    finally:
        os.close(descriptor)
