"""Finds the checkpoints under a watched folder, and the work that earlier runs left there."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ..errors import InputError
from ..formats.manifest import MANIFEST, read_manifest
from ..hints import Hints
from ..layouts import recognise_layout
from ..layouts.common.source import Source
from ..merge.workspace import workspace_of
from ..model.notes import Notes

DEEPEST = 3


def checkpoints(watched: Path, output: Path | None) -> list[Path]:
    """Each one once, under its own name rather than that of a link such as `latest`."""
    found = list(_search(watched, watched, output, 1))
    firsts: dict[Path, Path] = {}
    for path in sorted(found, key=lambda path: (path.resolve() != path, not _has_number(path))):
        firsts.setdefault(path.resolve(), path)
    return [path for path in found if firsts[path.resolve()] == path]


def _has_number(path: Path) -> bool:
    return any(map(str.isdigit, path.name))


def _search(folder: Path, watched: Path, output: Path | None, depth: int) -> Iterator[Path]:
    names = []
    with suppress(OSError):  # Jobs delete their old checkpoints.
        names = [name for name in os.listdir(folder) if not name.startswith(".")]
    # Shorter first, so that step_20 comes before step_100.
    for path in (folder / name for name in sorted(names, key=lambda name: (len(name), name))):
        if not os.path.isdir(path) or (output and path.resolve().is_relative_to(output)):
            continue
        try:
            if _is_own_target(path.resolve(), watched):
                continue
            is_checkpoint = bool(recognise_layout(Source(path, Hints(), Notes())))
        except (InputError, OSError):
            is_checkpoint = path.name != "lost+found"  # Trying it will say what is wrong.
        if is_checkpoint:
            yield path
        elif depth < DEEPEST:
            yield from _search(path, watched, output, depth + 1)


def _is_own_target(path: Path, watched: Path) -> bool:
    if not (path / MANIFEST).exists():
        return False
    source = read_manifest(path / MANIFEST).source
    if source.get("watched_folder") == os.path.relpath(watched, path.parent):
        return True
    paths = [str(text) for text in source.get("paths", ())]
    if any(text.startswith(f"{watched}{os.sep}") for text in paths):
        return True
    # A target that was put beside its source is named after it, wherever it has moved since.
    names = (text.rpartition(os.sep)[2] for text in paths)
    stem = next((name for name in names if path.name.startswith(f"{name}_")), None)
    return stem is not None and ("watched_folder" in source or stem in os.listdir(path.parent))


def workspaces(root: Path) -> list[Path]:
    """The hidden folders of conversions that were interrupted, or are still running."""
    pattern = workspace_of(Path("*")).name
    return sorted(path for depth in range(DEEPEST) for path in root.glob("*/" * depth + pattern))
