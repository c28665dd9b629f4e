"""Tells the weights of a flex checkpoint from their optimizer state."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from ...conventions.names import is_temporary
from ...model.files import FlexFiles
from ...model.model import MASTER, WEIGHT
from ..common.optimizer_file import MASTERS, split_slot
from .dialect import MASTER_ROLE
from .gather import Gathered

_ANY_SLOT = re.compile(r"_?[a-z][a-z0-9_]*_\d+")
_USUAL_SLOT = re.compile(r"(?:moment\d?(?:_max)?|beta\d_pow_acc|velocity)_\d+")
NAMED_SLOT = re.compile(rf"(.+?)(?:_fp32_master_\d+)?_{_USUAL_SLOT.pattern}")
_DEEPEST_NESTING = 2

TensorsByRole = dict[str, Gathered]
"""One parameter's tensors, by role."""


class _Slot(NamedTuple):
    owner: str
    role: str
    group: str
    """The dictionary that it was nested in."""
    master_suffix: str = ""


def by_parameter(
    tensors: Mapping[str, Gathered], masters: Collection[str]
) -> tuple[dict[str, TensorsByRole], FlexFiles]:
    """Each parameter's tensors, and how their keys were spelled.

    `masters` are the keys that lay in a folder of master weights.
    """
    by_key = _slots_by_key(tensors, masters)
    by_name = _slots_by_name({key: g for key, g in tensors.items() if key not in by_key})
    slots = by_key | by_name
    weights = {key: gathered for key, gathered in tensors.items() if key not in slots}
    weights_in = _weights_group(weights, is_by_name=bool(by_name))
    prefix = f"{weights_in}." if weights_in else ""

    states: dict[str, TensorsByRole] = defaultdict(dict)
    for key, gathered in weights.items():
        states[key.removeprefix(prefix)][WEIGHT] = gathered
    for key, slot in slots.items():
        states[slot.owner.removeprefix(prefix)][slot.role] = tensors[key]

    files = FlexFiles(weights_group=weights_in)
    if slots:
        files = replace(
            files,
            saved_state_by="name" if by_name else "key",
            state_group=next(iter(slots.values())).group,
        )
    mastered = {slot.owner for slot in by_name.values() if slot.role == MASTER}
    for slot in by_name.values():
        if slot.role != MASTER and slot.owner in mastered:
            files = replace(files, master_suffix=slot.master_suffix)
    return states, files


def tensor_name(state: TensorsByRole) -> str:
    """Some jobs save weights under throw-away names, but their slots still show the real one."""
    shown = (found[1] for g in state.values() if (found := NAMED_SLOT.fullmatch(g.name)))
    return next(shown, state[WEIGHT].name if WEIGHT in state else "")


def _weights_group(weights: Mapping[str, Gathered], *, is_by_name: bool) -> str:
    groups = {gathered.group for gathered in weights.values()}
    if len(groups) == 1 and (group := groups.pop()):
        return group
    # Paddle loads only flat dictionaries, so some jobs join the nested keys themselves.
    is_joined = is_by_name and all(key.startswith("model.") for key in weights)
    return "model" if is_joined else ""


def _slots_by_key(tensors: Mapping[str, Gathered], masters: Collection[str]) -> dict[str, _Slot]:
    """Those spelled <the weight's key>.moment1_0."""
    inner = {gathered.nesting[-1]: key for key, gathered in tensors.items()}
    slots = {}
    for key, gathered in tensors.items():
        stem, _, role = gathered.nesting[-1].rpartition(".")
        has_kin = stem in inner or f"{stem}.moment1_0" in inner or key in masters
        if stem and (_USUAL_SLOT.fullmatch(role) or (has_kin and _ANY_SLOT.fullmatch(role))):
            role = MASTER if role == MASTER_ROLE else role
            slots[key] = _Slot(inner.get(stem, stem), role, gathered.group)
    return slots


def _slots_by_name(tensors: Mapping[str, Gathered]) -> dict[str, _Slot]:
    """The name table in the data files is the only link from such a slot to its weight."""
    owners: dict[str, str] = {}
    for key, gathered in tensors.items():
        is_state = key.endswith(gathered.name) or MASTERS in key.split(".")
        if not is_state and not is_temporary(gathered.name):
            owners.setdefault(gathered.name, key)
    return {key: slot for key in tensors if (slot := _named_slot(key, owners))}


def _named_slot(key: str, owners: Mapping[str, str]) -> _Slot | None:
    parts = key.split(".")
    for depth in range(min(len(parts), _DEEPEST_NESTING + 1)):
        group, rest = ".".join(parts[:depth]), ".".join(parts[depth:])
        first, _, name = rest.partition(".")
        if first == MASTERS and name in owners:
            return _Slot(owners[name], MASTER, group)
        if found := split_slot(rest, owners):
            name, master_suffix, role = found
            return _Slot(owners[name], role, group, master_suffix)
    return None
