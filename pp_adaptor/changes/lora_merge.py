"""Adds a LoRA to its base model's weights, which stay fused, stacked and transposed as they are.

The base and the adapter may come from different libraries, so they meet in the *plain* form: keys
that are the same in every library, and linear weights as [in, out]. A `Spelling` translates
between that form and one library's, as the *family*, a description of the architecture, says.

A *delta* is an adapter in the plain form. Its `updates` each add `scale × A @ B` to a weight, and
its `trained` tensors replace the base's. In a *tied* model, the embedding table (the *table*) and
the output layer (the *head*) are one tensor. A *stack* is one tensor for all of a layer's experts.
"""

from __future__ import annotations

import dataclasses

from msgspec.structs import replace

from ..conventions import fused, lora
from ..conventions.stacks import is_stacked, list_unstacked_keys
from ..errors import InputError, list_some
from ..families import word_table
from ..families.spelling import Spelling, find_plain_keys
from ..model.dtypes import HALF
from ..model.job import Job
from ..model.model import WEIGHT, Model, Parameter
from ..model.notes import Notes
from ..model.tensor import LowRankSum, Tensor, concatenate, stack, unstack
from ..model.values import Reader
from .adapters import UNKNOWN_FAMILY_MESSAGE, AreEqual, LoraDelta
from .dora import scale_to_magnitude
from .lora_vocabulary import fill_in_token_rows, give_head_frozen_table, resize_to_adapter
from .untying import untie_head

_CHECK_THE_BASE = "Check that the source is the model that the adapter was trained on."


def merge_adapter(
    model: Model,
    job: Job,
    spelling: Spelling,
    adapter: LoraDelta,
    are_equal: AreEqual,
    reader: Reader,
    notes: Notes,
) -> Model:
    """Returns the base model with the adapter added to its weights.

    The base must have unsplit tensors and no optimizer state. `job` and `spelling` are the base's.
    """
    plain_key_map = find_plain_keys(model, job, spelling)
    base_keys = set(plain_key_map.values())
    delta = _split_to_match_base(adapter, spelling, base_keys)
    is_adapter_split = delta != adapter
    # The family says how to split a fused weight, and how to match keys with another library's.
    depends_on_family = is_adapter_split or adapter.spelling.family is not spelling.family

    delta = fill_in_token_rows(model, spelling, plain_key_map, delta, are_equal)
    table_keys = word_table.find_tables(model, spelling, plain_key_map)
    tied_keys = {spelling.output_layer_key} | {plain_key_map[key] for key in table_keys}
    # A multimodal model's files may have the head inside the language model.
    inner_head_keys = {key for key in base_keys if key.endswith(f".{spelling.output_layer_key}")}
    changes_table_or_head = not delta.keys.isdisjoint(tied_keys | inner_head_keys)
    if (
        table_keys
        and changes_table_or_head
        and word_table.is_head_tied(model, spelling, table_keys)
    ):
        if inner_head_keys:
            raise InputError(
                f"the source is tied, but it also stores {list_some(sorted(inner_head_keys))}\n"
                "Pass a --config whose tie_word_embeddings is false."
            )
        new_table = _find_common_table(delta, tied_keys, are_equal)
        if new_table is None:  # The table and the head come to differ, so the tie cannot stay.
            model = _untie_base(model, job, spelling, table_keys[0], delta, notes)
            plain_key_map = find_plain_keys(model, job, spelling)
            # `head_is_vocab_first` was inferred from the old head's shape, so it is reset.
            spelling = dataclasses.replace(spelling, is_tied=False, head_is_vocab_first=None)
            table_key = plain_key_map[table_keys[0]]
            delta = give_head_frozen_table(delta, table_key, spelling.output_layer_key)
        else:
            delta = _replace_tied_values(delta, new_table, tied_keys, base_keys, spelling)

    model = resize_to_adapter(model, spelling, plain_key_map, delta, notes)
    merger = _Merger(delta, spelling, reader)
    model = merger.merge_model(model, plain_key_map)
    if merger.has_split_fused_weight or depends_on_family:
        # The result is right only if the family is the model's, so a guessed one is reported.
        notes.rely_on(model.family)
    if len(delta.updates) == 1:
        notes.add_loss("the adapter is added to 1 weight, and the sum is rounded")
    else:
        notes.add_loss(
            f"the adapter is added to {len(delta.updates):,} weights, and each sum is rounded"
        )
    return model


def _split_to_match_base(adapter: LoraDelta, spelling: Spelling, base_keys: set[str]) -> LoraDelta:
    """Splits the adapter's fused and stacked weights, unless the base stores them the same way."""
    crosses_frameworks = spelling.is_pytorch != adapter.spelling.is_pytorch
    if crosses_frameworks and not (spelling.family and adapter.spelling.family):
        raise InputError(UNKNOWN_FAMILY_MESSAGE)
    if crosses_frameworks or spelling.family is not adapter.spelling.family:
        spelling.refuse_rearranged_weights(adapter.keys)
        adapter.spelling.refuse_rearranged_weights(adapter.keys)

    def can_stay_whole(key: str) -> bool:
        if crosses_frameworks and is_stacked(key):
            # PyTorch may hold each expert transposed. The stack can stay whole only if the family
            # says whether it does: `is_transposed` gives None where nothing says.
            return spelling.is_transposed(key) is not None
        return key in base_keys and spelling.find_fusion(key) == adapter.spelling.find_fusion(key)

    return adapter.split_compound_weights(can_stay_whole)


def _find_common_table(
    adapter: LoraDelta, tied_keys: set[str], are_equal: AreEqual
) -> Tensor | None:
    """Returns the new table if the adapter gives the head the very same value, or else None."""
    if not tied_keys.isdisjoint(adapter.updates):
        return None
    spelling = adapter.spelling
    tables = []
    for key, tensor in adapter.trained.items():
        if key in tied_keys:
            tables.append(_transpose_if_plain_head(key, tensor, spelling))

    if spelling.is_pytorch:
        was_one_tensor = lora.keeps_tie(adapter.config)  # This reads PEFT's ensure_weight_tying.
    else:
        was_one_tensor = spelling.is_tied is not False  # None means unknown, and counts as tied.
    covers_table_and_head = was_one_tensor or len(tables) > 1
    if covers_table_and_head and are_equal(tables):
        return tables[0]
    return None


def _transpose_if_plain_head(key: str, tensor: Tensor, spelling: Spelling) -> Tensor:
    """Converts between the table and a delta's tensor of this key, in either direction.

    The table is [vocabulary, hidden]. If the spelling knows the order of the saved head's axes, a
    delta holds the head in the plain form, [hidden, vocabulary]. If not, the delta holds the head
    as it was saved, and a tied head is saved like the table.
    """
    if key == spelling.output_layer_key and spelling.is_transposed(key) is not None:
        return tensor.transpose()
    return tensor


def _replace_tied_values(
    adapter: LoraDelta, table: Tensor, tied_keys: set[str], base_keys: set[str], spelling: Spelling
) -> LoraDelta:
    """Puts the new table under each key that the base has for it, and under no other."""
    trained = {key: tensor for key, tensor in adapter.trained.items() if key not in tied_keys}
    for key in tied_keys & base_keys:
        trained[key] = _transpose_if_plain_head(key, table, spelling)
    return dataclasses.replace(adapter, trained=trained)


def _untie_base(
    model: Model, job: Job, spelling: Spelling, table_key: str, adapter: LoraDelta, notes: Notes
) -> Model:
    """Unties the table and the head, because the adapter gives them different values."""
    family = spelling.family
    # `is_always_tied` describes the Paddle library's model, so a PyTorch base can still be untied.
    if family and family.is_always_tied and not spelling.is_pytorch:
        raise InputError(
            "the adapter gives the word table and the output layer different values, but in "
            f"{family.library.title}'s {family.name} they are one tensor\n"
            "Export the base with --dst_layout huggingface, and merge the adapter into that."
        )
    adapted_tied_keys = adapter.keys & {
        spelling.output_layer_key,
        spelling.make_plain_key(table_key),
    }
    if lora.keeps_tie(adapter.config) and len(adapted_tied_keys) == 1:
        raise InputError(
            "the adapter's config has ensure_weight_tying, but it has a LoRA for only one of the "
            "word table and the output layer\nMerge it in the library that trained it."
        )
    adapter_has_head_key = adapter.spelling.output_layer_key in adapter.keys
    return untie_head(model, job, spelling, table_key, notes, is_head_named=adapter_has_head_key)


class _Merger:
    """A merger adds a delta to the base's weights one by one, and records what it has used.

    Its methods take plain keys. `spelling` is the base's.
    """

    def __init__(self, delta: LoraDelta, spelling: Spelling, reader: Reader) -> None:
        self._delta = delta
        self._reader = reader
        self._spelling = spelling
        self._adapted_keys = delta.keys
        self._merged_keys: set[str] = set()
        self.has_split_fused_weight = False
        """This is set once a fused weight of the base has been cut into its parts."""

    def merge_model(self, model: Model, plain_key_map: dict[str, str]) -> Model:
        """Returns the merged model, or refuses if some of the delta has no weight to go to."""
        model = model.map_parameters(
            lambda key, parameter: self._merge_parameter(plain_key_map[key], parameter)
        )
        stray_keys = sorted(self._adapted_keys - self._merged_keys)
        if stray_keys:
            raise InputError(
                f"the adapter has tensors for {list_some(stray_keys)}, which the source lacks\n"
                f"{_CHECK_THE_BASE}"
            )
        return model

    def _merge_parameter(self, key: str, parameter: Parameter) -> Parameter:
        weight = parameter.main_tensor
        is_transposed = len(weight.shape) == 2 and self._is_held_transposed(key)
        if is_transposed:
            weight = weight.transpose()
        merged_weight = self._merge_tensor(key, weight)
        if merged_weight is weight:
            return parameter
        if is_transposed:
            merged_weight = merged_weight.transpose()
        # `copies` are the sharding ranks' own versions of the weight, which are now out of date.
        return replace(parameter, state={WEIGHT: (merged_weight,)}, copies=())

    def _is_held_transposed(self, key: str) -> bool:
        """Returns whether the base holds this matrix as [out, in]."""
        is_transposed = self._spelling.is_transposed(key)
        if is_transposed is not None:
            return is_transposed
        # No family describes this PyTorch weight, so we go by PEFT's own rule: a linear weight is
        # [out, in], unless the adapter's config has fan_in_fan_out.
        update = self._delta.updates.get(key)
        return update is not None and lora.is_out_by_in(self._delta.config, update.is_of_table)

    def _merge_tensor(self, key: str, tensor: Tensor) -> Tensor:
        """Returns the merged tensor, or the very same object if the delta leaves it alone."""
        if key in self._adapted_keys:
            self._merged_keys.add(key)
            tensor = self._take_trained_value(key, tensor)
            return self._add_update(key, tensor)
        # The adapter may have keys for the parts of a fused weight, such as `q_proj` of `qkv_proj`.
        # A fusion has those keys in `parts`, and says in `order` how their columns are arranged.
        fusion = self._spelling.find_fusion(key)
        if fusion and not self._adapted_keys.isdisjoint(fusion.parts):
            self.has_split_fused_weight = True
            head_counts = self._spelling.heads  # These are attention heads, not output layers.
            parts = fused.unfuse(tensor, fusion.order, head_counts, key)
            merged_parts = self._merge_parts(fusion.parts, parts)
            return fused.fuse(merged_parts, fusion.order, head_counts, key)
        # Only Paddle's stacks are merged expert by expert. They are [experts, in, out], whereas
        # PyTorch may hold each expert transposed.
        if is_stacked(key) and len(tensor.shape) == 3 and not self._spelling.is_pytorch:
            return self._merge_stacked_experts(key, tensor)
        return tensor

    def _merge_parts(self, keys: list[str], parts: list[Tensor]) -> list[Tensor]:
        return [self._merge_tensor(key, part) for key, part in zip(keys, parts)]

    def _merge_stacked_experts(self, key: str, stacked: Tensor) -> Tensor:
        """Merges the updates of single experts into a stack, whose first axis is the experts."""
        keys_by_expert = [list_unstacked_keys(key, number) for number in range(stacked.shape[0])]
        if all(self._adapted_keys.isdisjoint(keys) for keys in keys_by_expert):
            return stacked
        merged_matrices = []
        for keys, matrix in zip(keys_by_expert, unstack(stacked)):
            # One expert's matrix may hold two weights side by side: the gate and up projections.
            weights = matrix.split(axis=1, count=len(keys))
            merged_matrices.append(concatenate(self._merge_parts(keys, weights), axis=1))
        return stack(merged_matrices)

    def _take_trained_value(self, key: str, tensor: Tensor) -> Tensor:
        """Returns the adapter's tensor if it has trained this one in full, in the base's type."""
        trained = self._delta.trained.get(key, tensor)
        if trained.shape != tensor.shape:
            raise InputError(f"the adapter has {key} as {trained}, but the source has {tensor}")
        return trained.cast(tensor.dtype)

    def _add_update(self, key: str, tensor: Tensor) -> Tensor:
        """Returns `tensor + scale × A @ B`, which is computed only when it is read."""
        update = self._delta.updates.get(key)
        if update is None:
            return tensor
        product_shape = (*update.a.shape[:-1], update.b.shape[-1])
        if product_shape != tensor.shape:
            raise InputError(
                f"the adapter is for a {key} of {list(product_shape)}, but the source has "
                f"{tensor}\n{_CHECK_THE_BASE}"
            )
        if tensor.dtype not in (*HALF, "float32"):
            raise InputError(f"{key} is {tensor.dtype}, and an adapter is added in float32")
        if update.magnitude:
            total = LowRankSum(tensor, update.a, update.b, update.scale)
            total = scale_to_magnitude(total, update.magnitude, self._reader)
            return Tensor.from_computed_store(total, tensor.dtype)
        if len(product_shape) == 2:
            return _add_product(tensor, update.a, update.b, update.scale)
        experts = zip(unstack(tensor), unstack(update.a), unstack(update.b))
        return stack([_add_product(matrix, a, b, update.scale) for matrix, a, b in experts])


def _add_product(matrix: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
    return Tensor.from_computed_store(LowRankSum(matrix, a, b, scale), matrix.dtype)
