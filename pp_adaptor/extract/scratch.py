"""The folder of one run's per-layer files. No other run ever writes into it."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from ..errors import InputError
from ..model.fingerprints import Fingerprints
from .records import holds_only_records_of

PREFIX = ".layers-"


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """A new folder in `parent`. Afterwards it is gone, with any folders that were made for it."""
    made = [path for path in (parent, *parent.parents) if not os.path.exists(path)]
    try:
        folder = _new_folder(parent)
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)
    finally:
        for path in made:
            with suppress(OSError):  # not empty
                path.rmdir()


def check_scratch_parent(parent: Path) -> None:
    """Foresees, without writing, whether a scratch folder can be made in `parent`."""
    nearest = next(path for path in (parent, *parent.parents) if os.path.exists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(
            f"cannot write the per-layer files in {parent}: "
            f"{nearest} is no folder that this user may write in"
        )


def _new_folder(parent: Path) -> Path:
    for _ in range(10):
        try:
            parent.mkdir(parents=True, exist_ok=True)
            return Path(tempfile.mkdtemp(prefix=PREFIX, dir=parent))
        except OSError as error:
            cause = "it is no folder" if isinstance(error, FileExistsError) else error.strerror
            if not isinstance(error, FileNotFoundError):  # Or another run has just tidied it away.
                break
    raise InputError(f"cannot write the per-layer files in {parent}: {cause}")


def keep(folder: Path, wanted: Path, fingerprints: Fingerprints) -> Path:
    """Gives the folder its lasting name. It replaces only earlier records of the same source."""
    for number in count(1):
        path = wanted if number == 1 else wanted.with_name(f"{wanted.name}{number}")
        if not path.is_symlink() and holds_only_records_of(path, fingerprints):
            shutil.rmtree(path, ignore_errors=True)
        try:
            os.rename(folder, path)
            break
        except OSError:
            if not os.path.lexists(path):
                raise
    return path
