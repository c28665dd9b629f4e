"""A .pdopt file, whose keys are tensor names: <name>_<slot>, and master_weights[<name>]."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...conventions.names import MASTER_SUFFIX, is_temporary
from ...errors import InputError, Mismatch, some
from ...formats.output import OutputFile
from ...formats.paddle_file import Named, NamedArray, state_dict_file, unnamed
from ...formats.pickle_writer import Pickled, dumps
from ...model.model import MASTER, WEIGHT
from ...model.tensor import Array, Tensor

MASTERS, SLICE = "master_weights", "slice@"

_SLOT = re.compile(r"(_fp32_master_\d+)?_((?!deepcopy|fp32_master)_?[a-z]\w*_\d+)", re.ASCII)
_FUSED_BUFFER = re.compile(r"(generated_tensor|eager_tmp|fuse_params|fused_param\w*)_\d+_", re.I)


@dataclass
class OptimizerState:
    path: Path
    tensors: dict[str, dict[str, Tensor]] = field(default_factory=lambda: defaultdict(dict))
    """By tensor name, then by role."""
    extras: dict[str, bytes] = field(default_factory=dict)
    has_slices: bool = False
    has_plain_masters: bool = False
    """Stages 2 and 3 give a master weight its parameter's own name."""


def split_slot(key: str, names: Collection[str]) -> tuple[str, str, str] | None:
    """The longest tensor name that the key starts with, its master suffix, and the slot."""
    end = len(key)
    while (end := key.rfind("_", 0, end)) > 0:
        if key[:end] in names and (found := _SLOT.fullmatch(key, end)):
            return key[:end], found[1] or "", found[2]
    return None


def refuse_fused_buffers(path: object, keys: Iterable[str]) -> None:
    if fused := [key for key in keys if _FUSED_BUFFER.match(key.rpartition(".")[2])]:
        raise InputError(
            f"{path}: its state is keyed by fused buffers ({some(fused, 2)}), "
            "and nothing says which tensor lies where in them\n"
            "Save with tensor_fusion, or enable_tensor_fusion_and_overlap, turned off."
        )


def _take_masters(
    state: OptimizerState, masters: Any, names: Collection[str]
) -> tuple[dict[str, str], list[str]]:
    """Returns each master weight's own name by its parameter's, and the keys of no parameter."""
    if not isinstance(masters, dict) or not all(isinstance(m, Named) for m in masters.values()):
        raise InputError(f"{state.path}: {MASTERS} is not a dictionary of tensors")
    stems, strays = {}, []
    for key, master in masters.items():
        name = str(key).removeprefix(SLICE)
        state.has_slices |= name != key
        state.has_plain_masters |= master.name == name
        if name in names:
            state.tensors[name][MASTER], stems[name] = master.tensor, master.name
        else:
            strays.append(f"{MASTERS}/{key}")
    return stems, strays


def parse_optimizer(path: Path, saved: dict[str, Any], names: Collection[str]) -> OptimizerState:
    state, unfound = OptimizerState(path), []
    stems, strays = _take_masters(state, saved.pop(MASTERS, {}), names)
    for key, value in saved.items():
        state.has_slices |= key.startswith(SLICE)
        if not isinstance(value, Named):
            if key.endswith(".SCALE_VALUE"):
                raise InputError(f"{path}: {key} is the scale of a quantised moment")
            state.extras[key] = dumps(unnamed(value))
        elif slot := split_slot(key.removeprefix(SLICE), names):
            name, suffix, role = slot
            state.tensors[name][role] = value.tensor
            stem = stems.get(name, name)
            if stem != name + suffix and not is_temporary(stem):
                unfound.append(key)
        else:
            strays.append(key)
    refuse_fused_buffers(path, strays)
    problems = [f"{path}: these slots match no parameter of this rank: {some(strays)}"] * bool(
        strays
    )
    if unfound:
        problems.append(f"{path}: the master weight is missing or misnamed for {some(unfound)}")
    if problems:
        raise Mismatch(*(f"{p}\nIt may belong to another rank or checkpoint." for p in problems))
    return state


def optimizer_file(
    path: str,
    tensors: Iterable[tuple[str, Mapping[str, Array]]],
    extras: Mapping[str, bytes],
    *,
    plain_masters: bool = False,
    always_masters: bool = False,
) -> OutputFile:
    """`tensors` has each tensor name with its state by role."""
    slots: dict[str, dict[str, NamedArray]] = defaultdict(dict)
    masters = {}
    for name, state in tensors:
        stem = name + MASTER_SUFFIX if MASTER in state and not plain_masters else name
        for role, array in state.items():
            if role == MASTER:
                masters[name] = NamedArray(stem, array)
            elif role != WEIGHT:
                slots[role][f"{stem}_{role}"] = NamedArray(f"{stem}_{role}", array)
    saved: dict[str, Any] = {key: slot for same in slots.values() for key, slot in same.items()}
    if masters or always_masters:
        saved[MASTERS] = masters or Pickled(dumps({}))
    return state_dict_file(path, saved | {key: Pickled(data) for key, data in extras.items()})
