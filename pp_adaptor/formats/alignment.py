"""Lays a pickle's large arrays where a file system can share their blocks with the source.

A block can be shared only if it starts at a multiple of the block size in both files. So each large
array gets a filler before it, which a loader drops. This is done on every file system, so that a
target's bytes do not depend on where it is written.
"""

from __future__ import annotations

import pickle as op
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ..model.tensor import InFile, Tensor, strata
from .output import Part

DISK_BLOCK = 4096
LARGE_BYTES = 1 << 20
_LENGTH_BYTES = len(op.BINBYTES8) + 8
"""Of the opcode that stands right before an array's bytes."""
_EMPTY_FILLER = len(op.BINBYTES) + 4 + len(op.POP)


class FileRange(NamedTuple):
    path: str
    start: int
    size: int

    @property
    def tensor(self) -> Tensor:
        return Tensor.stored(InFile(self.path), self.start, "uint8", (self.size,))


def range_in_file(tensor: Tensor) -> FileRange | None:
    """Where its bytes lie, if they are a range of a source file as it stands."""
    piece = tensor.plain_piece
    if piece is None or not isinstance(piece.store, InFile):
        return None
    return FileRange(piece.store.path, piece.offset, tensor.nbytes)


def aligned(parts: Sequence[Part]) -> Sequence[Part]:
    """`parts` are those of `lay_out`."""
    if all(isinstance(part, bytes) or part.nbytes < LARGE_BYTES for part in parts):
        return parts
    result: list[Part] = []
    offset = 0
    for head, payload in _arrays(parts):
        if _starts_large_array(head, payload):
            payload = [run for tensor in payload for run in _by_source_range(tensor)]
            filler = _filler(offset + len(head), payload)
            head = head[:-_LENGTH_BYTES] + filler + head[-_LENGTH_BYTES:]
        result += [head, *payload]
        offset += len(head) + sum(tensor.nbytes for tensor in payload)
    return result


def _arrays(parts: Sequence[Part]) -> list[tuple[bytes, list[Tensor]]]:
    """Each stretch of opcodes, with the tensors that follow it."""
    found: list[tuple[bytes, list[Tensor]]] = []
    for part in parts:
        if isinstance(part, Tensor):
            found[-1][1].append(part)
        elif part:
            found.append((part, []))
    return found


def _starts_large_array(head: bytes, payload: Sequence[Tensor]) -> bool:
    size = sum(tensor.nbytes for tensor in payload)
    return size >= LARGE_BYTES and head.endswith(op.BINBYTES8 + size.to_bytes(8, "little"))


def _by_source_range(tensor: Tensor) -> list[Tensor]:
    """A tensor that several ranks had rows of is cut between them, if that leaves large ranges."""
    cut = strata(tensor) if len(tensor.pieces) > 1 else [tensor]
    return (
        cut if any(range_in_file(rows) and rows.nbytes >= LARGE_BYTES for rows in cut) else [tensor]
    )


def _filler(start: int, payload: Sequence[Tensor]) -> bytes:
    """For the shift that lets the most bytes be shared."""
    sizes: Counter[int] = Counter()
    for tensor in payload:
        if found := range_in_file(tensor):
            sizes[(found.start - start - _EMPTY_FILLER) % DISK_BLOCK] += tensor.nbytes
        start += tensor.nbytes
    if not sizes:
        return b""
    ((length, _),) = sizes.most_common(1)
    return op.BINBYTES + length.to_bytes(4, "little") + bytes(length) + op.POP
