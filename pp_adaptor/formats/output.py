"""This module describes a file of the target before it is written.

Such a file is a list of parts. Since lazy tensors know their sizes, every offset in the file is
known before any tensor is read, and the parts can be written in any order.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from ..model.tensor import Tensor

Part = bytes | Tensor
"""A part is literal bytes, or a lazy tensor that stands for its bytes in row-major order."""


@dataclass(frozen=True)
class OutputFile:
    """An output file is a path inside the target, and the parts that fill that file end to end."""

    path: str
    parts: Sequence[Part]
    copy_of: str = ""
    """`copy_of` is the path of the source's file, if this one is a plain copy such as a config."""
    unpadded: Sequence[Part] = ()
    """`unpadded` is a pickle's parts before alignment.py put fillers between them."""

    @cached_property
    def size(self) -> int:
        return sum(map(count_part_bytes, self.parts))


def count_part_bytes(part: Part) -> int:
    if isinstance(part, bytes):
        return len(part)
    return part.nbytes
