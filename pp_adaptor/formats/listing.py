"""This module lists the files in a checkpoint's folders, whatever its layout is."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from ..text import is_plain_text


def list_files(roots: Iterable[Path], known_files: Mapping[str, Path]) -> dict[str, Path]:
    """Returns every readable file under the roots, by its relative path.

    Names with control characters are left out, and links to folders are not followed.
    `known_files` adds what a reader has found behind such links, or beside a checkpoint that is
    one file.
    """
    files = dict(known_files)
    for root in roots:
        for folder, _, file_names in os.walk(root):
            for file_name in file_names:
                path = Path(folder, file_name)
                name = path.relative_to(root).as_posix()
                if is_plain_text(name) and _is_readable_file(path):
                    files.setdefault(name, path)
    return dict(sorted(files.items()))


def measure_files(files: Mapping[str, Path]) -> dict[str, int]:
    """Returns the size of each file that still exists: a running job may rotate its logs."""
    sizes = {}
    for name, path in files.items():
        with suppress(FileNotFoundError):
            sizes[name] = path.stat().st_size
    return sizes


def _is_readable_file(path: Path) -> bool:
    return os.path.isfile(path) and os.access(path, os.R_OK)
