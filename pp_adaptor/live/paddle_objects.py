"""Inspects Paddle's models and tensors, even inside the wrappers of `paddle.distributed.fleet`."""

from __future__ import annotations

from typing import Any

import paddle

from ..errors import InputError

_MODEL_WRAPPERS = ("MetaParallelBase", "DataParallel", "MixPrecisionLayer")


def is_instance_by_name(value: object, *class_names: str) -> bool:
    """Works like isinstance, but by class name, since Paddle moves classes between versions."""
    return any(base.__name__ in class_names for base in type(value).__mro__)


def unwrap_model(model: Any) -> Any:
    """Returns the model that the user has built, from inside any wrappers that fleet has added."""
    if not isinstance(model, paddle.nn.Layer):
        raise InputError(f"expected a Paddle model, found {type(model).__name__}")
    while is_instance_by_name(model, *_MODEL_WRAPPERS):
        model = model._layers
    return model


def get_dtype_name(tensor: Any) -> str:
    """Returns a name such as "float32", for what Paddle prints as "paddle.float32"."""
    return str(tensor.dtype).rpartition(".")[2].lower()
