"""Tells a finished checkpoint from one that a training job is still saving.

Each rank of a job writes its own files in its own time. So a save can look sound, as a smaller
checkpoint, while some ranks have not yet begun to write.
"""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from ..api.options import AdaptOptions
from ..extract import Extraction
from ..formats.file_kinds import holds_tensors
from ..formats.manifest import MANIFEST
from ..hints import Hints
from ..layouts import find_layout
from ..layouts.common.source import Source
from ..model.notes import Notes


def find_awaited_file(path: Path, options: AdaptOptions) -> str:
    """Names a file that a finished save of this layout has and this one lacks, or returns ""."""
    source = Source(path, Hints(), Notes())
    if MANIFEST in source.top_names:  # pp-adapt wrote it, so it appeared whole.
        return ""
    wants_optimizer = not options.weights_only
    return find_layout(source).find_awaited_file(source, wants_optimizer)


def find_sign_of_missing_ranks(
    checkpoint: Extraction, tensor_files_of_neighbours: Iterable[set[str]], options: AdaptOptions
) -> str | None:
    """Returns a reason to think that whole ranks are yet to be saved, if there is one.

    The neighbours are the checkpoints in the same folder, which are likely of the same job.
    """
    are_degrees_given = options.src_pp and options.src_mp and options.sharding
    if are_degrees_given:  # Reading the checkpoint has then checked that every rank is there.
        return None
    tensor_files = {name for name in checkpoint.storage.files if holds_tensors(name)}
    for files_of_neighbour in tensor_files_of_neighbours:
        if tensor_files < files_of_neighbour:  # The neighbour has all of these, and more.
            return "it has fewer files than another checkpoint here"
    if not options.src_pp and checkpoint.layout.may_lack_ranks(checkpoint.model, checkpoint.job):
        return "its last stages may be missing, which --src_pp would rule out"
    return None
