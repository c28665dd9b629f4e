"""States how tensor parallelism and fusion arrange a tensor, to put each one together again."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from ..conventions.stacks import is_stacked
from ..errors import NAME_THE_FAMILY, InputError
from ..families.family import Family
from ..families.schema import TensorRule
from ..model.model import Heads
from . import views
from .copies import Copy
from .views import NumpyArray, View


def columns_of_parts(order: str, width: int, heads: Heads | None, key: str) -> list[NumpyArray]:
    """Which columns of a fused tensor each of its parts has."""
    columns = np.arange(width)
    if order in ("gate_then_up", "thirds"):
        return np.array_split(columns, 2 if order == "gate_then_up" else 3)
    if heads is None:
        raise InputError(
            f"{key} is fused by heads\nPass --config, or --num_heads and --num_kv_heads."
        )
    groups = {"by_head": heads.query, "q_then_k_then_v": 1}.get(order, heads.kv)
    kv = heads.query if order == "by_head" else heads.kv
    all_heads = heads.query * (2 if order == "gated_kv_group" else 1) + 2 * kv
    if width % groups or width // groups * kv % all_heads:
        raise InputError(f"{key}: a width of {width} does not fit {heads.query} and {kv} heads")
    kv_width = width // groups * kv // all_heads
    parts = np.split(columns.reshape(groups, -1), [-2 * kv_width, -kv_width], axis=1)
    return [part.reshape(-1) for part in parts]


def fused(parts: list[View], order: str, heads: Heads | None, key: str) -> View:
    last = len(parts[0].shape) - 1
    side_by_side = views.joined(parts, last)
    if order == "q_then_k_then_v":
        return side_by_side
    places = np.concatenate(columns_of_parts(order, side_by_side.shape[-1], heads, key))
    return views.picked(side_by_side, last, np.argsort(places))


def unfused(copy: Copy, keys: list[str], order: str, heads: Heads | None) -> list[Copy]:
    shape = copy.main[0].shape
    columns = columns_of_parts(order, shape[-1], heads, copy.label)
    takers = (partial(views.picked, axis=len(shape) - 1, indices=own) for own in columns)
    return [copy.changed(take, key) for take, key in zip(takers, keys)]


class Rules:
    """One side's family, for that side's copies."""

    def __init__(self, family: Family | None, heads: Heads | None, copies: list[Copy]) -> None:
        self.family, self.heads = family, heads
        tables = (c.main[0].shape for c in copies if (r := self.rule(c)) and r.split == "vocab")
        # A DistTensor's name says so, and its ranks' slices join to the unsplit layer's weight.
        self.has_dist_tensors = any(copy.parameter.name.endswith(".dist") for copy in copies)
        self.hidden_size = next((shape[-1] for shape in tables if shape), None)

    def rule(self, copy: Copy) -> TensorRule | None:
        found = self.family.match_parameter(copy.key, copy.parameter) if self.family else None
        is_bare = "." not in copy.parameter.key and len(copy.parameter.shape) <= 1
        if found is None and (is_bare or is_stacked(copy.key)):
            return TensorRule([], "replicated")
        return found.rule if found else None

    def vocabulary_axis(self, copy: Copy) -> int | None:
        rule, shape, leaf = self.rule(copy), copy.main[0].shape, copy.key.rpartition(".")[2]
        if not shape or rule is None or not (rule.vocabulary or rule.split == "vocab"):
            return None
        if leaf in ("lora_A", "lora_B"):
            return {("vocab", "lora_A"): 0, ("column", "lora_B"): 1}.get((rule.split, leaf))
        if len(shape) == 2 and shape.count(self.hidden_size or 0) == 1:
            return 1 - shape.index(self.hidden_size)
        return len(shape) - 1 if rule.split == "column" and not copy.tied_to else 0

    def _split_axis(self, copy: Copy) -> int | None:
        rule, leaf = self.rule(copy), copy.key.rpartition(".")[2]
        if copy.parameter.axis is not None:
            return copy.parameter.axis
        if rule is None:
            raise InputError(f"no family says how mp splits {copy.label}\n{NAME_THE_FAMILY}")
        first, *others = copy.main
        if rule.split == "replicated" or not first.shape:
            return None
        is_left_whole = rule.whole_if_indivisible and all(views.are_equal(first, v) for v in others)
        if is_left_whole and not views.is_zero(first):
            return None
        if rule.split == "row":
            return None if leaf in ("bias", "lora_B") else 0
        if rule.vocabulary or rule.split == "vocab":
            return self.vocabulary_axis(copy)
        return None if leaf == "lora_A" else len(first.shape) - 1

    def whole(self, copy: Copy) -> Copy:
        """Joins the parts of a split tensor. A replicated one keeps every rank's copy."""
        axis = self._split_axis(copy) if len(copy.main) > 1 else None
        if axis is None:
            return copy
        rule, shape, count = self.rule(copy), copy.main[0].shape, len(copy.main)
        order = rule.order(self.heads) if rule and axis == len(shape) - 1 else None
        places = None
        ranks_share_each_part = order in ("gate_then_up", "thirds", "q_then_k_then_v")
        if order and ranks_share_each_part and not self.has_dist_tensors:
            own = columns_of_parts(order, shape[-1], self.heads, copy.label)
            places = np.concatenate(
                [part + rank * shape[-1] for part in own for rank in range(count)]
            )

        def together(parts: list[View]) -> list[View]:
            view = views.joined(parts, axis)
            return [view if places is None else views.picked(view, axis, places)]

        roles = {r: together(v) if copy.is_elementwise(r) else v for r, v in copy.roles.items()}
        return replace(copy, roles=roles)
