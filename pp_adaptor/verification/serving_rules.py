"""States how a family's serving rules make each rank's tensors from a whole model's weights.

A rule has patterns of keys. The weights that match them are each cut by rows, by columns or by
heads, and a rank's pieces are then joined. A rule may also stack a layer's experts in one tensor.

A family describes one architecture. A weight is cut into `part_count` equal slices, and the
argument `part` is the index of a rank's slice. It is unrelated to a rule's field `part`.
`spec` is the family's `Serving` section, which holds the rules. A `View` is a lazily read array.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ..conventions import patterns
from ..errors import InputError, list_some
from ..families.schema import Serving, ServingRule
from . import views
from .findings import Findings
from .views import NumpyArray, View


@dataclass
class Recipe:
    """A recipe has the rule and the whole weights from which one tensor of each rank is made."""

    rule: ServingRule
    weights: dict[int, dict[int, View]] = field(default_factory=dict)
    """The weights are listed by expert, and then by the position of their pattern in the rule."""

    @property
    def is_stacked(self) -> bool:
        """A stacked tensor has a first axis that counts experts or heads."""
        return bool(self.rule.stack) or self.rule.cut == "heads"

    def cut_for_rank(self, part: int, part_count: int, config: Mapping[str, int]) -> list[View]:
        """Returns what the rank with this part has: one view, or one for each expert or head."""
        pieces = []
        for _, weights_by_position in sorted(self.weights.items()):
            weights = [weight for _, weight in sorted(weights_by_position.items())]
            if self.rule.cut == "heads":
                pieces += self._cut_heads(weights[0], part, part_count, config)
            else:
                pieces.append(self._cut_and_join(weights, part, part_count))
        if self.rule.transpose:
            return [views.transpose(piece) for piece in pieces]
        return pieces

    def _cut_and_join(self, weights: list[View], part: int, part_count: int) -> View:
        if self.rule.cut:
            axis = 1 if self.rule.cut == "columns" else 0
            weights = [
                views.take(weight, axis, _list_part_indices(weight.shape[axis], part, part_count))
                for weight in weights
            ]
        if len(weights) == 1:
            return weights[0]
        return views.concatenate(weights, 0)

    def _cut_heads(
        self, weight: View, part: int, part_count: int, config: Mapping[str, int]
    ) -> list[View]:
        """Returns one section of each of the rank's heads.

        A head's rows are several sections, such as its k and its v. The rule's `head_parts` are the
        config's keys for their row counts, and the rule's `part` says which section to take.
        """
        section_rows = [config[key] for key in self.rule.head_parts]
        rank_rows = _list_part_indices(weight.shape[0], part, part_count)
        rows_by_head = rank_rows.reshape(-1, sum(section_rows))
        sections = np.split(rows_by_head, np.cumsum(section_rows), axis=1)
        return [views.take(weight, 0, rows) for rows in sections[self.rule.part]]


class _PatternMatch(NamedTuple):
    rule: ServingRule
    position: int
    """`position` is that of the pattern among the rule's patterns."""
    match: re.Match[str]

    @property
    def component_count(self) -> int:
        """This counts the pattern's dot-separated components, such as 2 for `mlp.gate`."""
        return self.rule.match[self.position].count(".") + 1


def drop_extra_layers(
    weights: Mapping[str, View], spec: Serving, config: Mapping[str, int], findings: Findings
) -> dict[str, View]:
    """Leaves out the layers past the config's count, such as multi-token prediction layers.

    The dropped keys are recorded in `findings` as a remark, not as a fault.
    """
    kept_weights = {}
    dropped_keys = []
    for key, weight in weights.items():
        # `spec.layers` is the prefix before the layer number, such as `model.layers`.
        match = patterns.find_in_key(f"{spec.layers}.*", key)
        layer_number = match[1] if match else ""  # This is what the wildcard has matched.
        if layer_number.isdigit() and int(layer_number) >= config[spec.layer_count]:
            dropped_keys.append(key)
        else:
            kept_weights[key] = weight
    if dropped_keys:
        findings.accept(f"left out of every rank: {list_some(dropped_keys)}")
    return kept_weights


def collect_recipes(weights: Mapping[str, View], spec: Serving) -> dict[str, Recipe]:
    """Returns a recipe for each key that a rank should have."""
    recipes: dict[str, Recipe] = {}
    for key, weight in weights.items():
        for rule, position, match in _find_longest_matches(key, spec):
            # `into` renames the tensor, as when gate_proj and up_proj become merge_up_gate_proj.
            rank_key = patterns.replace_match(match, rule.into) if rule.into else key
            # The last wildcard of a stacking rule is the expert's number.
            expert = int(match.groups()[-1]) if rule.stack else 0
            recipe = recipes.setdefault(rank_key, Recipe(rule))
            recipe.weights.setdefault(expert, {})[position] = weight
    return recipes


def _find_longest_matches(key: str, spec: Serving) -> list[_PatternMatch]:
    """Returns the most specific patterns that fit a key. One weight may feed several rules."""
    matches = []
    for rule in spec.tensors:
        for position, pattern in enumerate(rule.match):
            match = patterns.find_suffix(pattern, key)
            if match:
                matches.append(_PatternMatch(rule, position, match))
    if not matches:
        raise InputError(f"no serving rule covers {key}\nAdd one to a --family file.")
    max_components = max(candidate.component_count for candidate in matches)
    return [candidate for candidate in matches if candidate.component_count == max_components]


def _list_part_indices(length: int, part: int, part_count: int) -> NumpyArray:
    """Returns the indices of slice number `part`, on an axis of this length."""
    return np.array_split(np.arange(length), part_count)[part]
