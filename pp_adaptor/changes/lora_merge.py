"""Adds an adapter to a model's weights, which stay in the form that they have."""

from __future__ import annotations

import dataclasses

from msgspec.structs import replace

from ..conventions import fused
from ..conventions.stacks import expert_keys, is_stacked
from ..errors import InputError, some
from ..families.family import HEAD
from ..families.spelling import Spelling, is_tied, plain_keys
from ..model.dtypes import HALF
from ..model.job import Job
from ..model.model import WEIGHT, Model, Parameter
from ..model.notes import Notes
from ..model.tensor import LowRankSum, Tensor, concatenate, matrices, stack
from .adapters import UNTRANSLATABLE, Adapter, AreEqual


def merged(
    model: Model, job: Job, spelling: Spelling, adapter: Adapter, are_equal: AreEqual, notes: Notes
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
    if is_tied(model, spelling):
        apart = _with_one_tied_tensor(apart, present, spelling, are_equal)
    merger = _Merger(apart, spelling)
    model = model.map(lambda key, parameter: merger.parameter(keys[key], parameter))
    if strays := sorted(apart.keys - merger.used):
        raise InputError(
            f"the adapter has tensors for {some(strays)}, which the source lacks\n"
            "Check that the source is the model that the adapter was trained on."
        )
    if merger.has_unfused or is_translated:
        notes.rely_on(model.family)
    notes.loss(f"the adapter is added to {len(apart.updates):,} weights, and each sum is rounded")
    return model


def _with_one_tied_tensor(
    adapter: Adapter, present: set[str], spelling: Spelling, are_equal: AreEqual
) -> Adapter:
    """A tensor that serves as both word table and output layer can take only one new value."""
    tables = {key for key in adapter.keys | present if spelling.is_table(key)}
    tables |= {key for key, update in adapter.updates.items() if update.is_of_table}
    touched = sorted(adapter.keys & {HEAD, *tables})
    if not touched:
        return adapter
    # Where a family says how the head lies, it has been made [hidden, vocab]: the table, turned.
    is_head_plain = adapter.spelling.is_turned(HEAD) is not None
    values = [
        tensor.transpose() if key == HEAD and is_head_plain else tensor
        for key, tensor in adapter.trained.items()
        if key in touched
    ]
    # PEFT trains a copy of each module, where Paddle's libraries train the one tensor.
    covers_both_uses = len(values) == 2 or not adapter.spelling.is_pytorch
    if not (covers_both_uses and adapter.updates.keys().isdisjoint(touched) and are_equal(values)):
        raise InputError(
            f"the adapter changes {some(touched)}, but the source's word table and output layer "
            "are one tensor, which cannot take two values\n"
            "Merge it into an untied copy of the model."
        )
    head = values[0].transpose() if spelling.is_turned(HEAD) is not None else values[0]
    both = dict.fromkeys(tables, values[0]) | {HEAD: head}
    trained = {key: tensor for key, tensor in adapter.trained.items() if key not in both}
    trained |= {key: tensor for key, tensor in both.items() if key in present}
    return dataclasses.replace(adapter, trained=trained)


class _Merger:
    def __init__(self, adapter: Adapter, spelling: Spelling) -> None:
        self.adapter, self.spelling, self.touched = adapter, spelling, adapter.keys
        self.used: set[str] = set()
        self.has_unfused = False

    def parameter(self, key: str, parameter: Parameter) -> Parameter:
        old = parameter.first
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
