"""What a merge worker does with a task.

What cannot be shared is read and written: copy_file_range is slower between offsets that differ
within a page.
"""

from __future__ import annotations

import errno
import traceback
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import msgspec
from zlib_ng import zlib_ng

from ..errors import InputError
from ..model.arithmetic import stored_pieces
from ..model.tensor import InFile, InText, Stored
from ..model.values import BLOCK_BYTES, SPAN_BYTES, Reader, Span, as_bytes
from .chunks import Chunk, banded, by_common_reads
from .orders import Order, Receipt
from .sharing import shareable
from .targets import Targets

HELD_BYTES = 2 * SPAN_BYTES


def carry_out(encoded_order: bytes) -> bytes:
    """Bytes in and bytes out, so that any transport will do."""
    order = msgspec.msgpack.decode(encoded_order, type=Order)
    try:
        receipt = _carry_out(order)
    except InputError as error:
        receipt = Receipt(order.task.number, problems=error.problems)
    except OSError as error:
        receipt = Receipt(order.task.number, os_error=(error.errno, error.strerror, error.filename))
    except MemoryError:
        receipt = Receipt(order.task.number, os_error=(errno.ENOMEM, "memory ran out", None))
    except Exception:  # As text, since the parent may be on another machine.
        receipt = Receipt(order.task.number, traceback=traceback.format_exc())
    return msgspec.msgpack.encode(receipt)


def _carry_out(order: Order) -> Receipt:
    paths = {file: path for file, (path, _) in order.files.items()}
    with Reader() as reader, Targets(paths, order.sync) as targets:
        copier = _Copier(order, reader, targets)
        left = [chunk for chunk in order.task.chunks if not copier.shares(chunk)]
        for group in by_common_reads(left, BLOCK_BYTES):
            copier.copy(group)
    shared = order.task.size - sum(chunk.size for chunk in left)
    return Receipt(order.task.number, order.task.size, copier.crcs, reader.overflowed, shared)


class _Copier:
    def __init__(self, order: Order, reader: Reader, targets: Targets) -> None:
        self.order, self.reader, self.targets = order, reader, targets
        self.crcs = dict.fromkeys(order.files, 0)

    def shares(self, chunk: Chunk) -> bool:
        """Whether the target now has the source's own blocks for all of the chunk."""
        blocks = shareable(chunk.tensor, chunk.offset) if self.order.may_share else None
        if blocks is None or blocks.size != chunk.size:
            return False
        source = self.reader.file(blocks.path).fileno()
        if not self.targets.share(chunk.file, chunk.offset, source, blocks):
            return False
        if self.order.checksum:
            for band in banded(chunk, BLOCK_BYTES):
                self._count(band.file, band.offset, as_bytes(self.reader.bits(band.tensor)))
        return True

    def copy(self, group: Sequence[Chunk]) -> None:
        is_one_range = len(group) == 1 and group[0].tensor.plain_piece
        self.reader.hold(() if is_one_range else _spans(group))
        for chunk in group:
            start = chunk.offset + len(chunk.head)
            self.targets.write(chunk.file, chunk.offset, chunk.head)
            data = self.targets.room(chunk.file, start, chunk.tensor.nbytes)
            self.reader.fill(data, chunk.tensor)
            self._count(chunk.file, chunk.offset, chunk.head)
            self._count(chunk.file, start, data)

    def _count(self, file: int, offset: int, data: bytes | memoryview) -> None:
        if self.order.checksum and data:
            following = self.order.files[file][1] - offset - len(data)
            self.crcs[file] ^= zlib_ng.crc32_combine(zlib_ng.crc32(data), 0, following)


def _spans(chunks: Sequence[Chunk]) -> Iterator[Span]:
    """What the chunks read, with the ranges that touch merged, as far as memory allows."""
    ranges: dict[Stored, list[tuple[int, int]]] = defaultdict(list)
    for chunk in chunks:
        for piece in stored_pieces(chunk.tensor):
            if isinstance(piece.store, InFile | InText) and piece.span <= SPAN_BYTES:
                ranges[piece.store].append((piece.offset, piece.end))
    room = HELD_BYTES
    for store, found in ranges.items():
        for start, stop in _merged(found):
            if stop - start <= room:
                room -= stop - start
                yield store, start, stop


def _merged(ranges: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for start, stop in sorted(ranges):
        if merged and start <= merged[-1][1]:
            start, previous_stop = merged.pop()
            stop = max(stop, previous_stop)
        merged.append((start, stop))
    return merged
