"""Decides whether what lies in a target's place may be deleted. Only a checkpoint may."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from ..errors import InputError, some
from ..extract import extract
from ..formats.file_kinds import is_companion, is_loose
from ..formats.manifest import MANIFEST, read_manifest
from ..merge.overlap import overlap
from ..model.notes import Notes
from ..options import Hints


def why_kept(inputs: Sequence[Path], path: Path, is_file_due: bool) -> str:
    """Empty where the path holds one checkpoint and nothing else."""
    if found := overlap(path, inputs):
        return f"this run reads {found[1]}"
    if is_file_due:
        return "" if path.is_file() else "it is no checkpoint file"
    if not path.is_dir() or path.is_symlink():
        return "it is no checkpoint folder"
    try:
        return _why_folder_is_kept(path)
    except (InputError, OSError):
        return "it cannot be read as one checkpoint"


def _why_folder_is_kept(root: Path) -> str:
    own, others = _files_of_checkpoint(root), []
    for folder, folders, files in os.walk(root):
        paths = [Path(folder, name) for name in (*folders, *files)]
        if not all(os.access(p, os.R_OK | os.W_OK | os.X_OK) for p in (root, *paths) if p.is_dir()):
            return "it is write-protected"
        leaves = (path for path in paths if path.is_symlink() or not path.is_dir())
        others += [name for p in leaves if (name := p.relative_to(root).as_posix()) not in own]
    return f"it also holds {some(sorted(others))}" if others else ""


def _files_of_checkpoint(root: Path) -> set[str]:
    if not (root / MANIFEST).exists():
        source = extract(root, Hints(), Notes()).source
        in_its_folders = {name.rpartition("/")[0] for name in source.taken} | {""}
        companions = (n for n in source.files if n.rpartition("/")[0] in in_its_folders)
        return {*source.taken, *filter(is_companion, companions)}
    # A manifest vouches even for a damaged target, but not for notes that were edited in it.
    records = read_manifest(root / MANIFEST).files
    files = (path for path in root.rglob("*") if path.is_file())
    sizes = {path.relative_to(root).as_posix(): path.stat().st_size for path in files}
    return {MANIFEST, *(n for n, r in records.items() if not is_loose(n) or sizes.get(n) == r.size)}
