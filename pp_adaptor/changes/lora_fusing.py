"""Fuses and unfuses a LoRA's updates, to fit a base model that another library has built.

An update adds `scale × A @ B` to one weight, where A is [in, rank] and B is [rank, out]. A fused
weight, such as qkv_proj, holds the columns of several parts, such as q_proj, k_proj and v_proj.
A `LoraDelta` holds an adapter's `updates`, and in `trained` the tensors that it trained in full.
A `Spelling` says how one library names and fuses the model's weights, and a `Fusion` gives the
keys of one fused weight's parts and the order of their columns, which may depend on the numbers of
attention heads (`spelling.heads`). `spelling.family` describes the architecture.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

from ..conventions import fused, patterns
from ..errors import InputError
from ..families.spelling import Fusion, Spelling
from ..model.notes import Notes
from ..model.tensor import Tensor, assemble, concatenate
from .adapters import AreEqual, LoraDelta, Update
from .fusing import is_never_fused


def refit_adapter(
    adapter: LoraDelta,
    spelling: Spelling,
    fused_names: Collection[str],
    are_equal: AreEqual,
    notes: Notes,
) -> LoraDelta:
    """Converts the adapter for a base model that has this spelling and fuses just `fused_names`.

    The result is mathematically equivalent, and has one rank and one scale for all of its updates.
    """

    def stays_whole(key: str) -> bool:
        """Tells whether the base fuses this weight exactly as the adapter does."""
        if not patterns.has_any_pattern(fused_names, key):
            return False
        return spelling.find_fusion(key) == adapter.spelling.find_fusion(key)

    # First split all other fused weights and stacks of experts, and then fuse as the base does.
    split_adapter = adapter.split_compound_weights(stays_whole)
    scales = {update.scale for update in split_adapter.updates.values()}
    if len(scales) > 1:
        raise InputError(
            "the adapter's layers differ in their scale, and the target has one for all\n"
            "Merge it with --merge_lora instead."
        )

    updates = dict(split_adapter.updates)
    trained = dict(split_adapter.trained)
    for key, fusion in _find_fusions(split_adapter, spelling, fused_names).items():
        if not updates.keys().isdisjoint(fusion.parts):
            part_updates = [updates.pop(part, None) for part in fusion.parts]
            updates[key] = _fuse_updates(key, part_updates, fusion, spelling, are_equal)
        if not trained.keys().isdisjoint(fusion.parts):
            part_tensors = _pop_trained_parts(trained, key, fusion)
            trained[key] = fused.fuse(part_tensors, fusion.order, spelling.heads, key)

    old_rank = max(update.rank for update in adapter.updates.values())
    updates = _pad_to_one_rank(updates, old_rank, notes)
    return dataclasses.replace(adapter, updates=updates, trained=trained, spelling=spelling)


def _find_fusions(
    adapter: LoraDelta, spelling: Spelling, fused_names: Collection[str]
) -> dict[str, Fusion]:
    """Returns the base's fused weights that the adapter has a part of, in the order of the keys."""
    family = spelling.family
    if family is None:
        return {}
    renamings = []
    for name in fused_names:
        if name in family.fusable:  # This maps a name such as qkv_proj to its rule.
            renamings += [(part, name) for part in family.fusable[name].parts]

    fused_keys = set()
    for key in adapter.keys:
        fused_key = patterns.replace_patterns(key, renamings)
        # The key must be named like a part, and the family must not exempt it from fusing.
        # `family.plain` is the family without the library's renamed sublayers.
        if fused_key != key and not is_never_fused(family.plain, key):
            fused_keys.add(fused_key)

    fusions = {}
    for key in sorted(fused_keys):
        fusion = spelling.find_fusion(key)
        if fusion:
            fusions[key] = fusion
    return fusions


def _pop_trained_parts(trained: dict[str, Tensor], key: str, fusion: Fusion) -> list[Tensor]:
    if any(part not in trained for part in fusion.parts):
        raise InputError(f"the adapter has trained only a part of {key}")
    return [trained.pop(part) for part in fusion.parts]


def _fuse_updates(
    key: str, parts: list[Update | None], fusion: Fusion, spelling: Spelling, are_equal: AreEqual
) -> Update:
    """Returns one update that adds to a fused weight what these add to its parts.

    If the parts have the same A, it is shared. Otherwise the A's are concatenated along the rank
    axis, and B is block-diagonal. A part with no update gets zeros in its columns of B.
    """
    updates = [part for part in parts if part is not None]
    first_update = updates[0]
    a_factors = [update.a for update in updates]
    shares_a = are_equal(a_factors)
    a = first_update.a if shares_a else concatenate(a_factors, axis=1)
    rank = a.shape[1]
    dtype = first_update.b.dtype

    # A part without an update has no B to show its width, so that is scaled from the first B.
    relative_widths = fused.find_part_widths(fusion.order, spelling.heads, key)
    first_columns = first_update.b.shape[1]
    first_relative_width = relative_widths[parts.index(first_update)]
    b_parts = []
    start_row = 0
    for part, relative_width in zip(parts, relative_widths):
        if part is None:
            columns = first_columns * relative_width // first_relative_width
            b_parts.append(Tensor(dtype, (rank, columns)))  # With no bytes, it is all zeros.
            continue
        columns = part.b.shape[1]
        corner = (start_row, 0)
        b_parts.append(assemble(dtype, (rank, columns), [(corner, part.b)]))
        if not shares_a:
            start_row += part.rank
    b = fused.fuse(b_parts, fusion.order, spelling.heads, key)
    return Update(a, b, first_update.scale)


def _pad_to_one_rank(updates: dict[str, Update], old_rank: int, notes: Notes) -> dict[str, Update]:
    """Pads every A and B with zeros to the highest rank, which leaves their products the same."""
    rank = max(update.rank for update in updates.values())
    if rank > old_rank:
        notes.add_notice(
            f"the rank grows from {old_rank} to {rank}, since a fused layer holds the adapters of "
            "all its parts. The model computes the same."
        )
    padded_updates = {}
    for key, update in updates.items():
        a = update.a.resize(axis=-1, length=rank)
        b = update.b.resize(axis=-2, length=rank)
        padded_updates[key] = update._replace(a=a, b=b)
    return padded_updates
