"""Finds which file a small array with a fault, such as a NaN, came from.

The pickle reader keeps an array of a few bytes in memory, and does not record its file. So we
search for the file afterwards by the array's bytes, and only if there is a fault to report.
"""

from __future__ import annotations

from collections import defaultdict
from functools import cached_property

from msgspec.structs import replace

from ..extract import Extraction
from ..model.tensor import InMemory
from .figures import Fault


class SmallArrays:
    """This looks up the small arrays of one checkpoint."""

    def __init__(self, source: Extraction) -> None:
        self._source = source

    def add_path(self, fault: Fault) -> Fault:
        """Returns the fault with its file, unless several files hold an array of those bytes."""
        if not fault.small_array:
            return fault
        paths = self._paths_by_bytes[fault.small_array]
        if len(paths) != 1:
            return fault
        (path,) = paths
        return replace(fault, path=path)

    @cached_property
    def _paths_by_bytes(self) -> dict[bytes, set[str]]:
        storage = self._source.storage
        paths_by_bytes = defaultdict(set)
        for file_name, _key, _name, tensor in self._source.layout.list_stored_tensors(storage):
            for piece in tensor.pieces:
                if isinstance(piece.store, InMemory):
                    paths_by_bytes[piece.store.data].add(str(storage.files[file_name]))
        return paths_by_bytes
