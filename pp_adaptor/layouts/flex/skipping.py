"""This module picks the keys to pass over when only a flex checkpoint's weights are wanted.

A plain job saves its optimizer state in the same files as its weights, so damaged state cannot be
set aside file by file. We look only at the keys, since all else about a tensor may be damaged.
`nested_keys` has, for each key, the keys of the nested dictionaries that it was joined from.
"""

from __future__ import annotations

from collections.abc import Mapping

from ..common.optimizer_file import MASTERS
from .dialect import MASTER_ENDING
from .states import POSSIBLE_SLOT, parse_slot_name


def choose_skipped_keys(nested_keys: Mapping[str, tuple[str, ...]], with_masters: bool) -> set[str]:
    """Returns the keys of the optimizer's slots, and with `with_masters` those of master weights.

    State under the key of a weight that was not saved is never skipped, since it is the only sign
    of that weight.
    """
    innermost_keys = {parts[-1] for parts in nested_keys.values()}
    slots = set()
    masters = set()
    for key, parts in nested_keys.items():
        stem, _, role = parts[-1].rpartition(".")
        extends_weight_key = stem in innermost_keys and POSSIBLE_SLOT.fullmatch(role)
        if MASTERS in key.split(".") or (extends_weight_key and role == MASTER_ENDING):
            masters.add(key)
        elif extends_weight_key or parse_slot_name(key):
            slots.add(key)
    weight_count = len(nested_keys) - len(slots) - len(masters)
    # If there are fewer weights than master weights, some masters stand in for missing weights.
    if with_masters and weight_count >= len(masters):
        return slots | masters
    return slots
