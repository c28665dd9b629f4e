"""This module describes tensors whose files have not been opened yet.

To *index* a file is to parse it for the offsets of its tensors. One rank of a large job needs few
of a checkpoint's files, but we know which only after planning its load. So a layout whose metadata
gives each tensor's type and shape may *defer* the indexing of a file until the file is read.
deferring_reader.py does that reading. It is apart because it needs NumPy, and `peek` must not.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

from ...model.boxes import Shape
from ...model.tensor import InFile, Tensor

IndexFile = Callable[[], Mapping[str, Tensor]]
"""Such a function indexes one deferred file, and returns its tensors by key."""


class InDeferredFile(InFile, frozen=True, tag="deferred"):
    """This store is the array under a key of a deferred file.

    Its `path` is empty, so that a reader which does not know of deferring fails to open it.
    """

    file_name: str
    key: str


def defer_tensor(file_name: str, key: str, dtype: str, shape: Shape) -> Tensor:
    """Returns a tensor that only a `DeferringReader` can read."""
    return Tensor.from_store(InDeferredFile("", file_name, key), 0, dtype, shape)
