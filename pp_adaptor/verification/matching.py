"""Finds which of the target's tensors is which of the source's, however each spells its keys.

A plain model has keys such as `llama.layers.3.mlp.up_proj.weight`. A pipeline numbers its entries
instead, as in `4.mlp.up_proj.weight`, and spells a layer that stages share as
`shared_layers.<name>.weight`. Where the sides spell their keys differently, tensors are paired by
the number of their block (transformer layer) and by the endings of their keys.

The two sides are the source and the target. A copy is one parameter as one pipeline stage holds it.
The head is the output layer, and it is tied if it shares its weight with the embedding table.
A key's words are its dot-separated parts. A side's family describes its architecture.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable
from functools import partial
from operator import attrgetter
from typing import NamedTuple

from ..conventions.keys import find_commonest_stem
from ..families.family import HEAD_KEY
from ..families.schema import TiedHead
from . import views
from .copies import Copy
from .sides import Side

Group = list[Copy]
"""A group has the copies of one tensor of the model: each use of a shared layer, each tied key."""
_Identify = Callable[[Copy], Hashable]
"""This returns what a copy is paired by, such as its key, or its block and its key's ending."""
_ENDING_LENGTHS = (None, 3, 2, 1)
"""Keys are compared in full at first, and then by fewer and fewer of their last words."""


class GroupPair(NamedTuple):
    source: Group
    target: Group


class Matching(NamedTuple):
    pairs: list[GroupPair]
    only_in_source: list[Group]
    only_in_target: list[Group]


def match_tensors(source: Side, target: Side, has_target_job_keys: bool) -> Matching:
    """Pairs the sides' tensors.

    `has_target_job_keys` means that --like or --model chose the keys, so they may be anything.
    """
    # A tied head and its table count as one tensor. A tied PyTorch model may store only one of
    # them, so the other side's two must then be grouped too, or one would be left without a pair.
    if _is_tied_by_config(source):
        is_source_tied = True
        is_target_tied = True
    else:
        # Each flag is read from the other side on purpose. If the target's config ties the two, the
        # source's head and table are grouped as well, provided that their values are equal.
        is_source_tied = _is_tied_by_config(target) and _is_head_equal_to_table(source)
        # The target may be a bare file of tensors, which shows no tie, so the source decides.
        is_target_tied = _has_tie(source)

    matching = Matching(
        pairs=[],
        only_in_source=_group_copies(source, is_source_tied),
        only_in_target=_group_copies(target, is_target_tied),
    )
    if _have_comparable_keys(source, target, has_target_job_keys):
        return _pair_unambiguous(matching, attrgetter("key"))
    for length in _ENDING_LENGTHS:
        matching = _pair_unambiguous(matching, partial(_identify_by_ending, length=length))
    return matching


def _pair_unambiguous(matching: Matching, identify: _Identify) -> Matching:
    """Adds a pair for each identity that exactly one unpaired group has on each side."""
    source_counts = Counter(identify(group[0]) for group in matching.only_in_source)
    target_counts = Counter(identify(group[0]) for group in matching.only_in_target)
    partners = {}
    only_in_target = []
    for group in matching.only_in_target:
        identity = identify(group[0])
        if source_counts[identity] == 1 and target_counts[identity] == 1:
            partners[identity] = group
        else:
            only_in_target.append(group)

    pairs = list(matching.pairs)
    only_in_source = []
    for group in matching.only_in_source:
        partner = partners.get(identify(group[0]))
        if partner:
            pairs.append(GroupPair(group, partner))
        else:
            only_in_source.append(group)
    return Matching(pairs, only_in_source, only_in_target)


def _have_comparable_keys(source: Side, target: Side, has_target_job_keys: bool) -> bool:
    """Tells whether a tensor must have the very same key on both sides."""
    source_keys = {copy.key for copy in source.copies}
    target_keys = {copy.key for copy in target.copies}
    if source_keys == target_keys:
        return True
    has_pipeline_keys = source.checkpoint.model.has_pipeline_keys
    if has_target_job_keys or has_pipeline_keys != target.checkpoint.model.has_pipeline_keys:
        return False
    # A stem is what stands before the blocks' numbers, such as `llama.layers.`.
    return has_pipeline_keys or find_commonest_stem(source_keys) == find_commonest_stem(target_keys)


def _identify_by_ending(copy: Copy, length: int | None) -> Hashable:
    """Returns a copy's block number and its key within that block.

    A copy outside the blocks has its number of axes and its key's last `length` words instead.
    """
    words = _split_key_within_layer(copy)
    if copy.block is not None:
        return (copy.block, *words)
    if length is not None:
        words = words[-length:]
    return (len(copy.shape), *words)


def _split_key_within_layer(copy: Copy) -> list[str]:
    """Returns the words of a key that follow its layer's name or number."""
    words = copy.key.split(".")
    if copy.layer.shared_name:
        return words[2:]  # These follow `shared_layers.<name>`.
    # A block's key has the block's number (`llama.layers.3.`), and another pipeline entry's key has
    # its index (`33.`). Either way, the key is cut after its first number.
    if copy.block is not None or copy.layer.prefix:
        for position, word in enumerate(words):
            if word.isdigit():
                return words[position + 1 :]
    return words


def _group_copies(side: Side, is_tied: bool) -> list[Group]:
    """Groups a side's copies. If `is_tied`, the head joins the embedding table's group."""
    tie = _get_tie(side) if is_tied else None
    # A safetensors file lists the output layer before the table, whose group must exist by then.
    heads_last = sorted(side.copies, key=lambda copy: _is_tied_head(copy, tie))
    groups: dict[str, Group] = {}
    for copy in heads_last:
        groups.setdefault(_find_group_key(copy, groups, tie), []).append(copy)
    return list(groups.values())


def _find_group_key(copy: Copy, groups: dict[str, Group], tie: TiedHead | None) -> str:
    """Returns the key of the group that this copy joins, or its own key to start a new one."""
    if copy.tied_to in groups:
        return copy.tied_to
    if copy.layer.shared_name and copy.key not in groups:
        return _find_key_of_first_use(copy, groups)
    if tie and _is_tied_head(copy, tie):
        table_ending = ".".join(tie.table.split(".")[-2:])
        for key in groups:
            if key.endswith(table_ending):
                return key
    return copy.key


def _find_key_of_first_use(copy: Copy, groups: dict[str, Group]) -> str:
    """Returns the key that this tensor has where the pipeline first uses its shared layer.

    A later use may build the layer from another class, whose keys match only in their endings.
    """
    ending = "." + copy.key.removeprefix(copy.layer.prefix)
    for group in groups.values():
        first_use = group[0]
        is_earlier = first_use.layer.index < copy.layer.index
        is_same_layer = first_use.layer.shared_name == copy.layer.shared_name
        if is_earlier and is_same_layer and first_use.key.endswith(ending):
            return first_use.key
    return copy.key


def _get_tie(side: Side) -> TiedHead | None:
    """Returns the keys of the embedding table and the head, if the family can tie them."""
    return side.family.file.tied if side.family else None


def _is_tied_head(copy: Copy, tie: TiedHead | None) -> bool:
    return tie is not None and copy.key in (HEAD_KEY, tie.head)


def _has_tie(side: Side) -> bool:
    """Tells whether the head is marked as tied, or a pipeline's shared layer implies a tie."""
    model = side.checkpoint.model
    return model.has_tied_head or any(layer.shared_name for layer in model.layers)


def _is_tied_by_config(side: Side) -> bool:
    """Tells whether this is a PyTorch model whose config ties the head to the embedding table."""
    tie = _get_tie(side)
    if tie is None or not side.is_pytorch:
        return False
    config = side.checkpoint.model.config or {}
    return bool(config.get("tie_word_embeddings", tie.by_default))


def _is_head_equal_to_table(side: Side) -> bool:
    """Tells whether the head has the table's values, which shows a tie where no config does."""
    tie = _get_tie(side)
    weights = {copy.key: copy.main_parts for copy in side.copies}
    if tie is None or tie.table not in weights or tie.head not in weights:
        return False
    return all(map(views.are_equal, weights[tie.table], weights[tie.head]))
