"""Paths as users type them."""

import errno
import os
import re
import stat
from collections.abc import Sequence
from pathlib import Path

from .errors import InputError
from .text import is_plain_text

AnyPath = str | Path

_URL = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_URL_IN_A_PATH = re.compile(r"[a-z][a-z0-9+.-]+:/", re.IGNORECASE)  # A Path has lost one slash.


def expanded(path: AnyPath) -> Path:
    """The path with its ~ replaced. Refuses what cannot name anything on this machine."""
    text = str(path)
    if (_URL if isinstance(path, str) else _URL_IN_A_PATH).match(text):
        raise InputError(
            f"{text} is a URL, and pp-adapt works only on mounted file systems\n"
            "Use a local folder, and copy the files to or from it."
        )
    if not is_plain_text(text):
        raise InputError(f"{text!a}: the path is not plain text")
    try:
        return Path(text).expanduser()
    except RuntimeError:
        raise InputError(f"{text}: there is no user {text.partition('/')[0][1:]}") from None


def _is_broken_link(path: Path) -> bool:
    return os.path.islink(path) and not os.path.exists(path)


def absolute(path: AnyPath) -> Path:
    """Resolves the folders, but keeps a file's own name: a model cache is made of links."""
    found = expanded(path)
    try:
        found.stat()
    except OSError as error:
        if error.errno in (errno.ELOOP, errno.ENAMETOOLONG):
            raise InputError(f"{found}: {error.strerror}") from None
        if link := next((p for p in (found, *found.parents) if _is_broken_link(p)), None):
            raise InputError(f"{link}: it is a broken link\nIs its disk mounted?") from None
    is_file = os.path.isfile(found)
    return expanded(found.parent.resolve() / found.name if is_file else found.resolve())


def read_small_file(path: Path) -> bytes:
    """This reads a pipe, as from <(...), but does not wait for a writer that may never come."""

    def open_without_waiting(name: str, flags: int) -> int:
        return os.open(name, flags | os.O_NONBLOCK)

    with open(path, "rb", opener=open_without_waiting) as file:
        mode = os.fstat(file.fileno()).st_mode
        if not (stat.S_ISREG(mode) or stat.S_ISFIFO(mode)):
            raise InputError(f"{path}: expected a file, found a device")
        os.set_blocking(file.fileno(), True)
        data = file.read()
    if stat.S_ISFIFO(mode) and not data:
        raise InputError(
            f"{path}: it is a pipe with nothing left to read\n"
            "Save the text in a file, and pass that."
        )
    return data


def as_list(paths: AnyPath | Sequence[AnyPath]) -> list[AnyPath]:
    return [paths] if isinstance(paths, AnyPath) else list(paths) or ["."]


def code_file(function: str) -> Path | None:
    """The file in FILE.py:FUNCTION. None for module:function."""
    place = function.rpartition(":")[0]
    return absolute(place) if place.lower().endswith(".py") else None
