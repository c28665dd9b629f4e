"""Reads the names that training jobs give to the folders of their saves, such as checkpoint-500."""

from __future__ import annotations

import re
from typing import NamedTuple

TRAINER_SERIES = "checkpoint"
"""The Trainers of PaddleFormers, PaddleNLP and transformers start their saves' names with this."""
EXPORT_SERIES = "hf_checkpoint"
"""PaddleFormers exports its weights in Hugging Face's form under this name, beside its saves."""

_STEP_NAME = re.compile(
    r"(?P<series>checkpoint|hf_checkpoint|ckpt|model|step|global_step|iter)[-_]?(?P<step>[0-9]+)"
)
_EPOCH_NAME = re.compile(r"epoch[-_]?(?P<epoch>[0-9]+)([-_]step[-_]?(?P<step>[0-9]+))?")
_TEMPORARY_MARK = re.compile(r"^\.?te?mp[-_.]|[-_.](te?mp|partial|incomplete)$")


class Progress(NamedTuple):
    """Progress says how far a job had come. PaddleFleetX counts its steps anew in each epoch."""

    epoch: int
    step: int


class SaveName(NamedTuple):
    """This is what the name of a save's folder tells."""

    series: str
    """`series` is the name without its numbers. All the saves of one job are in the same series."""
    progress: Progress
    is_temporary: bool
    """This is set for a name such as tmp-checkpoint-500, which a job renames once it has saved."""


def parse_save_name(name: str) -> SaveName | None:
    """Returns what a folder's name tells, or None if it is not that of a save."""
    plain_name, mark_count = _TEMPORARY_MARK.subn("", name.lower())
    is_temporary = mark_count > 0
    if match := _STEP_NAME.fullmatch(plain_name):
        progress = Progress(epoch=0, step=int(match["step"]))
        return SaveName(match["series"], progress, is_temporary)
    if match := _EPOCH_NAME.fullmatch(plain_name):
        series = "epoch_step" if match["step"] else "epoch"
        progress = Progress(epoch=int(match["epoch"]), step=int(match["step"] or 0))
        return SaveName(series, progress, is_temporary)
    return None
