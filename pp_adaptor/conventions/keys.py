"""This module says which keys a job's state dict has, and in which order.

An unpipelined model's keys name their place in it, as `model.layers.2.mlp.up_proj.weight` does.

A PipelineLayer is a list of *entries*, and its keys start with an entry's index, as in
`3.linear1.weight`. With virtual stages (vp > 1) they start with the index at which the entry's
*chunk* begins, and then its place in that chunk. A *shared layer* is one that several entries use,
such as a tied word table. Its keys start with `shared_layers` and its name.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from ..model.job import Job
from ..model.model import LOSS_INDEX, Layer, Model, Parameter
from .cuts import find_entry_chunk
from .names import is_temporary
from .patterns import is_number

WRAPPER_PREFIX = "_layers."
"""This stands before every key of a model that Paddle's fleet has wrapped."""
SHARED_LAYERS_KEY = "shared_layers"
LOSS_LAYER_KEY = "_loss_fn"
MAX_ENTRIES = 1_000_000
"""A key that starts with this number or a larger one is not taken for a pipeline's."""

NUMBERED_KEY = re.compile(
    r"(?P<stem>(?:[^.]+\.)*?)(?P<number>0|[1-9]\d{0,4})\.(?P<rest>.+)", re.ASCII
)
"""This parts a key at its first number, as into `model.layers.`, `2` and `mlp.up_proj.weight`."""

Keys = list[tuple[str, Parameter]]
"""These are the items of a state dict: each full key, with its parameter."""


class NumberedPrefix(NamedTuple):
    """This is a prefix such as `model.layers.2.`, with its stem `model.layers.` and its number."""

    prefix: str
    stem: str
    number: int


def remove_wrapper_prefix(parameters: Iterable[Parameter]) -> list[Parameter]:
    """Returns the parameters under the keys that they have in the bare model."""
    return [
        replace(parameter, key=parameter.key.removeprefix(WRAPPER_PREFIX))
        for parameter in parameters
    ]


def is_pipeline_key(key: str) -> bool:
    """Returns whether a PipelineLayer could have this key."""
    first_component, _, rest = key.partition(".")
    if not rest:
        return False
    if first_component == LOSS_LAYER_KEY:
        return True
    if first_component == SHARED_LAYERS_KEY:
        # The layer's name comes next, and then the parameter's own key.
        return "." in rest
    return is_number(first_component) and int(first_component) < MAX_ENTRIES


def find_commonest_stem(keys: Iterable[str]) -> str | None:
    """Returns what stands before the number in most keys, such as `model.layers.`.

    The numbered list that holds the most keys is taken to be that of the transformer blocks.
    """
    stem_counts = Counter(numbered.stem for numbered in find_numbered_prefixes(keys) if numbered)
    return max(stem_counts, key=lambda stem: stem_counts[stem], default=None)


def find_numbered_prefixes(keys: Iterable[str]) -> Iterator[NumberedPrefix | None]:
    """Yields each key's start up to its first number, or None for a key that has no number."""
    numbered = None
    for key in keys:
        # A block's keys come together, so the last key's prefix usually fits and spares a search.
        if numbered is None or not key.startswith(numbered.prefix) or key == numbered.prefix:
            numbered = _find_numbered_prefix(key)
        yield numbered


def _find_numbered_prefix(key: str) -> NumberedPrefix | None:
    match = NUMBERED_KEY.fullmatch(key)
    if match is None:
        return None
    return NumberedPrefix(key[: match.start("rest")], match["stem"], int(match["number"]))


def make_entry_layer(
    index: int, stage: int, parameters: Iterable[Parameter], shared: str = ""
) -> Layer:
    """Returns the Layer for a pipeline's entry. `shared` is its name, if it is a shared layer."""
    if shared:
        prefix = f"{SHARED_LAYERS_KEY}.{shared}."
    elif index == LOSS_INDEX:
        prefix = f"{LOSS_LAYER_KEY}."
    else:
        prefix = f"{index}."
    return Layer(index, stage, tuple(parameters), prefix, shared)


def spell_layer_prefix(layer: Layer, model: Model, job: Job) -> str:
    """Returns the prefix of a layer's keys in this job. `layer.prefix` holds only for vp = 1."""
    if not model.has_pipeline_keys or job.vp.value == 1 or layer.index == LOSS_INDEX:
        return layer.prefix
    cuts = job.pipeline.cuts.value
    chunk_start = cuts[find_entry_chunk(cuts, layer.index)]
    if layer.has_forward_func:
        # Paddle lists such a use of a shared layer under the layer's name.
        return f"{chunk_start}.{layer.shared_name}."
    return f"{chunk_start}.{layer.index - chunk_start}."


def list_state_dict_items(model: Model, job: Job, stage: int) -> Keys:
    """Returns the keys and parameters of one stage, in the order of its state dict."""
    if model.has_pipeline_keys:
        return _list_pipeline_items(model, job, stage)
    return _list_unpipelined_items(model, stage)


def _list_pipeline_items(model: Model, job: Job, stage: int) -> Keys:
    """Lists a PipelineLayer's items: its loss layer and shared layers, and then its entries."""
    items: Keys = []
    for layer in model.list_built_layers(stage):
        if layer.shared_name or layer.index == LOSS_INDEX:
            items += _list_layer_items(layer, layer.prefix)
    for layer in model.layers:
        if layer.stage != stage or layer.index == LOSS_INDEX:
            continue
        # Only with virtual stages is a shared layer listed again where it is used.
        if not layer.shared_name or job.vp.value > 1:
            items += _list_layer_items(layer, spell_layer_prefix(layer, model, job))
    return items


def _list_unpipelined_items(model: Model, stage: int) -> Keys:
    """Lists the items of a stage that saves under the unpipelined model's keys.

    A parameter that is tied to one on another stage is a shared layer's, and those come first.
    """
    items: Keys = []
    for layer in model.list_built_layers(stage):
        items += _list_layer_items(layer, layer.prefix)
    untied_keys = {key for key, parameter in items if not parameter.tied_to}
    shared_items = []
    other_items = []
    for key, parameter in items:
        if parameter.tied_to and parameter.tied_to not in untied_keys:
            shared_items.append((key, parameter))
        else:
            other_items.append((key, parameter))
    return shared_items + other_items


def _list_layer_items(layer: Layer, prefix: str) -> Keys:
    return [(prefix + parameter.key, parameter) for parameter in layer.parameters]


def group_keys_by_tensor(
    items: Iterable[tuple[str, Parameter]],
) -> list[tuple[list[str], Parameter]]:
    """Returns each of one rank's tensors once, as all of its keys and its first parameter.

    Two keys are one tensor if they have the same tensor name. Where the name means nothing, they
    are one if they are tied, or if they hold the very same Parameter.
    """
    groups: dict[str | int, tuple[list[str], Parameter]] = {}
    identity_by_key: dict[str, str | int] = {}
    for key, parameter in items:
        if is_temporary(parameter.name):
            identity = identity_by_key.get(parameter.tied_to, id(parameter))
        else:
            identity = parameter.name
        identity_by_key[key] = identity
        group_keys, _ = groups.setdefault(identity, ([], parameter))
        group_keys.append(key)
    return list(groups.values())
