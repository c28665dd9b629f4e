"""Recognises what paddle.jit.save and save_inference_model write, which is no checkpoint."""

import os
from collections.abc import Iterable
from pathlib import Path

from ..errors import InputError

_SUFFIXES = (".pdiparams", ".pdmodel")
_PROGRAM_START = b'{"base_code":'
_REMEDY = (
    "pp-adapt reads training checkpoints. Pass the one that it was made from, or in Paddle save "
    "paddle.jit.load(PREFIX).state_dict() with paddle.save."
)


def refuse_inference_file(path: Path) -> None:
    """A pickle is let through, whatever its name."""
    with path.open("rb") as file:
        head = file.read(len(_PROGRAM_START))
    is_pickle = head.startswith(b"\x80")
    has_suffix = path.suffix.lower() in _SUFFIXES
    if head == _PROGRAM_START or (has_suffix and not is_pickle):
        raise InputError(f"{path}: it is part of an inference model\n{_REMEDY}")


def refuse_inference_folder(folder: str, names: Iterable[str]) -> None:
    """This is for a folder in which no checkpoint was found."""
    for name in names:
        if name.lower().endswith(_SUFFIXES):
            raise InputError(f"{folder}: it holds an inference model, {name}\n{_REMEDY}")


def refuse_inference_prefix(path: Path) -> None:
    """Paddle's own functions name such a model by its files' path without the suffix."""
    if any(os.path.isfile(f"{path}{suffix}") for suffix in _SUFFIXES):
        raise InputError(f"{path}: it names an inference model\n{_REMEDY}")
