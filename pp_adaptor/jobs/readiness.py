"""Tells a finished checkpoint from one that a job is still saving."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from ..extract import Extraction
from ..formats.file_kinds import holds_tensors
from ..formats.manifest import MANIFEST
from ..layouts import find_layout
from ..layouts.source import Source
from ..model.notes import Notes
from ..options import AdaptOptions


def missing_sign(path: Path, options: AdaptOptions) -> str:
    """What the layout's own trainer writes before a save is finished, and this one lacks."""
    source = Source(path, options, Notes())
    if MANIFEST in source.names:  # It appeared whole.
        return ""
    return find_layout(source).awaited(source, not options.weights_only)


def doubt(found: Extraction, others: Iterable[set[str]], options: AdaptOptions) -> str | None:
    """Why whole ranks may be yet to come. `others` has its neighbours' tensor files."""
    checkpoint = found.checkpoint
    names = {name for name in found.source.files if holds_tensors(name)}
    if options.src_pp and options.src_mp and options.sharding:
        return None
    if any(names < other for other in others):
        return "it has fewer files than another checkpoint here"
    ends_in_block = checkpoint.layers[-1].index in checkpoint.blocks
    is_one_rank = checkpoint.degrees.world_size == 1 and checkpoint.indexed
    if checkpoint.layout == "fleet" and not options.src_pp and (ends_in_block or is_one_rank):
        return "its last stages may be missing, which --src_pp would rule out"
    return None
