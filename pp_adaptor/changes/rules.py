"""The file that --rules takes: a list of changes of form, applied in order."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ..conventions import patterns
from ..errors import InputError, some
from ..formats.yaml_file import read_yaml
from ..model.model import Model
from ..model.notes import Notes
from ..model.rule import Rule
from ..model.tensor import Tensor
from . import editing, fusing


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
            notes.add_notice(
                f"rule {number} ({rule.verb} {some(rule.patterns)}) is unused: no key matches"
            )
            continue
        if rule.drop or rule.take:
            what = "drops" if rule.drop else f"keeps 1 part in {rule.of} of"
            notes.add_loss(f"rule {number} {what} {some(matched)}")
        for key in matched:
            untouched.pop(key, None)
        model = _apply_rule(model, rule)
    if rules and untouched:
        kinds = dict.fromkeys(map(patterns.generalised, untouched))
        notes.add_notice(
            f"{len(untouched)} keys are unmatched by any rule, and stay: {some(kinds, 12)}"
        )
    return model


def _apply_rule(model: Model, rule: Rule) -> Model:
    if rule.rename:
        renamings = [(rule.rename, rule.to or "")]
        return editing.rekey(model, lambda key: patterns.renamed(key, renamings))
    if rule.drop:
        return editing.drop(model, lambda key: patterns.find(rule.drop, key))
    if rule.fuse and rule.order:
        return fusing.fuse(model, rule.fuse, rule.to or "", rule.order)
    if rule.unfuse and rule.order:
        return fusing.unfuse(model, rule.unfuse, rule.into or [], rule.order)
    return editing.reshape(model, rule.patterns[0], partial(_reshape_tensor, rule))


def _reshape_tensor(rule: Rule, key: str, tensor: Tensor) -> Tensor:
    shape = tensor.shape
    dimensions = len(shape)
    if rule.take:
        count = rule.of or 1
        if not -dimensions <= rule.axis < dimensions or shape[rule.axis] % count:
            raise InputError(f"{key}: axis {rule.axis} of {tensor} has no {count} equal parts")
        return tensor.split(rule.axis, count)[rule.part or 0]
    if dimensions < 2:  # This is the bias beside a weight.
        return tensor
    if rule.transpose:
        return tensor.transpose([*range(dimensions - 2), dimensions - 1, dimensions - 2])
    return tensor.reshape((*shape[:-2], shape[-2] * shape[-1]))
