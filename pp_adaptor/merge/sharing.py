"""Lets a target use the source's own blocks on the disk, where the file system can do that.

XFS and Btrfs can. Whichever file is changed later gets new blocks, so the other stays as it was.
"""

from __future__ import annotations

import fcntl
import os
import struct
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from ..formats.alignment import DISK_BLOCK
from ..formats.output import OutputFile
from ..model.tensor import InFile, Tensor

LEAST_BYTES = 16 * DISK_BLOCK
"""Sharing less would only scatter the file."""
_FICLONERANGE = 0x4020940D


class Blocks(NamedTuple):
    """Whole blocks of a source file."""

    path: str
    start: int
    size: int

    @property
    def tensor(self) -> Tensor:
        return Tensor.stored(InFile(self.path), self.start, "uint8", (self.size,))


def shareable(tensor: Tensor, offset: int) -> Blocks | None:
    """The blocks within a tensor that lie alike in the source and at this offset of the target."""
    piece = tensor.plain_piece if tensor.nbytes >= LEAST_BYTES else None
    if piece is None or not isinstance(piece.store, InFile) or (piece.offset - offset) % DISK_BLOCK:
        return None
    start = piece.offset + -offset % DISK_BLOCK
    size = (piece.end - start) // DISK_BLOCK * DISK_BLOCK
    return Blocks(piece.store.path, start, size) if size >= LEAST_BYTES else None


def share(source: int, blocks: Blocks, target: int, offset: int) -> bool:
    """Between two descriptors. Any failure leaves it to a copy, which tells of a real fault."""
    if sys.platform == "linux":
        with suppress(OSError):
            request = struct.pack("qQQQ", source, blocks.start, blocks.size, offset)
            fcntl.ioctl(target, _FICLONERANGE, request)
            return True
    return False


def foreseen_bytes(files: Iterable[OutputFile], folder: Path) -> int:
    """How much of these files will be shared, if they are written in this folder."""
    by_device: dict[int, list[Blocks]] = defaultdict(list)
    device_of = cache(lambda path: os.stat(path).st_dev)
    for blocks in (blocks for file in files for blocks in _shareable_in(file)):
        by_device[device_of(blocks.path)].append(blocks)
    sharing = (found for found in by_device.values() if _can_share(found[0], folder))
    return sum(blocks.size for found in sharing for blocks in found)


def _shareable_in(file: OutputFile) -> Iterator[Blocks]:
    offset = 0
    for part in file.parts:
        if isinstance(part, Tensor) and (blocks := shareable(part, offset)):
            yield blocks
        offset += len(part) if isinstance(part, bytes) else part.nbytes


def _can_share(blocks: Blocks, folder: Path) -> bool:
    """Tries it on a file that has no name, so that even a dry run may."""
    with suppress(OSError, AttributeError), open(blocks.path, "rb") as source:
        probe = os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o600)
        try:
            return share(source.fileno(), blocks._replace(size=DISK_BLOCK), probe, 0)
        finally:
            os.close(probe)
    return False
