"""Casts weights, and leaves out the optimizer."""

from __future__ import annotations

from msgspec.structs import replace

from ..conventions import patterns
from ..errors import some
from ..families.catalog import family_of
from ..model.checkpoint import MASTER, WEIGHT, Checkpoint, Parameter, Value
from ..model.dtypes import FLOATS, HALF, QUANTISED
from ..model.notes import Notes


def _is_wide_in_training(name: str, dtype: str) -> bool:
    """paddle.amp.decorate leaves these layers in float32, so their slots have no master's name."""
    narrower = ("layer_norm", "instance_norm") if dtype == "float16" else ()
    return any(kind in name for kind in ("batch_norm", *narrower))


def cast(
    checkpoint: Checkpoint, dtype: str, cast_all: bool, notes: Notes, *, for_training: bool
) -> Checkpoint:
    family, weights = family_of(checkpoint), dict(checkpoint.parameters())
    is_mixed = any(p.first.dtype in HALF for p in weights.values())
    quantised = {key.rpartition(".")[0] for key, p in weights.items() if p.first.dtype in QUANTISED}
    kept: dict[str, None] = {}

    def narrowed(value: Value) -> Value:
        return tuple(tensor.cast(dtype) for tensor in value)

    def changed(key: str, parameter: Parameter) -> Parameter:
        old, state = parameter.first.dtype, dict(parameter.state)
        is_scale = key.rpartition(".")[0] in quantised and not key.endswith("bias")
        if (
            WEIGHT not in state
            or old not in FLOATS
            or is_scale
            or (old == dtype and MASTER not in state)
        ):
            return parameter
        found = family.match(key) if family else None
        is_wide = is_mixed or (found and found.rule.float32)
        name = parameter.name or (found.rule.name if found else "")
        is_wide = is_wide or (for_training and _is_wide_in_training(name, dtype))
        if old == "float32" and is_wide and not cast_all:
            kept[patterns.generalised(key)] = None
            return parameter
        exact = state.pop(MASTER, state[WEIGHT])
        state[WEIGHT] = narrowed(exact)
        if dtype in HALF and parameter.is_trained:
            state[MASTER] = tuple(tensor.cast("float32") for tensor in exact)
        if dtype in HALF or exact[0].dtype == "float64":
            notes.loss(f"weights are rounded to {dtype}")
        return replace(parameter, state=state, copies=tuple(map(narrowed, parameter.copies)))

    result = checkpoint.map(changed)
    if kept:
        notes.notice(f"these stay in float32, unless you pass --cast_all: {some(kept)}")
    return replace(result, config=result.config and result.config | {"dtype": dtype})


def without_optimizer(checkpoint: Checkpoint) -> Checkpoint:
    def bare(parameter: Parameter) -> Parameter:
        return replace(parameter, state={WEIGHT: parameter.state[WEIGHT]})

    layers = (
        e.holding(bare(p) for p in e.parameters if WEIGHT in p.state) for e in checkpoint.layers
    )
    return replace(checkpoint.with_layers(layers), has_optimizer=False, optimizer_extras={})
