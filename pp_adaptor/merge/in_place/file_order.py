"""Says in which order a target's files appear, so that no loader takes it for complete too soon.

A loader looks for an index, metadata or a signal file, if its layout has one. Otherwise it looks
for the weights, and some loaders continue without optimizer state if they find none.
"""

from __future__ import annotations

import re
from enum import IntEnum

from ...formats.file_kinds import holds_tensors

_OPTIMIZER_STATE = re.compile(r"(optimizer|master_weight|ema).*|.*\.pdopt")
_INDEX = re.compile(r".*\.index\.(.*\.)?json|.*\.metadata|model_meta\.json")
_SIGNAL = re.compile(
    r"""
      saved_signal_\d+ | \.\w+\.done\.-?\d+ | \.checkpoint_done
    | trainer_state\.(json|bin) | (.*/)?meta_state\.pdopt
    """,
    re.VERBOSE,
)


class Turn(IntEnum):
    """A turn is a group of files. All of them are written before any file of the next turn."""

    OTHER_FILES = 0
    WEIGHTS = 1
    OPTIMIZER_INDEX = 2
    MODEL_INDEX = 3
    SIGNALS = 4


def find_turn(name: str) -> Turn:
    """Returns the turn of the file that has this path in the target."""
    is_of_optimizer = _OPTIMIZER_STATE.fullmatch(name) is not None
    if _SIGNAL.fullmatch(name):
        return Turn.SIGNALS
    if _INDEX.fullmatch(name):
        return Turn.OPTIMIZER_INDEX if is_of_optimizer else Turn.MODEL_INDEX
    if holds_tensors(name) and not is_of_optimizer:
        return Turn.WEIGHTS
    return Turn.OTHER_FILES
