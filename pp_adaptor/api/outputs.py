"""Every file of a target: the layout's own, and the source's side files."""

from __future__ import annotations

import re

from ..errors import some
from ..formats.output import OutputFile
from ..layouts import LAYOUTS
from ..layouts.layout import Writing
from ..layouts.single import target_file
from ..model.checkpoint import Checkpoint
from ..model.notes import Notes
from ..options import AdaptOptions

_TRAINING_ONLY = re.compile(r"trainer_state\..*|training_args\.bin|scaler\.pdparams|.*\.pdopt")
_OTHER_CHECKPOINT = re.compile(r"checkpoint-\d+/")


def target_files(
    source: Checkpoint, target: Checkpoint, options: AdaptOptions, notes: Notes
) -> tuple[list[OutputFile], list[str]]:
    """The files, and the advice on how to go on from them."""
    layout, is_own = LAYOUTS[target.layout], re.compile(LAYOUTS[source.layout].own_files).fullmatch
    own = {name: data for name, data in source.side_files.items() if is_own(name)}
    others = {name: data for name, data in source.side_files.items() if name not in own}
    writing = Writing(source, options, notes, own if source.layout == target.layout else {})
    files = {file.path: file for file in layout.write(target, writing)}
    stale = [name for name in own if name not in files]
    is_taken = re.compile(layout.own_files).fullmatch
    for name, data in others.items():
        is_unwanted = not layout.holds_optimizer(options) and _TRAINING_ONLY.fullmatch(name)
        if (
            name in files
            or _OTHER_CHECKPOINT.match(name)
            or is_unwanted
            or is_taken(name)
            or target_file(options)
        ):
            stale.append(name)
        else:
            files[name] = OutputFile(name, [data])
    if stale:
        kinds = dict.fromkeys(re.sub(r"(?<=_)\d+", "*", name) for name in stale)
        notes.notice(f"left out, as they would be stale in the target: {some(kinds, 6)}")
    return list(files.values()), layout.advise(target, writing)
