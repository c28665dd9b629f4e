"""The EMA state: the moving averages of the weights, which some trainers keep."""

from __future__ import annotations

from msgspec.structs import replace

from ..conventions.patterns import generalised
from ..errors import InputError, some
from ..model.model import EMA, MASTER, WEIGHT, Model, Parameter
from ..model.notes import Notes


def from_ema(model: Model, notes: Notes) -> Model:
    """Master weights follow, since a job that has them makes its weights from them."""
    averages = {p.tied_to or key: p.state[EMA] for key, p in model.parameters() if EMA in p.state}
    if not averages:
        raise InputError(
            "--from_ema finds no EMA state in the source\n"
            "It reads the folder ema_state of a PaddleFormers save, if that has a .metadata file."
        )
    bare = {key: p for key, p in model.parameters() if (p.tied_to or key) not in averages}
    if trained := [key for key, parameter in bare.items() if parameter.is_trained]:
        raise InputError(f"the EMA state lacks weights that the job trains: {some(trained)}")
    if bare:
        kinds = some(dict.fromkeys(map(generalised, bare)))
        notes.add_notice(f"these have no EMA state, and keep their values: {kinds}")

    def averaged(key: str, parameter: Parameter) -> Parameter:
        if key in bare:
            return parameter
        average, state = averages[parameter.tied_to or key], dict(parameter.state)
        for role in state.keys() & {WEIGHT, MASTER}:
            state[role] = tuple(part.cast(state[role][0].dtype) for part in average)
        return replace(parameter, state=state, copies=())

    notes.add_loss("the weights are replaced by their EMA, so training cannot resume exactly")
    return model.map_parameters(averaged)


def without_ema(model: Model, notes: Notes) -> Model:
    def bare(_: str, parameter: Parameter) -> Parameter:
        return replace(parameter, state={r: v for r, v in parameter.state.items() if r != EMA})

    if not any(EMA in parameter.state for _, parameter in model.parameters()):
        return model
    notes.add_loss(
        "the EMA state is left out: only PaddleFormers' flex folders have a place for it"
    )
    model = model.map_parameters(bare)
    if any(parameter.is_trained for _, parameter in model.parameters()):
        return model
    return replace(model, optimizer=None, lone_scheduler=model.lr_scheduler)
