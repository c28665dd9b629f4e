"""Manages the folder for one run's per-layer files, which are small records of the source's index.

Several runs may share a parent folder. So each writes into a new hidden folder of its own, which
is removed afterwards or, with --keep_temp, gets a lasting name.
"""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..errors import InputError
from ..model.fingerprints import Fingerprints
from .records import has_only_records_of_source

_FOLDER_PREFIX = ".layers-"
_MAX_ATTEMPTS = 10


@contextmanager
def open_scratch_folder(parent: Path) -> Iterator[Path]:
    """Yields a new folder in `parent`. Afterwards it is gone, with any that were made for it."""
    new_ancestors = [path for path in (parent, *parent.parents) if not os.path.exists(path)]
    try:
        folder = _make_scratch_folder(parent)
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)
    finally:
        for path in new_ancestors:
            with suppress(OSError):  # A folder stays if something else has been put into it.
                path.rmdir()


def check_scratch_parent(parent: Path) -> None:
    """Refuses a `parent` in which no scratch folder could be made. It writes nothing."""
    existing_paths = filter(os.path.exists, (parent, *parent.parents))
    nearest = next(existing_paths)
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise _make_error(parent, f"{nearest} is no folder that this user may write in")


def _make_scratch_folder(parent: Path) -> Path:
    for _ in range(_MAX_ATTEMPTS):
        try:
            parent.mkdir(parents=True, exist_ok=True)
            return Path(tempfile.mkdtemp(prefix=_FOLDER_PREFIX, dir=parent))
        except FileNotFoundError as error:
            # Another run may just have removed the empty parent, so we make it again.
            cause = error.strerror
        except FileExistsError:
            raise _make_error(parent, "it is no folder") from None
        except OSError as error:
            raise _make_error(parent, error.strerror) from None
    raise _make_error(parent, cause)


def _make_error(parent: Path, cause: str | None) -> InputError:
    return InputError(f"cannot write the per-layer files in {parent}: {cause}")


def keep_scratch_folder(folder: Path, preferred_path: Path, fingerprints: Fingerprints) -> Path:
    """Renames the folder to the preferred path, or to that with a number, and returns where it is.

    It replaces nothing but earlier records of the source that has these fingerprints.
    """
    path = preferred_path
    number = 1
    while not _claim_path(folder, path, fingerprints):
        number += 1
        path = preferred_path.with_name(f"{preferred_path.name}{number}")
    return path


def _claim_path(folder: Path, path: Path, fingerprints: Fingerprints) -> bool:
    """Renames the folder to this path. Returns False if something else is there."""
    if not path.is_symlink() and has_only_records_of_source(path, fingerprints):
        shutil.rmtree(path, ignore_errors=True)
    try:
        os.rename(folder, path)
    except OSError:
        if os.path.lexists(path):
            return False
        raise
    return True
