"""Renames, drops and reshapes parameters. Optimizer state and tensor names follow the weights."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator

from msgspec.structs import replace

from ..conventions import patterns
from ..conventions.names import after_insertions_and_removals, run_on_through_stages
from ..errors import InputError, some
from ..model.model import Layer, Model, Parameter
from ..model.tensor import Tensor

Edited = list[tuple[Parameter, int]]
"""Parameters, each with how many numbers after its name's own it is now constructed."""


def edit_layers(
    model: Model, edit: Callable[[list[Parameter]], Iterable[tuple[Parameter, int]]]
) -> Model:
    """`edit` gets one layer's parameters, with their full keys."""
    edited = [
        list(edit([replace(p, key=layer.prefix + p.key) for p in layer.parameters]))
        for layer in model.layers
    ]
    own = (
        p.key
        for layer, pairs in zip(model.layers, edited)
        if not layer.shared_name
        for p, _ in pairs
    )
    if twice := [key for key, count in Counter(own).items() if count > 1]:
        raise InputError(f"the rules give one key to several tensors: {some(twice)}")
    layers = map(_refilled, model.layers, _renumbered(model, edited), [model] * len(edited))
    result = model.replace_layers(layer for layer in layers if layer.parameters)
    keys = set(result.full_keys())
    return result.map_parameters(lambda _, p: p if p.tied_to in keys else replace(p, tied_to=""))


def _renumbered(model: Model, edited: list[Edited]) -> Iterator[list[Parameter]]:
    is_one_count = run_on_through_stages(model.layers)
    processes = [0 if is_one_count else layer.stage for layer in model.layers]
    before: dict[int, list[str]] = defaultdict(list)
    after: dict[int, list[tuple[str, int]]] = defaultdict(list)
    for process, layer, pairs in zip(processes, model.layers, edited):
        before[process] += [p.name for p in layer.parameters]
        after[process] += [(p.name, extra) for p, extra in pairs]
    names = {n: iter(after_insertions_and_removals(before[n], after[n])) for n in before}
    for process, pairs in zip(processes, edited):
        yield [replace(p, name=next(names[process])) for p, _ in pairs]


def _refilled(layer: Layer, parameters: list[Parameter], model: Model) -> Layer:
    strays = [p.key for p in parameters if not p.key.startswith(layer.prefix)]
    if strays and model.has_pipeline_keys:
        raise InputError(
            f"a rule moves {strays[0]} out of the pipeline's entry {layer.prefix[:-1]}"
        )
    prefix = "" if strays else layer.prefix
    held = (replace(p, key=p.key.removeprefix(prefix)) for p in parameters)
    return replace(layer, prefix=prefix).replace_parameters(held)


def rekey(model: Model, new_key: Callable[[str], str]) -> Model:
    def changed(parameter: Parameter) -> Parameter:
        tied_to = parameter.tied_to and new_key(parameter.tied_to)
        return replace(parameter, key=new_key(parameter.key), tied_to=tied_to)

    return edit_layers(model, lambda held: ((changed(parameter), 0) for parameter in held))


def drop(model: Model, is_dropped: Callable[[str], object]) -> Model:
    return edit_layers(model, lambda held: ((p, 0) for p in held if not is_dropped(p.key)))


def reshape(model: Model, pattern: str, change: Callable[[str, Tensor], Tensor]) -> Model:
    def changed(key: str, parameter: Parameter) -> Parameter:
        if not patterns.find(pattern, key):
            return parameter
        return parameter.map_tensors(lambda tensor: change(key, tensor))

    return model.map_parameters(changed)
