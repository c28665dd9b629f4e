"""Watches the calls of a Paddle model's sublayers, and gives each its weights only while it runs.

A model of any size then needs the memory of its largest sublayer. A sublayer may also use the
weight of another, as a tied output layer does, so a weight is filled whenever it is looked up too.
The weights are float32, since CPUs lack most kernels for half precision.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import paddle

from .channel import Array
from .paddle_model import PaddleModel
from .trace import naming_sublayer_in_errors

FetchWeight = Callable[[Any], Array | None]
"""This returns the values for one of the model's tensors, or None to leave it as it is."""
OnOutput = Callable[[str, Any], None]
"""This is given a sublayer's path and its output."""


def fill_tensor(tensor: Any, values: Array) -> None:
    """Makes the tensor hold these values, in their type and without a copy."""
    source = paddle.base.core.eager.Tensor(value=values, place=paddle.CPUPlace(), zero_copy=True)
    source._share_underline_tensor_to(tensor)


class _WeightStream:
    """A stream fills each weight on demand, and frees it when the call that needed it ends."""

    def __init__(self, fetch_weight: FetchWeight) -> None:
        self._fetch_weight = fetch_weight
        self._filled_ids: set[int] = set()
        self._filled_by_call: list[list[Any]] = []

    @contextmanager
    def lending_to(self, sublayer: Any) -> Iterator[None]:
        self._filled_by_call.append([])
        try:
            for parameter in sublayer._parameters.values():
                self.fill(parameter)
            yield
        finally:
            for parameter in self._filled_by_call.pop():
                parameter._clear_data()
                self._filled_ids.remove(id(parameter))

    def fill(self, parameter: Any) -> None:
        """Fills a parameter for the innermost running call. Outside any call, it does nothing."""
        if parameter is None or id(parameter) in self._filled_ids or not self._filled_by_call:
            return
        values = self._fetch_weight(parameter)
        if values is not None:
            fill_tensor(parameter, values)
            self._filled_ids.add(id(parameter))
            self._filled_by_call[-1].append(parameter)


@contextmanager
def watching_calls(
    model: PaddleModel, on_output: OnOutput, fetch_weight: FetchWeight
) -> Iterator[None]:
    """Streams the model's weights, and reports its sublayers' outputs, within the block.

    Paddle's own hooks would not do, since none is called when a weight is looked up.
    """
    path_by_id = {id(sublayer): path for path, sublayer in model.list_sublayers()}
    stream = _WeightStream(fetch_weight)
    layer_class = paddle.nn.Layer
    plain_call = layer_class.__call__
    plain_look_up = layer_class.__getattr__

    def call(sublayer: Any, *arguments: Any, **keywords: Any) -> Any:
        path = path_by_id.get(id(sublayer), "")
        with stream.lending_to(sublayer), naming_sublayer_in_errors(path):
            output = plain_call(sublayer, *arguments, **keywords)
        if path:
            on_output(path, output)
        return output

    def look_up(sublayer: Any, name: str) -> Any:
        stream.fill(vars(sublayer).get("_parameters", {}).get(name))
        return plain_look_up(sublayer, name)

    layer_class.__call__ = call
    layer_class.__getattr__ = look_up
    try:
        yield
    finally:
        layer_class.__call__ = plain_call
        layer_class.__getattr__ = plain_look_up
