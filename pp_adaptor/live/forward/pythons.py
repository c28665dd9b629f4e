"""Finds the Python interpreters that have a model's library: those of --python, or this one."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from functools import cache

from ...errors import InputError
from ...paths import AnyPath, expand_path

# This finds the packages without importing them, which would take seconds.
_LIST_MISSING_PACKAGES = (
    "import importlib.util, sys; "
    "print(*(name for name in sys.argv[1:] if importlib.util.find_spec(name) is None))"
)
_PATIENCE_S = 30


def resolve_pythons(paths: Sequence[AnyPath]) -> list[str]:
    """Returns the interpreters to try, in order. A folder stands for the environment in it."""
    pythons = []
    for path in map(expand_path, paths):
        if path.is_dir():
            path = path / "bin" / "python"
        python = shutil.which(path)
        if python is None:
            raise InputError(f"--python {path}: there is no such program")
        # Links are not followed, since a virtual environment's Python is a link to another.
        pythons.append(os.path.abspath(python))
    return list(dict.fromkeys([*pythons, sys.executable]))


def list_pythons_with(packages: Sequence[str], pythons: Sequence[str]) -> list[str]:
    """Returns the interpreters that have all the packages, and refuses if there is none."""
    suitable = [python for python in pythons if _has_packages(python, tuple(packages))]
    if not suitable:
        raise InputError(
            f"no Python at hand has {' and '.join(packages)}\n"
            "Pass --python with the interpreter of an environment that has."
        )
    return suitable


@cache
def _has_packages(python: str, packages: tuple[str, ...]) -> bool:
    command = [python, "-c", _LIST_MISSING_PACKAGES, *packages]
    try:
        listing = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_PATIENCE_S, check=True
        )
    except (OSError, subprocess.SubprocessError):
        raise InputError(f"--python {python}: it does not run as a Python") from None
    missing_packages = listing.stdout.strip()
    return not missing_packages
