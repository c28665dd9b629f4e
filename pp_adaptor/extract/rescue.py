"""Says which files of an unreadable checkpoint to hide when only its weights are wanted.

A checkpoint that cannot be read is tried again without its optimizer's *slots*, such as Adam's
moments. The master weights and the moving averages are hidden only if that does not help, since a
target's weights may come from them.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from ..errors import InputError, list_some
from ..layouts.common.source import Source
from ..layouts.flex.dialect import EMA_FOLDER, MASTER_ENDING, MASTER_FOLDER
from ..layouts.flex.metadata import read_metadata
from ..layouts.flex.states import parse_slot_name
from ..model.dtypes import HALF
from ..model.model import Model

_SLOT_FILES = r"""
    (?!.*meta_state\.pdopt) .*\.pdopt         # meta_state.pdopt has the step and the random state.
  | optimizer_state (/.*)?
  | optimizer ([-.].*)? \.safetensors .*
  | master_weights (\.\w+)? \.safetensors (_shard_\d+)?     # One rank's are read with its slots.
"""
_MASTER_FILES = r"""
    master_weight (/.*)?
  | master_weights ([-.].*)? \.safetensors .*
"""
_SCHEDULER_FILE = r"scheduler\.pdparams"
_AVERAGE_FILES = r"ema_state (/.*)?"


class Attempt(NamedTuple):
    """An attempt to read a checkpoint hides its slots, and perhaps more."""

    hides_masters: bool
    hides_averages: bool

    def hide_state(self, source: Source) -> None:
        patterns = [_SLOT_FILES, _SCHEDULER_FILE]
        if self.hides_masters:
            patterns.append(_MASTER_FILES)
        if self.hides_averages:
            patterns.append(_AVERAGE_FILES)
        source.hide_files(re.compile("|".join(patterns), re.VERBOSE))
        source.hides_slots = True
        source.hides_masters = self.hides_masters


def list_attempts(complete: Source) -> Iterator[Attempt]:
    """Yields the attempts in order. `complete` is the checkpoint with no files hidden."""
    yield Attempt(hides_masters=False, hides_averages=False)
    yield Attempt(hides_masters=True, hides_averages=False)
    if EMA_FOLDER.rstrip("/") in complete.top_names:
        yield Attempt(hides_masters=False, hides_averages=True)
        yield Attempt(hides_masters=True, hides_averages=True)


def refuse_orphaned_slots(model: Model, source: Source) -> None:
    """Refuses optimizer slots that were read as weights because their parameters are unknown."""
    if not model.caveat or not model.caveat.is_contradicted:
        return
    keys = list(model.full_keys())
    slot_keys = [key for key in keys if parse_slot_name(key)]
    if 0 < len(slot_keys) < len(keys):
        raise InputError(f"{source}: nothing says whose state {list_some(slot_keys, most=2)} is")


def may_lack_weights(model: Model, rescued: Source, complete: Source) -> bool:
    """Tells whether hidden master weights may have stood in for weights that were not saved.

    A flex save may leave out every half-precision weight that has a master weight.
    """
    hidden_names = complete.files.keys() - rescued.files.keys()
    master_names = [name for name in hidden_names if name.startswith(MASTER_FOLDER)]
    if not master_names:
        return False
    for name in master_names:
        if name.endswith(".metadata"):
            with suppress(InputError, OSError):
                master_keys = read_metadata(complete.files[name]).tensors
                weight_keys = {key.removesuffix(f".{MASTER_ENDING}") for key in master_keys}
                return not weight_keys.issubset(model.full_keys())
    # The masters' keys are unreadable. If no weight is in half precision, all may be left out.
    return not any(parameter.main_tensor.dtype in HALF for _, parameter in model.parameters())
