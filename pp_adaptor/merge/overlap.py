"""Keeps what a run writes apart from what it reads."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from ..errors import InputError

Relation = Literal["is", "lies inside", "holds"]


def overlap(path: Path, others: Iterable[Path]) -> tuple[Relation, Path] | None:
    """By identity on disk, which links, bind mounts and letter case cannot hide."""
    own, above = _identities([path]), _identities(path.parents)
    for other in _with_folders_between(others):
        identity = _identities([other])
        if identity & own:
            return "is", other
        if identity & above:
            return "lies inside", other
        if own and own & _identities({*other.parents, *other.resolve().parents}):
            return "holds", other
    return None


def refuse_overlap(path: Path, sources: Iterable[Path], what: str = "the target") -> None:
    if found := overlap(path, sources):
        raise InputError(
            f"{what} {path} {found[0]} the source {found[1]}\n"
            "The source is never touched. Choose a path beside it."
        )


def _identities(paths: Iterable[Path]) -> set[tuple[int, int]]:
    stats = (path.stat() for path in paths if os.path.exists(path))
    return {(stat.st_dev, stat.st_ino) for stat in stats}


def _with_folders_between(sources: Iterable[Path]) -> list[Path]:
    """A folder between a source and one of its files may be a link to somewhere else."""
    given = dict.fromkeys(sources)
    folders = dict.fromkeys(folder for source in given for folder in source.parents)
    return [*given, *(folder for folder in folders if any(p in given for p in folder.parents))]
