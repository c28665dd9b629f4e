"""A file of tensors, whether paddle.save or safetensors wrote it."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..model.tensor import Tensor
from .paddle_file import Named, leaves, read_saved, read_tensors
from .safetensors import is_safetensors, read_safetensors


def read_weights(path: Path) -> dict[str, Named]:
    """A flat state dict that holds nothing but tensors."""
    if is_safetensors(path):
        return {key: Named("", tensor) for key, tensor in read_safetensors(path).tensors.items()}
    return read_tensors(path)


def contents_of(path: Path) -> Iterator[tuple[str, Any]]:
    """Every tensor and plain value, under its nested keys joined with slashes."""
    if is_safetensors(path):
        return iter(read_weights(path).items())
    return (("/".join(keys), value) for keys, value in leaves(read_saved(path)))


def tensors_in(path: Path) -> Iterator[tuple[str, str, Tensor]]:
    """Keys, tensor names and tensors."""
    return ((key, v.name, v.tensor) for key, v in contents_of(path) if isinstance(v, Named))
