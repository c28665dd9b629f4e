"""States how tensor parallelism and fusion arrange a tensor, so that verify can undo both.

Paddle stores a linear weight as [in, out]. Tensor parallelism (mp) gives each rank some of its
columns or some of its rows, as the model's family says. A fused weight has the columns of several
sublayers, such as q, k and v, in one of these orders:

- `gate_then_up`, `thirds`: two or three parts of one width, side by side.
- `q_then_k_then_v`: side by side, and k and v may be narrower than q.
- `by_head`: the q, k and v of the first head, then those of the second, and so on.
- `by_kv_group`: the same for each group of query heads that share one k and one v.
- `gated_kv_group`: as `by_kv_group`, but each query head is twice as wide, since it has a gate.

A rule may instead give the `widths` of the sections that lie side by side, on any axis.

A family describes an architecture, and has a rule for how mp splits each of its tensors. A split
that the job's own model has shown, which a manifest records, outranks that rule. A `Copy`
is a parameter as one pipeline stage has saved it: stages that share a layer each save their own.
It has a lazily read `View` for each of its roles: the weight, the moments and so on.
"""

from __future__ import annotations

import dataclasses
from functools import partial

import numpy as np
from msgspec.structs import replace

from ..conventions.config import Config
from ..conventions.sizes import compute_size
from ..conventions.stacks import is_stacked
from ..errors import NAME_THE_FAMILY, InputError
from ..families.family import Family
from ..families.schema import TensorRule
from ..model.model import Heads
from . import views
from .copies import Copy
from .views import NumpyArray, View

_ORDERS_BY_LETTER = {
    "A": "by_head",
    "B": "by_kv_group",
    "C": "gate_then_up",
    "D": "thirds",
    "E": "q_then_k_then_v",
}
"""Rules files and family files may still name an order by the letter of version 0.1.0."""
_SIDE_BY_SIDE = ("gate_then_up", "thirds", "q_then_k_then_v")
_LORA_VOCABULARY_AXES = {("vocab", "lora_A"): 0, ("column", "lora_B"): 1}
"""In a LoRA, the embedding's A has a row for each token, and the output layer's B a column."""


def find_part_columns(order: str, width: int, heads: Heads | None, key: str) -> list[NumpyArray]:
    """Returns, for each part of a fused tensor (such as q, k and v), its column indices."""
    order = _ORDERS_BY_LETTER.get(order, order)
    columns = np.arange(width)
    if order == "gate_then_up":
        return np.array_split(columns, 2)
    if order == "thirds":
        return np.array_split(columns, 3)
    if heads is None:
        raise InputError(
            f"{key} is fused by heads\nPass --config, or --num_heads and --num_kv_heads."
        )
    kv_heads = heads.query if order == "by_head" else heads.kv
    query_heads = 2 * heads.query if order == "gated_kv_group" else heads.query
    all_heads = query_heads + 2 * kv_heads
    group_count = 1 if order == "q_then_k_then_v" else kv_heads

    # Each group has its q, and then a k and a v of equal width. The columns go by the numbers of
    # heads: with 8 query heads and 2 kv heads, k has 2/12 of each group, and so has v.
    group_width, spare_columns = divmod(width, group_count)
    kv_width, remainder = divmod(group_width * kv_heads, all_heads)
    if spare_columns or remainder:
        raise InputError(
            f"{key}: a width of {width} does not fit {heads.query} and {kv_heads} heads"
        )
    groups = columns.reshape(group_count, -1)
    parts = np.split(groups, [-2 * kv_width, -kv_width], axis=1)
    return [part.reshape(-1) for part in parts]


def fuse_views(parts: list[View], order: str, heads: Heads | None, key: str) -> View:
    """Returns the parts as one fused tensor in this order. `key` is only for error messages."""
    last_axis = len(parts[0].shape) - 1
    side_by_side = views.concatenate(parts, last_axis)
    if _ORDERS_BY_LETTER.get(order, order) == "q_then_k_then_v":
        return side_by_side
    destinations = np.concatenate(find_part_columns(order, side_by_side.shape[-1], heads, key))
    source_columns = np.argsort(destinations)  # This inverts the permutation.
    return views.take(side_by_side, last_axis, source_columns)


def unfuse_copy(copy: Copy, keys: list[str], order: str, heads: Heads | None) -> list[Copy]:
    """Returns the parts of a fused parameter under these keys, each with its optimizer state."""
    last_axis = len(copy.shape) - 1
    part_columns = find_part_columns(order, copy.shape[-1], heads, copy.label)
    parts = []
    for key, columns in zip(keys, part_columns):
        take_columns = partial(views.take, axis=last_axis, indices=columns)
        parts.append(copy.map_views(take_columns, key))
    return parts


class SplitRules:
    """Says how tensor parallelism splits each copy of a checkpoint, and joins the ranks' parts.

    A copy's `leaf` is the last word of its key. Its `main_parts` are its weight on each mp rank,
    and its `shape` is that of one such part until they are joined.
    """

    def __init__(
        self, family: Family | None, heads: Heads | None, copies: list[Copy], config: Config | None
    ) -> None:
        self._family = family
        self._config = config
        self._heads = heads
        # A DistTensor's name ends in `.dist`. Its ranks hold plain slices of the whole weight, so
        # its fused columns need no reordering after a join.
        self._has_dist_tensors = any(copy.parameter.name.endswith(".dist") for copy in copies)
        self._hidden_size = self._measure_hidden_size(copies)

    def find_rule(self, copy: Copy) -> TensorRule | None:
        """Returns the rule for the split that the job's model has shown, or else the family's."""
        split = copy.parameter.split
        if split is None:
            return self._find_family_rule(copy)
        if split.axis is None:
            return TensorRule(match=[], split="replicated")
        return TensorRule(
            match=[],
            split="axis",
            axis=split.axis,
            widths=list(split.widths),
            most_parts=list(split.most_parts),
            whole_at=split.whole_at,
        )

    def _find_family_rule(self, copy: Copy) -> TensorRule | None:
        match = self._family.match_parameter(copy.key, copy.parameter) if self._family else None
        if match:
            return match.rule
        key_in_layer = copy.parameter.key  # Of `3.linear1.weight`, this is `linear1.weight`.
        is_in_sublayer = "." in key_in_layer
        is_bare_vector = not is_in_sublayer and len(copy.parameter.shape) <= 1
        # mp never splits a bare vector, such as `3.scale`, nor a stack, which is one tensor that
        # holds the weights of several experts.
        if is_bare_vector or is_stacked(copy.key):
            return TensorRule(match=[], split="replicated")
        return None

    def find_vocabulary_axis(self, copy: Copy) -> int | None:
        """Returns the axis that has one row or column for each token, if the tensor has one."""
        split = copy.parameter.split
        if split and split.vocabulary_axis is not None:
            return split.vocabulary_axis
        rule = self._find_family_rule(copy)
        shape = copy.shape
        if not shape or rule is None or not _spans_vocabulary(rule):
            return None
        if rule.split == "axis":
            return rule.axis
        if copy.leaf in ("lora_A", "lora_B"):
            return _LORA_VOCABULARY_AXES.get((rule.split, copy.leaf))
        # Libraries store the output layer either way round, so the vocabulary's axis is the one
        # that does not have the hidden size.
        hidden_size = self._hidden_size
        if hidden_size is not None and len(shape) == 2 and shape.count(hidden_size) == 1:
            hidden_axis = shape.index(hidden_size)
            return 1 - hidden_axis
        if rule.split == "column" and not copy.tied_to:
            return len(shape) - 1  # An untied output layer is [hidden, vocabulary].
        return 0  # An embedding, and an output layer tied to it, are [vocabulary, hidden].

    def join_parts(self, copy: Copy) -> Copy:
        """Joins the parts of a split tensor. A replicated one keeps every rank's replica.

        So does a tensor of which several ranks hold the same part, as of one KV head.
        """
        if len(copy.main_parts) <= 1:
            return copy
        axis = self._find_split_axis(copy)
        if axis is None:
            return copy
        column_orders = self._find_orders_after_join(copy, axis)
        roles = dict(copy.roles)
        for role in filter(copy.is_elementwise, copy.roles):
            whole = views.concatenate(copy.roles[role], axis)
            roles[role] = [views.take(whole, axis, order) for order in column_orders] or [whole]
        return replace(copy, roles=roles)

    def _measure_hidden_size(self, copies: list[Copy]) -> int | None:
        """Returns the width of the embedding table."""
        for copy in copies:
            rule = self._find_family_rule(copy)
            if rule and rule.has_row_for_each_token and copy.shape:
                return copy.shape[-1]
        return None

    def _find_split_axis(self, copy: Copy) -> int | None:
        if copy.parameter.axis is not None:  # The files record it.
            return copy.parameter.axis
        rule = self.find_rule(copy)
        if rule is None:
            raise InputError(f"no family says how mp splits {copy.label}\n{NAME_THE_FAMILY}")
        if _is_whole_on_every_rank(copy, rule):
            return None
        if rule.axis is not None:
            if rule.axis >= len(copy.shape):
                raise InputError(f"the family splits {copy.label} on an axis that it lacks")
            return rule.axis
        if rule.split == "row":  # The input axis is split, which a bias and LoRA's B do not have.
            return None if copy.leaf in ("bias", "lora_B") else 0
        if _spans_vocabulary(rule):
            return self.find_vocabulary_axis(copy)
        if copy.leaf == "lora_A":  # The output axis is split, which LoRA's A does not have.
            return None
        return len(copy.shape) - 1

    def _find_orders_after_join(self, copy: Copy, axis: int) -> list[NumpyArray]:
        """Returns the joined columns of each replica, or nothing if they are in order already."""
        rule = self.find_rule(copy)
        if rule and rule.widths_from:
            widths = [compute_size(width, self._config, copy.label) for width in rule.widths_from]
            rule = dataclasses.replace(rule, widths=widths, widths_from=[])
        if rule and (len(rule.widths) > 1 or rule.most_parts) and not self._has_dist_tensors:
            return _find_columns_of_sections(
                rule, copy.shape[axis], len(copy.main_parts), copy.label
            )
        order = self._find_fused_order_after_join(copy, axis)
        return [] if order is None else [order]

    def _find_fused_order_after_join(self, copy: Copy, axis: int) -> NumpyArray | None:
        """Returns how to reorder the joined columns, or None if they are in order already.

        Where fused parts lie side by side, each rank has a slice of every part. So a plain join
        gives gate, up, gate, up, and the whole tensor is gate, gate, up, up.
        """
        rule = self.find_rule(copy)
        if rule is None or axis != len(copy.shape) - 1:  # Only the last axis is ever fused.
            return None
        order = rule.choose_fused_order(self._heads)
        if order is None or order not in _SIDE_BY_SIDE or self._has_dist_tensors:
            return None
        rank_width = copy.shape[-1]
        slices = []
        for columns in find_part_columns(order, rank_width, self._heads, copy.label):
            for rank in range(len(copy.main_parts)):
                slices.append(columns + rank * rank_width)
        return np.concatenate(slices)


def _find_columns_of_sections(
    rule: TensorRule, rank_width: int, degree: int, key: str
) -> list[NumpyArray]:
    """Returns, for each replica, where the whole tensor's columns lie among the ranks' parts.

    The rule's `widths` divide the whole axis into sections, and every rank has a slice of each.
    Where `most_parts` allows a section fewer slices than there are ranks, neighbours share one.
    """
    widths = np.array(rule.widths or [1])
    limits = np.array(rule.most_parts or [0] * len(widths))
    slice_counts = np.where(limits > 0, np.minimum(limits, degree), degree)
    sharing_counts, spare_ranks = np.divmod(degree, slice_counts)
    shares = widths * sharing_counts
    slice_widths, spare_columns = np.divmod(rank_width * shares, shares.sum())
    if spare_ranks.any() or spare_columns.any():
        raise InputError(f"{key}: {degree} parts of width {rank_width} do not fit {rule.widths}")

    columns_by_rank = np.arange(degree * rank_width).reshape(degree, rank_width)
    sections = np.split(columns_by_rank, np.cumsum(slice_widths)[:-1], axis=1)
    replicas = []
    for replica in range(sharing_counts.max()):
        slices = [
            section[replica % sharing_count :: sharing_count].reshape(-1)
            for section, sharing_count in zip(sections, sharing_counts)
        ]
        replicas.append(np.concatenate(slices))
    return replicas


def _spans_vocabulary(rule: TensorRule) -> bool:
    """Tells whether an axis is the vocabulary, as in an output layer or an embedding ("vocab")."""
    return rule.vocabulary or rule.split == "vocab"


def _is_whole_on_every_rank(copy: Copy, rule: TensorRule) -> bool:
    if rule.split == "replicated" or not copy.shape:
        return True
    if rule.whole_at and len(copy.main_parts) % rule.whole_at == 0:
        return True
    if not rule.whole_if_indivisible:
        return False
    # This tensor is left whole where mp does not divide it. Equal values on all ranks show that,
    # unless they are zeros, since the parts of a split tensor may all be zeros too.
    first, *others = copy.main_parts
    return all(views.are_equal(first, other) for other in others) and not views.is_zero(first)
