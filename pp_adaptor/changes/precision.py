"""Casts the weights."""

from __future__ import annotations

from msgspec.structs import replace

from ..conventions import patterns
from ..conventions.config import dtype_of, with_dtype
from ..errors import some
from ..families.family import Family
from ..model.dtypes import FLOATS, HALF, QUANTISED, TINY_FLOATS
from ..model.model import MASTER, WEIGHT, Model, Parameter, Value
from ..model.notes import Notes


def _is_wide_in_training(name: str, dtype: str) -> bool:
    """paddle.amp.decorate leaves these layers in float32, so their slots have no master's name."""
    narrower = ("layer_norm", "instance_norm") if dtype == "float16" else ()
    return any(kind in name for kind in ("batch_norm", *narrower))


def cast(
    model: Model,
    family: Family | None,
    dtype: str,
    cast_all: bool,
    for_training: bool,
    notes: Notes,
) -> Model:
    floats = _weights_to_cast(model, dtype)
    kept = set() if cast_all else _kept_in_float32(model, floats, family, dtype, for_training)
    if kept:
        kinds = dict.fromkeys(patterns.generalised(key) for key in floats if key in kept)
        notes.add_notice(f"these stay in float32, unless you pass --cast_all: {some(kinds)}")
    _note_quantised_weights(model, dtype, notes)
    chosen = floats.keys() - kept
    if any(dtype in HALF or floats[key].main_tensor.dtype == "float64" for key in chosen):
        notes.add_loss(f"weights are rounded to {dtype}")
    model = model.map_parameters(lambda key, p: cast_one(p, dtype) if key in chosen else p)
    if not model.config:
        return model
    config = with_dtype(model.config, dtype)
    if dtype_of(config) is None:
        config["dtype"] = dtype
    return replace(model, config=config)


def _note_quantised_weights(model: Model, dtype: str, notes: Notes) -> None:
    """Casting such a weight without its scales would give other values, so it is left alone."""
    types_by_kind = {
        patterns.generalised(key): parameter.main_tensor.dtype
        for key, parameter in model.parameters()
        if WEIGHT in parameter.state and _is_quantised(key, parameter)
    }
    if types_by_kind:
        types = ", ".join(sorted(set(types_by_kind.values())))
        notes.add_notice(
            f"--dtype leaves these quantised weights as {types}, not {dtype}: {some(types_by_kind)}"
        )


def _is_quantised(key: str, parameter: Parameter) -> bool:
    """Integers are also used for masks and indices, so there the key has to name a weight."""
    dtype = parameter.main_tensor.dtype
    if dtype in TINY_FLOATS:
        return True
    leaf = key.rpartition(".")[2]
    return "int" in dtype and ("weight" in leaf or leaf.endswith("_blocks"))


def with_wide_routers(model: Model, family: Family, notes: Notes) -> Model:
    """Paddle's loader gives a job's tensor the type that the file has, and says nothing."""
    rules = (
        (key, family.match(key)) for key, p in model.parameters() if p.main_tensor.dtype in HALF
    )
    narrow = [key for key, found in rules if found and found.rule.float32]
    if narrow:
        kinds = some(dict.fromkeys(map(patterns.generalised, narrow)))
        notes.add_notice(f"these become float32, as {family.library.title} trains them: {kinds}")
    chosen = set(narrow)
    return model.map_parameters(lambda key, p: cast_one(p, "float32") if key in chosen else p)


def _weights_to_cast(model: Model, dtype: str) -> dict[str, Parameter]:
    """The scales of a quantised weight are not among them."""
    quantised = {
        k.rpartition(".")[0] for k, p in model.parameters() if p.main_tensor.dtype in QUANTISED
    }
    return {
        key: p
        for key, p in model.parameters()
        if WEIGHT in p.state and p.main_tensor.dtype in FLOATS
        if p.main_tensor.dtype != dtype or MASTER in p.state
        if key.rpartition(".")[0] not in quantised or key.endswith("bias")
    }


def _kept_in_float32(
    model: Model,
    floats: dict[str, Parameter],
    family: Family | None,
    dtype: str,
    for_training: bool,
) -> set[str]:
    is_mixed = any(p.main_tensor.dtype in HALF for _, p in model.parameters())

    def is_wide(key: str, parameter: Parameter) -> bool:
        found = family.match(key) if family else None
        name = parameter.name or (found.rule.name if found else "")
        is_spared = for_training and _is_wide_in_training(name, dtype)
        return is_mixed or is_spared or bool(found and found.rule.float32)

    return {
        key for key, p in floats.items() if p.main_tensor.dtype == "float32" and is_wide(key, p)
    }


def cast_one(parameter: Parameter, dtype: str) -> Parameter:
    """From the master weight where there is one. The exact values stay as the master weight."""

    def as_type(value: Value, dtype: str) -> Value:
        return tuple(tensor.cast(dtype) for tensor in value)

    state = dict(parameter.state)
    exact = state.pop(MASTER, state[WEIGHT])
    state[WEIGHT] = as_type(exact, dtype)
    if dtype in HALF and parameter.is_trained:
        state[MASTER] = as_type(exact, "float32")
    return replace(
        parameter, state=state, copies=tuple(as_type(c, dtype) for c in parameter.copies)
    )
