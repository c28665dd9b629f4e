"""Fused tensors. The parts lie along the last axis, in one of five layouts:

A  head by head: q k v                B  KV group by KV group: its queries, k, v
C  [gate | up]     D  three equal parts     E  [Q | K | V], as wide as their heads
"""

from collections.abc import Sequence

from ..errors import InputError
from ..model.checkpoint import Heads
from ..model.tensor import Tensor, concatenate
from .family_schema import FusedLayout, TensorRule

HEADS_FLAGS = "Pass --config, or --num_heads and --num_kv_heads."


def layout_of(rule: TensorRule, heads: Heads | None) -> FusedLayout | None:
    return rule.ungrouped if rule.ungrouped and heads and heads.query == heads.kv else rule.fused


def _known(heads: Heads | None, layout: FusedLayout, key: str) -> Heads:
    if heads is None:
        raise InputError(f"{key}: layout {layout} depends on the number of heads\n{HEADS_FLAGS}")
    return heads


def _shares(layout: FusedLayout, heads: Heads | None, key: str) -> tuple[int, ...]:
    if layout in "ACD":
        return (1, 1) if layout == "C" else (1, 1, 1)
    heads = _known(heads, layout, key)
    return heads.query, heads.kv, heads.kv


def _groups(layout: FusedLayout, heads: Heads | None, key: str) -> int:
    if layout not in "AB":
        return 1
    heads = _known(heads, layout, key)
    return heads.query if layout == "A" else heads.kv


def separate_shares(layout: FusedLayout | None, heads: Heads | None, key: str) -> tuple[int, ...]:
    """The relative widths of the parts that mp splits one by one."""
    return (1,) if layout is None or layout in "AB" else _shares(layout, heads, key)


def cut_by_shares(tensor: Tensor, axis: int, shares: Sequence[int], key: str) -> list[Tensor]:
    length, total = tensor.shape[axis], sum(shares)
    if any(length * share % total for share in shares):
        raise InputError(
            f"{key}: a width of {length} cannot be parted as {':'.join(map(str, shares))}\n"
            "Check the head counts and the fused layout."
        )
    return tensor.cut(axis, [length * share // total for share in shares])


def _interleaved(parts: Sequence[Tensor], groups: int, key: str) -> list[list[Tensor]]:
    if any(not part.shape or part.shape[-1] % groups for part in parts):
        found = ", ".join(map(str, parts))
        raise InputError(f"{key}: {found} cannot be parted into {groups} heads\n{HEADS_FLAGS}")
    return [part.split(-1, groups) for part in parts]


def fuse(parts: Sequence[Tensor], layout: FusedLayout, heads: Heads | None, key: str) -> Tensor:
    shares = _shares(layout, heads, key) if layout != "E" or heads else None
    groups = _interleaved(parts, _groups(layout, heads, key), key)
    fits = len({(part.dtype, part.shape[:-1]) for part in parts}) == 1
    if shares:
        fits &= len(parts) == len(shares) and all(
            part.shape[-1] * shares[0] == parts[0].shape[-1] * share
            for part, share in zip(parts, shares)
        )
    if not fits:
        found = ", ".join(map(str, parts))
        raise InputError(f"{key}: {found} do not fit layout {layout}\nCheck the head counts.")
    return concatenate([piece for group in zip(*groups) for piece in group], -1)


def unfuse(tensor: Tensor, layout: FusedLayout, heads: Heads | None, key: str) -> list[Tensor]:
    (groups,) = _interleaved([tensor], _groups(layout, heads, key), key)
    pieces = [cut_by_shares(group, -1, _shares(layout, heads, key), key) for group in groups]
    return [concatenate(part, -1) for part in zip(*pieces)]
