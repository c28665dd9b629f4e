"""Cuts a Hugging Face model's tensors for one inference rank, by its family's serving rules."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from math import gcd
from typing import Any, NamedTuple

from ..conventions import patterns
from ..errors import InputError, Problems, divisors, some
from ..model.tensor import Tensor, concatenate, stack
from .schema import Serving, ServingRule

SIZE_NAMES = ("attn", "moe", "embed")
Sizes = Mapping[str, int]
"""Into how many parts each of attn, moe and embed is cut."""


@dataclass(frozen=True)
class _Output:
    label: str
    """Its key as messages give it, with * for the numbers."""
    rule: ServingRule
    sources: list[list[Tensor]]
    """For each expert, or just once, the tensors that are laid end to end."""
    heads: int
    head_parts: list[int]

    def part(self, rank: int, count: int) -> Tensor:
        parts = [concatenate([self._cut(t, rank, count) for t in row], 0) for row in self.sources]
        return stack(parts) if self.rule.stack else parts[0]

    def check(self) -> None:
        tensor = self.sources[0][0]
        if len(tensor.shape) < (2 if self.rule.transpose else self._axis + 1):
            raise InputError(f"{self.label} is {tensor}, which cannot be cut by {self.rule.cut}")
        length = tensor.shape[self._axis]
        if self.heads and length != self.heads * (sum(self.head_parts) or length // self.heads):
            raise InputError(
                f"{self.label} is {tensor}, which does not fit the config's {self.heads} heads"
            )

    def to_divide(self) -> tuple[str, int]:
        """What the number of parts must divide, in words and as a count."""
        if self.heads:
            return f"the {self.heads} attention heads", self.heads
        length = self.sources[0][0].shape[self._axis]
        return f"the {length} {self.rule.cut} of {self.label}", length

    @property
    def _axis(self) -> int:
        return 1 if self.rule.cut == "columns" else 0

    def _cut(self, tensor: Tensor, rank: int, count: int) -> Tensor:
        if self.rule.cut == "heads":
            tensor = tensor.reshape((self.heads, sum(self.head_parts), *tensor.shape[1:]))
            tensor = tensor.cut(1, self.head_parts)[self.rule.part]
        if self.rule.cut:
            length = tensor.shape[self._axis] // count
            tensor = tensor.slice(self._axis, rank * length, (rank + 1) * length)
        if self.rule.transpose:
            axes = list(range(len(tensor.shape)))
            tensor = tensor.transpose(axes[:-2] + axes[-2:][::-1])
        return tensor


@dataclass
class _Group:
    """The source tensors of one output, by expert and by place among the rule's patterns."""

    rule: ServingRule
    tensors: dict[tuple[int, int], Tensor] = field(default_factory=dict)


class ServingPlan:
    def __init__(
        self, tensors: Mapping[str, Tensor], config: Mapping[str, Any], spec: Serving, sizes: Sizes
    ) -> None:
        self._config, self._spec, self._sizes = config, spec, sizes
        self._problems = Problems()
        self._parts: dict[tuple[str, int], Tensor] = {}
        self.left_out = self._past_last_layer(tensors)
        """For each key that no rank gets, its layer's prefix."""
        kept = {key: tensor for key, tensor in tensors.items() if key not in self.left_out}
        self._outputs: dict[str, _Output] = {}
        for name, group in self._grouped(kept).items():
            with self._problems.gathering():
                self._outputs[name] = self._output(name, group)
        for by in SIZE_NAMES:
            self._check_size(by)
        self._problems.raise_any()

    def on_rank(self, rank: int) -> dict[str, Tensor]:
        tensors = {}
        for key, output in self._outputs.items():
            count = self._sizes[output.rule.by] if output.rule.by else 1
            if (key, rank % count) not in self._parts:
                self._parts[key, rank % count] = output.part(rank % count, count)
            tensors[key] = self._parts[key, rank % count]
        return tensors

    def _check_size(self, by: str) -> None:
        counts = dict(out.to_divide() for out in self._outputs.values() if out.rule.by == by)
        if odd := [what for what, count in counts.items() if count % self._sizes[by]]:
            self._problems.add(
                f"{by}_tp_size={self._sizes[by]} does not divide {some(odd, 2)}\n"
                f"Choose --{by}_tp_size {divisors(gcd(*counts.values()))}."
            )

    def _configured(self, key: str) -> int:
        value = self._config.get(key)
        if not isinstance(value, int) or value < 1:
            raise InputError(f"config.json: {key} is {value!r}: expected a whole number from 1 up")
        return value

    def _past_last_layer(self, keys: Iterable[str]) -> dict[str, str]:
        spec, count = self._spec, self._configured(self._spec.layer_count)
        layer = re.compile(re.escape(spec.layers) + r"\.(\d{1,9})\.")
        numbers = {key: int(found[1]) for key in keys if (found := layer.match(key))}
        expected = range(min(count, len(numbers) + 1))
        if missing := sorted(set(expected) - set(numbers.values())):
            raise InputError(
                f"{spec.layer_count} is {count}, but layers {some(missing)} are missing"
            )
        return {key: f"{spec.layers}.{n}" for key, n in numbers.items() if n >= count}

    def _grouped(self, tensors: Mapping[str, Tensor]) -> dict[str, _Group]:
        groups: dict[str, _Group] = {}
        matcher, unknown = _Matcher(self._spec), []
        for key in sorted(tensors, key=patterns.natural):
            if not (uses := matcher.uses(key)):
                unknown.append(key)
            for rule, name, position in uses:
                group = groups.setdefault(name, _Group(rule))
                if group.rule is not rule or position in group.tensors:
                    self._problems.add(f"{key} would take another tensor's place in {name}")
                group.tensors[position] = tensors[key]
        if unknown:
            self._problems.add(
                f"no serving rule covers {some(unknown, 8)}\nAdd rules for them to a --family file."
            )
        return groups

    def _output(self, name: str, group: _Group) -> _Output:
        rule, found = group.rule, group.tensors
        experts = self._configured(rule.stack) if rule.stack else 1
        width = len(rule.match) if rule.into else 1
        if len(found) != experts * width or max(found) != (experts - 1, width - 1):
            whose = f"{experts} experts' " if rule.stack else ""
            raise InputError(
                f"{name} needs {whose}{' and '.join(rule.match)}: "
                f"found {len(found)} of {experts * width} tensors"
            )
        if len(kinds := {str(tensor) for tensor in found.values()}) > 1:
            raise InputError(f"{name}: its parts differ: {some(sorted(kinds))}")
        output = _Output(
            patterns.generalised(name),
            rule,
            sources=[[found[expert, place] for place in range(width)] for expert in range(experts)],
            heads=self._configured(rule.heads) if rule.heads else 0,
            head_parts=[self._configured(key) for key in rule.head_parts],
        )
        if rule.by:
            output.check()
        return output


class _Use(NamedTuple):
    rule: ServingRule
    name: str
    position: tuple[int, int]


class _Matcher:
    def __init__(self, spec: Serving) -> None:
        # A pattern's literal ending rules out most keys far faster than its expression does.
        self._patterns = [
            (pattern.rpartition("*")[2], pattern, rule, place)
            for rule in spec.tensors
            for place, pattern in enumerate(rule.match)
        ]

    def uses(self, key: str) -> list[_Use]:
        """By the longest patterns that match. Several rules may take parts of one tensor."""
        matches = [
            (pattern.count("."), self._use(rule, place, found))
            for ending, pattern, rule, place in self._patterns
            if key.endswith(ending) and (found := patterns.find_suffix(pattern, key))
        ]
        longest = max((length for length, _ in matches), default=0)
        return [use for length, use in matches if length == longest]

    @staticmethod
    def _use(rule: ServingRule, place: int, found: re.Match[str]) -> _Use:
        if not rule.into:
            return _Use(rule, found.string, (0, 0))
        expert = "0"
        if rule.stack and not patterns.is_number(expert := ("", *found.groups())[-1]):
            raise InputError(f"{found.string}: {rule.match[place]} finds no expert's number in it")
        return _Use(rule, patterns.substitute(found, rule.into), (int(expert), place))
