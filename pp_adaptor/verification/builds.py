"""States what each library does to an architecture, to undo it on both sides of a comparison.

The libraries build one architecture with other keys, with some weights transposed, or with each
layer's experts stacked in one tensor. A family is the description of an architecture, and its
`build` lists these differences for one library.

A `Copy` is one pipeline stage's copy of a parameter. A block is a transformer layer. A plain key is
the family's own, before a library renames it. A copy's tensors are *views*, or lazy arrays, and
`map_views` applies a function to each of them.
"""

from __future__ import annotations

from functools import partial

import numpy as np
from msgspec.structs import replace

from ..conventions import patterns
from ..conventions.config import Config
from ..conventions.sizes import compute_size
from ..conventions.stacks import is_stacked
from ..errors import InputError
from ..families.family import Family
from ..families.schema import Rearrangement
from . import views
from .copies import Copy, join_copies

_DOWN_STACKS = ("weight2", "down_proj")
"""These stacks hold the experts' output projections. Any other holds gate and up, side by side."""


def undo_library_build(copies: list[Copy], family: Family) -> list[Copy]:
    """Returns the copies with the architecture's keys, single experts and [in, out] weights."""
    build = family.build
    renamings = [(built, plain) for plain, built in reversed(build.keys.items())]
    if build.mtp_block_key:  # The library nests a multi-token prediction block under this word.
        renamings.append((build.mtp_block_key, ""))
    first_block = min((copy.block for copy in copies if copy.block is not None), default=0)

    plain_copies = []
    for copy in copies:
        copy = copy.rename_keys(lambda key: patterns.replace_patterns(key, renamings))
        if _is_stored_out_by_in(copy, family):
            copy = copy.map_views(views.transpose)
        # A library with this setting also numbers the empty placeholder layers that pad the start
        # of its pipeline, so its first real block may not be 0.
        if family.library.block_offset_setting:
            copy = _renumber_block(copy, first_block)
        if _is_stacked_by_library(copy, family):
            plain_copies += _unstack_experts(copy)
        else:
            plain_copies.append(copy)
    return plain_copies


def undo_rearrangement(
    copies: list[Copy], rearrangement: Rearrangement, config: Config | None
) -> list[Copy]:
    """Returns the copies with the plain tensors in place of those that the library made of them."""
    built_patterns = rearrangement.built or rearrangement.plain
    copies_by_key = {copy.key: copy for copy in copies}
    groups = {}
    for copy in copies:
        match = patterns.find_in_key(built_patterns[0], copy.key)
        if match is None or not copy.shape:
            continue
        built_keys = [patterns.replace_match(match, pattern) for pattern in built_patterns]
        if all(key in copies_by_key for key in built_keys):  # A missing one shows as a difference.
            plain_keys = [patterns.replace_match(match, pattern) for pattern in rearrangement.plain]
            groups[copy.key] = (built_keys, plain_keys)

    plain_copies = []
    for built_keys, plain_keys in groups.values():
        whole = join_copies([copies_by_key[key] for key in built_keys], views.join_last_axes)
        columns_by_part = _find_plain_columns(rearrangement, whole, config)
        for key, columns in zip(plain_keys, columns_by_part):
            take_columns = partial(views.take, axis=len(whole.shape) - 1, indices=columns)
            plain_copies.append(whole.map_views(take_columns, key))
    used_keys = {key for built_keys, _ in groups.values() for key in built_keys}
    return [copy for copy in copies if copy.key not in used_keys] + plain_copies


def _find_plain_columns(
    rearrangement: Rearrangement, whole: Copy, config: Config | None
) -> list[views.NumpyArray]:
    """Returns where each plain tensor's columns lie among those of the built tensors."""
    grid = [compute_size(size, config, whole.label) for size in rearrangement.grid]
    groups, rows, columns = grid or (1, 1, 1)
    widths = [1] * len(rearrangement.plain)
    if len(rearrangement.widths) == len(widths):
        widths = [compute_size(width, config, whole.label) for width in rearrangement.widths]
    width = whole.shape[-1]
    ends, remainders = np.divmod(np.cumsum(widths) * width, sum(widths))
    if remainders.any() or width % (groups * rows * columns):
        raise InputError(f"{whole.label}: a width of {width} does not fit the sizes in the config")
    built_grid = np.arange(width).reshape(groups, columns, rows, -1)
    return np.split(built_grid.swapaxes(1, 2).reshape(-1), ends[:-1])


def _is_stored_out_by_in(copy: Copy, family: Family) -> bool:
    """Tells whether the library holds this weight as [out, in], as PyTorch does."""
    if not copy.key.endswith(".weight"):
        return False
    out_by_in_patterns = family.build.untransposed  # That is, not transposed from PyTorch's.
    return patterns.has_any_pattern(out_by_in_patterns, copy.key)


def _renumber_block(copy: Copy, first_block: int) -> Copy:
    """Returns the copy with its block counted from 0."""
    if first_block == 0 or copy.block is None:
        return copy
    block = copy.block - first_block
    key = patterns.replace_patterns(copy.key, [(f"layers.{copy.block}", f"layers.{block}")])
    return replace(copy, key=key, block=block)


def _is_stacked_by_library(copy: Copy, family: Family) -> bool:
    """Tells whether the library has stacked these experts, and not the architecture itself.

    The family has a rule for each stack that belongs to the architecture.
    """
    return is_stacked(copy.key) and len(copy.shape) == 3 and not family.match(copy.key)


def _unstack_experts(stack: Copy) -> list[Copy]:
    """Splits an [experts, in, out] stack into `experts.N.down_proj`, or into gate and up."""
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
            copies.append(expert.map_views(take_half, key=f"{expert_key}.{name}.weight"))
    return copies
