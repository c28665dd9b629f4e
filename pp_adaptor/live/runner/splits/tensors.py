"""Lists a model's tensors beside their shapes at mp=1, and gives them random values.

A *bundle* is the split tensors that must have the same order: a sublayer's weight with its bias and
its LoRA factor, or any other split tensor by itself. An *order* says which indices of the split
axis each rank holds. It divides that axis into *stretches*, such as the gate and the up of a fused
weight, each of which is split by itself. The *reference* is the record of the model's run at mp=1.
The *search* tries one order after another, until the model computes what the reference did.

A *streamed* tensor gets new values each time its sublayer runs, and is freed afterwards. A *lazy*
model is one that was built without memory for its parameters.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import paddle

from ..channel import Array, Refusal
from ..declared_axes import find_declared_axes
from ..paddle_calls import fill_tensor
from ..paddle_model import PaddleModel
from ..ranks import Rank
from .orders import AxisLengths, Order, list_plain_orders, list_rank_ranges
from .random_weights import AROUND_ONE, RandomWeights, choose_distribution
from .reference import Reference

_BUNDLED_ATTRIBUTES = ("weight", "bias", "lora_A", "lora_B")
_NUMBER = re.compile(r"\b\d+\b")
_MOST_ELEMENTS_HELD_AT_ONCE = 1 << 29


class Amplification(NamedTuple):
    """The values at these indices of the whole split axis are multiplied by the factor."""

    indices: range
    factor: float


@dataclass(eq=False)
class Bundle:
    path: str
    """This is the path of the sublayer, or the key of a tensor that is a bundle by itself."""
    kind: Hashable
    """A kind is the same sublayer of repeated layers or experts. These usually share one order."""
    lengths: AxisLengths
    order: Order
    """This is the order in which its tensors are filled at present."""
    table_shape: tuple[int, ...] | None
    """The search recognises an embedding by seeing rows looked up in a tensor of this shape.

    It is the shape of the rank's part if axis 0 is split. Otherwise it is None.
    """
    amplification: Amplification | None = None
    """While this is set, some values are far larger, to see whether the inputs reach them."""
    exchanged_indices: tuple[int, int] | None = None
    """While this is set, these two indices of the whole split axis have each other's values."""
    rotated_stretch: int | None = None
    """The stretch of this number, if any, goes to the wrong ranks, to see whether that shows."""
    has_other_values: bool = False
    """While this is set, the bundle gets other random values, to see whether it has any effect."""


@dataclass(eq=False)
class ModelTensor:
    """This is one tensor of the state dict, as one rank has built it."""

    keys: list[str]
    """A tied weight has several keys."""
    tensor: Any
    shape: list[int]
    owner: Any
    """This is the sublayer that holds it."""
    attribute: str
    owner_path: str
    owner_classes: tuple[type, ...]
    """These are the classes of the owner's parent and of the owner."""
    declared_axis: int | None
    whole_shape: list[int] | None = None
    """This is its shape at mp=1, or None if that model has no such tensor."""
    axis: int | None = None
    bundle: Bundle | None = None

    @property
    def is_buffer(self) -> bool:
        return not isinstance(self.tensor, paddle.base.framework.EagerParamBase)


def list_model_tensors(model: PaddleModel) -> list[ModelTensor]:
    """Returns each tensor once. Two stages' copies of a shared layer are different tensors."""
    keys_by_id: dict[int, list[str]] = {}
    for _, key, tensor in model.list_tensors():
        keys_by_id.setdefault(id(tensor), []).append(key)
    path_by_id = {id(sublayer): path for path, sublayer in model.list_sublayers()}

    tensors = []
    for stage in model.stages:
        declared_axes = find_declared_axes(stage)
        sublayers = stage.sublayers(include_self=True)
        parent_by_id = {id(child): parent for parent in sublayers for child in parent.children()}
        for owner in sublayers:
            for attribute, tensor in (owner._parameters | owner._buffers).items():
                if id(tensor) not in keys_by_id:
                    continue
                model_tensor = ModelTensor(
                    keys=keys_by_id.pop(id(tensor)),
                    tensor=tensor,
                    shape=list(tensor.shape),
                    owner=owner,
                    attribute=attribute,
                    owner_path=path_by_id.get(id(owner), ""),
                    owner_classes=(type(parent_by_id.get(id(owner))), type(owner)),
                    declared_axis=declared_axes.get(tensor.name),
                )
                tensors.append(model_tensor)
    return tensors


def find_axes_and_bundles(tensors: list[ModelTensor], reference: Reference, degree: int) -> None:
    """Sets each tensor's whole shape, and its axis and its bundle if it is split."""
    bundle_by_identity: dict[Hashable, Bundle] = {}
    for tensor in tensors:
        tensor.whole_shape = reference.shape_by_key.get(tensor.keys[0])
        tensor.axis = _find_axis(tensor)
        if tensor.axis is None or tensor.whole_shape is None:
            continue
        lengths = AxisLengths(tensor.whole_shape[tensor.axis], tensor.shape[tensor.axis], degree)
        path = tensor.owner_path if tensor.attribute in _BUNDLED_ATTRIBUTES else tensor.keys[0]
        if (path, lengths) not in bundle_by_identity:
            kind = (_NUMBER.sub("*", path), tensor.owner_classes, lengths, tensor.axis)
            first_order = list_plain_orders(lengths)[0]
            table_shape = tuple(tensor.shape) if tensor.axis == 0 else None
            bundle = Bundle(path, kind, lengths, first_order, table_shape)
            bundle_by_identity[path, lengths] = bundle
        tensor.bundle = bundle_by_identity[path, lengths]


def _find_axis(tensor: ModelTensor) -> int | None:
    whole_shape = tensor.whole_shape
    if whole_shape is None or len(whole_shape) != len(tensor.shape) or 0 in tensor.shape:
        return None
    axes = [axis for axis, length in enumerate(tensor.shape) if length != whole_shape[axis]]
    if not axes:  # A split axis can keep its length, if it is padded or its one head is repeated.
        return tensor.declared_axis
    return axes[0] if len(axes) == 1 else None


class WeightFiller:
    """A filler gives one rank its part of the same random weights that the reference has had."""

    def __init__(
        self, tensors: list[ModelTensor], reference: Reference, rank: Rank, seed: int, is_lazy: bool
    ) -> None:
        """Fills the tensors that are not streamed. `fetch_weight` returns the others."""
        self.on_use: Callable[[Bundle], None] = lambda bundle: None
        """This is called whenever the model fetches a split tensor. The search replaces it."""
        self.element_count = 0
        """This counts the elements that have been made, as a measure of the work done."""
        self._reference = reference
        self._rank = rank
        self._weights = RandomWeights(seed)
        self._streamed_by_id: dict[int, ModelTensor] = {}
        if not is_lazy:
            _refuse_large_model(tensors)
        for tensor in tensors:
            # A split tensor is always streamed, since the search tries one order after another.
            is_split = tensor.bundle is not None
            has_no_memory = is_lazy and not tensor.is_buffer
            if not (is_split or has_no_memory):
                self._fill_permanently(tensor)
                continue
            self._streamed_by_id[id(tensor.tensor)] = tensor
            if tensor.is_buffer:  # Only parameters are streamed, so we register it as one.
                del tensor.owner._buffers[tensor.attribute]
                tensor.owner._parameters[tensor.attribute] = tensor.tensor

    def fetch_weight(self, parameter: Any) -> Array | None:
        tensor = self._streamed_by_id.get(id(parameter))
        if tensor is None:
            return None
        self.element_count += math.prod(tensor.shape)
        if tensor.bundle:
            self.on_use(tensor.bundle)
        return self._make_values(tensor)

    def _fill_permanently(self, tensor: ModelTensor) -> None:
        is_integer_buffer = tensor.is_buffer and not tensor.tensor.is_floating_point()
        if not is_integer_buffer:
            fill_tensor(tensor.tensor, self._make_values(tensor))
            return
        # Indices and masks cannot be random. They are copied from the reference, as loading a
        # checkpoint would do.
        values = self._reference.buffer_by_key.get(tensor.keys[0])
        if values is not None and list(values.shape) == tensor.shape:
            fill_tensor(tensor.tensor, values)

    def _make_values(self, tensor: ModelTensor) -> Array:
        key = tensor.keys[0]
        ranges_by_axis = [[range(length)] for length in tensor.shape]
        bundle = tensor.bundle
        if bundle and tensor.axis is not None:
            ranges_by_axis[tensor.axis] = self._list_split_ranges(bundle)
        if not tensor.tensor.is_floating_point():
            if not tensor.is_buffer:
                raise Refusal(f"{key} holds no floats, so it cannot be given random values")
            return _take_ranges(self._reference.buffer_by_key[key], ranges_by_axis)
        distribution = AROUND_ONE
        if not tensor.is_buffer:
            whole_shape = tensor.whole_shape or tensor.shape
            distribution = choose_distribution(key, whole_shape, tensor.owner)
        if bundle and bundle.has_other_values:
            key = f"another {key}"
        values = self._weights.make_part(key, ranges_by_axis, distribution)
        if bundle and bundle.amplification and tensor.axis is not None:
            _amplify(values, tensor.axis, ranges_by_axis[tensor.axis], bundle.amplification)
        return values

    def _list_split_ranges(self, bundle: Bundle) -> list[range]:
        """Returns the indices of the whole split axis whose values this rank gets."""
        rank = self._rank
        ranges = list_rank_ranges(bundle.order, rank.number, rank.count, bundle.rotated_stretch)
        if bundle.exchanged_indices:
            return _exchange_indices(ranges, *bundle.exchanged_indices)
        return ranges


def _exchange_indices(ranges: list[range], first: int, second: int) -> list[range]:
    """Returns ranges that list the same indices, with `first` and `second` swapped."""
    other_by_index = {first: second, second: first}
    new_ranges = []
    for span in ranges:
        start = span.start
        for index in sorted(other_by_index):
            if index in span:
                other = other_by_index[index]
                new_ranges += [range(start, index), range(other, other + 1)]
                start = index + 1
        new_ranges.append(range(start, span.stop))
    return [span for span in new_ranges if span]


def _amplify(values: Array, axis: int, ranges: list[range], amplification: Amplification) -> None:
    held_indices = np.concatenate([np.arange(span.start, span.stop) for span in ranges])
    is_amplified = np.isin(held_indices, amplification.indices)
    np.moveaxis(values, axis, 0)[is_amplified] *= amplification.factor


def _take_ranges(array: Array, ranges_by_axis: list[list[range]]) -> Array:
    for axis, ranges in enumerate(ranges_by_axis):
        indices = [index for span in ranges for index in span]
        array = array.take(indices, axis, mode="wrap")  # Padding lies beyond the end.
    return array


def _refuse_large_model(tensors: list[ModelTensor]) -> None:
    if sum(math.prod(tensor.shape) for tensor in tensors) > _MOST_ELEMENTS_HELD_AT_ONCE:
        raise Refusal("its weights are too large to be held all at once")
