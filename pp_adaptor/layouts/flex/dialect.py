"""This module knows under which keys, and in which folders, a job saves a flex checkpoint.

A parameter has several tensors, each in a role: its weight, its master weight, its moving average
(EMA) and its optimizer slots, such as `moment1_0`. Most jobs save a slot under the weight's key,
as in `fc.weight.moment1_0`. A job with stage 3 sharding uses the tensor name that Paddle has
generated for the weight, as in `opt.linear_0.w_0_moment1_0`. A job may also nest its state dicts in
a dictionary, and Paddle then joins the nested keys with dots.

A job's `FlexFiles` records how it saves, as far as an existing checkpoint has shown that.
"""

from __future__ import annotations

from dataclasses import dataclass

from msgspec.structs import replace

from ...conventions.names import MASTER_SUFFIX
from ...model.files import FlexFiles
from ...model.job import Job
from ...model.model import EMA, MASTER, WEIGHT, Parameter
from ...model.sharding import Stage3
from ..common.optimizer_file import MASTERS

# PaddleFormers' Trainer saves a flex checkpoint into each of these folders.
MODEL_FOLDER = "model_state/"
STATE_FOLDER = "optimizer_state/"
MASTER_FOLDER = "master_weight/"
TRAINER_FOLDERS = (MODEL_FOLDER, STATE_FOLDER, MASTER_FOLDER)
EMA_FOLDER = "ema_state/"
"""The Trainer adds this folder only if the job keeps moving averages of its weights."""

MASTER_ENDING = "w_0"
"""Where state is saved by key, the key of a master weight is `<the weight's key>.w_0`."""

_FOLDERS_BY_ROLE = {WEIGHT: MODEL_FOLDER, MASTER: MASTER_FOLDER, EMA: EMA_FOLDER}


@dataclass(frozen=True)
class Dialect:
    """A dialect is one job's choice of keys, tensor names and folders for what it saves."""

    weights_group: str
    """The weights are nested in a dictionary of this name, or in none if it is empty."""
    state_group: str
    """The optimizer state is nested in a dictionary of this name, or in none if it is empty."""
    key_prefix: str
    """This stands before every parameter's key. It is `_layers.`, or else empty."""
    uses_tensor_names: bool
    """This is set when the job keys its optimizer state by tensor name."""
    master_suffix: str
    """This is added to the name of a master weight and its slots: `fc.w_0_fp32_master_0`."""
    folders: tuple[str, ...]
    """`folders` is empty when the job saves everything into the checkpoint's own folder."""
    omits_weights: bool
    """This is set when a weight is saved only where there is no master weight to make it from."""

    def choose_folder(self, role: str) -> str:
        """Returns the folder that tensors of this role are saved in."""
        if not self.folders:
            return ""
        return _FOLDERS_BY_ROLE.get(role, STATE_FOLDER)

    def make_nested_keys(self, key: str, parameter: Parameter, role: str) -> tuple[str, ...]:
        """Returns the keys that lead to one of a parameter's tensors, outermost first."""
        key = self.key_prefix + key
        if role == EMA:  # An average has the key of the tensor that it averages.
            if MASTER in parameter.state:
                return (f"{key}.{MASTER_ENDING}",)
            return (key,)
        if role == WEIGHT:
            return (*_split_group(self.weights_group), key)

        outer_keys = _split_group(self.state_group)
        if not self.uses_tensor_names:
            ending = MASTER_ENDING if role == MASTER else role
            return (*outer_keys, f"{key}.{ending}")
        if role == MASTER:  # These are nested once more, under "master_weights".
            return (*outer_keys, MASTERS, parameter.name)
        return (*outer_keys, self.make_tensor_name(parameter, role))

    def make_tensor_name(self, parameter: Parameter, role: str) -> str:
        """Returns the name that Paddle gives one of a parameter's tensors, or "" if unknown."""
        if role == EMA:
            return ""
        if role == WEIGHT or not parameter.name:
            return parameter.name
        stem = parameter.name
        if MASTER in parameter.state:
            stem += self.master_suffix
        if role == MASTER:
            return stem
        return f"{stem}_{role}"


def choose_state_keys(job: Job) -> Job:
    """Returns the job with its files set to key the optimizer state by tensor name, or by key.

    A stage 3 job uses tensor names, unless a checkpoint of that job was seen to use keys.
    """
    files = job.get_layout_files(FlexFiles)
    uses_names = isinstance(job.sharding_plan.value, Stage3) and not files.stage3_uses_keys
    return replace(job, files=replace(files, uses_tensor_names=uses_names))


def choose_dialect(job: Job) -> Dialect:
    """Returns the dialect seen in the job's own checkpoint, or else the usual one."""
    files = job.get_layout_files(FlexFiles)
    if files.uses_tensor_names:
        weights_group = "model"
        state_group = "opt"
        was_saved_with_other_keying = files.saved_state_by == "key"
    else:
        weights_group = ""
        state_group = ""
        was_saved_with_other_keying = files.saved_state_by == "name"
    master_suffix = MASTER_SUFFIX

    # Jobs that save state by key and by tensor name nest it differently, so the saved values apply
    # only if the keying is the same. A field of `files` is None if no checkpoint has revealed it.
    if not was_saved_with_other_keying:
        if files.weights_group is not None:
            weights_group = files.weights_group
        if files.state_group is not None:
            state_group = files.state_group
        if files.master_suffix is not None:
            master_suffix = files.master_suffix
    return Dialect(
        weights_group=weights_group,
        state_group=state_group,
        key_prefix=files.key_prefix,
        uses_tensor_names=files.uses_tensor_names,
        master_suffix=master_suffix,
        folders=files.folders,
        omits_weights=files.omits_weights,
    )


def _split_group(group: str) -> list[str]:
    """Returns the nested keys that a group's name was joined from."""
    return group.split(".") if group else []
