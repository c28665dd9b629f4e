"""Reads and applies the file that --rules takes: a list of edits to a model, applied in order.

A rule renames, drops, fuses, unfuses or reshapes the parameters whose keys match its patterns.
Its *verb* is the one field that says which, such as `rename`. The other fields are its arguments.
For example, `{take: qkv_proj, part: 0, of: 3}` keeps the first third of the last axis.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ..conventions import patterns
from ..errors import InputError, list_some
from ..formats.yaml_file import read_yaml
from ..model.model import Model
from ..model.notes import Notes
from ..model.rule import Rule
from ..model.tensor import Tensor
from . import editing, fusing
from .key_lists import list_key_patterns


@dataclass(frozen=True)
class _RulesFile:
    """This is the schema of a rules file."""

    rules: list[Rule]


def read_rules(path: Path) -> list[Rule]:
    return read_yaml(path, _RulesFile).rules


def apply_rules(model: Model, rules: Sequence[Rule], notes: Notes) -> Model:
    """Applies the rules in turn. It reports lost data, unused rules and unmatched keys."""
    source_keys = _list_distinct_keys(model)
    ever_matched_keys: set[str] = set()
    for number, rule in enumerate(rules, 1):
        keys = _list_distinct_keys(model)
        matched_keys = [key for key in keys if patterns.has_any_pattern(rule.patterns, key)]
        _note_effect(rule, number, matched_keys, notes)
        if matched_keys:
            ever_matched_keys.update(matched_keys)
            model = _apply_rule(model, rule)

    unmatched_keys = [key for key in source_keys if key not in ever_matched_keys]
    if rules and unmatched_keys:
        _note_unmatched_keys(unmatched_keys, notes)
    return model


def _note_unmatched_keys(keys: list[str], notes: Notes) -> None:
    key_list = list_key_patterns(keys, most=12)
    if len(keys) == 1:
        notes.add_notice(f"1 key is unmatched by any rule, and stays: {key_list}")
    else:
        notes.add_notice(f"{len(keys)} keys are unmatched by any rule, and stay: {key_list}")


def _list_distinct_keys(model: Model) -> list[str]:
    """Returns each full key once, in order. A pipeline's shared layer repeats its keys."""
    return list(dict.fromkeys(model.full_keys()))


def _note_effect(rule: Rule, number: int, matched_keys: list[str], notes: Notes) -> None:
    if not matched_keys:
        notes.add_notice(
            f"rule {number} ({rule.verb} {list_some(rule.patterns)}) is unused: no key matches"
        )
    elif rule.drop:
        notes.add_loss(f"rule {number} drops {list_some(matched_keys)}")
    elif rule.take:
        notes.add_loss(f"rule {number} keeps 1 part in {rule.of} of {list_some(matched_keys)}")


def _apply_rule(model: Model, rule: Rule) -> Model:
    """Applies one rule."""
    # `Rule` validates that the verb's arguments are set, so the `or` defaults are only for mypy.
    if rule.rename:
        renamings = [(rule.rename, rule.to or "")]
        return editing.rename_keys(model, lambda key: patterns.replace_patterns(key, renamings))
    if rule.drop:
        return editing.drop_parameters(model, lambda key: patterns.find_in_key(rule.drop, key))
    if rule.fuse and rule.order:
        return fusing.fuse_sublayers(model, rule.fuse, rule.to or "", rule.order)
    if rule.unfuse and rule.order:
        return fusing.unfuse_sublayers(model, rule.unfuse, rule.into or [], rule.order)
    return editing.reshape_parameters(model, rule.patterns[0], partial(_reshape_tensor, rule))


def _reshape_tensor(rule: Rule, key: str, tensor: Tensor) -> Tensor:
    """Takes one part of the tensor, or swaps or merges its last two axes, as the rule says."""
    if rule.take:
        return _take_part(rule, key, tensor)
    if len(tensor.shape) < 2:  # This is the bias beside a weight.
        return tensor
    if rule.transpose:
        *outer_axes, row_axis, column_axis = range(len(tensor.shape))
        return tensor.transpose([*outer_axes, column_axis, row_axis])
    *outer_sizes, rows, columns = tensor.shape
    return tensor.reshape((*outer_sizes, rows * columns))


def _take_part(rule: Rule, key: str, tensor: Tensor) -> Tensor:
    part_count = rule.of or 1
    axis_count = len(tensor.shape)
    has_axis = -axis_count <= rule.axis < axis_count
    if not has_axis or tensor.shape[rule.axis] % part_count != 0:
        raise InputError(f"{key}: axis {rule.axis} of {tensor} has no {part_count} equal parts")
    parts = tensor.split(rule.axis, part_count)
    return parts[rule.part or 0]
