"""Decides whether what lies in a target's place may be deleted. Only a checkpoint may."""

from __future__ import annotations

import filecmp
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..errors import InputError, some
from ..extract import extract
from ..formats.file_kinds import is_companion
from ..formats.manifest import MANIFEST, read_manifest
from ..hints import Hints
from ..layouts import is_tensor_file_of_any_layout
from ..merge.overlap import overlap
from ..model.notes import Notes


def why_kept(
    inputs: Sequence[Path], source_files: Mapping[str, Path], path: Path, is_file_due: bool
) -> str:
    """Empty where the path holds one checkpoint and nothing else."""
    if found := overlap(path, inputs):
        return f"this run reads {found[1]}"
    if not is_file_due and (not path.is_dir() or path.is_symlink()):
        return "it is no checkpoint folder"
    try:
        return _why_file_is_kept(path) if is_file_due else _why_folder_is_kept(path, source_files)
    except (InputError, OSError):
        return "it cannot be read as one checkpoint"


def _why_file_is_kept(path: Path) -> str:
    if path.name.endswith(MANIFEST):
        read_manifest(path)
        return ""
    weights = path.with_suffix(".pdparams") if path.suffix == ".pdopt" else path
    manifest = weights.with_name(f"{weights.name}.{MANIFEST}")
    own = (
        read_manifest(manifest).files
        if manifest.exists()
        else extract(weights, Hints(), Notes()).storage.taken_names
    )
    return "" if path.is_file() and path.name in own else f"{path.name} is not of that checkpoint"


def _why_folder_is_kept(root: Path, source_files: Mapping[str, Path]) -> str:
    own, others = _files_of_checkpoint(root), []
    for folder, folders, files in os.walk(root):
        paths = [Path(folder, name) for name in (*folders, *files)]
        if not all(os.access(p, os.R_OK | os.W_OK | os.X_OK) for p in (root, *paths) if p.is_dir()):
            return "it is write-protected"
        leaves = (path for path in paths if path.is_symlink() or not path.is_dir())
        others += [name for p in leaves if (name := p.relative_to(root).as_posix()) not in own]
    # A side file that the source still has, byte for byte, is about to be copied again.
    others = [
        name
        for name in others
        if name not in source_files or not filecmp.cmp(root / name, source_files[name], False)
    ]
    return f"it also holds {some(sorted(others))}" if others else ""


def _files_of_checkpoint(root: Path) -> set[str]:
    """A manifest vouches even for a target that is too damaged to be read."""
    if (root / MANIFEST).exists():
        names = list(read_manifest(root / MANIFEST).files)
        own = {MANIFEST, *filter(is_tensor_file_of_any_layout, names)}
    else:
        source = extract(root, Hints(), Notes()).storage
        names, own = list(source.files), set(source.taken_names)
    folders = {name.rpartition("/")[0] for name in own} | {""}
    return own | {n for n in names if is_companion(n) and n.rpartition("/")[0] in folders}
