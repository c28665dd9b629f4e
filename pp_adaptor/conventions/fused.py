"""This module fuses the weights of several sublayers into one tensor, and takes them apart again.

The *parts* of a fused tensor lie side by side on its last axis, in one of these orders:

by_head          q, k and v of the first head, then those of the second
by_kv_group      the first group's queries, its k and its v, then the second group's
gated_kv_group   the same, where each query is twice as wide, since it has an output gate
gate_then_up     the whole gate, then the whole up projection
thirds           three equal parts
q_then_k_then_v  all of q, of k and of v, each as wide as its heads

A *group* is a stretch of the axis that holds one piece of each part. The last three orders have
just one. Every `key` argument serves only to name the tensor in an error.
"""

from collections.abc import Sequence

from ..errors import InputError
from ..model.model import Heads
from ..model.rule import FusedOrder
from ..model.tensor import Tensor, concatenate

_KV_GROUP_ORDERS = ("by_kv_group", "gated_kv_group")
_INTERLEAVED_ORDERS = ("by_head", *_KV_GROUP_ORDERS)
_ORDER_BY_LETTER: dict[str, FusedOrder] = {
    "A": "by_head",
    "B": "by_kv_group",
    "C": "gate_then_up",
    "D": "thirds",
    "E": "q_then_k_then_v",
}
_HEADS_ADVICE = "Pass --config, or --num_heads and --num_kv_heads."


def resolve_order_alias(order: FusedOrder) -> FusedOrder:
    """Returns an order's full name. Files and programs may still give version 0.1.0's letters."""
    return _ORDER_BY_LETTER.get(order, order)


def count_fused_parts(order: FusedOrder) -> int:
    return 2 if order == "gate_then_up" else 3


def find_part_widths(order: FusedOrder, heads: Heads | None, key: str) -> tuple[int, ...]:
    """Returns the widths of a fused tensor's parts, relative to each other."""
    if order not in _KV_GROUP_ORDERS and order != "q_then_k_then_v":
        return (1,) * count_fused_parts(order)
    heads = _require_heads(heads, order, key)
    if order == "gated_kv_group":
        return 2 * heads.query, heads.kv, heads.kv
    return heads.query, heads.kv, heads.kv


def find_split_widths(order: FusedOrder | None, heads: Heads | None, key: str) -> tuple[int, ...]:
    """Returns the relative widths of the stretches that tensor parallelism splits one by one.

    An interleaved tensor is a single stretch, since each rank takes whole groups of it.
    """
    if order is None or order in _INTERLEAVED_ORDERS:
        return (1,)
    return find_part_widths(order, heads, key)


def cut_by_widths(tensor: Tensor, axis: int, widths: Sequence[int], key: str) -> list[Tensor]:
    """Cuts a tensor along an axis, into pieces whose lengths are in the ratio of the widths."""
    length = tensor.shape[axis]
    total_width = sum(widths)
    if any(length * width % total_width != 0 for width in widths):
        ratio = ":".join(map(str, widths))
        raise InputError(
            f"{key}: a width of {length} cannot be parted as {ratio}\n"
            "Check the head counts and the fused order."
        )
    return tensor.cut(axis, [length * width // total_width for width in widths])


def fuse(parts: Sequence[Tensor], order: FusedOrder, heads: Heads | None, key: str) -> Tensor:
    """Lays the parts side by side in this order, and refuses parts whose shapes do not fit it."""
    if order == "q_then_k_then_v" and heads is None:
        # These parts are only laid end to end, which can be done without checking their widths.
        widths = None
    else:
        widths = find_part_widths(order, heads, key)
    pieces_by_part = _split_into_groups(parts, _count_groups(order, heads, key), key)
    if not _can_lie_side_by_side(parts, widths):
        shapes = ", ".join(map(str, parts))
        raise InputError(f"{key}: {shapes} do not fit the order {order}\nCheck the head counts.")
    pieces: list[Tensor] = []
    for group_pieces in zip(*pieces_by_part):
        pieces += group_pieces
    return concatenate(pieces, -1)


def unfuse(tensor: Tensor, order: FusedOrder, heads: Heads | None, key: str) -> list[Tensor]:
    """Returns the parts of a tensor that was fused in this order."""
    (groups,) = _split_into_groups([tensor], _count_groups(order, heads, key), key)
    widths = find_part_widths(order, heads, key)
    pieces_by_group = [cut_by_widths(group, -1, widths, key) for group in groups]
    return [concatenate(part_pieces, -1) for part_pieces in zip(*pieces_by_group)]


def _require_heads(heads: Heads | None, order: FusedOrder, key: str) -> Heads:
    """Returns the head counts, or asks the user for them if they are unknown."""
    if heads is None:
        raise InputError(
            f"{key}: the order {order} depends on the number of heads\n{_HEADS_ADVICE}"
        )
    return heads


def _count_groups(order: FusedOrder, heads: Heads | None, key: str) -> int:
    if order == "by_head":
        return _require_heads(heads, order, key).query
    if order in _KV_GROUP_ORDERS:
        return _require_heads(heads, order, key).kv
    return 1


def _split_into_groups(tensors: Sequence[Tensor], group_count: int, key: str) -> list[list[Tensor]]:
    """Splits each tensor's last axis into one equal piece for each group."""
    for tensor in tensors:
        if not tensor.shape or tensor.shape[-1] % group_count != 0:
            shapes = ", ".join(map(str, tensors))
            raise InputError(
                f"{key}: {shapes} cannot be parted into {group_count} heads\n{_HEADS_ADVICE}"
            )
    return [tensor.split(-1, group_count) for tensor in tensors]


def _can_lie_side_by_side(parts: Sequence[Tensor], widths: Sequence[int] | None) -> bool:
    """Returns whether the parts differ only in their last axes, and there as the widths do."""
    dtypes_and_leading_axes = {(part.dtype, part.shape[:-1]) for part in parts}
    if len(dtypes_and_leading_axes) != 1:
        return False
    if widths is None:
        return True
    if len(parts) != len(widths):
        return False
    first_length = parts[0].shape[-1]
    first_width = widths[0]
    # The ratios of length to width are compared crosswise, which needs no division.
    return all(
        part.shape[-1] * first_width == first_length * width for part, width in zip(parts, widths)
    )
