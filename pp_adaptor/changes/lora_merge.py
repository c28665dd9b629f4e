"""Adds an adapter to a model's weights, which stay in the form that they have."""

from __future__ import annotations

import dataclasses

from msgspec.structs import replace

from ..conventions import fused, lora
from ..conventions.stacks import expert_keys, is_stacked
from ..errors import InputError, some
from ..families import word_table
from ..families.spelling import Spelling, plain_keys
from ..model.dtypes import HALF
from ..model.job import Job
from ..model.model import WEIGHT, Model, Parameter
from ..model.notes import Notes
from ..model.tensor import LowRankSum, Tensor, concatenate, matrices, stack
from .adapters import UNTRANSLATABLE, AreEqual, LoraDelta
from .untying import untie_head


def merged(
    model: Model,
    job: Job,
    spelling: Spelling,
    adapter: LoraDelta,
    are_equal: AreEqual,
    notes: Notes,
) -> Model:
    """`model` has whole tensors, and no optimizer state."""
    keys = plain_keys(model, job, spelling)
    present, theirs = set(keys.values()), adapter.spelling
    if spelling.is_pytorch != theirs.is_pytorch and not (spelling.family and theirs.family):
        raise InputError(UNTRANSLATABLE)

    def is_held_alike(key: str) -> bool:
        if is_stacked(key) and spelling.is_pytorch != theirs.is_pytorch:
            return spelling.is_turned(key) is not None  # PyTorch may have turned each expert.
        return key in present and spelling.fusion(key) == theirs.fusion(key)

    apart = adapter.taken_apart(is_held_alike)
    is_translated = apart != adapter or theirs.family is not spelling.family
    tables = word_table.find_tables(model, spelling, keys)
    tied_keys = {spelling.head, *(keys[table] for table in tables)}
    if tables and apart.keys & tied_keys and word_table.is_tied(model, spelling, tables):
        if table := _find_common_value(apart, tied_keys, are_equal):
            apart = _replace_tied_values(apart, table, tied_keys, present, spelling)
        else:
            model = _untie_base(model, job, spelling, tables[0], apart, notes)
            keys = plain_keys(model, job, spelling)
            spelling = dataclasses.replace(spelling, is_tied=False, head_has_word_rows=None)
    merger = _Merger(apart, spelling)
    model = model.map_parameters(lambda key, parameter: merger.parameter(keys[key], parameter))
    if strays := sorted(apart.keys - merger.used):
        raise InputError(
            f"the adapter has tensors for {some(strays)}, which the source lacks\n"
            "Check that the source is the model that the adapter was trained on."
        )
    if merger.has_unfused or is_translated:
        notes.rely_on(model.family)
    notes.add_loss(
        f"the adapter is added to {len(apart.updates):,} weights, and each sum is rounded"
    )
    return model


def _find_common_value(
    adapter: LoraDelta, tied_keys: set[str], are_equal: AreEqual
) -> Tensor | None:
    """Returns the new word table, if the adapter gives the output layer the very same value."""
    if not tied_keys.isdisjoint(adapter.updates):
        return None
    spelling = adapter.spelling
    # Where a family says how the head lies, it has been made [hidden, vocab]: the table, turned.
    is_head_plain = spelling.is_turned(spelling.head) is not None
    values = [
        tensor.transpose() if key == spelling.head and is_head_plain else tensor
        for key, tensor in adapter.trained.items()
        if key in tied_keys
    ]
    if spelling.is_pytorch:
        was_one_tensor = lora.keeps_tie(adapter.config)
    else:
        was_one_tensor = spelling.is_tied is not False
    if (was_one_tensor or len(values) > 1) and are_equal(values):
        return values[0]
    return None


def _replace_tied_values(
    adapter: LoraDelta, table: Tensor, tied_keys: set[str], present: set[str], spelling: Spelling
) -> LoraDelta:
    """Puts the new table under each key that the base has for it."""
    trained = {key: tensor for key, tensor in adapter.trained.items() if key not in tied_keys}
    for key in tied_keys & present:
        is_plain_head = key == spelling.head and spelling.is_turned(key) is not None
        trained[key] = table.transpose() if is_plain_head else table
    return dataclasses.replace(adapter, trained=trained)


def _untie_base(
    model: Model, job: Job, spelling: Spelling, table: str, adapter: LoraDelta, notes: Notes
) -> Model:
    """The adapter has changed the table and the output layer apart, so they become two tensors."""
    family = spelling.family
    if family and family.is_always_tied and not spelling.is_pytorch:
        raise InputError(
            "the adapter gives the word table and the output layer different values, but in "
            f"{family.library.title}'s {family.name} they are one tensor\n"
            "Export the base with --dst_layout huggingface, and merge the adapter into that."
        )
    is_head_named = adapter.spelling.head in adapter.keys
    adapts_one_side = len(adapter.keys & {spelling.head, spelling.plain(table)}) == 1
    if lora.keeps_tie(adapter.config) and adapts_one_side:
        raise InputError(
            "the adapter's config has ensure_weight_tying, but it has a LoRA for only one of the "
            "word table and the output layer\nMerge it in the library that trained it."
        )
    return untie_head(model, job, spelling, table, notes, is_head_named=is_head_named)


class _Merger:
    def __init__(self, adapter: LoraDelta, spelling: Spelling) -> None:
        self.adapter, self.spelling, self.touched = adapter, spelling, adapter.keys
        self.used: set[str] = set()
        self.has_unfused = False

    def parameter(self, key: str, parameter: Parameter) -> Parameter:
        old = parameter.main_tensor
        is_turned = len(old.shape) == 2 and self._is_turned(key)
        plain = old.transpose() if is_turned else old
        if (new := self._tensor(key, plain)) is plain:
            return parameter
        return replace(
            parameter, state={WEIGHT: (new.transpose() if is_turned else new,)}, copies=()
        )

    def _is_turned(self, key: str) -> bool:
        known, update = self.spelling.is_turned(key), self.adapter.updates.get(key)
        if known is not None or update is None:
            return bool(known)
        return not (update.is_of_table or self.adapter.config.get("fan_in_fan_out"))

    def _tensor(self, key: str, tensor: Tensor) -> Tensor:
        if key in self.touched:
            self.used.add(key)
            return self._updated(key, self._replaced(key, tensor))
        fusion, heads = self.spelling.fusion(key), self.spelling.heads
        if fusion and not self.touched.isdisjoint(fusion.parts):
            self.has_unfused = True
            parts = map(self._tensor, fusion.parts, fused.unfuse(tensor, fusion.order, heads, key))
            return fused.fuse(list(parts), fusion.order, heads, key)
        if is_stacked(key) and len(tensor.shape) == 3 and not self.spelling.is_pytorch:
            return self._experts(key, tensor)
        return tensor

    def _experts(self, key: str, pile: Tensor) -> Tensor:
        keys = [expert_keys(key, number) for number in range(pile.shape[0])]
        if all(map(self.touched.isdisjoint, keys)):
            return pile
        parts = (zip(own, one.split(1, len(own))) for own, one in zip(keys, matrices(pile)))
        return stack([concatenate([self._tensor(*pair) for pair in own], 1) for own in parts])

    def _replaced(self, key: str, tensor: Tensor) -> Tensor:
        trained = self.adapter.trained.get(key, tensor)
        if trained.shape != tensor.shape:
            raise InputError(f"the adapter has {key} as {trained}, but the source has {tensor}")
        return trained.cast(tensor.dtype)

    def _updated(self, key: str, tensor: Tensor) -> Tensor:
        if key not in self.adapter.updates:
            return tensor
        a, b, scale, _ = self.adapter.updates[key]
        if (shape := (*a.shape[:-1], b.shape[-1])) != tensor.shape:
            raise InputError(
                f"the adapter is for a {key} of {list(shape)}, but the source has {tensor}\n"
                "Check that the source is the model that the adapter was trained on."
            )
        if tensor.dtype not in (*HALF, "float32"):
            raise InputError(f"{key} is {tensor.dtype}, and an adapter is added in float32")
        if len(shape) == 2:
            return Tensor.computed(LowRankSum(tensor, a, b, scale), tensor.dtype)
        sums = (LowRankSum(w, x, y, scale) for w, x, y in zip(*map(matrices, (tensor, a, b))))
        return stack([Tensor.computed(one, tensor.dtype) for one in sums])
