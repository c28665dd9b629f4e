"""This module digests and compares lazy tensors, a block at a time so that memory stays flat."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .boxes import split_into_boxes
from .dtypes import DTYPES, ITEM_SIZE
from .tensor import Tensor
from .values import BLOCK_BYTES, Reader, flatten_to_bytes


class Drift(NamedTuple):
    """A drift says how far apart two copies of a tensor are. A NaN makes both numbers NaN."""

    difference: float
    """`difference` is the largest distance between two elements in the same place."""
    magnitude: float
    """`magnitude` is the largest absolute value in either copy."""


def split_into_blocks(*tensors: Tensor) -> Iterator[list[Tensor]]:
    """Cuts tensors of one shape alike, into blocks that are small enough to read at once.

    Each list has one block of each tensor, and the lists come in row-major order.
    """
    first = tensors[0]
    if first.nbytes <= BLOCK_BYTES:
        yield list(tensors)
        return
    max_elements = BLOCK_BYTES // ITEM_SIZE[first.dtype]
    for box in split_into_boxes(first.shape, max_elements):
        yield [tensor.slice_box(box) for tensor in tensors]


def compute_md5(tensor: Tensor) -> str:
    """Returns the MD5 of the tensor's bytes in row-major order, in hexadecimal."""
    digest = hashlib.md5(usedforsecurity=False)
    with Reader() as reader:
        for (block,) in split_into_blocks(tensor):
            digest.update(flatten_to_bytes(reader.read_bits(block)))
    return digest.hexdigest()


def have_same_bits(reader: Reader, first: Tensor, second: Tensor) -> bool:
    """Tells whether two tensors would be the same array in a pickle."""
    if first == second:
        # Both point at the same bytes, so nothing needs reading.
        return True
    if first.shape != second.shape:
        return False
    # A pickle holds float8 as int8, so the same tensor may have come with either dtype.
    if DTYPES[first.dtype].pickled != DTYPES[second.dtype].pickled:
        return False
    for first_block, second_block in split_into_blocks(first, second):
        if not np.array_equal(reader.read_bits(first_block), reader.read_bits(second_block)):
            return False
    return True


def is_zero(reader: Reader, tensor: Tensor) -> bool:
    """Tells whether every element is zero, of either sign."""
    for (block,) in split_into_blocks(tensor):
        if reader.read_values(block).any():
            return False
    return True


def is_constant(reader: Reader, tensor: Tensor) -> bool:
    """Tells whether every element has the same bits."""
    first_element = None
    for (block,) in split_into_blocks(tensor):
        bits = reader.read_bits(block).reshape(-1)
        if first_element is None:
            first_element = bits[:1].copy()
        if (bits != first_element).any():
            return False
    return True


def measure_drift(reader: Reader, first: Tensor, second: Tensor) -> Drift:
    """Returns how far apart two tensors of one shape are."""
    difference = np.float64(0)
    magnitude = np.float64(0)
    for first_block, second_block in split_into_blocks(first, second):
        first_values = reader.read_values(first_block).astype(np.float64)
        second_values = reader.read_values(second_block).astype(np.float64)
        with np.errstate(all="ignore"):
            # NumPy's maximum keeps a NaN, which Python's max may drop.
            difference = np.maximum(difference, np.abs(first_values - second_values).max(initial=0))
            magnitude = np.maximum(magnitude, np.abs(first_values).max(initial=0))
            magnitude = np.maximum(magnitude, np.abs(second_values).max(initial=0))
    return Drift(float(difference), float(magnitude))
