"""The hidden folder beside a target: its lock, its unfinished files, and the target it replaces."""

from __future__ import annotations

import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import filelock

from ..errors import InputError, WriteError
from .durable import sync

SUFFIX = ".pp-adapt"
LOCK_SECONDS = 1


def workspace_of(target: Path) -> Path:
    return target.with_name(f".{target.name}{SUFFIX}")


def free_bytes(path: Path) -> int:
    return shutil.disk_usage(next(p for p in (path, *path.parents) if p.exists())).free


class Workspace:
    def __init__(self, target: Path, units: Sequence[Sequence[str]]) -> None:
        """`units` has the names that each delivery takes in the target's parent."""
        self.target, self.parent, self.folder = target, target.parent, workspace_of(target)
        self._units, self._old = units, self.folder / "old"
        self._lock = filelock.FileLock(self.folder / "lock")
        self._made = [path for path in target.parents if not path.exists()]
        self.is_resumable = False
        """Whether the folder holds work that is worth keeping for another run."""

    def __enter__(self) -> Workspace:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._lock.acquire(LOCK_SECONDS)
        except filelock.Timeout:
            raise InputError(f"another run is writing {self.target}\nWait for it to end.") from None
        except OSError as error:
            raise InputError(f"cannot write beside {self.target}: {error.strerror}") from None
        self.is_resumable = any(self.folder.glob("*.journal"))
        try:
            self._restore_old()
        except BaseException:
            self._lock.release()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._restore_old()
            if not self.is_resumable:
                self.clear()
                (self.folder / "lock").unlink(missing_ok=True)
        finally:
            self._lock.release()
        for folder in (self.folder, *self._made):
            with suppress(OSError):  # not empty
                folder.rmdir()

    def clear(self, keep: Sequence[Path] = ()) -> None:
        # Journals first: one must never outlive the files that it vouches for.
        for path in sorted(self.folder.iterdir(), key=lambda path: path.suffix != ".journal"):
            if path.name != "lock" and path not in keep:
                shutil.rmtree(path) if path.is_dir() else path.unlink()

    def check_rename(self) -> None:
        """Object-store mounts cannot rename a folder. That is best learned before the long write."""
        probe = self.folder / "probe"
        (probe / "before").mkdir(parents=True, exist_ok=True)
        (probe / "before" / "file").touch()
        try:
            os.rename(probe / "before", probe / "after")
        except OSError as error:
            raise WriteError(
                f"the file system of {self.parent} cannot rename a folder ({error.strerror}), "
                "so the target could not appear whole\nConvert to another disk, and copy it there."
            ) from None
        finally:
            shutil.rmtree(probe)
        for path in (self.parent / name for names in self._units for name in names):
            if os.path.ismount(path):
                raise InputError(
                    f"{path} is a mount point, and cannot be replaced\nName a folder in it."
                )

    def commit(self, staged: Path, names: Sequence[str]) -> None:
        """Moves the old aside, then the new in. Either way, the last name goes last."""
        self._old.mkdir(exist_ok=True)
        for name in names:
            if os.path.lexists(self.parent / name):
                os.rename(self.parent / name, self._old / name)
        for name in names:
            if (staged / name).exists():
                os.rename(staged / name, self.parent / name)
        for folder in (self.parent, *(made.parent for made in self._made)):
            sync(folder)

    def _restore_old(self) -> None:
        """Puts back a target that a run moved aside and did not live to replace."""
        if not self._old.exists():
            return
        for *companions, main in self._units:
            was_moved = os.path.lexists(self._old / main)
            if was_moved and os.path.lexists(self.parent / main):
                continue
            for name in companions if was_moved else ():
                (self.parent / name).unlink(missing_ok=True)
            for name in (main, *companions):
                if os.path.lexists(self._old / name):
                    os.replace(self._old / name, self.parent / name)
        # Renamed first, so that a half-deleted target is never put back.
        shutil.rmtree(self.folder / "replaced", ignore_errors=True)
        shutil.rmtree(self._old.rename(self.folder / "replaced"))
