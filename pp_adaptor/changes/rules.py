"""The file that --rules takes: a list of changes of form, applied in order."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..conventions import patterns
from ..conventions.fused import FusedOrder
from ..errors import InputError, some
from ..formats.yaml_file import read_yaml
from ..model.model import Model
from ..model.notes import Notes
from ..model.tensor import Tensor
from . import editing, fusing

_NEEDS = {
    "rename": {"to"},
    "drop": set(),
    "transpose": set(),
    "merge_last_axes": set(),
    "take": {"part", "of"},
    "fuse": {"to", "order"},
    "unfuse": {"into", "order"},
}


@dataclass(frozen=True)
class Rule:
    rename: str = ""
    drop: str = ""
    transpose: str = ""
    merge_last_axes: str = ""
    take: str = ""
    fuse: list[str] = field(default_factory=list)
    unfuse: str = ""
    to: str | None = None
    into: list[str] | None = None
    order: FusedOrder | None = None
    layout: FusedOrder | None = None
    """What version 0.1.0 called `order`."""
    part: int | None = None
    of: int | None = None
    axis: int = -1

    def __post_init__(self) -> None:
        object.__setattr__(self, "order", self.order or self.layout)
        if sum(bool(getattr(self, verb)) for verb in _NEEDS) != 1:
            raise ValueError(f"a rule needs exactly one of {', '.join(_NEEDS)}")
        given = {name for name in set().union(*_NEEDS.values()) if getattr(self, name) is not None}
        if given != _NEEDS[self.verb]:
            raise ValueError(
                f"{self.verb} takes {' and '.join(sorted(_NEEDS[self.verb])) or 'no more'}"
            )
        if self.take and not 0 <= (self.part or 0) < (self.of or 0):
            raise ValueError("`part` counts from 0, and must be less than `of`")

    @property
    def verb(self) -> str:
        return next(verb for verb in _NEEDS if getattr(self, verb))

    @property
    def patterns(self) -> list[str]:
        return self.fuse or [getattr(self, self.verb)]

    @property
    def needs_whole_tensors(self) -> bool:
        return not (self.rename or self.drop)

    def applied(self, model: Model) -> Model:
        if self.rename:
            return editing.rekey(
                model, lambda key: patterns.renamed(key, [(self.rename, self.to or "")])
            )
        if self.drop:
            return editing.drop(model, lambda key: patterns.find(self.drop, key))
        if self.fuse and self.order:
            return fusing.fuse(model, self.fuse, self.to or "", self.order)
        if self.unfuse and self.order:
            return fusing.unfuse(model, self.unfuse, self.into or [], self.order)
        return editing.reshape(model, self.patterns[0], self._reshaped)

    def _reshaped(self, key: str, tensor: Tensor) -> Tensor:
        shape, dimensions = tensor.shape, len(tensor.shape)
        if self.take:
            count = self.of or 1
            if not -dimensions <= self.axis < dimensions or shape[self.axis] % count:
                raise InputError(f"{key}: axis {self.axis} of {tensor} has no {count} equal parts")
            return tensor.split(self.axis, count)[self.part or 0]
        if dimensions < 2:  # the bias beside a weight
            return tensor
        if self.transpose:
            return tensor.transpose([*range(dimensions - 2), dimensions - 1, dimensions - 2])
        return tensor.reshape((*shape[:-2], shape[-2] * shape[-1]))


@dataclass(frozen=True)
class _RulesFile:
    rules: list[Rule]


def read_rules(path: Path) -> list[Rule]:
    return read_yaml(path, _RulesFile).rules


def apply_rules(model: Model, rules: Sequence[Rule], notes: Notes) -> Model:
    untouched = dict.fromkeys(model.full_keys())
    for number, rule in enumerate(rules, 1):
        matched = [
            k for k in dict.fromkeys(model.full_keys()) if patterns.is_among(rule.patterns, k)
        ]
        if not matched:
            notes.notice(
                f"rule {number} ({rule.verb} {some(rule.patterns)}) is unused: no key matches"
            )
            continue
        if rule.drop or rule.take:
            what = "drops" if rule.drop else f"keeps 1 part in {rule.of} of"
            notes.loss(f"rule {number} {what} {some(matched)}")
        for key in matched:
            untouched.pop(key, None)
        model = rule.applied(model)
    if rules and untouched:
        kinds = dict.fromkeys(map(patterns.generalised, untouched))
        notes.notice(
            f"{len(untouched)} keys are unmatched by any rule, and stay: {some(kinds, 12)}"
        )
    return model
