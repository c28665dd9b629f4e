"""Finds which of the target's tensors is which of the source's, however each spells its keys."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from functools import partial

from ..conventions.keys import block_stem
from ..families.family import HEAD
from . import views
from .copies import Copy
from .forms import Side

Group = list[Copy]
"""The copies of one tensor of the model: each use of a shared layer, and each tied key."""


def _groups(side: Side, is_tied: bool) -> list[Group]:
    groups: dict[str, Group] = {}
    # A safetensors file lists lm_head before the table, whose group a tied head is to join.
    for copy in sorted(side.copies, key=lambda copy: is_tied and _is_tieable_head(copy, side)):
        groups.setdefault(_owner(copy, groups, side, is_tied), []).append(copy)
    return list(groups.values())


def _is_tieable_head(copy: Copy, side: Side) -> bool:
    tied = side.family.file.tied if side.family else None
    return tied is not None and copy.key in (HEAD, tied.head)


def _owner(copy: Copy, groups: dict[str, Group], side: Side, is_tied: bool) -> str:
    if copy.tied_to in groups:
        return copy.tied_to
    if copy.layer.shared_name and copy.key not in groups:  # A later use may be of another class.
        ending = "." + copy.key.removeprefix(copy.layer.prefix)
        earlier = (g[0] for g in groups.values() if g[0].layer.index < copy.layer.index)
        alike = (c for c in earlier if c.layer.shared_name == copy.layer.shared_name)
        return next((c.key for c in alike if c.key.endswith(ending)), copy.key)
    if is_tied and side.family and side.family.file.tied and _is_tieable_head(copy, side):
        table = ".".join(side.family.file.tied.table.split(".")[-2:])
        return next((key for key in groups if key.endswith(table)), copy.key)
    return copy.key


def _is_tied(side: Side) -> bool:
    """As far as the other side is concerned: a file of tensors alone does not show a tie."""
    model = side.found.model
    return model.has_tied_head or any(layer.shared_name for layer in model.layers)


def _is_tied_by_config(side: Side) -> bool:
    tied = side.family.file.tied if side.family else None
    config = side.found.model.config or {}
    return (
        side.is_pytorch and tied is not None and config.get("tie_word_embeddings", tied.by_default)
    )


def _head_is_the_table(side: Side) -> bool:
    """A save without a config does not say that it is tied, but its values show it."""
    tied = side.family.file.tied if side.family else None
    found = {copy.key: copy.main for copy in side.copies}
    if tied is None or tied.table not in found or tied.head not in found:
        return False
    return all(map(views.are_equal, found[tied.table], found[tied.head]))


def _own_key(copy: Copy) -> list[str]:
    """Without the entry's index, or the block's number."""
    parts = copy.key.split(".")
    if copy.layer.shared_name:
        return parts[2:]
    if copy.block is not None or copy.layer.prefix:
        return parts[next((n + 1 for n, part in enumerate(parts) if part.isdigit()), 0) :]
    return parts


def _ending(length: int, copy: Copy) -> Hashable:
    own = _own_key(copy)
    if copy.block is not None:
        return copy.block, *own
    return len(copy.main[0].shape), *own[-length:]


def _identities(source: Side, target: Side, is_like: bool) -> Iterator[Callable[[Copy], Hashable]]:
    ours, theirs = ({copy.key for copy in side.copies} for side in (source, target))
    styles = {side.found.model.has_pipeline_keys for side in (source, target)}
    spell_alike = styles == {True} or (styles == {False} and block_stem(ours) == block_stem(theirs))
    if ours == theirs or (spell_alike and not is_like):
        yield lambda copy: copy.key
    else:
        yield from (partial(_ending, length) for length in (99, 3, 2, 1))


def match(
    source: Side, target: Side, is_like: bool
) -> tuple[list[tuple[Group, Group]], list[Group], list[Group]]:
    """The pairs, then what only the source has, and what only the target has."""
    is_tied = _is_tied_by_config(source)
    ours = _groups(source, is_tied or (_is_tied_by_config(target) and _head_is_the_table(source)))
    theirs = _groups(target, is_tied or _is_tied(source))
    pairs = []
    for identity in _identities(source, target, is_like):
        counts = Counter(identity(group[0]) for group in [*ours, *theirs])
        partners = {identity(group[0]): group for group in theirs}
        sure = {i for group in ours if (i := identity(group[0])) in partners and counts[i] == 2}
        pairs += [(group, partners[i]) for group in ours if (i := identity(group[0])) in sure]
        ours, theirs = ([g for g in side if identity(g[0]) not in sure] for side in (ours, theirs))
    return pairs, ours, theirs
