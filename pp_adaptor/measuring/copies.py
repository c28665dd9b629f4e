"""Lists the copies of tensors that a checkpoint's files hold beside those that are measured.

Tensor-parallel ranks, sharding ranks and pipeline stages may each save their own copy of a tensor.
Only one copy is measured, but a NaN in any other would spoil a resumed job just as well.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ..extract import Extraction
from ..model.model import WEIGHT
from ..model.tensor import InFile, InText, Piece, Tensor

_Origin = tuple[InFile | InText | int, int]
"""An origin is the store and the offset at which a piece of a tensor starts.

A joined tensor keeps the origins of its parts, so they show which saved tensors were measured.
"""


class LabelledTensor(NamedTuple):
    key: str
    role: str
    tensor: Tensor


def list_unmeasured_copies(
    source: Extraction, measured: Mapping[str, Mapping[str, Tensor]]
) -> list[LabelledTensor]:
    """Returns the source's tensors that are no part of the measured ones, with their labels."""
    groups = [group for group in _group_saved_tensors(source) if len(group) > 1]
    # A saved tensor's label is the key and role under which it was measured, or None if it was not.
    label_by_origin: dict[_Origin | None, tuple[str, str] | None] = {
        _find_origin(saved.tensor): None for group in groups for saved in group
    }
    label_by_origin.pop(None, None)  # A tensor without pieces has no origin.
    for key, tensor_by_role in measured.items():
        for role, tensor in tensor_by_role.items():
            for piece_origin in map(_find_origin_of_piece, tensor.pieces):
                if piece_origin in label_by_origin:
                    label_by_origin[piece_origin] = (key, role)

    copy_by_origin = {}
    for group in groups:
        origins = [_find_origin(saved.tensor) for saved in group]
        labels = [label_by_origin.get(origin) for origin in origins]
        # A copy is reported under the label of the group's measured tensor, if there is one.
        key, role = next(filter(None, labels), (group[0].key, group[0].role))
        for saved, origin, label in zip(group, origins, labels):
            if origin is not None and label is None:
                copy_by_origin[origin] = LabelledTensor(key, role, saved.tensor)
    return list(copy_by_origin.values())


def _group_saved_tensors(source: Extraction) -> Iterator[list[LabelledTensor]]:
    """Yields lists of the saved tensors that are parts or copies of one tensor."""
    groups: dict[tuple[str, str], list[LabelledTensor]] = defaultdict(list)
    for own_key, parameter in source.model.parameters():
        key = parameter.tied_to or own_key
        values = [*parameter.state.items(), *((WEIGHT, copy) for copy in parameter.copies)]
        for role, parts in values:
            groups[key, role] += [LabelledTensor(key, role, part) for part in parts]
    yield from groups.values()
    for duplicate in [*source.storage.overlaps, *source.storage.duplicates]:
        yield [
            LabelledTensor(duplicate.label, "tensor", tensor)
            for tensor in (duplicate.used, duplicate.other)
        ]


def _find_origin(tensor: Tensor) -> _Origin | None:
    if not tensor.pieces:
        return None
    return _find_origin_of_piece(tensor.pieces[0])


def _find_origin_of_piece(piece: Piece) -> _Origin:
    if isinstance(piece.store, InFile | InText):
        return piece.store, piece.offset
    # Small arrays are held in memory. We use their identity, since two may have equal bytes.
    return id(piece.store), piece.offset
