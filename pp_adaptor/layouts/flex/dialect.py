"""The ways in which jobs spell the keys of a flex checkpoint."""

from __future__ import annotations

from dataclasses import dataclass

from msgspec.structs import replace

from ...conventions.names import MASTER_SUFFIX
from ...model.files import FlexFiles
from ...model.job import Job
from ...model.model import EMA, MASTER, WEIGHT, Parameter
from ...model.sharding import Stage3
from ..common.optimizer_file import MASTERS

MODEL_FOLDER, STATE_FOLDER, MASTER_FOLDER = FOLDERS = (
    "model_state/",
    "optimizer_state/",
    "master_weight/",
)
EMA_FOLDER = "ema_state/"
MODEL_META = "model_meta.json"
MASTER_ROLE = "w_0"


def choose_state_keys(job: Job) -> Job:
    """Returns the job with its files set to key the optimizer state by tensor name, or by key.

    A stage 3 job saves optimizer.state_dict(), unless its own files have shown otherwise.
    """
    files = job.get_layout_files(FlexFiles)
    uses_names = isinstance(job.sharding_plan.value, Stage3) and not files.stage3_uses_keys
    return replace(job, files=replace(files, uses_tensor_names=uses_names))


@dataclass(frozen=True)
class Dialect:
    weights_in: str = ""
    """The dictionary that the weights were nested in."""
    state_in: str = ""
    by_name: bool = False
    master_suffix: str = MASTER_SUFFIX
    """What stands in the names of the slots of a parameter that has a master weight."""
    folders: tuple[str, ...] = ()
    omits_weights: bool = False
    """A weight is saved only where there is no master weight to make it from."""

    @classmethod
    def of(cls, job: Job) -> Dialect:
        files = job.get_layout_files(FlexFiles)
        by_name = files.uses_tensor_names
        weights_in = "model" if by_name else ""
        state_in = "opt" if by_name else ""
        master_suffix = MASTER_SUFFIX
        is_of_other_job = files.saved_state_by == ("key" if by_name else "name")
        if not is_of_other_job:  # The nesting of another kind of job says nothing of this one's.
            if files.weights_group is not None:
                weights_in = files.weights_group
            if files.state_group is not None:
                state_in = files.state_group
            if files.master_suffix is not None:
                master_suffix = files.master_suffix
        return cls(weights_in, state_in, by_name, master_suffix, files.folders, files.omits_weights)

    def folder(self, role: str) -> str:
        by_role = {WEIGHT: MODEL_FOLDER, MASTER: MASTER_FOLDER, EMA: EMA_FOLDER}
        return by_role.get(role, STATE_FOLDER) if self.folders else ""

    def path(self, key: str, parameter: Parameter, role: str) -> tuple[str, ...]:
        """The nested keys of one of a parameter's tensors. Joined with dots they are its key."""
        if role == EMA:
            return (f"{key}.{MASTER_ROLE}" if MASTER in parameter.state else key,)
        group = self.weights_in if role == WEIGHT else self.state_in
        outer = group.split(".") if group else []
        if role == WEIGHT:
            return *outer, key
        if not self.by_name:
            return *outer, f"{key}.{MASTER_ROLE if role == MASTER else role}"
        if role == MASTER:
            return *outer, MASTERS, parameter.name
        return *outer, self.name(parameter, role)

    def name(self, parameter: Parameter, role: str) -> str:
        if role == EMA:
            return ""
        if role == WEIGHT or not parameter.name:
            return parameter.name
        stem = parameter.name + (self.master_suffix if MASTER in parameter.state else "")
        return stem if role == MASTER else f"{stem}_{role}"
