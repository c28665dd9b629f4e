"""Writes and deletes whole files, in an S3 bucket or on a file system that mounts one.

Such a file system may let a file be written only once, and only from its start to its end.
"""

from __future__ import annotations

import errno
import io
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..errors import naming_file_in_errors
from .locations import Location, open_for_reading
from .s3 import S3Bucket
from .urls import Url


@contextmanager
def writing_in_order(path: Path) -> Iterator[io.BufferedWriter]:
    """Yields a new file that replaces any old one. It is stored when the `with` block ends."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    with naming_file_in_errors(path), path.open("xb") as file:
        yield file
        file.flush()
        try:
            os.fsync(file.fileno())
        except OSError as error:
            # A mount that does not support fsync stores the file when it is closed.
            if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
                raise


def write_file(location: Location, data: bytes) -> None:
    if isinstance(location, Url):
        S3Bucket(location.bucket).write_object(location.key, data)
        return
    with writing_in_order(location) as file:
        file.write(data)


def copy_file(original: Location, copy: Location) -> None:
    with open_for_reading(original) as source:
        if isinstance(copy, Url):
            S3Bucket(copy.bucket).write_stream(copy.key, source)
            return
        with writing_in_order(copy) as file:
            shutil.copyfileobj(source, file)


def delete_file(location: Location) -> None:
    """Deletes a file. It is no error if there is none."""
    if isinstance(location, Url):
        S3Bucket(location.bucket).delete_object(location.key)
    else:
        location.unlink(missing_ok=True)
