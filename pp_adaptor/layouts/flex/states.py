"""This module separates the weights of a flex checkpoint from their optimizer state.

A flex checkpoint, which `paddle.distributed.save_state_dict` writes, has only tensors under keys.
A *slot* is one of the optimizer's tensors for a parameter. Jobs save slots in one of two ways:

- *Keyed state*, the usual way, extends the weight's key: `fc.weight.moment1_0`. The master weight
  is `fc.weight.w_0`.
- *Named state*, in sharding stage 3, extends the tensor name that Paddle has generated for the
  weight: `opt.linear_0.w_0_moment1_0`.

A *group*, such as `opt` there, is a dictionary in which the job has nested a state dict. A
*temporary* name is one that Paddle gives to any tensor, so it identifies no parameter.

A `GatheredTensor` is a whole tensor with its tensor name (`name`), its `group`, and the path of
dictionary keys that leads to it (`nested_keys`).
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from ...conventions.names import is_temporary
from ...model.files import FlexFiles
from ...model.model import MASTER, WEIGHT
from ..common.optimizer_file import MASTERS, parse_slot_key
from .dialect import MASTER_ENDING
from .gather import GatheredTensor

_COMMON_SLOT = re.compile(r"(?:moment\d?(?:_max)?|beta\d_pow_acc|velocity)_\d+")
"""This matches the slots of Adam and Momentum, such as `moment1_0` and `beta2_pow_acc_0`."""
POSSIBLE_SLOT = re.compile(r"_?[a-z][a-z0-9_]*_\d+")
"""This matches a slot of any optimizer, but also the last word of some weights' keys."""
_SLOT_NAME = re.compile(rf"(?P<weight_name>.+?)(?:_fp32_master_\d+)?_{_COMMON_SLOT.pattern}")
"""This matches the tensor name of a common slot, such as `linear_0.w_0_moment1_0`."""

_MAX_GROUP_DEPTH = 2
"""A group of named state has at most this many components. `a.b` has two."""

TensorsByRole = dict[str, GatheredTensor]
"""These are one parameter's tensors. A role is WEIGHT, MASTER, EMA or the name of a slot."""


class _StateKey(NamedTuple):
    """A state key is the key of a slot or of a master weight, taken apart."""

    weight_key: str
    role: str
    group: str
    master_suffix: str = ""
    """This stands between the weight's tensor name and the role, as `_fp32_master_0` does."""


def group_by_parameter(
    tensors: Mapping[str, GatheredTensor],
    master_keys: Collection[str],
    skipped_keys: Collection[str],
) -> tuple[dict[str, TensorsByRole], FlexFiles]:
    """Returns each parameter's tensors under its key, and how the job forms its keys.

    `master_keys` are the keys that lay in a folder of master weights, and `skipped_keys` are those
    of state that was passed over.
    """
    keyed_state = _find_state_by_key(tensors, master_keys)
    other_tensors = {key: tensor for key, tensor in tensors.items() if key not in keyed_state}
    named_state = _find_state_by_name(other_tensors)
    weights = {key: tensor for key, tensor in other_tensors.items() if key not in named_state}
    has_named_state = bool(named_state) or any(map(parse_slot_name, skipped_keys))
    weights_group = _find_weights_group(weights, has_named_state=has_named_state)
    prefix = f"{weights_group}." if weights_group else ""

    states: dict[str, TensorsByRole] = defaultdict(dict)
    for key, weight in weights.items():
        states[key.removeprefix(prefix)][WEIGHT] = weight
    for key, state_key in (keyed_state | named_state).items():
        states[state_key.weight_key.removeprefix(prefix)][state_key.role] = tensors[key]
    files = _describe_files(weights_group, list(keyed_state.values()), list(named_state.values()))
    return states, files


def find_tensor_name(state: TensorsByRole) -> str:
    """Returns the tensor name of a parameter's weight, or "" if nothing shows it.

    Some jobs save weights under temporary names, but their slots still show the real one.
    """
    for gathered in state.values():
        if weight_name := parse_slot_name(gathered.name):
            return weight_name
    return state[WEIGHT].name if WEIGHT in state else ""


def parse_slot_name(name: str) -> str | None:
    """Returns the weight's tensor name from that of one of its common slots, and otherwise None."""
    if name.endswith((".weight", ".w_0")):  # This spares most names the expression.
        return None
    match = _SLOT_NAME.fullmatch(name)
    return match["weight_name"] if match else None


def _describe_files(
    weights_group: str, keyed_state: list[_StateKey], named_state: list[_StateKey]
) -> FlexFiles:
    """Returns the settings under which a target's keys would look like these."""
    files = FlexFiles(weights_group=weights_group)
    all_state = keyed_state + named_state
    if not all_state:
        return files
    files = replace(files, state_group=all_state[0].group)
    if not named_state:
        return replace(files, saved_state_by="key")
    return replace(files, saved_state_by="name", master_suffix=_find_master_suffix(named_state))


def _find_master_suffix(named_state: list[_StateKey]) -> str | None:
    """Returns the suffix in the slots of parameters that have a master weight, if there are any.

    That is `_fp32_master_0` in `linear_0.w_0_fp32_master_0_moment1_0`. The last such slot decides.
    """
    keys_with_master = {state.weight_key for state in named_state if state.role == MASTER}
    for state in reversed(named_state):
        if state.role != MASTER and state.weight_key in keys_with_master:
            return state.master_suffix
    return None


def _find_weights_group(weights: Mapping[str, GatheredTensor], *, has_named_state: bool) -> str:
    """Returns the group that all the weights are nested in, or "" if there is none."""
    groups = {weight.group for weight in weights.values()}
    if len(groups) == 1 and "" not in groups:
        return groups.pop()
    # Paddle loads only flat dictionaries, so some jobs join the nested keys themselves.
    # `model.` is taken for a group only with named state. Keyed state repeats the weight's key, in
    # which `model.` may be the real start, as in `model.layers.0`.
    if has_named_state and all(key.startswith("model.") for key in weights):
        return "model"
    return ""


def _find_state_by_key(
    tensors: Mapping[str, GatheredTensor], master_keys: Collection[str]
) -> dict[str, _StateKey]:
    """Returns the tensors whose innermost key is `<the weight's innermost key>.<role>`.

    The innermost key is the key without its group: `fc.weight` for `{"model": {"fc.weight": ...}}`.
    """
    full_keys = {gathered.nested_keys[-1]: key for key, gathered in tensors.items()}
    state_keys = {}
    for key, gathered in tensors.items():
        stem, _, role = gathered.nested_keys[-1].rpartition(".")
        if not stem:
            continue
        # An ending such as `scale_0` may be a slot, or the last word of a weight's key. It counts
        # as a slot only if something else shows that the stem is a parameter's key.
        is_stem_a_parameter = (
            stem in full_keys or f"{stem}.moment1_0" in full_keys or key in master_keys
        )
        slot_pattern = POSSIBLE_SLOT if is_stem_a_parameter else _COMMON_SLOT
        if slot_pattern.fullmatch(role):
            if role == MASTER_ENDING:  # This is the `w_0` of `fc.weight.w_0`.
                role = MASTER
            state_keys[key] = _StateKey(full_keys.get(stem, stem), role, gathered.group)
    return state_keys


def _find_state_by_name(tensors: Mapping[str, GatheredTensor]) -> dict[str, _StateKey]:
    """Returns the tensors whose key is made of a weight's tensor name.

    The table of tensor names in the data files is the only link from such a key to its weight.
    """
    weight_keys_by_name: dict[str, str] = {}
    for key, gathered in tensors.items():
        # A slot is saved under its own tensor name, and a weight is not. A master weight is
        # saved under `master_weights` (MASTERS).
        is_state = key.endswith(gathered.name) or MASTERS in key.split(".")
        if not is_state and not is_temporary(gathered.name):
            weight_keys_by_name.setdefault(gathered.name, key)

    state_keys = {}
    for key in tensors:
        if not key[-1:].isdigit() and MASTERS not in key:  # A slot's key ends in a number.
            continue
        if state_key := _parse_named_key(key, weight_keys_by_name):
            state_keys[key] = state_key
    return state_keys


def _parse_named_key(key: str, weight_keys_by_name: Mapping[str, str]) -> _StateKey | None:
    """Parses `<group>.<tensor name>_<slot>` or `<group>.master_weights.<tensor name>`.

    Tensor names have dots of their own, so each depth of the group is tried in turn.
    """
    words = key.split(".")
    for depth in range(min(len(words), _MAX_GROUP_DEPTH + 1)):
        group = ".".join(words[:depth])
        inner_key = ".".join(words[depth:])
        first_word, _, name = inner_key.partition(".")
        if first_word == MASTERS and name in weight_keys_by_name:
            return _StateKey(weight_keys_by_name[name], MASTER, group)
        if slot := parse_slot_key(inner_key, weight_keys_by_name):
            name, master_suffix, role = slot
            return _StateKey(weight_keys_by_name[name], role, group, master_suffix)
    return None
