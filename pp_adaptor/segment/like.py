"""Takes keys, names and stages from a checkpoint that the target job has saved."""

from __future__ import annotations

from typing import NamedTuple

from msgspec.structs import replace

from ..changes.optimizer_state import widened, with_zero_state
from ..errors import InputError, Problems, some
from ..model.job import Job
from ..model.model import MASTER, WEIGHT, Model, Parameter
from ..model.notes import Notes
from .pairing import Placed, Tied, pair
from .replicas import Replicas
from .ties import one_of


class Example(NamedTuple):
    """The model as the target job holds it. Its values do not matter."""

    model: Model
    job: Job


def after_example(
    model: Model, source: Job, target: Job, example: Example, replicas: Replicas, notes: Notes
) -> tuple[Model, Job]:
    """`model` is already split as the example is."""
    like, job, problems = example.model, example.job, Problems()
    pairing = pair(model, like, (source.blocks.value, job.blocks.value))
    if unplaced := some(tied.first.key for tied in pairing.only_first):
        problems.add(f"the --like checkpoint has no place for {unplaced}")
    if unfilled := some(tied.first.key for tied in pairing.only_second):
        problems.add(f"the source lacks what --like has as {unfilled}")
    taken: dict[tuple[int, str], Parameter] = {}
    for ours, theirs in pairing.pairs:
        for use, parameter in zip(theirs.uses, _copies(ours, theirs, replicas, notes)):
            _check_fit(ours.first.key, parameter, use, problems)
            if model.has_optimizer and like.has_optimizer:
                parameter = _with_state_of(parameter, use, use is theirs.first, model, notes)
            wanted = use.parameter
            taken[use.layer.index, use.key] = replace(
                parameter, key=wanted.key, name=wanted.name, tied_to=wanted.tied_to
            )
    problems.raise_any()
    layers = (
        e.holding(taken[e.index, e.prefix + p.key] for p in e.parameters) for e in like.layers
    )
    model = replace(model, has_pipeline_keys=like.has_pipeline_keys, tied_head=like.tied_head)
    pipeline = ("entries", "blocks", "shared_uses", "cuts", "dualpipe")
    return model.with_layers(layers), replace(target, **{n: getattr(job, n) for n in pipeline})


def _check_fit(key: str, parameter: Parameter, use: Placed, problems: Problems) -> None:
    ours, theirs = parameter.first, use.parameter.first
    if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
        advice = "\nPass --dtype." * (ours.dtype != theirs.dtype)
        problems.add(f"{key} would be {ours}, but in --like {use.key} is {theirs}{advice}")


def _copies(ours: Tied, theirs: Tied, replicas: Replicas, notes: Notes) -> list[Parameter]:
    """A copy for each of their uses: each stage's own if both have as many, and otherwise one."""
    own = [use.parameter for use in ours.uses]
    if len(own) == len(theirs.uses) and theirs.is_apart:
        return own
    merged = own[0]
    for later in own[1:]:
        merged = one_of(ours.first.key, merged, later, replicas, notes)
    return [merged] * len(theirs.uses)


def _with_state_of(
    parameter: Parameter, use: Placed, is_first: bool, model: Model, notes: Notes
) -> Parameter:
    """A later use has optimizer state only if the target job saves some for it."""
    if use.parameter.is_trained and not parameter.is_trained:
        notes.notice(
            f"{use.key} gets zero slots: the target job has state for it, and the source none"
        )
        return with_zero_state(parameter, model)
    if parameter.is_trained and not use.parameter.is_trained and not is_first:
        return replace(parameter, state={WEIGHT: parameter.state[WEIGHT]})
    if parameter.is_trained and use.parameter.is_trained:
        return _with_same_slots(parameter, use, notes)
    return parameter


def _with_same_slots(parameter: Parameter, use: Placed, notes: Notes) -> Parameter:
    ours, theirs = parameter.state.keys(), use.parameter.state.keys()
    if theirs - ours == {MASTER} and ours < theirs:
        notes.notice("the target job has master weights, so they are made from the weights")
        return replace(parameter, state=parameter.state | {MASTER: widened(parameter)})
    if ours != theirs:
        raise InputError(
            f"{use.key} has {some(sorted(ours), 8)} in the source, "
            f"but {some(sorted(theirs), 8)} in --like\n"
            "The target job has another optimizer, or other options for it."
        )
    return parameter
