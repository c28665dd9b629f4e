"""Lets one expert of each layer stand for all of them, in a model that has thousands.

The experts of a layer are alike, so the converter treats them alike. A *thinned* model keeps only
the first of each layer's list of experts. DeepSeek-V3 then has 1,000 tensors instead of 45,000,
which is few enough for `plan` to try a conversion for every job that it considers.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from functools import lru_cache

from msgspec.structs import replace

from ..conventions.experts import count_experts_by_list
from ..conventions.names import close_up_tensor_names
from ..conventions.patterns import parse_expert_key, replace_expert_number
from ..conventions.stacks import is_stacked
from ..model.model import Layer, Model, Parameter

MOST_UNTHINNED_TENSORS = 2_000
"""A model with no more tensors than this is planned whole."""


@dataclass(frozen=True)
class ThinnedModel:
    """This is the model that `plan` converts in place of the whole, and what was left out."""

    model: Model
    experts_represented: int
    """Each expert of `model` stands for this many. It is 1 if the model was left whole."""
    expert_counts: frozenset[int]
    """These are the numbers of experts that the layers of the whole model have."""


def thin_experts(model: Model) -> ThinnedModel:
    """Returns the model with one expert in each list, if it is large and its experts are alike."""
    keys = list(model.full_keys())
    stack_sizes = {p.shape[0] for key, p in model.parameters() if is_stacked(key) and p.shape}
    expert_counts = frozenset(count_experts_by_list(keys).values()) | stack_sizes
    has_equal_lists = len(expert_counts) == 1 and not stack_sizes
    if len(keys) <= MOST_UNTHINNED_TENSORS or not has_equal_lists:
        return ThinnedModel(model, 1, expert_counts)
    (expert_count,) = expert_counts
    if not all(_are_experts_alike(layer, expert_count) for layer in model.layers):
        return ThinnedModel(model, 1, expert_counts)
    return ThinnedModel(_keep_first_experts(model), expert_count, expert_counts)


def _are_experts_alike(layer: Layer, expert_count: int) -> bool:
    """Tells whether each expert of the layer has the same tensors, of the same shapes."""
    # With all experts renumbered to 0, each key and shape must then occur once for each expert.
    counts = Counter((_renumber_to_first(p.key), p.shape) for p in layer.parameters)
    return all(count == expert_count for (key, _), count in counts.items() if parse_expert_key(key))


@lru_cache(maxsize=2**12)  # Every layer has the same keys.
def _renumber_to_first(key: str) -> str:
    return replace_expert_number(key, 0)


def _is_kept(parameter: Parameter) -> bool:
    return _renumber_to_first(parameter.key) == parameter.key


def _keep_first_experts(model: Model) -> Model:
    """Returns the model as a job with one expert in each list would build and name it."""
    layers = list(model.layers)
    for stage in {layer.stage for layer in layers}:
        places = [place for place, layer in enumerate(layers) if layer.stage == stage]
        parameters = [parameter for place in places for parameter in layers[place].parameters]
        # A stage numbers its tensor names with a counter, so the names close up over the gaps.
        old_names = [parameter.name for parameter in parameters]
        kept_names = [parameter.name for parameter in parameters if _is_kept(parameter)]
        new_names = iter(close_up_tensor_names(old_names, kept_names))
        for place in places:
            kept = [p for p in layers[place].parameters if _is_kept(p)]
            renamed = [replace(parameter, name=next(new_names)) for parameter in kept]
            layers[place] = layers[place].replace_parameters(renamed)
    return model.replace_layers(layers)
