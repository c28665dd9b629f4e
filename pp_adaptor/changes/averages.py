"""Uses or drops the EMA state: the moving averages of the weights, which some trainers keep.

A parameter's `state` holds all its tensors by *role*: the weight, the master weight, the EMA, and
the optimizer's tensors. Each is a `Value`, a tuple with one part for each tensor-parallel rank.
A parameter `is_trained` if it has any role besides the weight and the EMA.
"""

from __future__ import annotations

from msgspec.structs import replace

from ..errors import InputError, list_some
from ..model.model import EMA, MASTER, WEIGHT, Model, Parameter, Value
from ..model.notes import Notes
from .key_lists import list_key_patterns


def replace_weights_with_ema(model: Model, notes: Notes) -> Model:
    """Gives each weight the value of its moving average.

    Master weights get it too, since a job that has them makes its weights from them.
    """
    averages = _find_averages(model)
    _check_weights_without_average(model, averages, notes)

    def take_average(key: str, parameter: Parameter) -> Parameter:
        if key not in averages:
            return parameter
        state = dict(parameter.state)
        for role in state.keys() & {WEIGHT, MASTER}:
            dtype = state[role][0].dtype
            state[role] = tuple(part.cast(dtype) for part in averages[key])
        # `copies` are the sharding ranks' own versions of the old weight, which no longer apply.
        return replace(parameter, state=state, copies=())

    notes.add_loss("the weights are replaced by their EMA, so training cannot resume exactly")
    return model.map_parameters(take_average)


def _find_averages(model: Model) -> dict[str, Value]:
    """Returns the average for each key that has one.

    Tied keys are one tensor, so they share the average, whichever of them it was saved under.
    They are grouped by their first key, to which the others are `tied_to`.
    """
    averages_by_first_key = {}
    for key, parameter in model.parameters():
        if EMA in parameter.state:
            first_key = parameter.tied_to or key
            averages_by_first_key[first_key] = parameter.state[EMA]

    averages = {}
    for key, parameter in model.parameters():
        first_key = parameter.tied_to or key
        if first_key in averages_by_first_key:
            averages[key] = averages_by_first_key[first_key]
    return averages


def _check_weights_without_average(model: Model, averages: dict[str, Value], notes: Notes) -> None:
    """Refuses a trained weight that has no average, and tells the user of any frozen one."""
    if not averages:
        raise InputError(
            "--from_ema finds no EMA state in the source\n"
            "It reads the folder ema_state of a PaddleFormers save, if that has a .metadata file."
        )
    unaveraged = {key: parameter for key, parameter in model.parameters() if key not in averages}
    trained_keys = [key for key, parameter in unaveraged.items() if parameter.is_trained]
    if trained_keys:
        raise InputError(
            f"the EMA state lacks weights that the job trains: {list_some(trained_keys)}"
        )
    if unaveraged:
        notes.add_notice(
            f"these have no EMA state, and keep their values: {list_key_patterns(unaveraged)}"
        )


def drop_ema_state(model: Model, notes: Notes) -> Model:
    """Leaves out the moving averages, and the optimizer too if it has no other tensors."""
    if not any(EMA in parameter.state for _, parameter in model.parameters()):
        return model

    def drop_average(_: str, parameter: Parameter) -> Parameter:
        state = {role: value for role, value in parameter.state.items() if role != EMA}
        return replace(parameter, state=state)

    notes.add_loss(
        "the EMA state is left out: only PaddleFormers' flex folders have a place for it"
    )
    model = model.map_parameters(drop_average)
    if any(parameter.is_trained for _, parameter in model.parameters()):
        return model
    # The optimizer goes, but the LR scheduler's state is kept: it moves to `lone_scheduler`.
    return replace(model, optimizer=None, lone_scheduler=model.lr_scheduler)
