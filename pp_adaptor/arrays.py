"""The same splits and changes of form, for state dicts of NumPy arrays.

Linear weights are [in, out]. A uint16 array stays uint16: that is how Paddle gives bfloat16.
Every function returns a new dictionary of new arrays, and raises InputError on bad input.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from .changes import rules as rules_file
from .conventions.config import heads_of
from .errors import InputError, reading, some
from .evidence import settle
from .families.catalog import family_of
from .families.family import Family
from .hints import Hints
from .model.dtypes import DTYPES
from .model.files import NoFiles
from .model.job import Job
from .model.model import WEIGHT, FullModel, Layer, Model, Parameter, get_rank_part
from .model.notes import Notes
from .model.rule import FusedOrder, Rule
from .model.tensor import InMemory, Tensor
from .model.values import Reader
from .paths import AnyPath
from .segment import tensor_parallel
from .segment.replicas import Replicas

__all__ = ["apply_rules", "fuse", "map_names", "merge_ranks", "split_for_rank", "unfuse"]

State = Mapping[str, NDArray[Any]]
NewState = dict[str, NDArray[Any]]


def split_for_rank(
    state: State,
    rank: int,
    degree: int,
    *,
    family: AnyPath | None = None,
    num_heads: int | None = None,
    num_kv_heads: int | None = None,
) -> NewState:
    """What one of `degree` tensor-parallel ranks holds of a whole model."""
    if not 0 <= rank < degree:
        raise InputError(f"there is no rank {rank} among {degree}")
    model, family_found = _model(
        [state], Hints(family=family, num_heads=num_heads, num_kv_heads=num_kv_heads)
    )
    return _arrays(tensor_parallel.scattered(model, family_found, degree, Notes()), state, rank)


def merge_ranks(
    states: Sequence[State],
    *,
    family: AnyPath | None = None,
    num_heads: int | None = None,
    num_kv_heads: int | None = None,
    replicas: str | None = None,
) -> NewState:
    """The whole model, from each tensor-parallel rank's state. `replicas` is as the flag."""
    if replicas not in (None, "first", "mean"):
        raise InputError(f"replicas must be first or mean, not {replicas!r}")
    model, family_found = _model(
        states, Hints(family=family, num_heads=num_heads, num_kv_heads=num_kv_heads)
    )
    with Reader() as reader:
        settler = Replicas(reader, replicas, Notes())
        whole = tensor_parallel.gathered(model, family_found, len(states), settler, Notes())
    return _arrays(whole, states[0])


def fuse(
    state: State,
    parts: Sequence[str],
    to: str,
    layout: FusedOrder,
    *,
    num_heads: int | None = None,
    num_kv_heads: int | None = None,
) -> NewState:
    """As in fuse(state, ["gate_proj", "up_proj"], "gate_up_fused_proj", "gate_then_up")."""
    rule = _rule(fuse=list(parts), to=to, layout=layout)
    return _applied(state, [rule], Hints(num_heads=num_heads, num_kv_heads=num_kv_heads))


def unfuse(
    state: State,
    fused: str,
    into: Sequence[str],
    layout: FusedOrder,
    *,
    num_heads: int | None = None,
    num_kv_heads: int | None = None,
) -> NewState:
    """Undoes `fuse`."""
    rule = _rule(unfuse=fused, into=list(into), layout=layout)
    return _applied(state, [rule], Hints(num_heads=num_heads, num_kv_heads=num_kv_heads))


def map_names(state: State, names: Mapping[str, str]) -> NewState:
    """Replaces each pattern of whole key components, one after another."""
    return _applied(state, [_rule(rename=old, to=new) for old, new in names.items()], Hints())


def apply_rules(
    state: State, path: AnyPath, *, num_heads: int | None = None, num_kv_heads: int | None = None
) -> NewState:
    """Applies a file that --rules would take."""
    with reading():
        rules = rules_file.read_rules(Path(path))
    return _applied(state, rules, Hints(num_heads=num_heads, num_kv_heads=num_kv_heads))


def _rule(**fields: Any) -> Rule:
    try:
        return msgspec.convert(fields, Rule)
    except msgspec.ValidationError as error:
        raise InputError(str(error)) from None


def _applied(state: State, rules: Sequence[Rule], hints: Hints) -> NewState:
    model: Model = FullModel(heads=heads_of({}, hints.num_heads, hints.num_kv_heads))
    model = model.replace_layers([Layer(0, 0, tuple(_parameters([state])))])
    return _arrays(rules_file.apply_rules(model, rules, Notes()), state)


def _tensor(key: str, array: NDArray[Any]) -> Tensor:
    array = np.asarray(array)
    dtype = "bfloat16" if array.dtype == np.uint16 else array.dtype.name
    if dtype not in DTYPES or not array.dtype.isnative:
        raise InputError(f"{key}: {array.dtype} is no tensor type")
    return Tensor.stored(InMemory(array.tobytes()), 0, dtype, array.shape)


def _parameters(states: Sequence[State]) -> list[Parameter]:
    if not states:
        raise InputError("there are no ranks to merge")
    parameters = []
    if odd := {key for state in states for key in state.keys() ^ states[0].keys()}:
        raise InputError(f"only some ranks have {some(sorted(odd))}")
    for key in states[0]:
        value = tuple(_tensor(key, state[key]) for state in states)
        if len(set(map(str, value))) > 1:
            raise InputError(f"{key} differs in type or shape over the ranks: {some(value)}")
        parameters.append(Parameter(key, "", {WEIGHT: value}))
    return parameters


def _model(states: Sequence[State], hints: Hints) -> tuple[Model, Family | None]:
    model: Model = FullModel(heads=heads_of({}, hints.num_heads, hints.num_kv_heads))
    model, job = settle(model, Job(files=NoFiles()), [_parameters(states)], hints, [])
    return model, family_of(model, job)


def _arrays(model: Model, given: State, rank: int = 0) -> NewState:
    keeps_bits = any(np.asarray(array).dtype == np.uint16 for array in given.values())
    arrays = {}
    with Reader() as reader:
        for key, parameter in model.parameters():
            tensor = get_rank_part(parameter.state[WEIGHT], rank)
            read = reader.bits if keeps_bits and tensor.dtype == "bfloat16" else reader.values
            arrays[key] = np.array(read(tensor), order="C")
    return arrays
