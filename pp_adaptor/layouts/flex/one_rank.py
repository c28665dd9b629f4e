"""This module lets one rank of a running job index only its own share of a large flex checkpoint.

With thousands of ranks, each would otherwise open thousands of files, and go through the experts
of every block. A *partial* index is made from the metadata alone. It defers the data files (see
common/deferred.py), and leaves out the experts of the blocks that the rank does not build.

Only the data files have the tensor names, such as `linear_0.w_0`. So a partial index is refused
wherever the names could matter. After any refusal, the caller tries again with a whole index.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from ...conventions.keys import find_numbered_prefixes
from ...conventions.names import DIST_SUFFIX
from ...conventions.patterns import mask_numbers, parse_expert_key
from ...errors import InputError
from ...model.boxes import Shape
from ...model.model import Parameter
from ..common.source import Source
from .dialect import EMA_FOLDER, MODEL_FOLDER

FEWEST_DEFERRED_FILES = 64
"""With fewer files of weights, a whole index costs little, and checks more."""


def wants_partial_index(source: Source) -> bool:
    """Tells whether a running rank is reading a Trainer's save of many ranks, with no EMA state.

    Without tensor names, only a Trainer's folders show which weight each optimizer tensor belongs
    to, and which library saved it.
    """
    if source.own_blocks is None or EMA_FOLDER.rstrip("/") in source.top_names:
        return False
    weight_files = [name for name in source.files if name.startswith(MODEL_FOLDER)]
    return len(weight_files) >= FEWEST_DEFERRED_FILES


def choose_unneeded_keys(keys: Mapping[str, object], own_blocks: Collection[int]) -> set[str]:
    """Returns the keys of the experts in transformer blocks that this rank does not build.

    The first expert list of each kind is always kept, so that every rank recognises the same model.
    Lists are of one kind if their keys differ only in their numbers.
    """
    keys_by_list = defaultdict(list)
    for key in keys:
        if expert := parse_expert_key(key):
            keys_by_list[expert.list_prefix].append(key)

    blocks_and_lists = []
    for list_prefix, numbered in zip(keys_by_list, find_numbered_prefixes(keys_by_list)):
        if numbered:
            blocks_and_lists.append((numbered.number, list_prefix))
    seen_kinds = set()
    unneeded_keys: set[str] = set()
    for block, list_prefix in sorted(blocks_and_lists):
        kind = mask_numbers(list_prefix)
        if kind in seen_kinds and block not in own_blocks:
            unneeded_keys.update(keys_by_list[list_prefix])
        seen_kinds.add(kind)
    return unneeded_keys


def refuse_hidden_ties(parameters: Iterable[Parameter]) -> None:
    """Refuses a weight without optimizer state, if another weight of the same shape has state.

    The two may be one tied tensor, whose state is saved once. Only tensor names would show that.
    """
    shapes_with_state: set[Shape] = set()
    shapes_without_state: set[Shape] = set()
    for parameter in parameters:
        if parameter.is_trained:
            shapes_with_state.add(parameter.shape)
        else:
            shapes_without_state.add(parameter.shape)
    if shapes_with_state & shapes_without_state:
        raise InputError("the metadata alone does not show which weights are tied")


def refuse_dist_tensors(names: Iterable[str]) -> None:
    """Refuses DistTensors, whose fused weights are cut in another way than the plan supposed."""
    if any(DIST_SUFFIX in name for name in names):
        raise InputError("the metadata alone does not show that these are DistTensors")
