"""Adds the optimizer state that the target job needs and the source lacks, or leaves it out."""

from __future__ import annotations

from msgspec.structs import replace

from ..conventions import patterns
from ..conventions.names import is_buffer
from ..errors import InputError, some
from ..model.dtypes import FLOATS, HALF
from ..model.facts import OR_MODEL, Doubt
from ..model.model import MASTER, WEIGHT, Layer, Model, Parameter, Value
from ..model.notes import Notes
from ..model.tensor import Tensor


def widened(parameter: Parameter) -> Value:
    return tuple(tensor.cast("float32") for tensor in parameter.state[WEIGHT])


def with_zero_state(parameter: Parameter, model: Model) -> Parameter:
    """Zero moments, and the beta powers of a trained parameter of the same type."""
    trained = [p for _, p in model.parameters() if p.is_trained]
    example = max(
        trained,
        key=lambda p: (p.main_tensor.dtype == parameter.main_tensor.dtype, p.main_tensor.size > 1),
        default=parameter,
    )
    state = dict(parameter.state)
    for role, value in example.state.items():
        if role == MASTER and parameter.main_tensor.dtype in HALF:
            state[role] = widened(parameter)
        elif role in example.slots:
            zeros = tuple(
                Tensor(value[0].dtype, weight.shape) for weight in parameter.state[WEIGHT]
            )
            state[role] = zeros if example.is_elementwise(role) else value
    return replace(parameter, state=state, copies=())


def with_unused_state(
    model: Model,
    told_trainable: str | None,
    told_frozen: str | None,
    was_sharded: bool,
    notes: Notes,
) -> Model:
    """With sharding, every trainable parameter needs slots, whether it is used or not."""
    trained = {key for key, parameter in model.parameters() if parameter.is_trained}
    added: dict[str, None] = {}
    frozen: dict[str, None] = {}

    def completed(layer: Layer, parameter: Parameter) -> Parameter:
        key = layer.prefix + parameter.key
        if (
            parameter.is_trained
            or is_buffer(parameter)
            or parameter.main_tensor.dtype not in FLOATS
        ):
            return parameter
        if patterns.matches_any(told_frozen, key):
            return parameter
        if key not in trained and not patterns.matches_any(told_trainable, key):
            frozen[patterns.generalised(key)] = None
            return parameter
        added[key] = None
        return with_zero_state(parameter, model)

    result = model.replace_layers(
        e.replace_parameters(completed(e, p) for p in e.parameters) for e in model.layers
    )
    if added:
        notes.add_notice(f"these are unused on a stage, and get zero slots there: {some(added)}")
    if frozen and trained and not was_sharded:  # A sharded job shows that they are.
        notes.assume(
            Doubt(
                f"the parameters without optimizer state are frozen: {some(frozen)}",
                f"List the trained ones in --trainable, and the rest in --frozen. {OR_MODEL}",
            )
        )
    return result


def as_the_job_trains(
    model: Model, is_sharded: bool, told_trainable: str | None, notes: Notes
) -> Model:
    """Where the job's own model says which parameters are trainable."""
    trained = {key for key, parameter in model.parameters() if parameter.is_trained}
    needs_slots = any(p.optimizer_entry and p.optimizer_entry.slots for _, p in model.parameters())
    if not needs_slots and not any(p.slots for _, p in model.parameters()):
        return model  # as with SGD
    added: dict[str, None] = {}
    lacking: dict[str, None] = {}

    def completed(layer: Layer, parameter: Parameter) -> Parameter:
        key = layer.prefix + parameter.key
        if parameter.is_trained or not (
            parameter.optimizer_entry and parameter.optimizer_entry.is_trainable
        ):
            return parameter
        is_told = patterns.matches_any(told_trainable, key)
        if not (is_told or key in trained or _may_be_unused(parameter, layer)):
            lacking[key] = None
        if not (is_told or is_sharded):
            return parameter
        added[key] = None
        return with_zero_state(parameter, model)

    layers = [e.replace_parameters(completed(e, p) for p in e.parameters) for e in model.layers]
    if lacking:
        raise InputError(
            f"the job trains {some(lacking)}, but the source has no optimizer state for them\n"
            "Freeze them in the job, or convert with --trainable to start their state from zero."
        )
    if added:
        notes.add_notice(f"these have no optimizer state yet, and get zero slots: {some(added)}")
    return model.replace_layers(layers)


def _may_be_unused(parameter: Parameter, layer: Layer) -> bool:
    """A layer always runs, but it need not run each of its sublayers."""
    sublayer = parameter.key.rpartition(".")[0]
    used = {p.key.rpartition(".")[0] for p in layer.parameters if p.is_trained}
    is_weight_or_bias = parameter.key.rpartition(".")[2] in ("weight", "bias")
    return bool(used) and not (sublayer in used and is_weight_or_bias)


def with_masters(model: Model, notes: Notes) -> Model:
    """A slot's name says whether there is a master weight, so the job finds none without one."""

    def completed(_: str, parameter: Parameter) -> Parameter:
        if not parameter.is_trained or parameter.main_tensor.dtype not in HALF:
            return parameter
        return replace(parameter, state={MASTER: widened(parameter)} | parameter.state)

    notes.add_notice(
        "the source was saved without master weights, so they are made from the weights"
    )
    model = model.map_parameters(completed)
    if model.optimizer is None:
        return model
    return replace(model, optimizer=replace(model.optimizer, omits_masters=False))


def without_optimizer(model: Model) -> Model:
    def bare(parameter: Parameter) -> Parameter:
        return replace(parameter, state={WEIGHT: parameter.state[WEIGHT]})

    layers = (
        e.replace_parameters(bare(p) for p in e.parameters if WEIGHT in p.state)
        for e in model.layers
    )
    return replace(model.replace_layers(layers), optimizer=None, lone_scheduler=None)
