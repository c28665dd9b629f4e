"""The hidden folder beside a target: its lock, its unfinished files, and the target it replaces."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import filelock

from ..errors import InputError, WriteError
from .durable import sync
from .overlap import refuse_overlap

SUFFIX = ".pp-adapt"
LOCK_SECONDS = 1
_ELSEWHERE = "Choose another path for the target."
_OURS = re.compile(
    r"probe|replaced|layers|\.layers-\w+|[0-9a-f]{16}(\.journal)?|.+\.(leaving|left)"
)


def workspace_of(target: Path) -> Path:
    return target.with_name(f".{target.name}{SUFFIX}")


def nearest_folder(path: Path) -> Path:
    return next(p for p in (path, *path.parents) if os.path.exists(p))


def free_bytes(path: Path) -> int:
    return shutil.disk_usage(nearest_folder(path)).free


def check_place(target: Path, inputs: Iterable[Path]) -> None:
    """Refuses a workspace that is not ours to clear, or that cannot be made."""
    folder = workspace_of(target)
    if os.path.islink(folder) or os.path.isfile(folder):
        raise InputError(
            f"{folder} is in the way: pp-adapt needs that name for its work folder\n"
            "Move it away, or choose another target."
        )
    refuse_overlap(folder, inputs, "the work folder")
    nearest = next(path for path in target.parents if os.path.lexists(path))
    if not nearest.is_dir():
        raise InputError(f"cannot write beside {target}: {nearest} is no folder")


def check_access(target: Path, due_paths: Iterable[Path]) -> None:
    """Foresees, without writing, the refusals that a real run meets when it starts to write."""
    folder = nearest_folder(target.parent)
    if not os.access(folder, os.W_OK | os.X_OK):
        raise InputError(
            f"cannot write beside {target}: this user may not write in {folder}\n{_ELSEWHERE}"
        )
    if 0 < os.pathconf(folder, "PC_NAME_MAX") < len(os.fsencode(workspace_of(target).name)):
        raise InputError(
            f"cannot write beside {target}: its name is too long for that of its work folder\n"
            f"{_ELSEWHERE}"
        )
    _refuse_mount_points(due_paths)


def _refuse_mount_points(paths: Iterable[Path]) -> None:
    for path in paths:
        if os.path.ismount(path):
            raise InputError(
                f"{path} is a mount point, and cannot be replaced\nName a folder in it."
            )


class Workspace:
    def __init__(self, target: Path, units: Sequence[Sequence[str]]) -> None:
        """`units` has the names that each delivery takes in the target's parent."""
        self.target, self.parent, self.folder = target, target.parent, workspace_of(target)
        self._units = units
        self._lock = filelock.FileLock(self.folder / "lock")
        self._made = [path for path in target.parents if not os.path.exists(path)]
        self.notices: list[str] = []
        self.is_resumable = False
        """Whether the folder holds work that is worth keeping for another run."""

    def __enter__(self) -> Workspace:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._remove_links()
            self._lock.acquire(LOCK_SECONDS)
        except filelock.Timeout:
            raise InputError(f"another run is writing {self.target}\nWait for it to end.") from None
        except OSError as error:
            raise InputError(
                f"cannot write beside {self.target}: {error.strerror}\n{_ELSEWHERE}"
            ) from None
        self.is_resumable = any(self.folder.glob("*.journal"))
        try:
            self._settle_all()
        except BaseException:
            self._lock.release()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._settle_all()
            if not self.is_resumable:
                self.clear()
                (self.folder / "lock").unlink(missing_ok=True)
        finally:
            self._lock.release()
        for folder in (self.folder, *self._made):
            with suppress(OSError):  # not empty
                folder.rmdir()

    def _own_entries(self) -> list[Path]:
        return [path for path in self.folder.iterdir() if _OURS.fullmatch(path.name)]

    def _remove_links(self) -> None:
        """A run makes none, and writing through one would change something else."""
        for path in filter(Path.is_symlink, [self.folder / "lock", *self._own_entries()]):
            path.unlink()

    def clear(self, keep: Sequence[Path] = ()) -> None:
        # Journals first: one must never outlive the files that it vouches for.
        for path in sorted(self._own_entries(), key=lambda path: path.suffix != ".journal"):
            if path not in keep:
                shutil.rmtree(path) if path.is_dir() else path.unlink()

    def check_rename(self) -> None:
        """Object-store mounts cannot rename a folder, which is best known before a long write."""
        probe = self.folder / "probe"
        shutil.rmtree(probe, ignore_errors=True)  # that of a killed run
        (probe / "before").mkdir(parents=True)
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
        _refuse_mount_points(self.parent / name for names in self._units for name in names)

    def commit(self, staged: Path, names: Sequence[str]) -> None:
        """Moves the old aside, then the new in. The last name is the first out and the last in.

        The old lies in `leaving` while it moves, and in `left` once all of it has. So after a
        crash at any point, `_settle` can tell which files beside the target are old.
        """
        leaving, left = self._asides(names)
        leaving.mkdir()
        _move(reversed(names), self.parent, leaving)
        os.rename(leaving, left)
        _move(names, staged, self.parent)
        for folder in (self.parent, *(made.parent for made in self._made)):
            sync(folder)

    def discard(self, old: Path) -> None:
        """Renames first, so that nothing is ever found half deleted, or put back so."""
        replaced = self.folder / "replaced"
        shutil.rmtree(replaced, ignore_errors=True)
        with suppress(FileNotFoundError):  # It was set aside, or another node was quicker.
            os.rename(old, replaced)
        shutil.rmtree(replaced, ignore_errors=True)
        if replaced.exists():
            rest = Path(tempfile.mkdtemp(prefix="undeleted-", dir=self.folder))
            os.rename(replaced, rest)
            self.notices.append(f"some of the old target could not be deleted, and is in {rest}")

    def _asides(self, names: Sequence[str]) -> tuple[Path, Path]:
        return self.folder / f"{names[-1]}.leaving", self.folder / f"{names[-1]}.left"

    def _settle_all(self) -> None:
        for names in self._units:
            self._settle(names)

    def _settle(self, names: Sequence[str]) -> None:
        """Deletes an old target that has been replaced, and puts back one that has not."""
        leaving, left = self._asides(names)
        if left.exists() and os.path.lexists(self.parent / names[-1]):
            self.discard(left)
        elif left.exists():
            for companion in names[:-1]:
                (self.parent / companion).unlink(missing_ok=True)
            os.rename(left, leaving)
        if leaving.exists():
            _move(names, leaving, self.parent)
            leaving.rmdir()


def _move(names: Iterable[str], old_folder: Path, new_folder: Path) -> None:
    for name in names:
        if os.path.lexists(old_folder / name):
            os.rename(old_folder / name, new_folder / name)
