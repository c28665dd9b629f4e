"""Digests and compares tensors, a bounded block at a time."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator

import numpy as np

from .boxes import bounded_boxes
from .dtypes import DTYPES, ITEM_SIZE
from .tensor import Tensor
from .values import BLOCK_BYTES, Reader, as_bytes


def blocks(*tensors: Tensor) -> Iterator[list[Tensor]]:
    """The same bounded boxes of tensors of one shape, in row-major order."""
    first = tensors[0]
    if first.nbytes <= BLOCK_BYTES:
        yield list(tensors)
        return
    for box in bounded_boxes(first.shape, BLOCK_BYTES // ITEM_SIZE[first.dtype]):
        yield [tensor.box(box) for tensor in tensors]


def md5(tensor: Tensor) -> str:
    digest = hashlib.md5(usedforsecurity=False)
    with Reader() as reader:
        for (block,) in blocks(tensor):
            digest.update(as_bytes(reader.bits(block)))
    return digest.hexdigest()


def same_bits(reader: Reader, first: Tensor, second: Tensor) -> bool:
    if first == second:
        return True
    if (first.shape, DTYPES[first.dtype].pickled) != (second.shape, DTYPES[second.dtype].pickled):
        return False
    return all(np.array_equal(reader.bits(a), reader.bits(b)) for a, b in blocks(first, second))


def is_zero(reader: Reader, tensor: Tensor) -> bool:
    return not any(reader.values(block).any() for (block,) in blocks(tensor))


def is_constant(reader: Reader, tensor: Tensor) -> bool:
    first = None
    for (block,) in blocks(tensor):
        bits = reader.bits(block).reshape(-1)
        first = bits[:1].copy() if first is None else first
        if (bits != first).any():
            return False
    return True


def drift(reader: Reader, first: Tensor, second: Tensor) -> tuple[float, float]:
    """The largest difference, and the largest magnitude. A NaN makes both NaN."""
    largest = np.zeros(2)
    for pair in blocks(first, second):
        a, b = (reader.values(block).astype(np.float64) for block in pair)
        with np.errstate(all="ignore"):
            found = [np.abs(a - b).max(initial=0), np.maximum(np.abs(a), np.abs(b)).max(initial=0)]
            largest = np.maximum(largest, found)
    return float(largest[0]), float(largest[1])
