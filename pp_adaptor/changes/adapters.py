"""Describes a LoRA apart from any library, as what it adds to each weight of its base model.

A LoRA adds `scale × lora_A @ lora_B` to each weight that it adapts, and those two matrices are its
*factors*. It may also train some tensors in full.

Weights go by their *plain keys* here, which are the same whatever library saved the model, and a
plain linear weight is [in, out]. A `Spelling` translates between that form and one library's.

A *fused* weight holds several side by side, as `qkv_proj` does. A *stack* holds one weight of all a
layer's experts. A `Doubt` is the message of an assumption, printed if a result relies on it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ..conventions import fused, lora
from ..conventions.config import Config
from ..conventions.stacks import is_stacked, list_unstacked_keys
from ..families.spelling import Spelling
from ..model.facts import Doubt
from ..model.model import Model
from ..model.tensor import Tensor, unstack

LORA_IN_EXPORT_MESSAGE = (
    "the source holds a LoRA, which a Hugging Face model has no place for\n"
    "Pass --dst_layout peft for the adapter alone, or convert its base model with --merge_lora."
)
SOURCE_IS_ADAPTER_MESSAGE = (
    "the source holds an adapter itself\n"
    "Pass the base model as the source, and the adapter as --merge_lora."
)
UNKNOWN_FAMILY_MESSAGE = (
    "no family says how transformers and Paddle each spell this adapter's layers\n"
    "Pass --config with the base model's config.json, or describe the model in a family file."
)

AreEqual = Callable[[Sequence[Tensor]], bool]
"""Such a function reads some tensors, and says whether they all hold the same values."""


class Update(NamedTuple):
    """An update adds `scale × a @ b` to one weight. `a` is [in, rank], and `b` is [rank, out].

    Where the weight stacks all of a layer's experts, both have a first axis over the experts.
    """

    a: Tensor
    b: Tensor
    scale: float
    is_of_table: bool = False
    """This is set when the weight is an embedding table, and not that of a linear layer."""
    magnitude: Tensor | None = None
    """A DoRA has this vector, with the length that each column of the sum is scaled to."""

    @property
    def rank(self) -> int:
        return self.a.shape[-1]


class TokenRows(NamedTuple):
    """These rows of a table were trained on their own, and take the place of the base's."""

    indices: list[int]
    values: Tensor


@dataclass(frozen=True)
class LoraDelta:
    """A delta is all that a LoRA changes in its base model, by plain keys."""

    updates: dict[str, Update]
    trained: dict[str, Tensor]
    """These tensors were trained in full, and take the place of the base model's."""
    spelling: Spelling
    """`spelling` is that of the library that saved the adapter."""
    config: Config
    """`config` holds the LoRA's settings."""
    doubt: Doubt | None = None
    """This is set when the save has base weights but no optimizer state.

    We then assume that the whole base was frozen, and leave it out of the delta.
    """
    token_rows: dict[str, TokenRows] = field(default_factory=dict)

    @property
    def keys(self) -> set[str]:
        """These are the plain keys of all the weights that the LoRA changes."""
        return self.updates.keys() | self.trained.keys()

    def copy_tied_tensor(self) -> LoraDelta:
        """Copies a fully trained embedding table to the tied output layer, or the reverse."""
        # `table_key` is None if the architecture cannot tie the two.
        table_key = self.spelling.word_table_key
        head_key = self.spelling.output_layer_key
        trained = dict(self.trained)
        if table_key and table_key in trained:
            trained.setdefault(head_key, trained[table_key].transpose())
        elif table_key and head_key in trained:
            trained[table_key] = trained[head_key].transpose()
        return replace(self, trained=trained)

    def split_compound_weights(self, stays_whole: Callable[[str], bool]) -> LoraDelta:
        """Splits the updates and trained tensors of fused weights, and the updates of stacks.

        Each part of a fused weight gets all of A, and its own columns of B. A key for which
        `stays_whole` returns True is not split.
        """
        updates = dict(self.updates)
        trained = dict(self.trained)
        keys_to_split = sorted(key for key in self.keys if not stays_whole(key))
        for key in keys_to_split:
            if key in updates and _is_update_of_stack(key, updates[key]):
                updates |= _split_by_expert(key, updates.pop(key))
            fusion = self.spelling.find_fusion(key)
            if fusion is None:
                continue
            # The order of a fused q, k and v may depend on `heads`, the attention head counts.
            if key in updates:
                update = updates.pop(key)
                b_parts = fused.unfuse(update.b, fusion.order, self.spelling.heads, key)
                for part_key, b in zip(fusion.parts, b_parts):
                    updates[part_key] = update._replace(b=b)
                if update.magnitude:
                    parts = fused.unfuse(update.magnitude, fusion.order, self.spelling.heads, key)
                    for part_key, magnitude in zip(fusion.parts, parts):
                        updates[part_key] = updates[part_key]._replace(magnitude=magnitude)
            if key in trained:
                parts = fused.unfuse(trained.pop(key), fusion.order, self.spelling.heads, key)
                trained.update(zip(fusion.parts, parts))
        return replace(self, updates=updates, trained=trained)


def _is_update_of_stack(key: str, update: Update) -> bool:
    return is_stacked(key) and len(update.a.shape) == 3


def _split_by_expert(stack_key: str, update: Update) -> dict[str, Update]:
    """Splits the update of a stack into one for each weight of each expert."""
    updates = {}
    factors_by_expert = zip(unstack(update.a), unstack(update.b))
    for number, (a, b) in enumerate(factors_by_expert):
        # There are two keys where the gate and up projections lie side by side in B's columns.
        keys = list_unstacked_keys(stack_key, number)
        for key, b_part in zip(keys, b.split(1, len(keys))):
            updates[key] = Update(a, b_part, update.scale)
    return updates


def has_lora(model: Model) -> bool:
    return any(map(lora.parse_factor_key, model.full_keys()))


def has_base_weights(model: Model) -> bool:
    """Returns whether the model also holds every base weight that its LoRA adapts."""
    keys = set(model.full_keys())
    adapted_keys = {factor.weight for factor in map(lora.parse_factor_key, keys) if factor}
    return bool(adapted_keys) and adapted_keys <= keys


def make_frozen_base_doubt(config: Config) -> Doubt:
    """Returns the assumption that the base was frozen, for a checkpoint without optimizer state.

    Only optimizer state shows which weights a job has trained in full. If the LoRA's config says
    that some were, the doubt is marked as contradicted, and relying on it is then refused.
    """
    for key in ("trainable_modules", "trainable_bias"):
        if config.get(key):
            text = f"the adapter has {key}, but no optimizer state shows which weights were trained"
            remedy = (
                "Pass its checkpoint as both the source and --merge_lora, which keeps every weight."
            )
            return Doubt(text, remedy, is_contradicted=True)
    text = "the job trained only the LoRA, and no weight of its base"
    remedy = (
        "If not, pass its checkpoint as both the source and --merge_lora, which keeps every weight."
    )
    return Doubt(text, remedy)
