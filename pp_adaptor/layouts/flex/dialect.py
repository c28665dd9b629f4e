"""The ways in which jobs spell the keys of a flex checkpoint."""

from __future__ import annotations

from dataclasses import dataclass

from ...model.checkpoint import MASTER, WEIGHT, Checkpoint, Parameter
from ...rules.names import MASTER_SUFFIX

MODEL_FOLDER, STATE_FOLDER, MASTER_FOLDER = FOLDERS = (
    "model_state/",
    "optimizer_state/",
    "master_weight/",
)
MASTER_ROLE = "w_0"


def is_keyed_by_name(checkpoint: Checkpoint) -> bool:
    """A stage 3 job saves optimizer.state_dict(). Names repeat over stages, so pp must be 1."""
    return checkpoint.sharding.kind == "stage3" and checkpoint.dialect.get("state") != "by key"


@dataclass(frozen=True)
class Dialect:
    weights: tuple[str, ...]
    """The keys of the dictionaries that the weights were nested in."""
    state: tuple[str, ...]
    by_name: bool
    has_folders: bool

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Dialect:
        saved, by_name = checkpoint.dialect, is_keyed_by_name(checkpoint)
        if saved.get("state", "by name" if by_name else "by key") != (
            "by name" if by_name else "by key"
        ):
            saved = {}
        usual = ("model", "opt") if by_name else ("", "")
        weights, state = saved.get("weights in", usual[0]), saved.get("state in", usual[1])
        nesting = (tuple(filter(None, group.split("."))) for group in (weights, state))
        return cls(next(nesting), next(nesting), by_name, "folders" in checkpoint.dialect)

    def folder(self, role: str) -> str:
        by_role = {WEIGHT: MODEL_FOLDER, MASTER: MASTER_FOLDER}
        return by_role.get(role, STATE_FOLDER) if self.has_folders else ""

    def path(self, key: str, parameter: Parameter, role: str) -> tuple[str, ...]:
        """The nested keys of one of a parameter's tensors. Joined with dots they are its key."""
        if role == WEIGHT:
            return *self.weights, key
        if not self.by_name:
            return *self.state, f"{key}.{MASTER_ROLE if role == MASTER else role}"
        if role == MASTER:
            return *self.state, "master_weights", parameter.name
        return *self.state, self.name(parameter, role)

    def name(self, parameter: Parameter, role: str) -> str:
        if role == WEIGHT or not parameter.name:
            return parameter.name
        stem = parameter.name + MASTER_SUFFIX * (MASTER in parameter.state and not self.by_name)
        return stem if role == MASTER else f"{stem}_{role}"
