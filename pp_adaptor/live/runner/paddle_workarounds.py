"""Gets a library's model past code that cannot run on CPUs, or under today's Paddle.

A family's file lists the workarounds that its model needs, by the names in `_WORKAROUNDS`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import paddle

from .channel import Refusal


@contextmanager
def applying_workarounds(names: Iterable[str], model: Any) -> Iterator[None]:
    """Applies the workarounds for a forward pass of this model, within the block."""
    with ExitStack() as stack:
        for name in names:
            stack.enter_context(_WORKAROUNDS[name](model))
        yield


def _keep_dtype_in_cumsum(model: Any) -> AbstractContextManager[Any]:
    """Stops cumsum from widening int32. Some routers rely on an older Paddle that did not."""
    plain_cumsum = paddle.cumsum

    def cumsum(tensor: Any, *arguments: Any, **keywords: Any) -> Any:
        return plain_cumsum(tensor, *arguments, **keywords).astype(tensor.dtype)

    return mock.patch.object(paddle, "cumsum", cumsum)


def _return_columns_from_where(model: Any) -> AbstractContextManager[Any]:
    """Makes `where` return indexes as columns, as an older Paddle did and some routers expect."""
    plain_where = paddle.where

    def where(condition: Any, *arguments: Any, **keywords: Any) -> Any:
        if arguments or keywords:
            return plain_where(condition, *arguments, **keywords)
        return tuple(indexes.reshape([-1, 1]) for indexes in plain_where(condition))

    return mock.patch.object(paddle, "where", where)


@contextmanager
def _run_experts_as_in_training(model: Any) -> Iterator[None]:
    """Puts the experts in training mode, as the inference shortcut of some stacks mixes them up."""
    with ExitStack() as stack:
        for path, sublayer in model.named_sublayers():
            if path.endswith(".experts"):
                stack.enter_context(mock.patch.object(sublayer, "training", True))
        yield


@contextmanager
def _count_local_heads(model: Any) -> Iterator[None]:
    """Makes attention use the rank's head count. Some do so only under sequence parallelism."""
    with ExitStack() as stack:
        for sublayer in model.sublayers():
            if local_count := getattr(sublayer, "num_local_heads", None):
                stack.enter_context(mock.patch.object(sublayer, "num_heads", local_count))
        yield


@contextmanager
def _flatten_rope_tables(model: Any) -> Iterator[None]:
    """Flattens the rope's cosines and sines, to which some attention layers add axes again."""

    def run_and_flatten(forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        return [table.reshape([-1, table.shape[-1]]) for table in forward(*arguments, **keywords)]

    with ExitStack() as stack:
        for path, sublayer in model.named_sublayers():
            if path.endswith(".rotary_emb"):
                forward = partial(run_and_flatten, sublayer.forward)
                stack.enter_context(mock.patch.object(sublayer, "forward", forward))
        yield


@contextmanager
def _route_without_gpu_kernels(model: Any) -> Iterator[None]:
    """Replaces the forward of PaddleFormers' all-gather MoE layer, which needs GPU kernels."""
    with ExitStack() as stack:
        for sublayer in model.sublayers():
            if hasattr(sublayer, "fused_gate_and_dispatch"):
                forward = partial(_run_every_expert, sublayer)
                stack.enter_context(mock.patch.object(sublayer, "forward", forward))
        yield


def _run_every_expert(block: Any, hidden: Any, *arguments: Any, **keywords: Any) -> Any:
    """Computes an MoE layer as the weighted sum of its experts, with no limit on their capacity.

    The router and the experts stay the library's.
    """
    if block.group_experts:
        raise Refusal("only a GPU kernel chooses experts by groups, as moe_group_experts asks")
    tokens = hidden.reshape([-1, hidden.shape[-1]])
    router_logits, _, router_loss = block.gate(tokens, transform_weight=False)
    scores = block.gate.act(router_logits)

    # The correction bias affects which experts are chosen, but not their weights.
    ranking = scores
    if block.moe_statics is not None:
        ranking = scores + block.moe_statics.e_score_correction_bias[0]
    top_scores, _ = ranking.topk(block.k)
    lowest_chosen = top_scores[:, -1:]
    weights = scores * (ranking >= lowest_chosen).astype(scores.dtype)
    if block.gate.norm_gate_logits:
        weights /= weights.sum(axis=-1, keepdim=True)

    total = paddle.zeros_like(tokens)
    for number, expert in enumerate(block.experts):
        total += weights[:, number : number + 1] * expert(tokens)
    if block.shared_experts is not None:
        total += block.shared_experts(tokens)
    return total.reshape(hidden.shape), weights, router_loss, router_logits


_WORKAROUNDS: dict[str, Callable[[Any], AbstractContextManager[Any]]] = {
    "cumsum_keeps_dtype": _keep_dtype_in_cumsum,
    "where_gives_columns": _return_columns_from_where,
    "experts_as_in_training": _run_experts_as_in_training,
    "local_head_count": _count_local_heads,
    "flat_rope_tables": _flatten_rope_tables,
    "routing_without_kernels": _route_without_gpu_kernels,
}
