"""This module reads a .pdopt file, which holds one rank's optimizer state, and lays one out.

To *lay out* a file is to describe its bytes without writing them.

The file knows a parameter by its tensor name, such as `linear_0.w_0`, and not by its key in the
model. A slot is one of the optimizer's tensors for a parameter, such as Adam's `moment1_0`. A
role is the name of a slot, or MASTER for the master weight. The file's keys are:

    linear_0.w_0_moment1_0                  a slot
    linear_0.w_0_fp32_master_0_moment1_0    a slot of a parameter that has a master weight
    master_weights                          a dictionary of the master weights, by tensor name
    LR_Scheduler, and other extras          non-tensor values

Stage 3 sharding puts `slice@` before the name of a parameter that it has cut up.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...conventions.names import MASTER_SUFFIX, is_temporary
from ...errors import InputError, Mismatch, list_some
from ...formats.output import OutputFile
from ...formats.paddle_file import NamedArray, NamedTensor, lay_out_state_dict_file, unwrap_tensors
from ...formats.pickle_writer import Pickled, dump_pickle
from ...model.model import MASTER, WEIGHT
from ...model.tensor import Array, Tensor
from ...storage.locations import Location

MASTERS = "master_weights"
_SLICE_PREFIX = "slice@"

# This matches what follows the tensor name in a slot's key. "_deepcopy_1" looks like a slot, but
# is part of the tensor name of a copied parameter.
_SLOT_ENDING = re.compile(
    r"(?P<master_suffix>_fp32_master_\d+)?_(?P<slot>(?!deepcopy|fp32_master)_?[a-z]\w*_\d+)",
    re.ASCII,
)
# Paddle gives such names to a buffer into which it has fused several parameters.
_FUSED_BUFFER = re.compile(
    r"(generated_tensor|eager_tmp|fuse_params|fused_param\w*)_\d+_", re.IGNORECASE
)


@dataclass
class OptimizerState:
    """This is the content of one optimizer file."""

    path: Location
    tensors: dict[str, dict[str, Tensor]] = field(default_factory=lambda: defaultdict(dict))
    """`tensors` has the slots and master weights, by tensor name and then by role."""
    extras: dict[str, bytes] = field(default_factory=dict)
    """`extras` has each non-tensor value, pickled."""
    has_slices: bool = False
    """This is set if a key starts with `slice@`, which shows stage 3 sharding."""
    has_plain_masters: bool = False
    """This is set if a master's name lacks `_fp32_master_0`, as under stage 2 and 3 sharding."""


class SlotKey(NamedTuple):
    """These are the three parts of a slot's key."""

    tensor_name: str
    master_suffix: str
    """`master_suffix` is like "_fp32_master_0", or empty."""
    slot: str


def parse_slot_key(key: str, tensor_names: Collection[str]) -> SlotKey | None:
    """Splits a slot's key after the longest tensor name that it starts with, if there is one."""
    name_end = key.rfind("_")
    while name_end > 0:
        tensor_name = key[:name_end]
        if tensor_name in tensor_names:
            ending = _SLOT_ENDING.fullmatch(key, name_end)
            if ending:
                return SlotKey(tensor_name, ending["master_suffix"] or "", ending["slot"])
        name_end = key.rfind("_", 0, name_end)
    return None


def refuse_fused_buffers(path: object, keys: Iterable[str]) -> None:
    """Refuses optimizer state that belongs to fused buffers, and not to single parameters."""
    fused_keys = []
    for key in keys:
        # A flex checkpoint may nest its state, as in `opt.fuse_params_0_moment1_0`.
        _, _, last_part = key.rpartition(".")
        if _FUSED_BUFFER.match(last_part):
            fused_keys.append(key)
    if fused_keys:
        raise InputError(
            f"{path}: its state is keyed by fused buffers ({list_some(fused_keys, most=2)}), "
            "and nothing says which tensor lies where in them\n"
            "Save with tensor_fusion, or enable_tensor_fusion_and_overlap, turned off."
        )


def parse_optimizer(
    path: Location, state_dict: dict[str, Any], tensor_names: Collection[str]
) -> OptimizerState:
    """Sorts an optimizer's state dict by parameter, and refuses state that fits none.

    `tensor_names` are those of the parameters in the same rank's weights file.
    """
    parser = _OptimizerParser(path, tensor_names)
    parser.add_masters(state_dict.pop(MASTERS, {}))
    for key, value in state_dict.items():
        if key.startswith(_SLICE_PREFIX):
            parser.state.has_slices = True
        if isinstance(value, NamedTensor):
            parser.add_slot(key, value.tensor)
        else:
            parser.add_extra(key, value)
    parser.refuse_unmatched_keys()
    return parser.state


class _OptimizerParser:
    """A parser fills an OptimizerState, and remembers the keys that do not fit."""

    def __init__(self, path: Location, tensor_names: Collection[str]) -> None:
        self.state = OptimizerState(path)
        self._tensor_names = tensor_names
        self._master_names: dict[str, str] = {}
        """This has each master weight's own name, by the tensor name of its parameter."""
        self._stray_keys: list[str] = []
        self._slots_with_bad_master: list[str] = []

    def add_masters(self, masters: object) -> None:
        if not isinstance(masters, dict) or not _are_tensors(masters.values()):
            raise InputError(f"{self.state.path}: {MASTERS} is not a dictionary of tensors")
        for key, master in masters.items():
            tensor_name = str(key).removeprefix(_SLICE_PREFIX)
            if tensor_name != key:
                self.state.has_slices = True
            if master.name == tensor_name:
                self.state.has_plain_masters = True
            if tensor_name in self._tensor_names:
                self.state.tensors[tensor_name][MASTER] = master.tensor
                self._master_names[tensor_name] = master.name
            else:
                self._stray_keys.append(f"{MASTERS}/{key}")

    def add_slot(self, key: str, tensor: Tensor) -> None:
        slot_key = parse_slot_key(key.removeprefix(_SLICE_PREFIX), self._tensor_names)
        if slot_key is None:
            self._stray_keys.append(key)
            return
        tensor_name, master_suffix, slot = slot_key
        self.state.tensors[tensor_name][slot] = tensor
        # Paddle names a slot after the tensor that it updates: the master weight, if there is one.
        updated_name = self._master_names.get(tensor_name, tensor_name)
        matches_slot_key = updated_name == tensor_name + master_suffix
        # A temporary name is Paddle's default for any unnamed tensor, so it cannot be validated.
        if not matches_slot_key and not is_temporary(updated_name):
            self._slots_with_bad_master.append(key)

    def add_extra(self, key: str, value: object) -> None:
        if key.endswith(".SCALE_VALUE"):
            raise InputError(f"{self.state.path}: {key} is the scale of a quantised moment")
        self.state.extras[key] = dump_pickle(unwrap_tensors(value))

    def refuse_unmatched_keys(self) -> None:
        path = self.state.path
        refuse_fused_buffers(path, self._stray_keys)
        remedy = "It may belong to another rank or checkpoint."
        problems = []
        if self._stray_keys:
            problems.append(
                f"{path}: these slots match no parameter of this rank: "
                f"{list_some(self._stray_keys)}\n{remedy}"
            )
        if self._slots_with_bad_master:
            problems.append(
                f"{path}: the master weight is missing or misnamed for "
                f"{list_some(self._slots_with_bad_master)}\n{remedy}"
            )
        if problems:
            raise Mismatch(*problems)


def _are_tensors(values: Iterable[object]) -> bool:
    return all(isinstance(value, NamedTensor) for value in values)


def lay_out_optimizer_file(
    path: str,
    tensors: Iterable[tuple[str, Mapping[str, Array]]],
    extras: Mapping[str, bytes],
    *,
    plain_masters: bool = False,
    always_masters: bool = False,
) -> OutputFile:
    """Returns an optimizer file. `tensors` has each tensor name with its state by role.

    With `plain_masters`, a master weight is named `linear_0.w_0`, as stage 2 sharding does it, and
    not `linear_0.w_0_fp32_master_0`. With `always_masters`, the file has the key `master_weights`
    even if there are none. `extras` has the non-tensor values, each pickled.
    """
    slots_by_role: dict[str, dict[str, NamedArray]] = defaultdict(dict)
    masters = {}
    for tensor_name, state in tensors:
        # Paddle names a slot after the tensor that it updates: the master weight, if there is one.
        updated_name = tensor_name
        if MASTER in state and not plain_masters:
            updated_name += MASTER_SUFFIX
        for role, array in state.items():
            if role == MASTER:
                masters[tensor_name] = NamedArray(updated_name, array)
            elif role != WEIGHT:  # The weight itself goes into the weights file.
                key = f"{updated_name}_{role}"
                slots_by_role[role][key] = NamedArray(key, array)

    # Paddle's optimizer lists one slot of all parameters, then the next slot, and so on.
    state_dict: dict[str, Any] = {}
    for slots in slots_by_role.values():
        state_dict.update(slots)
    if masters:
        state_dict[MASTERS] = masters
    elif always_masters:
        # paddle.save treats an empty dict as a plain value, like the extras below.
        state_dict[MASTERS] = Pickled(dump_pickle({}))
    state_dict.update(_wrap_extras(extras))
    return lay_out_state_dict_file(path, state_dict)


def _wrap_extras(extras: Mapping[str, bytes]) -> dict[str, Pickled]:
    """Marks the extras as pickled already, so that their bytes go into the file as they are."""
    return {key: Pickled(pickled_value) for key, pickled_value in extras.items()}
