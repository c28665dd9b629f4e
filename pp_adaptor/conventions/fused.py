"""Fused tensors: several sublayers' outputs side by side on the last axis, in one of these orders.

by_head          q, k and v of the first head, then those of the second
by_kv_group      the first group's queries, its k and its v, then the second group's
gated_kv_group   the same, where each query is twice as wide, since it has an output gate
gate_then_up     the whole gate, then the whole up projection
thirds           three equal parts
q_then_k_then_v  all of q, of k and of v, each as wide as its heads
"""

from collections.abc import Sequence
from typing import cast

from ..errors import InputError
from ..model.model import Heads
from ..model.rule import FusedOrder
from ..model.tensor import Tensor, concatenate

_BY_GROUP = ("by_kv_group", "gated_kv_group")
_BY_LETTER = dict(
    zip("ABCDE", ("by_head", "by_kv_group", "gate_then_up", "thirds", "q_then_k_then_v"))
)

HEADS_FLAGS = "Pass --config, or --num_heads and --num_kv_heads."


def named(order: FusedOrder) -> FusedOrder:
    """Files and programs may still give the letters of version 0.1.0."""
    return cast(FusedOrder, _BY_LETTER.get(order, order))


def part_count(order: FusedOrder) -> int:
    return 2 if order == "gate_then_up" else 3


def _known(heads: Heads | None, order: FusedOrder, key: str) -> Heads:
    if heads is None:
        raise InputError(f"{key}: the order {order} depends on the number of heads\n{HEADS_FLAGS}")
    return heads


def widths_of(order: FusedOrder, heads: Heads | None, key: str) -> tuple[int, ...]:
    """Of the parts, relative to each other."""
    if order not in (*_BY_GROUP, "q_then_k_then_v"):
        return (1,) * part_count(order)
    heads = _known(heads, order, key)
    return heads.query * (2 if order == "gated_kv_group" else 1), heads.kv, heads.kv


def _groups(order: FusedOrder, heads: Heads | None, key: str) -> int:
    if order == "by_head":
        return _known(heads, order, key).query
    return _known(heads, order, key).kv if order in _BY_GROUP else 1


def separate_widths(order: FusedOrder | None, heads: Heads | None, key: str) -> tuple[int, ...]:
    """The relative widths of the parts that mp splits one by one."""
    if order is None or order in ("by_head", *_BY_GROUP):
        return (1,)
    return widths_of(order, heads, key)


def cut_by_widths(tensor: Tensor, axis: int, widths: Sequence[int], key: str) -> list[Tensor]:
    length, total = tensor.shape[axis], sum(widths)
    if any(length * width % total for width in widths):
        raise InputError(
            f"{key}: a width of {length} cannot be parted as {':'.join(map(str, widths))}\n"
            "Check the head counts and the fused order."
        )
    return tensor.cut(axis, [length * width // total for width in widths])


def _by_group(parts: Sequence[Tensor], groups: int, key: str) -> list[list[Tensor]]:
    if any(not part.shape or part.shape[-1] % groups for part in parts):
        found = ", ".join(map(str, parts))
        raise InputError(f"{key}: {found} cannot be parted into {groups} heads\n{HEADS_FLAGS}")
    return [part.split(-1, groups) for part in parts]


def fuse(parts: Sequence[Tensor], order: FusedOrder, heads: Heads | None, key: str) -> Tensor:
    widths = widths_of(order, heads, key) if order != "q_then_k_then_v" or heads else None
    groups = _by_group(parts, _groups(order, heads, key), key)
    fits = len({(part.dtype, part.shape[:-1]) for part in parts}) == 1
    if widths:
        fits &= len(parts) == len(widths) and all(
            part.shape[-1] * widths[0] == parts[0].shape[-1] * width
            for part, width in zip(parts, widths)
        )
    if not fits:
        found = ", ".join(map(str, parts))
        raise InputError(f"{key}: {found} do not fit the order {order}\nCheck the head counts.")
    return concatenate([piece for group in zip(*groups) for piece in group], -1)


def unfuse(tensor: Tensor, order: FusedOrder, heads: Heads | None, key: str) -> list[Tensor]:
    (groups,) = _by_group([tensor], _groups(order, heads, key), key)
    pieces = [cut_by_widths(group, -1, widths_of(order, heads, key), key) for group in groups]
    return [concatenate(part, -1) for part in zip(*pieces)]
