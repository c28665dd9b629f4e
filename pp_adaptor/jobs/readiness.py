"""Tells a finished checkpoint from one that a job is still saving. No job says so itself."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from ..errors import InputError, reading
from ..extract import Extraction, extract
from ..layouts.fleet import META
from ..layouts.side_files import SCHEDULER
from ..model.notes import Notes
from ..options import AdaptOptions


def read_finished(path: Path, options: AdaptOptions) -> Extraction:
    """Raises InputError while a file is missing, cut short, or at odds with another."""
    with reading():
        found = extract(path, options, Notes())
    checkpoint, names = found.checkpoint, found.source.files
    if not checkpoint.has_optimizer:
        if found.layout.holds_optimizer(AdaptOptions()) and not options.weights_only:
            raise InputError(f"{path}: it has no optimizer state yet\nOr pass --weights_only.")
    elif found.layout.is_for_trainer and SCHEDULER not in names:
        raise InputError(f"{path}: it has no {SCHEDULER} yet")
    elif checkpoint.layout == "fleet" and not any(name.endswith(META) for name in names):
        raise InputError(f"{path}: it has no {META} yet")
    return found


def doubt(found: Extraction, others: Iterable[set[str]], options: AdaptOptions) -> str | None:
    """Why whole ranks may be yet to come. `others` has the file names of its neighbours."""
    checkpoint, names = found.checkpoint, set(found.source.files)
    if options.src_pp and options.src_mp and options.sharding:
        return None
    if any(names < other for other in others):
        return "it has fewer files than another checkpoint here"
    ends_in_block = checkpoint.layers[-1].index in checkpoint.blocks
    is_one_rank = checkpoint.degrees.world_size == 1 and checkpoint.indexed
    if checkpoint.layout == "fleet" and not options.src_pp and (ends_in_block or is_one_rank):
        return "its last stages may be missing, which --src_pp would rule out"
    return None
