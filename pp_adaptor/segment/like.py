"""Takes keys, names and stages from a checkpoint that the target job has saved."""

from __future__ import annotations

from msgspec.structs import replace

from ..errors import InputError, Problems, some
from ..model.checkpoint import MASTER, WEIGHT, Checkpoint, Parameter
from ..model.notes import Notes
from ..rules.pairing import Placed, Tied, pair
from .completion import widened, with_zero_state
from .replicas import Replicas
from .ties import one_of


def dressed(
    checkpoint: Checkpoint, like: Checkpoint, replicas: Replicas, notes: Notes
) -> Checkpoint:
    """`checkpoint` is already split as `like` is."""
    pairing, problems = pair(checkpoint, like, same_keys=False), Problems()
    if unplaced := some(tied.first.key for tied in pairing.only_first):
        problems.add(f"the --like checkpoint has no place for {unplaced}")
    if unfilled := some(tied.first.key for tied in pairing.only_second):
        problems.add(f"the source lacks what --like has as {unfilled}")
    taken: dict[tuple[int, str], Parameter] = {}
    for ours, theirs in pairing.pairs:
        for use, parameter in zip(theirs.uses, _copies(ours, theirs, replicas, notes)):
            wanted = use.parameter
            is_other_type = parameter.first.dtype != wanted.first.dtype
            if is_other_type or _shape(parameter, like) != wanted.shape:
                problems.add(
                    f"{ours.first.key} would be {parameter.first}, but in --like {use.key} is "
                    f"{wanted.first}" + "\nPass --dtype." * is_other_type
                )
            if checkpoint.has_optimizer and like.has_optimizer:
                parameter = _with_state_of(parameter, use, use is theirs.first, checkpoint, notes)
            taken[use.layer.index, use.key] = replace(
                parameter, key=wanted.key, name=wanted.name, tied_to=wanted.tied_to
            )
    problems.raise_any()
    layers = (
        e.holding(taken[e.index, e.prefix + p.key] for p in e.parameters) for e in like.layers
    )
    return replace(
        checkpoint.with_layers(layers),
        degrees=replace(checkpoint.degrees, pp=like.degrees.pp, vp=like.degrees.vp),
        indexed=like.indexed,
        cuts=like.cuts,
        dualpipe=like.dualpipe,
        blocks=like.blocks,
        tied_head=like.tied_head,
        guesses=like.guesses,
    )


def _shape(parameter: Parameter, like: Checkpoint) -> tuple[int, ...]:
    shape, parts = list(parameter.shape), max(map(len, parameter.state.values()))
    if like.joined and parameter.axis is not None:
        shape[parameter.axis] *= parts
    return tuple(shape)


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
    parameter: Parameter, use: Placed, is_first: bool, checkpoint: Checkpoint, notes: Notes
) -> Parameter:
    """A later use has optimizer state only if the target job saves some for it."""
    if use.parameter.is_trained and not parameter.is_trained:
        notes.notice(
            f"{use.key} gets zero slots: the target job has state for it, and the source none"
        )
        return with_zero_state(parameter, checkpoint)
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
