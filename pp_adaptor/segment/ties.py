"""Shared layers and tied weights: one tensor in the model, with a copy on each of its stages."""

from __future__ import annotations

from msgspec.structs import replace

from ..errors import InputError
from ..families.catalog import family_of
from ..families.entries import tied_keys
from ..model.facts import Doubt
from ..model.job import Job
from ..model.model import WEIGHT, Layer, Model, Parameter
from ..model.notes import Notes
from .pairing import counterpart
from .replicas import Replicas


def _is_in_use(parameter: Parameter, replicas: Replicas) -> bool:
    """A sharded job gives an unused tensor slots too, but they stay zero."""
    slots = filter(parameter.is_elementwise, parameter.slots)
    moments = [tensor for role in slots for tensor in parameter.state[role]]
    return not all(map(replicas.is_zero, moments))


def _is_later_trained(
    key: str, first: Parameter, later: Parameter, replicas: Replicas, notes: Notes
) -> bool:
    """For copies that differ, and have no slots to show which of them training has moved."""
    is_first_new, is_later_new = (
        all(map(replicas.is_constant, copy.state[WEIGHT])) for copy in (first, later)
    )
    if is_first_new != is_later_new:
        return is_first_new
    if replicas.shared_copy is None:
        notes.assume(
            Doubt(
                f"the job uses the first stage's copy of {key}, which differs from a later stage's",
                "If it uses the later one, pass --shared_copy last.",
            )
        )
    return replicas.shared_copy == "last"


def one_of(
    key: str, first: Parameter, later: Parameter, replicas: Replicas, notes: Notes
) -> Parameter:
    """The state that a single process is to have of a tensor that two stages had."""
    if first.state == later.state:
        return first
    is_first_used, is_later_used = _is_in_use(first, replicas), _is_in_use(later, replicas)
    if not is_later_used:
        weights = zip(first.state.get(WEIGHT, ()), later.state.get(WEIGHT, ()))
        if all(map(replicas.are_equal, weights)):
            return first
        if is_first_used or not _is_later_trained(key, first, later, replicas, notes):
            notes.add_notice(f"a later stage's unused copy of {key} is dropped")
            return first
    if not is_first_used:
        notes.add_notice(f"the first stage's unused copy of {key} is dropped")
        return replace(first, state=later.state, copies=())
    state = dict(first.state)
    for role in first.state.keys() & later.state.keys():
        pairs = zip(first.state[role], later.state[role])
        state[role] = tuple(replicas.settled(f"{key}, which stages share", pair) for pair in pairs)
    return replace(first, state=state)


def merged_shared(model: Model, replicas: Replicas, notes: Notes, *, everywhere: bool) -> Model:
    """Gives the uses of a shared layer on one stage, or on all, the same tensors."""
    merged: dict[tuple[str, int], Layer] = {}

    def place(layer: Layer) -> tuple[str, int]:
        return layer.shared_name, 0 if everywhere else layer.stage

    for layer in filter(lambda layer: layer.shared_name, model.layers):
        first = merged.setdefault(place(layer), layer)
        held = {p.key: p for p in first.parameters}
        for later in layer.parameters if layer is not first else ():
            twin = counterpart(later, first)
            if twin is None:
                raise InputError(
                    f"only a later use of a shared layer has {layer.prefix}{later.key}"
                )
            held[twin.key] = one_of(layer.prefix + twin.key, twin, later, replicas, notes)
        merged[place(layer)] = first.replace_parameters(held.values())

    def settled(layer: Layer) -> Layer:
        first = merged[place(layer)]
        if layer.stage == first.stage:
            return layer.replace_parameters(first.parameters)
        twins = ((p, counterpart(p, first) or p) for p in layer.parameters)
        return layer.replace_parameters(
            replace(p, state=twin.state, copies=()) for p, twin in twins
        )

    return model.replace_layers(settled(e) if e.shared_name else e for e in model.layers)


def with_head_key(model: Model, job: Job) -> Model:
    """A Trainer's models list a tied output layer under a key of its own."""
    keys, found = tied_keys(model, family_of(model, job)), dict(model.parameters())
    if not model.has_tied_head or not keys or keys[1] in found:
        return model
    head = replace(found[keys[0]], key=keys[1], tied_to=keys[0])
    layer = Layer(job.pipeline.entry_count.value - 1, model.layers[0].stage, (head,))
    return model.replace_layers([*model.layers, layer])


def drop_contradicting_head(model: Model, job: Job, replicas: Replicas, notes: Notes) -> Model:
    """A Hugging Face folder may say that it is tied, and yet store another output layer."""
    keys = tied_keys(model, family_of(model, job))
    parameters = dict(model.parameters())
    if not model.has_tied_head or not keys or replicas.shared_copy is not None:
        return model
    table_key, head_key = keys
    table = parameters.get(table_key)
    head = parameters.get(head_key)
    if table is None or head is None or table.shape != head.shape:
        return model
    weights = [table.main_tensor, head.main_tensor]
    if replicas.are_equal(weights) or any(map(replicas.is_constant, weights)):
        return model
    notes.assume(
        Doubt(
            f"the model is tied, as its config has it, so {head_key} is dropped, "
            "although it differs from the word table",
            "transformers 5 keeps both. To do so, pass a --config whose "
            "tie_word_embeddings is false.",
        )
    )
    new_head = replace(head, state=table.state)
    return model.map_parameters(lambda key, parameter: new_head if key == head_key else parameter)


def merged_ties(model: Model, replicas: Replicas, notes: Notes) -> Model:
    """Gives the keys of a tensor that are on one stage the same state and the same name."""
    stages = {e.prefix + p.key: e.stage for e in reversed(model.layers) for p in e.parameters}
    firsts = dict(reversed(list(model.parameters())))
    merged: dict[str, Parameter] = {}
    for key, later in model.parameters():
        if later.tied_to and stages[later.tied_to] == stages[key]:
            first = merged.get(later.tied_to, firsts[later.tied_to])
            merged[later.tied_to] = one_of(later.tied_to, first, later, replicas, notes)

    def settled(key: str, parameter: Parameter) -> Parameter:
        if parameter.tied_to in merged and stages[parameter.tied_to] == stages[key]:
            return replace(merged[parameter.tied_to], key=parameter.key, tied_to=parameter.tied_to)
        return replace(parameter, state=merged[key].state) if key in merged else parameter

    return model.map_parameters(settled) if merged else model
