"""States what each library does to an architecture, to undo it on both sides of a comparison.

The libraries build one architecture with other keys, with some weights transposed, or with each
layer's experts stacked in one tensor. A family's `build` lists these habits for one library.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from ..conventions import patterns
from ..conventions.stacks import is_stacked
from ..families.family import Family
from . import views
from .copies import Copy

_DOWN_STACKS = ("weight2", "down_proj")
"""These stacks hold the experts' output projections. Any other holds gate and up, side by side."""


def undo_library_build(copies: list[Copy], family: Family) -> list[Copy]:
    """Returns the copies with the architecture's keys, single experts and [in, out] weights."""
    build = family.build
    renamings = [(built, plain) for plain, built in reversed(build.keys.items())]
    if build.mtp_block_key:
        renamings.append((build.mtp_block_key, ""))
    first_block = min((copy.block for copy in copies if copy.block is not None), default=0)

    plain_copies = []
    for copy in copies:
        copy = copy.rename_keys(lambda key: patterns.replace_patterns(key, renamings))
        if _is_stored_out_by_in(copy, family):
            copy = copy.map_views(views.transpose)
        if family.library.block_offset_setting:  # Such a library counts its empty layers as blocks.
            copy = _renumber_block(copy, first_block)
        if _is_stacked_by_library(copy, family):
            plain_copies += _unstack_experts(copy)
        else:
            plain_copies.append(copy)
    return plain_copies


def _is_stored_out_by_in(copy: Copy, family: Family) -> bool:
    return copy.key.endswith(".weight") and patterns.has_any_pattern(
        family.build.untransposed, copy.key
    )


def _renumber_block(copy: Copy, first_block: int) -> Copy:
    """Returns the copy with its block counted from 0."""
    if first_block == 0 or copy.block is None:
        return copy
    block = copy.block - first_block
    key = patterns.replace_patterns(copy.key, [(f"layers.{copy.block}", f"layers.{block}")])
    return replace(copy, key=key, block=block)


def _is_stacked_by_library(copy: Copy, family: Family) -> bool:
    """Tells a library's stack of experts from the architecture's own, which has a rule."""
    return is_stacked(copy.key) and len(copy.shape) == 3 and not family.match(copy.key)


def _unstack_experts(stack: Copy) -> list[Copy]:
    mlp_key, _, stack_name = stack.key.rsplit(".", 2)
    expert_count, _, width = stack.shape
    copies = []
    for number in range(expert_count):
        expert = stack.map_views(partial(views.select, index=number))
        expert_key = f"{mlp_key}.experts.{number}"
        if stack_name in _DOWN_STACKS:
            copies.append(replace(expert, key=f"{expert_key}.down_proj.weight"))
            continue
        halves = np.array_split(np.arange(width), 2)
        for name, columns in zip(("gate_proj", "up_proj"), halves):
            take_half = partial(views.take, axis=1, indices=columns)
            copies.append(expert.map_views(take_half, f"{expert_key}.{name}.weight"))
    return copies
