"""Turns paths as users type them into paths that can be used, or says what is wrong with them."""

import errno
import os
import re
import stat
from collections.abc import Sequence
from pathlib import Path

from .errors import InputError
from .text import is_plain_text

AnyPath = str | Path

# These match the start of a URL, such as s3://. A Path has already lost one of the two slashes.
_URL_IN_TEXT = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_URL_IN_PATH = re.compile(r"[a-z][a-z0-9+.-]+:/", re.IGNORECASE)


def expand_path(path: AnyPath) -> Path:
    """Returns the path with its ~ replaced. Refuses one that can name nothing on this machine."""
    text = str(path)
    url_pattern = _URL_IN_TEXT if isinstance(path, str) else _URL_IN_PATH
    if url_pattern.match(text):
        raise InputError(
            f"{text} is a URL, and pp-adapt works only on mounted file systems\n"
            "Use a local folder, and copy the files to or from it."
        )
    if not is_plain_text(text):
        raise InputError(f"{text!a}: the path is not plain text")
    try:
        return Path(text).expanduser()
    except RuntimeError:  # The path starts with ~NAME, and no user has that name.
        first_part, _, _ = text.partition("/")
        user_name = first_part.removeprefix("~")
        raise InputError(f"{text}: there is no user {user_name}") from None


def resolve_path(path: AnyPath) -> Path:
    """Returns the absolute path, with the links among its folders followed. It need not exist.

    A file that is a link keeps its own name, because in a model cache such links lead to files
    that are named by their hashes.
    """
    expanded_path = expand_path(path)
    _refuse_unreachable_path(expanded_path)
    if os.path.isfile(expanded_path):
        absolute_path = expanded_path.parent.resolve() / expanded_path.name
    else:
        absolute_path = expanded_path.resolve()
    # The current folder and the links have added names, which must be plain text too.
    return expand_path(absolute_path)


def _refuse_unreachable_path(path: Path) -> None:
    """Refuses a loop of links, a name that is too long, and a way through a broken link."""
    try:
        path.stat()
    except OSError as error:
        if error.errno in (errno.ELOOP, errno.ENAMETOOLONG):
            raise InputError(f"{path}: {error.strerror}") from None
        for step in (path, *path.parents):
            if os.path.islink(step) and not os.path.exists(step):
                raise InputError(f"{step}: it is a broken link\nIs its disk mounted?") from None


def read_small_file(path: Path) -> bytes:
    """Returns all the bytes of a file or of a pipe, such as the shell's <(...) makes.

    It does not wait for a pipe's writer that may never come, and refuses a device, which may have
    no end.
    """

    def open_without_waiting(name: str, flags: int) -> int:
        return os.open(name, flags | os.O_NONBLOCK)

    with open(path, "rb", opener=open_without_waiting) as file:
        mode = os.fstat(file.fileno()).st_mode
        is_pipe = stat.S_ISFIFO(mode)
        if not is_pipe and not stat.S_ISREG(mode):
            raise InputError(f"{path}: expected a file, found a device")
        os.set_blocking(file.fileno(), True)  # A writer that is there may take its time.
        data = file.read()
    if is_pipe and not data:
        raise InputError(
            f"{path}: it is a pipe with nothing left to read\n"
            "Save the text in a file, and pass that."
        )
    return data


def list_paths(paths: AnyPath | Sequence[AnyPath]) -> list[AnyPath]:
    """Returns one path or several as a list. None at all stands for the current folder."""
    if isinstance(paths, AnyPath):
        return [paths]
    return list(paths) or ["."]


def find_code_file(function: str) -> Path | None:
    """Returns the file of a function that is given as FILE.py:NAME, and None for MODULE:NAME."""
    file_or_module, _, _ = function.rpartition(":")
    if file_or_module.lower().endswith(".py"):
        return resolve_path(file_or_module)
    return None
