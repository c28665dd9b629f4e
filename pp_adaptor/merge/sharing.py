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

from ..formats.alignment import DISK_BLOCK, FileRange, range_in_file
from ..formats.output import OutputFile, size_of
from ..model.tensor import Tensor

LEAST_BYTES = 16 * DISK_BLOCK
"""Sharing less would only scatter the file."""
_FICLONERANGE = 0x4020940D


def shareable(tensor: Tensor, offset: int) -> FileRange | None:
    """The blocks within a tensor that lie alike in the source and at this offset of the target."""
    found = range_in_file(tensor) if tensor.nbytes >= LEAST_BYTES else None
    if found is None or (found.start - offset) % DISK_BLOCK:
        return None
    skip = -offset % DISK_BLOCK
    size = (found.size - skip) // DISK_BLOCK * DISK_BLOCK
    return FileRange(found.path, found.start + skip, size) if size >= LEAST_BYTES else None


def share(source: int, blocks: FileRange, target: int, offset: int) -> bool:
    """Between two descriptors. Any failure leaves it to a copy, which tells of a real fault."""
    if sys.platform == "linux":
        with suppress(OSError):
            request = struct.pack("qQQQ", source, blocks.start, blocks.size, offset)
            fcntl.ioctl(target, _FICLONERANGE, request)
            return True
    return False


def foreseen_bytes(files: Iterable[OutputFile], folder: Path) -> int:
    """How much of these files will be shared, if they are written in this folder."""
    by_device: dict[int, list[FileRange]] = defaultdict(list)
    device_of = cache(lambda path: os.stat(path).st_dev)
    for blocks in (blocks for file in files for blocks in _shareable_in(file)):
        by_device[device_of(blocks.path)].append(blocks)
    sharing = (found for found in by_device.values() if _can_share(found[0], folder))
    return sum(blocks.size for found in sharing for blocks in found)


def _shareable_in(file: OutputFile) -> Iterator[FileRange]:
    offset = 0
    for part in file.parts:
        if isinstance(part, Tensor) and (blocks := shareable(part, offset)):
            yield blocks
        offset += size_of(part)


def _can_share(blocks: FileRange, folder: Path) -> bool:
    """Tries it on a file that has no name, so that even a dry run may."""
    with suppress(OSError, AttributeError), open(blocks.path, "rb") as source:
        probe = os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o600)
        try:
            return share(source.fileno(), blocks._replace(size=DISK_BLOCK), probe, 0)
        finally:
            os.close(probe)
    return False
