"""Applies the rules of a --rules file to the tensors of one side.

A rule has one verb, such as `rename` or `fuse`, whose value is a pattern of the keys it acts on.

A side is the source or the target of a comparison. A `Copy` is one pipeline stage's copy of a
parameter. It has a view (a lazily read array) for each role: the weight, the master weight, the
moments and so on. An order says how a fused weight arranges its sublayers' columns, and `whole.py`
lists the orders. `findings.accept` records a note that does not fail the comparison.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np
from msgspec.structs import replace

from ..conventions import patterns
from ..model.rule import Rule
from . import views
from .copies import Copy
from .findings import Findings
from .sides import Side
from .views import View
from .whole import fuse_views, unfuse_copy


def apply_rule(rule: Rule, side: Side, findings: Findings) -> list[Copy]:
    """Returns the side's copies as the rule leaves them."""
    if rule.rename:
        return _rename_matches(side, rule.rename, rule.to or "")
    if rule.fuse:
        return _fuse_matches(side, rule.fuse, rule.to or "", str(rule.order))
    if rule.unfuse:
        return _unfuse_matches(side, rule.unfuse, rule.into or [], str(rule.order))
    if rule.transpose:
        return _change_matches(side, rule.transpose, views.transpose)
    if rule.merge_last_axes:
        return _change_matches(side, rule.merge_last_axes, views.merge_last_axes)
    if rule.take:
        return _take_from_matches(side, rule, findings)
    return _drop_matches(side, rule.drop, findings)


def unfuse_sublayers(side: Side, names: Iterable[str]) -> None:
    """Takes apart the fused sublayers of these names, in the order that the side's family gives.

    The family describes the architecture. Its `fusable` maps a fused sublayer, such as `qkv_proj`,
    to its parts. `side.heads` has the numbers of attention heads, on which the order may depend.
    """
    if side.family is None:
        return
    for name in names:
        fusion = side.family.fusable[name]
        order = str(fusion.choose_fused_order(side.heads))
        side.copies = _unfuse_matches(side, name, fusion.parts, order)


def _rename_matches(side: Side, pattern: str, new_name: str) -> list[Copy]:
    def rename(key: str) -> str:
        return patterns.replace_patterns(key, [(pattern, new_name)])

    return [copy.rename_keys(rename) for copy in side.copies]


def _drop_matches(side: Side, pattern: str, findings: Findings) -> list[Copy]:
    kept_copies = [copy for copy in side.copies if not patterns.find_in_key(pattern, copy.key)]
    if len(kept_copies) < len(side.copies):
        findings.accept(f"lossy: a rule drops {pattern}")
    return kept_copies


def _take_from_matches(side: Side, rule: Rule, findings: Findings) -> list[Copy]:
    if any(patterns.find_in_key(rule.take, copy.key) for copy in side.copies):
        findings.accept(f"lossy: a rule takes a part of {rule.take}")
    return _change_matches(side, rule.take, partial(_take_part, rule))


def _take_part(rule: Rule, view: View) -> View:
    """Cuts the view into `rule.of` equal parts along an axis, and returns `rule.part`."""
    axis = rule.axis % len(view.shape)
    parts = np.array_split(np.arange(view.shape[axis]), rule.of or 1)
    return views.take(view, axis, parts[rule.part or 0])


def _change_matches(side: Side, pattern: str, change: Callable[[View], View]) -> list[Copy]:
    copies = []
    for copy in side.copies:
        if patterns.find_in_key(pattern, copy.key):
            copy = copy.map_views(change)
        copies.append(copy)
    return copies


def _unfuse_matches(side: Side, pattern: str, parts: Sequence[str], order: str) -> list[Copy]:
    copies = []
    for copy in side.copies:
        if patterns.find_in_key(pattern, copy.key):
            keys = [patterns.replace_patterns(copy.key, [(pattern, part)]) for part in parts]
            copies += unfuse_copy(copy, keys, order, side.heads)
        else:
            copies.append(copy)
    return copies


def _fuse_matches(side: Side, parts: list[str], fused_name: str, order: str) -> list[Copy]:
    """Returns the copies with each set of parts, such as q, k and v, fused into one copy.

    The fused copy takes the place of the first part.
    """
    by_layer_and_key = {(copy.layer.index, copy.key): copy for copy in side.copies}
    copies = []
    for copy in side.copies:
        match = patterns.find_in_key(parts[0], copy.key)
        if match:
            part_keys = [patterns.replace_match(match, part) for part in parts]
            group = [by_layer_and_key[copy.layer.index, key] for key in part_keys]
            key = patterns.replace_match(match, fused_name)
            roles = dict(copy.roles)
            # Only tensors of the weight's shape are fused. A beta power stays the first part's.
            for role in filter(copy.is_elementwise, copy.roles):
                # The tensors are whole here, not split over ranks, so each role has one view.
                part_views = [part.roles[role][0] for part in group]
                roles[role] = [fuse_views(part_views, order, side.heads, key)]
            copies.append(replace(copy, key=key, roles=roles))
        elif not patterns.has_any_pattern(parts, copy.key):  # The later parts are fused above.
            copies.append(copy)
    return copies
