"""This module reads tensors from files that have not been opened yet.

To *index* a file is to parse it for the offsets of its tensors. A *deferred* file is one that a
layout has not indexed, since its metadata gives each tensor's type and shape (see deferred.py).
"""

from __future__ import annotations

from collections.abc import Mapping

from msgspec.structs import replace

from ...errors import InputError
from ...model.tensor import Piece, Tensor
from ...model.values import Reader, Values
from .deferred import InDeferredFile, IndexFile


class DeferringReader(Reader):
    """This reader indexes each deferred file the first time that it reads from that file."""

    def __init__(self, deferred_files: Mapping[str, IndexFile]) -> None:
        super().__init__()
        self._deferred_files = deferred_files
        self._tensors_by_file: dict[str, Mapping[str, Tensor]] = {}

    def __enter__(self) -> DeferringReader:
        return self

    def read_bits(self, tensor: Tensor) -> Values:
        return super().read_bits(self.locate(tensor))

    def locate(self, tensor: Tensor) -> Tensor:
        """Returns the tensor with its real files and offsets. Raises if such a file is bad."""
        if not self._deferred_files:
            return tensor
        return replace(tensor, pieces=tuple(map(self._locate_piece, tensor.pieces)))

    def _locate_piece(self, piece: Piece) -> Piece:
        store = piece.store
        if not isinstance(store, InDeferredFile):
            return piece
        if store.file_name not in self._tensors_by_file:
            self._tensors_by_file[store.file_name] = self._deferred_files[store.file_name]()
        array = self._tensors_by_file[store.file_name][store.key].plain_piece
        if array is None:
            raise InputError(f"{store.file_name}: {store.key} is not one row-major array")
        return replace(piece, store=array.store, offset=array.offset + piece.offset)
