"""The ways in which jobs spell the keys of a flex checkpoint."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from ...conventions.names import MASTER_SUFFIX
from ...model.job import Job
from ...model.model import EMA, MASTER, WEIGHT, Parameter
from ..common.optimizer_file import MASTERS

MODEL_FOLDER, STATE_FOLDER, MASTER_FOLDER = FOLDERS = (
    "model_state/",
    "optimizer_state/",
    "master_weight/",
)
EMA_FOLDER = "ema_state/"
MODEL_META = "model_meta.json"
MASTER_ROLE = "w_0"
BY_KEY, BY_NAME = "by key", "by name"


def how_state_is_found(job: Job) -> Literal["by name", "by key"]:
    """A stage 3 job saves optimizer.state_dict(), unless its own files have shown otherwise."""
    is_by_name = job.dealing.value.kind == "stage3" and job.dialect.get("stage3") != BY_KEY
    return "by name" if is_by_name else "by key"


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
        saved, by_name = job.dialect, how_state_is_found(job) == BY_NAME
        usual = cls("model", "opt", by_name=True) if by_name else cls()
        folders = tuple(saved.get("folders", "").split())
        usual = replace(usual, folders=folders, omits_weights=saved.get("weights") == "omitted")
        if saved.get("state") == (BY_KEY if by_name else BY_NAME):
            return usual  # The source's nesting is that of another kind of job.
        return replace(
            usual,
            weights_in=saved.get("weights in", usual.weights_in),
            state_in=saved.get("state in", usual.state_in),
            master_suffix=saved.get("master suffix", MASTER_SUFFIX),
        )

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
