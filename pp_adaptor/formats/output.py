"""A target file before it is written."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from ..model.tensor import Array, FlatRange, Tensor

Part = bytes | Tensor


@dataclass(frozen=True)
class OutputFile:
    """A path inside the target, and what lies in that file, end to end."""

    path: str
    parts: Sequence[Part]
    copy_of: str = ""
    """The path of the side file that it is a plain copy of, if it is one."""
    unpadded: Sequence[Part] = ()
    """The parts as they were before any filler was put between them."""

    @cached_property
    def size(self) -> int:
        return sum(map(size_of, self.parts))


def size_of(part: Part) -> int:
    return len(part) if isinstance(part, bytes) else part.nbytes


def payload(array: Array) -> list[Tensor]:
    return array.parts() if isinstance(array, FlatRange) else [array]
