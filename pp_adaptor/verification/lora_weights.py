"""Reads a model or an adapter as verify's checks of a LoRA need it.

A LoRA adapts a weight with two thin matrices, its factors A and B. It adds `scale * A @ B` to the
weight, where the scale is alpha over the rank. An adapter may also hold whole weights that were
trained beside the factors. Everything here is in the plain form: under the architecture's own
keys, with tensor-parallel parts joined, and with linear weights as [in, out].

A `spelling` says how one checkpoint names, transposes and fuses its weights. The table is the word
embedding, and the head is the output layer. A `Copy` is one pipeline stage's copy of a parameter. A
`View` is an array that is read lazily, one box (a slice for each axis) at a time.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..conventions import peft_keys
from ..conventions.lora import is_rslora, parse_factor_key
from ..conventions.lora_settings import ModuleSetting
from ..conventions.stacks import is_stacked, list_unstacked_keys
from ..errors import InputError
from ..evidence.family import load_build
from ..families.base_keys import BaseKeys, Stack
from ..families.spelling import find_plain_keys, find_spelling
from ..model.model import WEIGHT, get_lora_settings
from . import views
from .copies import Copy
from .lora_variants import Pair, pick_experts, stack_like_base
from .sides import Side
from .views import NumpyArray, Slices, View
from .whole import SplitRules, find_part_columns

_ROUNDINGS_BESIDES_THE_TERMS = 2
"""A sum is rounded once for each of its terms, and again when it is scaled and when it is added."""


class Factors(NamedTuple):
    """These are the two factors of one weight, or of a stack of experts."""

    a: View
    b: View
    scale: float
    is_of_table: bool = False
    """`is_of_table` means that the adapted weight is an embedding table, and no linear layer."""
    magnitude: View | None = None
    """`magnitude` has the length to which a DoRA scales each column of the adapted weight."""

    def multiply(self, rounding_error: float = 0.0) -> View:
        """Returns `scale * A @ B` in float64, shifted by the most that rounding could shift it.

        `rounding_error` is the relative error of one rounding. A negative one gives the lower
        bound. An element of the product is a sum of `rank` terms, and its error grows with the sum
        of their magnitudes. By Cauchy-Schwarz, that is at most the norm of the element's row of A
        times the norm of its column of B.
        """
        rank = self.a.shape[-1]
        whole_rank_axis = slice(0, rank)
        total_error = rounding_error * (rank + _ROUNDINGS_BESIDES_THE_TERMS)

        def read(box: Slices) -> NumpyArray:
            *stack_box, rows, columns = box
            a = self.a.read((*stack_box, rows, whole_rank_axis)).astype(np.float64)
            b = self.b.read((*stack_box, whole_rank_axis, columns)).astype(np.float64) * self.scale
            with np.errstate(all="ignore"):
                row_norms = np.linalg.norm(a, axis=-1, keepdims=True)
                column_norms = np.linalg.norm(b, axis=-2, keepdims=True)
                # With one more column in A and one more row in B, a single product also adds the
                # shift, total_error * row_norms * column_norms.
                longer_a = np.concatenate([a, total_error * row_norms], axis=-1)
                longer_b = np.concatenate([b, column_norms], axis=-2)
                return np.asarray(longer_a @ longer_b)

        return View("float64", (*self.a.shape[:-1], self.b.shape[-1]), read)


class PlainWeights:
    """Holds the tensors of one `Side`, a checkpoint that verify reads, in the plain form.

    `factors` has the LoRA of each adapted weight, under that weight's key. `trained` has the whole
    weights, less any frozen base that a LoRA job has saved with its factors.

    `base` is given for a PEFT adapter that is merged, whose tensors then go by that model's keys.
    `token_rows` has the numbers and the values of the single rows that it has trained in a table.
    """

    def __init__(
        self, side: Side, fallback_alpha: float | None, base: BaseKeys | None = None
    ) -> None:
        model = side.checkpoint.model
        job = side.checkpoint.job
        self.spelling = find_spelling(model, job, load_build(model, job))
        self.settings = {"lora_alpha": fallback_alpha} | get_lora_settings(model)
        self.plain_keys = find_plain_keys(model, job, self.spelling)
        self._split_rules = SplitRules(self.spelling.family, model.heads, side.copies, model.config)
        self.copies = [self._split_rules.join_parts(copy) for copy in side.copies]
        self._base = base
        self.factors = self._collect_factors()
        self.token_rows: dict[str, tuple[list[int], View]] = {}
        if base:
            self._sort_out_peft_tensors(base)
        self.trained = self._collect_trained_weights(side.is_pytorch)
        if self.spelling.is_tied:
            self.copy_tied_tensor()

    def _sort_out_peft_tensors(self, base: BaseKeys) -> None:
        """Takes magnitudes and token rows out of `copies`, and gives the rest the base's keys."""

        def find_base_key(key: str) -> str:
            return base.find_key(self.spelling.make_plain_key(peft_keys.unwrap_key(key)))

        whole_copies = []
        for copy in self.copies:
            if peft_keys.is_spare_copy(copy.key, self.plain_keys):
                continue
            view = copy.roles[WEIGHT][0]
            if weight_key := peft_keys.parse_magnitude_key(copy.key):
                key = find_base_key(weight_key)
                if key not in self.factors or view.shape != self.factors[key].b.shape[1:]:
                    raise InputError(f"{copy.key} has no factors that fit it")
                self.factors[key] = self.factors[key]._replace(magnitude=view)
            elif table_key := peft_keys.parse_token_rows_key(copy.key):
                indices = peft_keys.read_token_indices(self.settings, table_key)
                self.token_rows[find_base_key(table_key)] = (indices, view)
            elif not parse_factor_key(copy.key):
                self.plain_keys[copy.key] = find_base_key(copy.key)
                whole_copies.append(copy)
        self.copies = whole_copies

    def has_tensor_for(self, key: str) -> bool:
        return key in self.factors or key in self.trained

    def copy_tied_tensor(self) -> None:
        """Lists a tied tensor as both word table and output layer, whichever it was saved as."""
        table = self.spelling.word_table_key
        head = self.spelling.output_layer_key
        if not (table and head):
            return
        if table in self.trained:
            self.trained.setdefault(head, views.transpose(self.trained[table]))
        elif head in self.trained:
            self.trained[table] = views.transpose(self.trained[head])

    def add_head(self, head: Copy) -> None:
        """Adds an output layer that has just been untied, replacing any with the same key."""
        # `head_is_vocab_first` was inferred from the old head's shape, so it is reset.
        self.spelling = replace(self.spelling, is_tied=False, head_is_vocab_first=None)
        self.plain_keys[head.key] = self.spelling.output_layer_key
        self.copies = [copy for copy in self.copies if copy.key != head.key]
        self.copies.append(self._split_rules.join_parts(head))

    def take_apart(self, stays_whole: Callable[[str], bool]) -> None:
        """Splits the stacks of experts and the fused tensors, unless `stays_whole(key)`."""
        for key in list(self.factors):
            if is_stacked(key) and not stays_whole(key):
                self.factors |= _unstack_factors(key, self.factors.pop(key))
        self._undo_fusions(stays_whole)

    def _undo_fusions(self, stays_whole: Callable[[str], bool]) -> None:
        for key in list(self.factors):
            if self.spelling.find_fusion(key) and not stays_whole(key):
                fused = self.factors.pop(key)
                magnitudes = self.unfuse(key, fused.magnitude) if fused.magnitude else {}
                for part_key, b in self.unfuse(key, fused.b).items():
                    self.factors[part_key] = fused._replace(b=b, magnitude=magnitudes.get(part_key))
        for key in list(self.trained):
            if self.spelling.find_fusion(key) and not stays_whole(key):
                self.trained |= self.unfuse(key, self.trained.pop(key))

    def unfuse(self, key: str, view: View) -> dict[str, View]:
        """Returns the parts of a fused weight, or of its factor B, by their keys."""
        fusion = self.spelling.find_fusion(key)
        if fusion is None:
            return {key: view}
        last_axis = len(view.shape) - 1
        part_columns = find_part_columns(fusion.order, view.shape[-1], self.spelling.heads, key)
        parts = {}
        for part_key, columns in zip(fusion.parts, part_columns):
            parts[part_key] = views.take(view, last_axis, columns)
        return parts

    def _collect_factors(self) -> dict[str, Factors]:
        alphas = ModuleSetting(self.settings, "lora_alpha")
        # `roles` has a view for each tensor-parallel rank, but these have been joined into one.
        weights = {copy.key: copy.roles[WEIGHT][0] for copy in self.copies}
        ranks = ModuleSetting(self.settings, "r")
        stacks = self._base.find_stacks(self.plain_keys, self.settings) if self._base else {}
        experts_by_stack = {}
        scale_by_stack = {}
        factors = {}
        for key, a in weights.items():
            saved_factor = parse_factor_key(key)
            if saved_factor is None or not key.endswith("A"):
                continue
            stack = stacks.get(saved_factor.weight)
            name = stack.name if stack else saved_factor.weight
            pattern_key = peft_keys.spell_pattern_key(name, self.settings)
            alpha = alphas.look_up(pattern_key)
            if alpha is None:
                raise InputError(
                    "nothing says how the adapter is scaled\nPass --lora_alpha. PaddleFormers' "
                    "commands use twice the rank, whatever their YAML says."
                )
            plain_factor = parse_factor_key(self.plain_keys[key])
            b = weights.get(key.removesuffix("A") + "B")
            if plain_factor is None or b is None or not _have_same_rank(a, b):
                raise InputError(f"{key} has no other half that fits it")
            # Rank-stabilised LoRA divides by the rank's square root.
            exponent = -0.5 if is_rslora(self.settings) else -1
            if stack:
                experts = pick_experts(stack, a, b, ranks.look_up(pattern_key))
                experts_by_stack[stack] = experts
                scale_by_stack[stack] = alpha * (a.shape[-1] // len(experts)) ** exponent
                continue
            weight_key = plain_factor.weight
            if self._base:
                weight_key = self._base.find_key(weight_key)
            scale = alpha * a.shape[-1] ** exponent
            is_parameter = peft_keys.is_target_parameter(name, self.settings)
            if is_parameter and self.spelling.is_transposed(weight_key) is False:
                # A target parameter is [out, in], and this one is so in the plain form too.
                a, b = views.transpose(b), views.transpose(a)
            factors[weight_key] = Factors(a, b, scale, saved_factor.is_of_table)
        for stack, scale in scale_by_stack.items():
            factors |= _place_stack(stack, experts_by_stack, scale)
        return factors

    def _collect_trained_weights(self, is_pytorch: bool) -> dict[str, View]:
        copies = [copy for copy in self.copies if not parse_factor_key(copy.key)]
        copies = [c for c in copies if not peft_keys.is_spare_copy(c.key, self.plain_keys)]
        has_base = any(self.plain_keys[copy.key] in self.factors for copy in copies)
        # A PyTorch checkpoint has no optimizer state to show what is frozen, so all of it is kept.
        if has_base and not is_pytorch:
            # `slots` are the optimizer's tensors. A weight without any is part of the frozen base.
            copies = [copy for copy in copies if copy.slots]
        # Each weight's parts have been joined into one.
        weights = {self.plain_keys[copy.key]: copy.main_parts[0] for copy in copies}
        return {key: self.view_plain_weight(key, weight) for key, weight in weights.items()}

    def view_plain_weight(self, key: str, weight: View) -> View:
        """Returns the plain form of a weight that is as this side would save it."""
        is_transposed = self.spelling.is_transposed(key)
        if is_transposed is None and key in self.factors:  # PEFT's linear weights are [out, in].
            is_transposed = not (
                self.factors[key].is_of_table or self.settings.get("fan_in_fan_out")
            )
        if len(weight.shape) == 2 and is_transposed:
            return views.transpose(weight)
        return weight


def split_expert(keys: list[str], matrix: View) -> dict[str, View]:
    """Returns an expert's sublayers by their keys. Gate and up lie side by side in one matrix."""
    part_columns = np.array_split(np.arange(matrix.shape[1]), len(keys))
    return {
        key: views.take(matrix, axis=1, indices=columns) for key, columns in zip(keys, part_columns)
    }


def _place_stack(
    stack: Stack, experts_by_stack: dict[Stack, list[Pair]], scale: float
) -> dict[str, Factors]:
    """Returns the factors of one of PEFT's stacks, for the tensors that the base has of it."""
    if stack.shape:
        a, b = stack_like_base(stack, experts_by_stack)
        return {stack.key: Factors(a, b, scale)}
    factors = {}
    for number, (a, b) in enumerate(experts_by_stack[stack]):
        for key, b_part in split_expert(stack.list_expert_keys(number), b).items():
            factors[key] = Factors(a, b_part, scale)
    return factors


def _unstack_factors(key: str, stack: Factors) -> dict[str, Factors]:
    factors = {}
    for number in range(stack.a.shape[0]):
        a = views.select(stack.a, number)
        sublayers = split_expert(list_unstacked_keys(key, number), views.select(stack.b, number))
        for sublayer_key, b in sublayers.items():
            factors[sublayer_key] = Factors(a, b, stack.scale)
    return factors


def _have_same_rank(a: View, b: View) -> bool:
    """Tells whether A has as many columns as B has rows.

    The shapes are sliced, not indexed, since a damaged tensor may have too few axes.
    """
    return a.shape[-1:] == b.shape[-2:-1]
