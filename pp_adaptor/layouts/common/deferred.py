"""This module reads tensors whose files have not been opened yet.

To *index* a file is to parse it for the offsets of its tensors. One rank of a large job needs few
of a checkpoint's files, but we know which only after planning its load. So a layout whose metadata
gives each tensor's type and shape may *defer* the indexing of a file until the file is read.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

from msgspec.structs import replace

from ...errors import InputError
from ...model.boxes import Shape
from ...model.tensor import InFile, Piece, Tensor
from ...model.values import Reader, Values

IndexFile = Callable[[], Mapping[str, Tensor]]
"""Such a function indexes one deferred file, and returns its tensors by key."""


class _InDeferredFile(InFile, frozen=True, tag="deferred"):
    """This store is the array under a key of a deferred file.

    Its `path` is empty, so that a reader which does not know of deferring fails to open it.
    """

    file_name: str
    key: str


def defer_tensor(file_name: str, key: str, dtype: str, shape: Shape) -> Tensor:
    """Returns a tensor that only a `DeferringReader` can read."""
    return Tensor.from_store(_InDeferredFile("", file_name, key), 0, dtype, shape)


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
        if not isinstance(store, _InDeferredFile):
            return piece
        if store.file_name not in self._tensors_by_file:
            self._tensors_by_file[store.file_name] = self._deferred_files[store.file_name]()
        array = self._tensors_by_file[store.file_name][store.key].plain_piece
        if array is None:
            raise InputError(f"{store.file_name}: {store.key} is not one row-major array")
        return replace(piece, store=array.store, offset=array.offset + piece.offset)
