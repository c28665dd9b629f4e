"""Cuts a Hugging Face model's tensors for one inference rank, by its family's serving rules."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..errors import InputError, Problems, some
from ..model.tensor import Tensor, concatenate, stack
from . import patterns
from .family_schema import Serving, ServingRule

SIZE_NAMES = ("attn", "moe", "embed")
Sizes = Mapping[str, int]
"""Into how many parts each of attn, moe and embed is cut."""


@dataclass(frozen=True)
class _Output:
    rule: ServingRule
    sources: list[list[Tensor]]
    """For each expert, or just once, the tensors that are laid end to end."""
    heads: int
    head_parts: list[int]

    def part(self, rank: int, count: int) -> Tensor:
        parts = [concatenate([self._cut(t, rank, count) for t in row], 0) for row in self.sources]
        return stack(parts) if self.rule.stack else parts[0]

    def _cut(self, tensor: Tensor, rank: int, count: int) -> Tensor:
        if self.rule.cut is None:
            return tensor
        axis = 1 if self.rule.cut == "columns" else 0
        if self.rule.cut == "heads":
            tensor = tensor.reshape((self.heads, sum(self.head_parts), *tensor.shape[1:]))
            tensor = tensor.cut(1, self.head_parts)[self.rule.part]
        length = tensor.shape[axis] // count
        part = tensor.slice(axis, rank * length, (rank + 1) * length)
        last = len(part.shape) - 1
        return part.transpose([*range(last - 1), last, last - 1]) if self.rule.transpose else part


class ServingPlan:
    def __init__(
        self, tensors: Mapping[str, Tensor], config: Mapping[str, Any], spec: Serving, sizes: Sizes
    ) -> None:
        self.config, self.sizes = config, sizes
        self._problems = Problems()
        self._parts: dict[tuple[str, int], Tensor] = {}
        count = self._size(spec.layer_count)
        layer = re.compile(re.escape(spec.layers) + r"\.(\d{1,9})\.")
        numbers = {key: int(found[1]) for key in tensors if (found := layer.match(key))}
        self.left_out = [key for key, number in numbers.items() if number >= count]
        if missing := sorted(set(range(min(count, len(tensors) + 1))) - set(numbers.values())):
            raise InputError(
                f"{spec.layer_count} is {count}, but layers {some(missing)} are missing"
            )
        kept = {key: t for key, t in tensors.items() if numbers.get(key, 0) < count}
        self._outputs = self._matched(kept, spec)
        self._problems.raise_any()

    def on_rank(self, rank: int) -> dict[str, Tensor]:
        tensors = {}
        for key, output in self._outputs.items():
            count = self.sizes[output.rule.by] if output.rule.by else 1
            if (key, rank % count) not in self._parts:
                self._parts[key, rank % count] = output.part(rank % count, count)
            tensors[key] = self._parts[key, rank % count]
        return tensors

    def group_of(self, key: str) -> str | None:
        return self._outputs[key].rule.by

    def _size(self, key: str) -> int:
        value = self.config.get(key)
        if not isinstance(value, int) or value < 1:
            raise InputError(f"config.json: {key} is {value!r}: expected a whole number from 1 up")
        return value

    def _matched(self, tensors: dict[str, Tensor], spec: Serving) -> dict[str, _Output]:
        groups: dict[str, tuple[ServingRule, dict[tuple[int, int], Tensor]]] = {}
        rules: dict[str, list[tuple[ServingRule, int]]] = {}
        unknown = []
        for key in sorted(tensors, key=patterns.natural):
            if (kind := patterns.generalised(key)) not in rules:
                rules[kind] = _longest_matches(spec, key)
            unknown += [] if rules[kind] else [key]
            for rule, place in rules[kind]:
                found = patterns.find_suffix(rule.match[place], key)
                name = patterns.substitute(found, rule.into) if found and rule.into else key
                expert = (
                    int(found[1]) if found and rule.stack and patterns.is_number(found[1]) else 0
                )
                groups.setdefault(name, (rule, {}))[1][expert, place if rule.into else 0] = tensors[
                    key
                ]
        if unknown:
            self._problems.add(
                f"no serving rule covers {some(unknown, 8)}\nAdd rules for them to a --family file."
            )
        outputs = {}
        for name, (rule, found_parts) in groups.items():
            with self._problems.gathering():
                outputs[name] = self._output(name, rule, found_parts)
        return outputs

    def _output(
        self, name: str, rule: ServingRule, found: dict[tuple[int, int], Tensor]
    ) -> _Output:
        experts, width = (
            self._size(rule.stack) if rule.stack else 1,
            len(rule.match) if rule.into else 1,
        )
        if len(found) != experts * width or max(found) != (experts - 1, width - 1):
            what = f"{experts} experts' " * bool(rule.stack) + " and ".join(rule.match)
            raise InputError(
                f"{name} needs {what}: found {len(found)} of {experts * width} tensors"
            )
        if len(kinds := {(tensor.dtype, tensor.shape) for tensor in found.values()}) > 1:
            raise InputError(
                f"{name}: its parts differ: {some(f'{d}{list(s)}' for d, s in sorted(kinds))}"
            )
        output = _Output(
            rule,
            [[found[expert, place] for place in range(width)] for expert in range(experts)],
            self._size(rule.heads) if rule.heads else 0,
            [self._size(key) for key in rule.head_parts],
        )
        if rule.by:
            self._check_sizes(
                patterns.generalised(name), output, f"{rule.by}_tp_size", self.sizes[rule.by]
            )
        return output

    @staticmethod
    def _check_sizes(name: str, output: _Output, size_name: str, count: int) -> None:
        tensor, axis, heads = output.sources[0][0], int(output.rule.cut == "columns"), output.heads
        if len(tensor.shape) < (2 if output.rule.transpose else axis + 1):
            raise InputError(f"{name} is {tensor}, which cannot be cut by {output.rule.cut}")
        length = tensor.shape[axis]
        if heads % count:
            raise InputError(f"{size_name}={count} does not divide the {heads} attention heads")
        if heads and (
            length != heads * sum(output.head_parts) if output.head_parts else length % heads
        ):
            raise InputError(f"{name} is {tensor}, which does not fit the config's {heads} heads")
        if length % count:
            what = "columns" if axis else "rows"
            raise InputError(f"{size_name}={count} does not divide the {length} {what} of {name}")


def _longest_matches(spec: Serving, key: str) -> list[tuple[ServingRule, int]]:
    """Several rules may take their parts from one tensor."""
    found = [
        (pattern.count("."), rule, place)
        for rule in spec.tensors
        for place, pattern in enumerate(rule.match)
        if patterns.find_suffix(pattern, key)
    ]
    longest = max((length for length, _, _ in found), default=0)
    return [(rule, place) for length, rule, place in found if length == longest]
