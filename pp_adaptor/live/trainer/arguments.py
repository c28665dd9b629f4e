"""Reads what a running Trainer's arguments say about resuming, and refuses what cannot be done."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...errors import InputError, refusing_unreadable_files
from ...extract import Extraction
from ...extract.runs import Run
from ...extract.save_choice import take_last_save
from ...model.notes import Notes
from ...paths import AnyPath, resolve_location
from .hooks import CONVERT_INSTEAD

_PURPOSE_BY_REFUSED_ARGUMENT = {
    "enable_auto_parallel": "load into a model under auto parallel",
    "aoa_config": "apply such statements",
    "sharded_model_from_ema": "load the moving averages in place of the weights",
}


def choose_checkpoint(requested: Any, args: Any) -> Any:
    """Returns a path, True for the last save, or None for a fresh start.

    `requested` is the argument of `train`.
    """
    if requested is None:
        requested = args.resume_from_checkpoint
    return requested or None


def find_last_save(args: Any, notes: Notes) -> Sequence[AnyPath]:
    """Returns the last finished save in the job's output folder.

    The folder may also hold the final weights of a job that has ended. If we passed on the folder's
    own path, those weights would be loaded, and training would start again at step 0.
    """
    with refusing_unreadable_files():
        run = Run([resolve_location(args.output_dir)], prefers_exports=False)
        return take_last_save(run, notes).paths


def refuse_unsupported_arguments(args: Any) -> None:
    """Refuses an argument that only the Trainer's own loading obeys."""
    for name, purpose in _PURPOSE_BY_REFUSED_ARGUMENT.items():
        if getattr(args, name, None):
            raise InputError(
                f"{name} is set, but pp_adaptor.enable cannot {purpose}\n{CONVERT_INSTEAD}"
            )


def refuse_losing_averages(args: Any, extraction: Extraction) -> None:
    """Refuses to go on without the moving averages (EMA) of the weights, if the job keeps them."""
    keeps_averages = getattr(args, "zcc_save_ema_coef", None) is not None
    # They are in the folder ema_state, or in files such as ema.tp00.pdopt.
    has_averages = any(name.startswith(("ema_state/", "ema.")) for name in extraction.storage.files)
    if keeps_averages and has_averages:
        raise InputError(
            "zcc_save_ema_coef is set, but pp_adaptor.enable cannot restore the moving averages "
            f"in {extraction.storage}\n{CONVERT_INSTEAD}"
        )
