"""Brings a Hugging Face transformers model and a Paddle one to the same form, for comparing.

Some keys differ. A linear weight is [out, in] in PyTorch and [in, out] in Paddle. PyTorch may also
fuse sublayers that Paddle keeps apart. The `huggingface` section of a family file lists all this.
The head, which is the output layer, is compared as [vocabulary, hidden] on both sides, so that a
tied head has the shape of its embedding table.

A family file describes one architecture. A side is the source or the target of a comparison, and
its copies are its parameters.
"""

from __future__ import annotations

from collections import defaultdict
from functools import partial

import numpy as np
from msgspec.structs import replace

from ..conventions import patterns
from ..conventions.config import read_whole_number
from ..conventions.stacks import is_stacked
from ..errors import NAME_THE_FAMILY, InputError
from ..families.catalog import find_fusions_unknown_to_transformers
from ..families.family import HEAD_KEY, Family
from ..families.schema import HuggingFace
from ..model.model import WEIGHT
from . import views
from .copies import Copy, join_copies
from .findings import Findings
from .rules import unfuse_sublayers
from .sides import Side
from .whole import unfuse_copy


def convert_to_paddle_keys(side: Side, findings: Findings) -> None:
    """Gives a PyTorch side Paddle's keys and axes, except for the head's axes."""
    family = side.family
    huggingface = family.export_mapping if family else None
    if family is None or huggingface is None:
        raise InputError(
            f"{side.checkpoint.storage}: no family says how Paddle spells it\n{NAME_THE_FAMILY}"
        )
    # The renamings apply in order: aliases to PyTorch's usual names, then those to Paddle's.
    # `huggingface.keys` renames from Paddle to PyTorch in order, so we undo it in reverse order.
    renamings = list(huggingface.aliases.items())
    for paddle_name, pytorch_name in reversed(huggingface.keys.items()):
        renamings.append((pytorch_name, paddle_name))
    omitted_root = _find_omitted_root(side, family, huggingface)
    pytorch_head = patterns.replace_patterns(family.head, huggingface.keys.items())

    copies = []
    for copy in side.copies:
        if patterns.has_any_pattern(huggingface.ignored, copy.key):
            findings.accept("buffers that transformers computes for itself are not compared")
            continue
        pytorch_key = copy.key if copy.key == pytorch_head else omitted_root + copy.key
        copy = replace(copy, key=patterns.replace_patterns(pytorch_key, renamings))
        if huggingface.mtp_blocks:
            copy = _renumber_mtp_block(copy, side, family, huggingface.mtp_blocks)
        if _is_linear_weight(copy, huggingface) and copy.key != family.head:
            copy = copy.map_views(views.transpose)
        copies += _undo_pytorch_fusion(copy, side, family, huggingface)
    side.copies = copies
    if huggingface.stacks:
        side.copies = _stack_single_experts(_orient_stacks(copies))
    unfuse_sublayers(side, find_fusions_unknown_to_transformers(side.checkpoint.model))


def _renumber_mtp_block(copy: Copy, side: Side, family: Family, mtp_stem: str) -> Copy:
    """Numbers a block for multi-token prediction after the ordinary ones, as Paddle does."""
    match = patterns.find_in_key(f"{mtp_stem}.*", copy.key)
    if match is None or not patterns.is_number(match[1]):
        return copy
    block = (read_whole_number(side.config or {}, "num_hidden_layers") or 0) + int(match[1])
    stem = next(entry.model for entry in family.file.pipeline if entry.blocks)
    return replace(copy, key=patterns.replace_match(match, f"{stem}.{block}"))


def _orient_stacks(copies: list[Copy]) -> list[Copy]:
    """Makes each stack of experts [experts, in, out], whichever way round PyTorch has saved it.

    The gate and up projections together have twice as many outputs as the down one has inputs.
    """
    shapes = {copy.key: copy.shape for copy in copies}
    oriented_copies = []
    for copy in copies:
        if is_stacked(copy.key):
            experts_key, _, _ = copy.key.rpartition(".")
            gate_and_up = shapes.get(f"{experts_key}.gate_up_proj", ())
            down = shapes.get(f"{experts_key}.down_proj", ())
            if len(gate_and_up) == len(down) == 3 and gate_and_up[2] != 2 * down[1]:
                copy = copy.map_views(views.transpose)
        oriented_copies.append(copy)
    return oriented_copies


def _stack_single_experts(copies: list[Copy]) -> list[Copy]:
    """Stacks the experts of the ordinary blocks, where PyTorch has saved them one by one."""
    # Only a block for multi-token prediction has this norm, and it keeps its single experts.
    mark = "enorm.weight"
    mtp_prefixes = tuple(copy.key.removesuffix(mark) for copy in copies if copy.key.endswith(mark))
    other_copies = []
    lists: dict[str, dict[str, Copy]] = defaultdict(dict)
    for copy in copies:
        expert = patterns.parse_expert_key(copy.key)
        if expert is None or copy.key.startswith(mtp_prefixes):
            other_copies.append(copy)
        else:
            lists[expert.list_prefix][copy.key.removeprefix(expert.list_prefix)] = copy
    for prefix, members in lists.items():
        other_copies += _make_stacks(prefix, members)
    return other_copies


def _make_stacks(prefix: str, members: dict[str, Copy]) -> list[Copy]:
    """Returns the two stacks for one list's weights, or those as they are if any is missing."""
    numbers = range(len(members) // 3)
    names = ("gate_proj", "up_proj", "down_proj")
    if members.keys() != {f"{number}.{name}.weight" for number in numbers for name in names}:
        return list(members.values())
    gates = [members[f"{number}.gate_proj.weight"] for number in numbers]
    ups = [members[f"{number}.up_proj.weight"] for number in numbers]
    downs = [members[f"{number}.down_proj.weight"] for number in numbers]
    gates_and_ups = [join_copies([gate, up], views.join_last_axes) for gate, up in zip(gates, ups)]
    return [
        replace(join_copies(gates_and_ups, views.stack), key=f"{prefix}gate_up_proj"),
        replace(join_copies(downs, views.stack), key=f"{prefix}down_proj"),
    ]


def match_pytorch_head(side: Side) -> None:
    """Makes a Paddle side's head [vocabulary, hidden], and drops the buffers that PyTorch omits."""
    if side.is_pytorch:
        return
    split_rules = side.make_tp_split_rules()
    huggingface = side.family.file.huggingface if side.family else None

    copies = []
    for copy in side.copies:
        if huggingface and patterns.has_any_pattern(huggingface.ignored, copy.key):
            continue
        if _may_be_head(copy, side) and split_rules.find_vocabulary_axis(copy) == 1:
            copy = copy.map_views(views.transpose)
        copies.append(copy)
    side.copies = copies


def add_router_biases(source: Side) -> None:
    """Gives a Paddle source the biases of zeros that its export has for routers without any."""
    huggingface = source.family.export_mapping if source.family else None
    if huggingface is None:
        return
    keys = {copy.key for copy in source.copies}
    for router_ending, bias_ending in huggingface.router_bias.items():
        routers = [copy for copy in source.copies if copy.key.endswith(f".{router_ending}")]
        for router in routers:
            key = router.key.removesuffix(router_ending) + bias_ending
            if key not in keys:
                zeros = views.make_zeros("float32", (1, router.shape[-1]))
                source.copies.append(replace(router, key=key, label=key, roles={WEIGHT: [zeros]}))


def pair_rope_as_pytorch(side: Side) -> None:
    """Reorders a Paddle side's q and k, if its RoPE pairs halves and PyTorch's pairs neighbours."""
    huggingface = side.family.export_mapping if side.family else None
    halves = huggingface.rope_halves if huggingface else None
    config = side.checkpoint.model.config
    if side.is_pytorch or halves is None or not halves.is_on(config) or side.heads is None:
        return
    copies = []
    for copy in side.copies:
        if copy.shape and patterns.has_any_pattern(halves.sublayers, copy.key):
            match = side.family.match(copy.key) if side.family else None
            head_count = side.heads.kv if match and match.rule.heads == "kv" else side.heads.query
            order = _list_features_by_pair(copy.shape[-1], head_count)
            copy = copy.map_views(partial(views.take, axis=len(copy.shape) - 1, indices=order))
        copies.append(copy)
    side.copies = copies


def _list_features_by_pair(width: int, head_count: int) -> views.NumpyArray:
    """Returns the features in the order 0, half, 1, half + 1 and so on, within each head."""
    head_size = max(width // head_count, 1)
    head, place = np.divmod(np.arange(width), head_size)
    pair, member = np.divmod(place, 2)
    return np.asarray(head * head_size + member * (head_size // 2) + pair)


def _is_linear_weight(copy: Copy, huggingface: HuggingFace) -> bool:
    return len(copy.shape) == 2 and patterns.has_any_pattern(huggingface.transposed, copy.key)


def _may_be_head(copy: Copy, side: Side) -> bool:
    """Tells if this matrix can be the head.

    Pipeline keys, such as `5.weight`, have an index in place of the layer's name. With those, any
    matrix outside the transformer blocks may be the head.
    """
    if len(copy.shape) != 2:
        return False
    # `plain` is the family without the renamings that are particular to one Paddle library.
    head_key = side.family.plain.head if side.family else HEAD_KEY
    if copy.key == head_key:
        return True
    return side.checkpoint.model.has_pipeline_keys and copy.block is None


def _find_omitted_root(side: Side, family: Family, huggingface: HuggingFace) -> str:
    """Returns the prefix, such as `model.`, that the side's keys lack, or else "".

    transformers saves a model without a head as `layers.0...`, and not as `model.layers.0...`.
    """
    first_pytorch_name = next(iter(huggingface.keys.values()), family.file.root)
    root = first_pytorch_name.partition(".")[0] + "."
    # Aliases are alternative key prefixes. With them, keys may start in several ways, so no prefix
    # counts as omitted.
    if huggingface.has_several_roots or any(copy.key.startswith(root) for copy in side.copies):
        return ""
    return root


def _undo_pytorch_fusion(
    copy: Copy, side: Side, family: Family, huggingface: HuggingFace
) -> list[Copy]:
    """Splits a tensor that PyTorch fuses into its sublayers, and returns any other unchanged."""
    for name, order in huggingface.fused.items():
        if patterns.find_in_key(name, copy.key):
            parts = family.fusable[name].parts
            keys = [patterns.replace_patterns(copy.key, [(name, part)]) for part in parts]
            # `order` is how the parts' columns are arranged, which may depend on the numbers of
            # attention heads (`side.heads`).
            return unfuse_copy(copy, keys, order, side.heads)
    return [copy]
