"""Renames, drops and reshapes parameters. Optimizer state and tensor names follow the weights.

A *key* is a parameter's place in the state dict. Its *tensor name*, such as `linear_6.w_0`, comes
from a counter in the process that built it, and optimizer state is looked up by it. So when an edit
adds or removes a sublayer, the later ones of that process are renumbered, as the job that builds
the edited model will number them.

A `Layer` holds the parameters of one item of the model, such as a transformer block. A *full key*
is the layer's prefix followed by the parameter's own key: `3.` and `mlp.up_proj.weight`. A
*tie* is a parameter's `tied_to`: the full key of the parameter whose weight it shares.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from ..conventions import patterns
from ..conventions.names import do_counters_span_stages, renumber_tensor_names
from ..errors import InputError, list_some
from ..model.model import Layer, Model, Parameter
from ..model.tensor import Tensor


class EditedParameter(NamedTuple):
    """This is a parameter as an edit leaves it, still with its old tensor name."""

    parameter: Parameter
    name_offset: int = 0
    """Where one sublayer becomes several, this is 0 for the first, 1 for the next, and so on.

    So when `qkv_proj` is unfused, `q_proj` has 0, `k_proj` has 1 and `v_proj` has 2.
    """


LayerEdit = Callable[[list[Parameter]], Iterable[EditedParameter]]
"""An edit gets one layer's parameters with their full keys, and returns what is to replace them."""


def edit_layers(model: Model, edit: LayerEdit) -> Model:
    """Applies the edit to each layer, then renumbers the tensor names and removes broken ties.

    A layer that is left without parameters is dropped.
    """
    edits_by_layer = []
    for layer in model.layers:
        parameters = [replace(p, key=layer.prefix + p.key) for p in layer.parameters]
        edits_by_layer.append(list(edit(parameters)))
    _refuse_duplicate_keys(model, edits_by_layer)

    layers = []
    for layer, parameters in zip(model.layers, _renumber_tensor_names(model, edits_by_layer)):
        if parameters:
            layers.append(_refill_layer(layer, parameters, model.has_pipeline_keys))
    return _forget_broken_ties(model.replace_layers(layers))


def _refuse_duplicate_keys(model: Model, edits_by_layer: list[list[EditedParameter]]) -> None:
    """Refuses edits, such as the user's renaming rules, that give two parameters the same key."""
    key_counts: Counter[str] = Counter()
    for layer, edits in zip(model.layers, edits_by_layer):
        if not layer.shared_name:  # A pipeline's shared layer rightly repeats its keys at each use.
            key_counts.update(edited.parameter.key for edited in edits)
    duplicate_keys = [key for key, count in key_counts.items() if count > 1]
    if duplicate_keys:
        raise InputError(f"the rules give one key to several tensors: {list_some(duplicate_keys)}")


def _renumber_tensor_names(
    model: Model, edits_by_layer: list[list[EditedParameter]]
) -> Iterator[list[Parameter]]:
    """Yields each layer's edited parameters, with their new tensor names."""
    # Usually each pipeline stage's process has its own counters. If every rank builds every layer,
    # the numbering continues across stages, as if one process had built them.
    if do_counters_span_stages(model.layers):
        process_by_layer = [0] * len(model.layers)
    else:
        process_by_layer = [layer.stage for layer in model.layers]

    old_names: dict[int, list[str]] = defaultdict(list)
    edited_names: dict[int, list[tuple[str, int]]] = defaultdict(list)
    for process, layer, edits in zip(process_by_layer, model.layers, edits_by_layer):
        old_names[process] += [parameter.name for parameter in layer.parameters]
        edited_names[process] += [(parameter.name, offset) for parameter, offset in edits]

    new_names = {}
    for process, names in old_names.items():
        new_names[process] = iter(renumber_tensor_names(names, edited_names[process]))
    for process, edits in zip(process_by_layer, edits_by_layer):
        yield [replace(edited.parameter, name=next(new_names[process])) for edited in edits]


def _refill_layer(layer: Layer, parameters: list[Parameter], has_pipeline_keys: bool) -> Layer:
    """Puts parameters with full keys into a layer, which keeps its prefix if they all have it."""
    prefix = layer.prefix
    stray_keys = [p.key for p in parameters if not p.key.startswith(prefix)]
    if stray_keys:
        if has_pipeline_keys:  # The prefix, such as `3.`, is the layer's place in the pipeline.
            entry = prefix.removesuffix(".")
            raise InputError(f"a rule moves {stray_keys[0]} out of the pipeline's entry {entry}")
        prefix = ""
    members = [replace(p, key=p.key.removeprefix(prefix)) for p in parameters]
    return replace(layer, prefix=prefix).replace_parameters(members)


def _forget_broken_ties(model: Model) -> Model:
    """Unties each parameter that is tied to a key which the model no longer has."""
    broken_ties = {parameter.tied_to for layer in model.layers for parameter in layer.parameters}
    broken_ties.discard("")
    if broken_ties:
        broken_ties.difference_update(model.full_keys())
    if not broken_ties:
        return model

    def forget_tie_if_broken(_: str, parameter: Parameter) -> Parameter:
        if parameter.tied_to in broken_ties:
            return replace(parameter, tied_to="")
        return parameter

    return model.map_parameters(forget_tie_if_broken)


def rename_keys(model: Model, rename_key: Callable[[str], str]) -> Model:
    """Gives each parameter the key that `rename_key` returns for its full key. Ties follow."""
    if all(rename_key(key) == key for key in model.full_keys()):
        return _forget_broken_ties(model)

    def rename_in_layer(parameters: list[Parameter]) -> Iterator[EditedParameter]:
        for parameter in parameters:
            tied_to = parameter.tied_to
            if tied_to:
                tied_to = rename_key(tied_to)
            new_key = rename_key(parameter.key)
            yield EditedParameter(replace(parameter, key=new_key, tied_to=tied_to))

    return edit_layers(model, rename_in_layer)


def drop_parameters(model: Model, is_dropped: Callable[[str], object]) -> Model:
    """Leaves out each parameter for whose full key `is_dropped` returns something true."""
    if not any(map(is_dropped, model.full_keys())):
        return _forget_broken_ties(model)

    def drop_in_layer(parameters: list[Parameter]) -> list[EditedParameter]:
        return [EditedParameter(p) for p in parameters if not is_dropped(p.key)]

    return edit_layers(model, drop_in_layer)


def reshape_parameters(
    model: Model, pattern: str, reshape_tensor: Callable[[str, Tensor], Tensor]
) -> Model:
    """Reshapes the weight and the optimizer state of each parameter whose key matches.

    The pattern may match any run of the key's dotted components.
    """

    def reshape_if_matched(key: str, parameter: Parameter) -> Parameter:
        if not patterns.find_in_key(pattern, key):
            return parameter
        return parameter.map_tensors(lambda tensor: reshape_tensor(key, tensor))

    return model.map_parameters(reshape_if_matched)
