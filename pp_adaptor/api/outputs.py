"""Every file of a target: the layout's own, and the source's side files."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from ..errors import InputError, some
from ..formats.file_kinds import holds_tensors, is_of_one_rank
from ..formats.output import OutputFile
from ..layouts import LAYOUTS, is_tensor_file_of_any_layout
from ..layouts.layout import Writing
from ..layouts.single import target_file
from ..model.checkpoint import Checkpoint
from ..model.notes import Notes
from ..options import AdaptOptions

_TRAINING_ONLY = re.compile(r"trainer_state\..*|training_args\.bin|scaler\.pdparams|.*\.pdopt")
_OTHER_CHECKPOINT = re.compile(r"checkpoint-\d+/")


def target_files(
    source: Checkpoint,
    paths: Mapping[str, Path],
    target: Checkpoint,
    options: AdaptOptions,
    notes: Notes,
) -> tuple[list[OutputFile], list[str]]:
    """The files, and the advice on how to go on from them."""
    layout, is_own = LAYOUTS[target.layout], re.compile(LAYOUTS[source.layout].own_files).fullmatch
    own = {name: data for name, data in source.side_files.items() if is_own(name)}
    others = {name: data for name, data in source.side_files.items() if name not in own}
    writing = Writing(source, options, notes, own if source.layout == target.layout else {}, paths)
    files = {file.path: file for file in layout.write(target, writing)}
    stale = [name for name in own if name not in files]
    is_taken = re.compile(layout.own_files).fullmatch
    for name in others:
        is_unwanted = not layout.holds_optimizer(options) and _TRAINING_ONLY.fullmatch(name)
        if (
            name in files
            or _OTHER_CHECKPOINT.match(name)
            or is_unwanted
            or is_taken(name)
            or is_tensor_file_of_any_layout(name)
            or target_file(options)
        ):
            stale.append(name)
        else:
            files[name] = writing.copy(name, name)
    _check_copies(files.values(), source.degrees != target.degrees, notes)
    if stale:
        kinds = dict.fromkeys(re.sub(r"(?<=_)\d+", "*", name) for name in stale)
        notes.notice(f"left out, as they would be stale in the target: {some(kinds, 6)}")
    return list(files.values()), layout.advise(target, writing)


def _check_copies(files: Iterable[OutputFile], are_ranks_new: bool, notes: Notes) -> None:
    copies = [file for file in files if file.copy_of]
    if closed := [file.copy_of for file in copies if not os.access(file.copy_of, os.R_OK)]:
        raise InputError(f"{some(dict.fromkeys(closed))}: this user may not read it")
    names = [file.path for file in copies if not file.path.startswith("mp_")]
    if tensors := list(filter(holds_tensors, names)):
        notes.notice(f"these may hold tensors, but are copied unconverted: {some(tensors)}")
    if are_ranks_new and (of_ranks := [n for n in names if is_of_one_rank(n) and n not in tensors]):
        notes.notice(
            f"these seem to belong to the old ranks, but are copied unconverted: {some(of_ranks)}"
        )
