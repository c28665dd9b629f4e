"""Recomputes, in float64, the weights that merging a LoRA into its base gives.

A merge adds the product of two factors to each adapted weight. The converter sums in float32, in
an order that verify does not know. So each merged weight gets a lower and an upper bound.

A `Copy` is one pipeline stage's copy of a parameter, with its tensors by role: WEIGHT, an optimizer
slot, or CEILING for the upper bound. A `View` is an array that is read lazily, one box (a slice for
each axis) at a time. *Plain* means normalised: the architecture's own keys, and [in, out] weights.
A `spelling` says how one checkpoint names, transposes and fuses them. The table is the word
embedding, and the head is the output layer. `trained` has an adapter's fully trained weights.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from functools import partial

import numpy as np
from msgspec import structs
from msgspec.structs import replace

from ..conventions.config import replace_text_setting
from ..conventions.lora import keeps_tie, parse_factor_key
from ..conventions.stacks import is_stacked, list_unstacked_keys
from ..errors import InputError, list_some
from ..families import word_table
from ..families.base_keys import BaseKeys
from ..model.model import WEIGHT
from . import views
from .copies import CEILING, Copy, is_weight
from .findings import Findings
from .lora_variants import bound_dora, overwrite_rows
from .lora_weights import PlainWeights, split_expert
from .sides import Side
from .untying import untie_source
from .views import NumpyArray, Slices, View
from .whole import fuse_views

_FLOAT32_EPSILON = 2.0**-23


def merge_adapter(
    source: Side, lora: Side, alpha: float | None, will_cast: bool, findings: Findings
) -> list[Copy]:
    """Returns the source's whole weights with the adapter added. `lora` may be the source itself.

    A `Side` is a checkpoint with its copies. `will_cast` says that a dtype cast follows the merge.
    If the adapter gives a tied table and head different values, `source` is untied in place. If it
    has a vocabulary of another size, the source's config gets that size.
    """
    base = PlainWeights(source, alpha)
    key_index = None
    if lora.is_pytorch and lora is not source:
        key_index = BaseKeys(source.checkpoint.model, base.plain_keys, source.is_pytorch)
    adapter = PlainWeights(lora, alpha, key_index)
    base_keys = set(base.plain_keys.values())

    def is_fused_alike_in_base(key: str) -> bool:
        if key not in base_keys:
            return False
        return base.spelling.find_fusion(key) == adapter.spelling.find_fusion(key)

    # Split the adapter's fused and stacked tensors, unless the base has them in the same form.
    adapter.take_apart(stays_whole=is_fused_alike_in_base)
    if lora is source:  # Its trained weights are in the base already.
        adapter.trained = {}
    else:
        _write_token_rows(source, base, adapter)
        _keep_tie_or_untie(source, base, adapter, findings)
        _take_vocabulary_size(source, base, adapter)

    merger = _ReferenceMerger(base, adapter, will_cast)
    copies = [merger.merge_copy(copy) for copy in base.copies if not parse_factor_key(copy.key)]
    unused_keys = sorted({*adapter.factors, *adapter.trained} - merger.used_keys)
    if unused_keys:
        findings.differ(
            f"the adapter has tensors for {list_some(unused_keys)}, which the source lacks"
        )
    findings.accept("lossy: an adapter is merged, and each sum may be rounded either way")
    findings.is_exact = False
    return copies


def _write_token_rows(source: Side, base: PlainWeights, adapter: PlainWeights) -> None:
    """Lists each table that has trained rows among the adapter's whole weights."""
    if not adapter.token_rows:
        return
    model = source.checkpoint.model
    table_keys = word_table.find_tables(model, base.spelling, base.plain_keys)
    is_tied = bool(table_keys) and word_table.is_head_tied(model, base.spelling, table_keys)
    head_key = base.spelling.output_layer_key
    weights = {base.plain_keys[copy.key]: copy.roles[WEIGHT][0] for copy in base.copies}
    for key, (indices, values) in adapter.token_rows.items():
        if is_tied and key == head_key:  # These repeat the table's rows.
            continue
        if key in adapter.trained:
            table = _orient_like_head(adapter, key, head_key, adapter.trained[key])
        elif key not in weights:
            raise InputError(f"the adapter has rows of {key}, which the source lacks")
        elif key == head_key and base.spelling.is_transposed(key) is False:
            table = views.transpose(weights[key])
        else:
            table = weights[key]
        table = overwrite_rows(key, table, indices, values)
        adapter.trained[key] = _orient_like_head(adapter, key, head_key, table)
        if is_tied and key == base.plain_keys[table_keys[0]]:
            adapter.trained[head_key] = _orient_like_head(adapter, head_key, head_key, table)


def _take_vocabulary_size(source: Side, base: PlainWeights, adapter: PlainWeights) -> None:
    """Resizes those of the base's tensors that the adapter replaces with another vocabulary's."""
    model = source.checkpoint.model
    # An output layer that has just been untied is among the copies, but not in the model.
    saved_keys = {key: base.plain_keys[key] for key in model.full_keys()}
    axes = word_table.find_vocabulary_axes(model, base.spelling, saved_keys)
    table_key = next(iter(axes), None)
    if table_key is None or base.plain_keys[table_key] not in adapter.trained:
        return
    new_shape = adapter.trained[base.plain_keys[table_key]].shape
    old_shape = next((copy.shape for copy in base.copies if copy.key == table_key), new_shape)
    if len(new_shape) != 2 or new_shape[0] == old_shape[0]:
        return
    size = new_shape[0]
    copies = []
    for copy in base.copies:
        key = base.plain_keys[copy.key]
        axis = axes.get(copy.key)
        if key == base.spelling.output_layer_key:
            axis = 1 if base.spelling.is_transposed(key) is False else 0
        if axis is not None:
            if key not in adapter.trained:
                raise InputError(f"the adapter has a vocabulary of {size}, but no {key} for it")
            copy = copy.map_views(partial(views.resize_axis, axis=axis, length=size))
        copies.append(copy)
    base.copies = copies
    if model.config:
        config = replace_text_setting(model.config, "vocab_size", size)
        source.checkpoint = dataclasses.replace(
            source.checkpoint, model=structs.replace(model, config=config)
        )


def _keep_tie_or_untie(
    source: Side, base: PlainWeights, adapter: PlainWeights, findings: Findings
) -> None:
    """Keeps a tied table and head tied if the adapter leaves them equal, or else unties them.

    If they stay tied and the adapter has a new value, it is listed under every tied key.
    """
    model = source.checkpoint.model
    table_keys = word_table.find_tables(model, base.spelling, base.plain_keys)
    if not table_keys or not word_table.is_head_tied(model, base.spelling, table_keys):
        return
    head_key = base.spelling.output_layer_key
    tied_keys = {head_key, *(base.plain_keys[key] for key in table_keys)}
    new_tables = _list_new_tables(adapter, tied_keys, head_key)

    is_adapted = not tied_keys.isdisjoint(adapter.factors)
    if is_adapted or not _can_stay_tied(adapter, new_tables):
        untie_source(source, base.spelling, table_keys[0], findings)
        new_head = source.copies[-1]  # Untying has appended it.
        base.add_head(new_head)
        table_key = base.plain_keys[table_keys[0]]
        if adapter.spelling.is_pytorch and table_key in adapter.factors.keys() & adapter.trained:
            # PEFT has saved the frozen table from under its LoRA, and that was the head too.
            table = adapter.trained[table_key]
            adapter.trained.setdefault(head_key, adapter.view_plain_weight(head_key, table))
    elif new_tables:
        for key in tied_keys:
            adapter.trained.pop(key, None)
        for key in tied_keys.intersection(base.plain_keys.values()):
            adapter.trained[key] = _orient_like_head(base, key, head_key, new_tables[0])


def _list_new_tables(adapter: PlainWeights, tied_keys: set[str], head_key: str) -> list[View]:
    """Returns the adapter's whole weights for the tied keys, each as [vocabulary, hidden]."""
    return [
        _orient_like_head(adapter, key, head_key, weight)
        for key, weight in adapter.trained.items()
        if key in tied_keys
    ]


def _orient_like_head(weights: PlainWeights, key: str, head_key: str, view: View) -> View:
    """Transposes between a table and an output layer, whose plain form is [hidden, vocabulary].

    An output layer whose orientation is unknown is left as it was saved.
    """
    if key == head_key and weights.spelling.is_transposed(head_key) is not None:
        return views.transpose(view)
    return view


def _can_stay_tied(adapter: PlainWeights, new_tables: list[View]) -> bool:
    if len(new_tables) != 1:
        return all(views.are_equal(new_tables[0], other) for other in new_tables[1:])
    # One saved tensor stands for both only if the adapter was trained with the tie.
    if adapter.spelling.is_pytorch:  # PEFT's config says so, in ensure_weight_tying.
        return keeps_tie(adapter.settings)
    return adapter.spelling.is_tied is not False  # None means that nothing shows a tie either way.


class _ReferenceMerger:
    """Adds an adapter to the copies of its base, and notes which of its keys it has used."""

    def __init__(self, base: PlainWeights, adapter: PlainWeights, will_cast: bool) -> None:
        self._base = base
        self._adapter = adapter
        self._will_cast = will_cast
        self.used_keys: set[str] = set()
        # Both bounds of a DoRA share the lengths of its columns, which take a pass to measure.
        self._dora_bounds: dict[str, Callable[[float], View]] = {}

    def merge_copy(self, copy: Copy) -> Copy:
        """Returns the merged copy, which has no optimizer state."""
        key = self._base.plain_keys[copy.key]
        weight = copy.roles[WEIGHT][0]
        is_transposed = len(weight.shape) == 2 and self._is_stored_out_by_in(key)
        plain_weight = views.transpose(weight) if is_transposed else weight

        lowest = self._merge_weight(key, plain_weight, -_FLOAT32_EPSILON)
        if lowest is plain_weight:  # The adapter leaves this weight alone.
            weight_roles = {role: parts for role, parts in copy.roles.items() if is_weight(role)}
            return replace(copy, roles=weight_roles)
        highest = self._merge_weight(key, plain_weight, _FLOAT32_EPSILON)

        # If a cast follows, the sum stays in float32, so that it is not rounded twice.
        dtype = "float32" if self._will_cast else weight.dtype
        roles = {WEIGHT: [views.cast(lowest, dtype)], CEILING: [views.cast(highest, dtype)]}
        merged_copy = replace(copy, roles=roles)
        return merged_copy.map_views(views.transpose) if is_transposed else merged_copy

    def _is_stored_out_by_in(self, key: str) -> bool:
        is_transposed = self._base.spelling.is_transposed(key)
        if is_transposed is not None:
            return is_transposed
        # Nothing describes this weight, so PEFT's rule applies: it is [out, in], unless it is an
        # embedding table or the adapter's config sets fan_in_fan_out.
        factors = self._adapter.factors.get(key)
        if factors is None:
            return False
        return not (factors.is_of_table or self._adapter.settings.get("fan_in_fan_out"))

    def _merge_weight(self, key: str, weight: View, rounding_error: float) -> View:
        """Returns the merged weight in float32, or `weight` itself if it is not adapted.

        `rounding_error` is the relative error of one rounding: negative for the lower bound, and
        positive for the upper.
        """
        if self._adapter.has_tensor_for(key):
            self.used_keys.add(key)
            return self._add_adapter(key, weight, rounding_error)
        fusion = self._base.spelling.find_fusion(key)
        if fusion and any(map(self._adapter.has_tensor_for, fusion.parts)):
            parts = self._merge_parts(self._base.unfuse(key, weight), rounding_error)
            attention_heads = self._base.spelling.heads
            return fuse_views(parts, fusion.order, attention_heads, key)
        if is_stacked(key) and len(weight.shape) == 3:  # All experts in one [expert, in, out].
            return self._merge_stack(key, weight, rounding_error)
        return weight

    def _merge_parts(self, parts: dict[str, View], rounding_error: float) -> list[View]:
        merged_parts = [
            self._merge_weight(key, part, rounding_error) for key, part in parts.items()
        ]
        return [views.cast(part, "float32") for part in merged_parts]

    def _merge_stack(self, key: str, stack: View, rounding_error: float) -> View:
        """Merges an adapter that has factors for single experts into their stack."""
        keys_by_expert = [list_unstacked_keys(key, number) for number in range(stack.shape[0])]
        adapted_keys = self._adapter.factors.keys()
        if all(adapted_keys.isdisjoint(keys) for keys in keys_by_expert):
            return stack
        experts = []
        for number, keys in enumerate(keys_by_expert):
            sublayers = split_expert(keys, views.select(stack, number))
            experts.append(views.concatenate(self._merge_parts(sublayers, rounding_error), axis=1))
        return views.stack(experts)

    def _add_adapter(self, key: str, weight: View, rounding_error: float) -> View:
        """Returns the adapter's own whole weight or else the base's, plus any factors' product."""
        start = self._adapter.trained.get(key, weight)
        factors = self._adapter.factors.get(key)
        product = factors.multiply(rounding_error) if factors else None
        if start.shape != weight.shape or (product and product.shape != weight.shape):
            raise InputError(f"the adapter does not fit {key}, which is {weight}")
        if factors is None or product is None:
            return views.cast(start, "float32")
        # A whole weight is first loaded into the base, and so takes the base's type.
        wide_start = views.cast(views.cast(start, weight.dtype), "float64")
        if factors.magnitude is None:
            return views.cast(_add_views(wide_start, product), "float32")
        if key not in self._dora_bounds:
            total = _add_views(wide_start, factors.multiply())
            upper_total = _add_views(wide_start, factors.multiply(_FLOAT32_EPSILON))
            bounds = bound_dora(total, upper_total, factors.magnitude, _FLOAT32_EPSILON)
            self._dora_bounds[key] = bounds
        return views.cast(self._dora_bounds[key](np.sign(rounding_error)), "float32")


def _add_views(first: View, second: View) -> View:
    def read_sum(box: Slices) -> NumpyArray:
        return first.read(box) + second.read(box)

    return View("float64", first.shape, read_sum)
