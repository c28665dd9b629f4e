"""Gives PyTorch's loaders weights that have no values yet, and fetches those only for a moment.

A *deferred* tensor has a shape, a type, and a function that computes its values. While a loader
cuts, joins and transposes such tensors, the results stay deferred. So transformers and PEFT load a
model in their own way, whatever they rename or fuse, and nothing is read. While the model runs, a
weight is computed when an operation first uses it, and freed when that sublayer's call ends.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

_aten = torch.ops.aten
_OPERATIONS_THAT_MOVE_VALUES = (
    _aten.cat,
    _aten.stack,
    _aten.clone,
    _aten._to_copy,
    _aten._unsafe_view,
    _aten.constant_pad_nd,
)
"""During loading, these operations and all views return deferred tensors."""

_values_by_call: list[dict[Callable[[], Any], Any]] = []
"""This is a stack with a cache for each running sublayer call, keyed by a tensor's `compute`."""


def begin_call() -> None:
    _values_by_call.append({})


def end_call() -> None:
    _values_by_call.pop()


class DeferredTensor(torch.Tensor):  # type: ignore[misc]
    """This passes for a tensor on the CPU. `compute` returns its values, as a plain tensor."""

    compute: Callable[[], Any]

    @staticmethod
    def __new__(cls: Any, outline: Any, compute: Callable[[], Any]) -> Any:
        """`outline` is a tensor on the meta device, which has the shape, strides and type."""
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, outline.shape, strides=outline.stride(), dtype=outline.dtype, device="cpu"
        )
        tensor.compute = compute
        return tensor

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(
        cls, operation: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        """PyTorch calls this in place of any operation that is given a deferred tensor."""
        keywords = keywords or {}
        _refuse_change_in_place(operation, arguments, keywords)
        moves_values = operation.is_view or operation.overloadpacket in _OPERATIONS_THAT_MOVE_VALUES
        is_loading = not _values_by_call
        if moves_values and is_loading:
            return _defer_operation(operation, arguments, keywords)
        return _run_operation(operation, arguments, keywords)

    @property
    def data(self) -> Any:
        return self.detach()

    @data.setter
    def data(self, values: Any) -> None:
        # PyTorch's own setter would keep the old function, and so the old values.
        if values.shape != self.shape or values.dtype != self.dtype:
            raise NotImplementedError("a streamed weight cannot change its shape or type")
        self.compute = values.compute if isinstance(values, DeferredTensor) else lambda: values


def _refuse_change_in_place(operation: Any, arguments: Any, keywords: Any) -> None:
    """Raises if a deferred tensor is written to, since the change would be lost."""
    for position, formal in enumerate(operation._schema.arguments):
        if formal.alias_info and formal.alias_info.is_write:
            actual = arguments[position] if position < len(arguments) else keywords.get(formal.name)
            if any(isinstance(tensor, DeferredTensor) for tensor in tree_leaves(actual)):
                raise NotImplementedError(f"a streamed weight cannot be changed by {operation}")


def _run_operation(operation: Any, arguments: Any, keywords: Any) -> Any:
    arguments, keywords = tree_map_only(DeferredTensor, _get_values, (arguments, keywords))
    return operation(*arguments, **keywords)


def _get_values(tensor: DeferredTensor) -> Any:
    """Returns a tensor's values, cached for the call, as a layer may loop over stacked experts."""
    if not _values_by_call:
        return tensor.compute()
    for values_by_function in _values_by_call:
        if tensor.compute in values_by_function:
            return values_by_function[tensor.compute]
    values = tensor.compute()
    _values_by_call[-1][tensor.compute] = values
    return values


def _defer_operation(operation: Any, arguments: Any, keywords: Any) -> Any:
    """Returns what the operation would, as one deferred tensor or as a list of them."""
    outlines = tree_map_only(torch.Tensor, _make_outline, arguments)
    outline_keywords = keywords | {"device": "meta"} if "device" in keywords else keywords
    result = operation(*outlines, **outline_keywords)
    # We copy the operands, so that setting an operand's `data` later does not change this result.
    operands = tree_map_only(DeferredTensor, _copy_deferred, arguments)

    def compute() -> Any:
        # The operands' values are not cached, since they take as much memory as the result does.
        values = tree_map_only(DeferredTensor, lambda tensor: tensor.compute(), operands)
        return operation(*values, **keywords)

    def defer_part(number: int) -> Any:
        return DeferredTensor(result[number], lambda: compute()[number])

    if isinstance(result, torch.Tensor):
        return DeferredTensor(result, compute)
    return [defer_part(number) for number in range(len(result))]


def _make_outline(tensor: Any) -> Any:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _copy_deferred(tensor: DeferredTensor) -> Any:
    return DeferredTensor(_make_outline(tensor), tensor.compute)


class LeavingMissingWeightsEmpty(TorchFunctionMode):  # type: ignore[misc]
    """In this mode, a loader gives no memory to a weight that the checkpoint lacks.

    It would otherwise fill all of them with random numbers before it reports the first.
    """

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        if function is torch.empty_like and isinstance(arguments[0], torch.nn.Parameter):
            keywords = keywords | {"device": arguments[0].device}
        return function(*arguments, **keywords)
