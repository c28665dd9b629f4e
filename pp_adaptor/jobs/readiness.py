"""Tells a finished checkpoint from one that a job is still saving."""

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


def missing_sign(path: Path, options: AdaptOptions) -> str:
    """What the layout's own trainer writes before a save is finished, and this one lacks."""
    source = Source(path, Hints(), Notes())
    if MANIFEST in source.top_names:  # It appeared whole.
        return ""
    return find_layout(source).awaited(source, not options.weights_only)


def doubt(found: Extraction, others: Iterable[set[str]], options: AdaptOptions) -> str | None:
    """Why whole ranks may be yet to come. `others` has its neighbours' tensor files."""
    names = {name for name in found.storage.files if holds_tensors(name)}
    if options.src_pp and options.src_mp and options.sharding:
        return None
    if any(names < other for other in others):
        return "it has fewer files than another checkpoint here"
    if not options.src_pp and found.layout.may_lack_ranks(found.model, found.job):
        return "its last stages may be missing, which --src_pp would rule out"
    return None
