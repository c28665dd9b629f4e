"""This module cuts a Hugging Face model's tensors for the ranks of an inference server.

The server has three tensor-parallel *sizes*: one for attention, one for the experts and one for the
embedding. A family, which is a YAML description of an architecture, has serving *rules*. Each says
by which size and along which axis to cut the tensors whose keys end in one of its *patterns*.

An *output* is one tensor of a rank's file. A rule may make one output of several source tensors:
the slices of its patterns are concatenated, and those of a layer's experts are then stacked.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from math import gcd
from typing import Any, NamedTuple

from ..conventions import patterns
from ..errors import InputError, Problems, list_divisors, list_some
from ..model.tensor import Tensor, concatenate, stack
from .schema import Serving, ServingRule

SIZE_NAMES = ("attn", "moe", "embed")
Sizes = Mapping[str, int]
"""For each of SIZE_NAMES, this is the number of slices that its tensors are cut into."""


class _SourcePlace(NamedTuple):
    """This is the place of a source tensor within its output."""

    expert: int
    pattern_index: int


class _Use(NamedTuple):
    """A use says which output a source tensor goes into, by which rule, and at which place."""

    rule: ServingRule
    output_key: str
    place: _SourcePlace


class _RulePattern(NamedTuple):
    """This is one of the patterns of a rule."""

    rule: ServingRule
    pattern_index: int
    pattern: str
    literal_ending: str
    """This is the text after the pattern's last star."""


@dataclass
class _SourceGroup:
    """A group holds the source tensors that have been found for one output."""

    rule: ServingRule
    tensors: dict[_SourcePlace, Tensor] = field(default_factory=dict)

    def check_sources(self, key: str, expert_count: int, pattern_count: int) -> None:
        """Refuses a group that lacks a tensor, or whose tensors differ in type or shape."""
        needed_count = expert_count * pattern_count
        last_place = _SourcePlace(expert_count - 1, pattern_count - 1)
        # With the right count, a last place that is wrong means an expert beyond the expected ones.
        if len(self.tensors) != needed_count or max(self.tensors) != last_place:
            needed_tensors = " and ".join(self.rule.match)
            if self.rule.stack:
                needed_tensors = f"{expert_count} experts' {needed_tensors}"
            raise InputError(
                f"{key} needs {needed_tensors}: found {len(self.tensors)} of {needed_count} tensors"
            )
        types_and_shapes = {str(tensor) for tensor in self.tensors.values()}
        if len(types_and_shapes) > 1:
            raise InputError(f"{key}: its parts differ: {list_some(sorted(types_and_shapes))}")


@dataclass(frozen=True)
class _Output:
    """An output has all its source tensors, which are alike in type and shape."""

    label: str
    """This is its key as messages give it, with * for the numbers."""
    rule: ServingRule
    sources: list[list[Tensor]]
    """For each expert, or just once, these are the tensors whose slices are concatenated."""
    head_count: int
    """This is the number of attention heads, or 0 if the rule has no `heads` setting."""
    head_part_widths: list[int]
    """If a head's rows hold several parts, such as a key and a value, these are their widths."""

    @property
    def first_source(self) -> Tensor:
        return self.sources[0][0]

    @property
    def axis(self) -> int:
        """This is the axis that is cut."""
        return 1 if self.rule.cut == "columns" else 0

    def check_shape(self) -> None:
        """Refuses source tensors that lack the axis to cut, or that do not fit the heads."""
        tensor = self.first_source
        needed_axis_count = 2 if self.rule.transpose else self.axis + 1
        if len(tensor.shape) < needed_axis_count:
            raise InputError(f"{self.label} is {tensor}, which cannot be cut by {self.rule.cut}")
        if not self.head_count:
            return
        length = tensor.shape[self.axis]
        if self.head_part_widths:
            fits_heads = length == self.head_count * sum(self.head_part_widths)
        else:
            fits_heads = length % self.head_count == 0
        if not fits_heads:
            raise InputError(
                f"{self.label} is {tensor}, which does not fit the config's {self.head_count} heads"
            )

    def describe_axis_to_cut(self) -> tuple[str, int]:
        """Returns the axis's description and size. The number of slices must divide that size."""
        if self.head_count:
            return f"the {self.head_count} attention heads", self.head_count
        length = self.first_source.shape[self.axis]
        return f"the {length} {self.rule.cut} of {self.label}", length

    def make_slice(self, slice_index: int, slice_count: int) -> Tensor:
        """Returns the output as the ranks with this slice hold it."""
        expert_tensors = []
        for expert_sources in self.sources:
            pieces = [self._slice_source(t, slice_index, slice_count) for t in expert_sources]
            expert_tensors.append(concatenate(pieces, 0))
        if self.rule.stack:
            return stack(expert_tensors)
        return expert_tensors[0]

    def _slice_source(self, tensor: Tensor, slice_index: int, slice_count: int) -> Tensor:
        if self.rule.cut == "heads":
            # The rows become [heads, a head's width], and the rule takes one part of that width.
            head_width = sum(self.head_part_widths)
            tensor = tensor.reshape((self.head_count, head_width, *tensor.shape[1:]))
            tensor = tensor.cut(1, self.head_part_widths)[self.rule.part]
        if self.rule.cut:  # Each rank takes its share of the rows, the columns or the heads.
            length = tensor.shape[self.axis] // slice_count
            start = slice_index * length
            tensor = tensor.slice(self.axis, start, start + length)
        if self.rule.transpose:  # This swaps the last two axes.
            axes = list(range(len(tensor.shape)))
            tensor = tensor.transpose([*axes[:-2], *reversed(axes[-2:])])
        return tensor


class ServingPlan:
    """A plan holds every output of a model. Making one refuses a model that cannot be cut."""

    def __init__(
        self, tensors: Mapping[str, Tensor], config: Mapping[str, Any], spec: Serving, sizes: Sizes
    ) -> None:
        self._config = config
        self._serving = spec
        self._sizes = sizes
        self._problems = Problems()
        # Ranks that have the same slice of an output get the very same Tensor.
        self._slice_cache: dict[tuple[str, int], Tensor] = {}
        self.layers_by_dropped_key = self._find_keys_past_last_layer(tensors)
        """This maps each dropped key to its layer's prefix, such as `model.layers.61`."""

        kept_tensors = {
            key: tensor for key, tensor in tensors.items() if key not in self.layers_by_dropped_key
        }
        self._outputs: dict[str, _Output] = {}
        for key, group in self._group_sources(kept_tensors).items():
            with self._problems.gathering():  # This keeps an InputError for `raise_any` below.
                self._outputs[key] = self._make_output(key, group)
        for size_name in SIZE_NAMES:
            self._check_size(size_name)
        self._problems.raise_any()

    def cut_for_rank(self, rank: int) -> dict[str, Tensor]:
        """Returns one rank's tensors. Where a size is below the number of ranks, slices repeat."""
        tensors = {}
        for key, output in self._outputs.items():
            size_name = output.rule.by  # It is None for a tensor that every rank gets whole.
            slice_count = self._sizes[size_name] if size_name else 1
            slice_index = rank % slice_count
            if (key, slice_index) not in self._slice_cache:
                self._slice_cache[key, slice_index] = output.make_slice(slice_index, slice_count)
            tensors[key] = self._slice_cache[key, slice_index]
        return tensors

    def _read_count(self, key: str) -> int:
        """Returns a setting of the config that must be a whole number from 1 up."""
        value = self._config.get(key)
        if not isinstance(value, int) or value < 1:
            raise InputError(f"config.json: {key} is {value!r}: expected a whole number from 1 up")
        return value

    def _find_keys_past_last_layer(self, keys: Iterable[str]) -> dict[str, str]:
        """Returns the keys of layers beyond the config's count, each with its layer's prefix.

        Those are multi-token prediction layers, for example. It refuses a model that lacks any
        layer below the count.
        """
        layers_prefix = self._serving.layers  # An example is `model.layers`.
        count_setting = self._serving.layer_count  # An example is `num_hidden_layers`.
        layer_count = self._read_count(count_setting)
        numbered_layer = re.compile(re.escape(layers_prefix) + r"\.(?P<number>\d{1,9})\.")
        number_by_key = {}
        for key in keys:
            match = numbered_layer.match(key)
            if match:
                number_by_key[key] = int(match["number"])

        # A damaged config may have a huge count, so the range is capped. No gap is missed, since
        # n keys cannot cover all of the first n + 1 layers.
        checked_count = min(layer_count, len(number_by_key) + 1)
        missing_numbers = sorted(set(range(checked_count)) - set(number_by_key.values()))
        if missing_numbers:
            raise InputError(
                f"{count_setting} is {layer_count}, "
                f"but layers {list_some(missing_numbers)} are missing"
            )
        return {
            key: f"{layers_prefix}.{number}"
            for key, number in number_by_key.items()
            if number >= layer_count
        }

    def _group_sources(self, tensors: Mapping[str, Tensor]) -> dict[str, _SourceGroup]:
        """Returns the source tensors of each output, and notes the keys that no rule covers."""
        rule_patterns = _list_rule_patterns(self._serving)
        groups: dict[str, _SourceGroup] = {}
        uncovered_keys = []
        for key in sorted(tensors, key=patterns.make_natural_sort_key):
            uses = _find_uses(key, rule_patterns)
            if not uses:
                uncovered_keys.append(key)
            for rule, output_key, place in uses:
                group = groups.setdefault(output_key, _SourceGroup(rule))
                if group.rule is not rule or place in group.tensors:
                    self._problems.add(f"{key} would take another tensor's place in {output_key}")
                group.tensors[place] = tensors[key]
        if uncovered_keys:
            self._problems.add(
                f"no serving rule covers {list_some(uncovered_keys, most=8)}\n"
                "Add rules for them to a --family file."
            )
        return groups

    def _make_output(self, key: str, group: _SourceGroup) -> _Output:
        rule = group.rule
        sources = self._arrange_sources(key, group)
        # `heads` and `head_parts` name settings of the config, which hold the numbers.
        head_count = self._read_count(rule.heads) if rule.heads else 0
        output = _Output(
            label=patterns.mask_numbers(key),
            rule=rule,
            sources=sources,
            head_count=head_count,
            head_part_widths=[self._read_count(setting) for setting in rule.head_parts],
        )
        if rule.by:  # A tensor that is not cut may have any shape.
            output.check_shape()
        return output

    def _arrange_sources(self, key: str, group: _SourceGroup) -> list[list[Tensor]]:
        """Returns a group's tensors by expert and pattern. They must be complete, and all alike."""
        rule = group.rule
        # `stack` is the config's key for the number of experts. `into` is the name under which
        # the patterns' tensors are joined, and without it each tensor is an output of its own.
        expert_count = self._read_count(rule.stack) if rule.stack else 1
        pattern_count = len(rule.match) if rule.into else 1
        group.check_sources(key, expert_count, pattern_count)

        sources = []
        for expert in range(expert_count):
            places = [_SourcePlace(expert, index) for index in range(pattern_count)]
            sources.append([group.tensors[place] for place in places])
        return sources

    def _check_size(self, size_name: str) -> None:
        """Records a problem unless this size divides every head count and axis that it cuts."""
        count_by_description = {}
        for output in self._outputs.values():
            if output.rule.by == size_name:
                description, count = output.describe_axis_to_cut()
                count_by_description[description] = count
        undivided = [
            description
            for description, count in count_by_description.items()
            if count % self._sizes[size_name] != 0
        ]
        if undivided:
            option = f"{size_name}_tp_size"
            choices = list_divisors(gcd(*count_by_description.values()))
            self._problems.add(
                f"{option}={self._sizes[size_name]} does not divide "
                f"{list_some(undivided, most=2)}\nChoose --{option} {choices}."
            )


def _list_rule_patterns(serving: Serving) -> list[_RulePattern]:
    rule_patterns = []
    for rule in serving.tensors:
        for index, pattern in enumerate(rule.match):
            _, _, literal_ending = pattern.rpartition("*")
            rule_patterns.append(_RulePattern(rule, index, pattern, literal_ending))
    return rule_patterns


def _find_uses(key: str, rule_patterns: list[_RulePattern]) -> list[_Use]:
    """Returns a use for each pattern that matches a key. Only the longest such patterns count.

    There may be several, since two rules can each take one part of the same tensor's heads.
    """
    uses_by_length: dict[int, list[_Use]] = {}
    for rule, pattern_index, pattern, literal_ending in rule_patterns:
        # The literal ending rules out most keys far faster than the pattern does.
        if not key.endswith(literal_ending):
            continue
        match = patterns.find_suffix(pattern, key)
        if match:
            use = _make_use(rule, pattern_index, match)
            uses_by_length.setdefault(pattern.count("."), []).append(use)
    if not uses_by_length:
        return []
    return uses_by_length[max(uses_by_length)]


def _make_use(rule: ServingRule, pattern_index: int, match: re.Match[str]) -> _Use:
    """Returns the use of the key that one of a rule's patterns has matched."""
    key = match.string
    if not rule.into:  # Nothing is joined, so the output keeps the source's key.
        return _Use(rule, key, _SourcePlace(expert=0, pattern_index=0))
    expert = 0
    if rule.stack:
        # The pattern's last star stands for the expert's number.
        starred_components = match.groups()
        if not starred_components or not patterns.is_number(starred_components[-1]):
            raise InputError(f"{key}: {rule.match[pattern_index]} finds no expert's number in it")
        expert = int(starred_components[-1])
    output_key = patterns.replace_match(match, rule.into)
    return _Use(rule, output_key, _SourcePlace(expert, pattern_index))
