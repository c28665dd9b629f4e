"""Runs in a worker of the merge, and writes into the target's files on a disk.

The worker gets an *order*, a message with one task, and replies with a *receipt*, its result.
A task is a list of chunks. A chunk is a range of one target file: some literal bytes, called its
head, and then a tensor's bytes. Where the file system allows it, a chunk *shares* the source's disk
blocks (a reflink), and nothing is copied. Any other chunk is read and written, because
copy_file_range is slower than that between offsets that differ within a page.

A `Tensor` holds no values. It is made of *pieces*, and each points at bytes in a *store*, which is
usually a source file. A *span* is a stretch of a store: (store, start, stop).
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter

from ..model.arithmetic import list_stored_pieces
from ..model.panels import MOST_LOCAL_PANEL_BYTES
from ..model.tensor import InFile, InText, Stored
from ..model.values import BLOCK_BYTES, SPAN_BYTES, Reader, Span, flatten_to_bytes
from .checksums import compute_partial_crc
from .chunks import Chunk, cut_chunk, group_by_common_reads, is_within_limit
from .orders import Order, Receipt
from .sharing import find_shareable_blocks
from .targets import TargetFiles

MOST_PRELOADED_BYTES = 2 * SPAN_BYTES
"""A worker keeps at most so much of the source in memory for one group of chunks."""
SMALL_CHUNK_BYTES = 1 << 14
"""Up to this size, a call to the system costs more than a chunk's bytes do."""

_LONGEST_PRELOADED_GAP = 1 << 10
"""Reading through a gap, such as a pickle's opcodes between two arrays, spares another read."""


def fill_files(order: Order) -> Receipt:
    """Shares the disk blocks of every chunk that allows it, and then copies the other chunks."""
    task = order.task
    paths = {number: file.path for number, file in order.files.items()}
    reader = Reader(local_panel_bytes=min(task.size, MOST_LOCAL_PANEL_BYTES))
    with reader, TargetFiles(paths, order.must_flush) as target_files:
        writer = _ChunkWriter(order, reader, target_files)
        small_chunks = []
        large_chunks = []
        shared_bytes = 0
        for chunk in task.chunks:
            if is_within_limit(chunk.tensor, SMALL_CHUNK_BYTES - len(chunk.head)):
                small_chunks.append(chunk)
            elif writer.try_sharing_blocks(chunk):
                shared_bytes += chunk.size
            else:
                large_chunks.append(chunk)
        for group in group_by_common_reads(large_chunks, byte_limit=BLOCK_BYTES):
            writer.copy_chunks(group)
        writer.copy_small_chunks(small_chunks)
    return Receipt(
        task.number,
        size=task.size,
        crcs=writer.partial_crcs,
        overflowed=reader.overflowed,  # This counts the values that a cast has made infinite.
        shared=shared_bytes,
    )


class _ChunkWriter:
    """A chunk writer puts one order's chunks into their files, and keeps their checksums."""

    def __init__(self, order: Order, reader: Reader, target_files: TargetFiles) -> None:
        self.order = order
        self.reader = reader
        self.target_files = target_files
        self.partial_crcs = dict.fromkeys(order.files, 0)
        """`partial_crcs` has this task's part of each file's CRC-32. See checksums.py."""

    def try_sharing_blocks(self, chunk: Chunk) -> bool:
        """Reflinks the whole chunk from the source. Returns False if that is not possible."""
        if not self.order.may_share:
            return False
        blocks = find_shareable_blocks(chunk.tensor, chunk.offset)
        # The sizes differ if the chunk has a head, or starts or ends within a disk block.
        if blocks is None or blocks.size != chunk.size:
            return False
        source_fd = self.reader.open_file(blocks.path).fileno()
        if not self.target_files.try_sharing(chunk.file_number, chunk.offset, source_fd, blocks):
            return False
        if self.order.wants_checksums:  # Sharing reads nothing, but a checksum needs the bytes.
            for small_chunk in cut_chunk(chunk, byte_limit=BLOCK_BYTES):
                data = flatten_to_bytes(self.reader.read_bits(small_chunk.tensor))
                self._add_to_checksum(small_chunk.file_number, small_chunk.offset, data)
        return True

    def copy_chunks(self, group: Sequence[Chunk]) -> None:
        """Copies a group of chunks whose reads overlap, reading what they have in common once."""
        # A tensor has a `plain_piece` if it is one range of source bytes, copied unchanged.
        is_one_plain_range = len(group) == 1 and group[0].tensor.plain_piece is not None
        if is_one_plain_range:
            # The range is read straight into the buffer that is written, so it needs no preloading.
            # The call only frees what was preloaded for the group before.
            self.reader.preload_spans(spans=())
        else:
            self.reader.preload_spans(_choose_spans_to_preload(group))
        for chunk in group:
            file_number = chunk.file_number
            tensor_offset = chunk.offset + len(chunk.head)
            self.target_files.write_bytes(file_number, chunk.offset, chunk.head)
            data = self.target_files.reserve_buffer(file_number, tensor_offset, chunk.tensor.nbytes)
            self.reader.fill(data, chunk.tensor)
            self._add_to_checksum(file_number, chunk.offset, chunk.head)
            self._add_to_checksum(file_number, tensor_offset, data)

    def copy_small_chunks(self, chunks: Sequence[Chunk]) -> None:
        """Copies chunks with one read for each stretch of the source, and one write for each run.

        A run is some chunks that lie end to end in a target file.
        """
        self.reader.preload_spans(_choose_spans_to_preload(chunks))
        for run in _group_into_runs(chunks):
            first = run[0]
            size = run[-1].offset + run[-1].size - first.offset
            data = self.target_files.reserve_buffer(first.file_number, first.offset, size)
            for chunk in run:
                head_start = chunk.offset - first.offset
                tensor_start = head_start + len(chunk.head)
                tensor_stop = tensor_start + chunk.tensor.nbytes
                data[head_start:tensor_start] = chunk.head
                self.reader.fill(data[tensor_start:tensor_stop], chunk.tensor)
            self._add_to_checksum(first.file_number, first.offset, data)

    def _add_to_checksum(self, file_number: int, offset: int, data: bytes | memoryview) -> None:
        if self.order.wants_checksums and data:
            file_size = self.order.files[file_number].size
            self.partial_crcs[file_number] ^= compute_partial_crc(data, offset, file_size)


def _group_into_runs(chunks: Iterable[Chunk]) -> list[list[Chunk]]:
    """Sorts chunks by their places in the target, and groups up to a block of neighbours."""
    runs: list[list[Chunk]] = []
    end_of_run = None
    for chunk in sorted(chunks, key=attrgetter("file_number", "offset")):
        stop = chunk.offset + chunk.size
        follows_run = (chunk.file_number, chunk.offset) == end_of_run
        if not follows_run or stop - runs[-1][0].offset > BLOCK_BYTES:
            runs.append([])
        runs[-1].append(chunk)
        end_of_run = (chunk.file_number, stop)
    return runs


def _choose_spans_to_preload(chunks: Sequence[Chunk]) -> Iterator[Span]:
    """Yields the stretches of source files that the chunks read, as far as memory allows.

    Any piece that is not preloaded is still read, when `Reader.fill` comes to it.
    """
    ranges_by_store: dict[Stored, list[tuple[int, int]]] = defaultdict(list)
    for chunk in chunks:
        for piece in list_stored_pieces(chunk.tensor):
            # The piece must be on disk (InText is an array pickled as text), and fit in one read.
            # `piece.span` is the byte count from its start to its end, gaps included.
            if isinstance(piece.store, InFile | InText) and piece.span <= SPAN_BYTES:
                ranges_by_store[piece.store].append((piece.offset, piece.end))
    bytes_left = MOST_PRELOADED_BYTES
    for store, ranges in ranges_by_store.items():
        for start, stop in _join_close_ranges(ranges):
            if stop - start <= bytes_left:
                bytes_left -= stop - start
                yield store, start, stop


def _join_close_ranges(ranges: Iterable[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    """Sorts one or more (start, stop) ranges, and joins those that overlap or nearly touch."""
    sorted_ranges = iter(sorted(ranges))
    joined_start, joined_stop = next(sorted_ranges)
    for start, stop in sorted_ranges:
        if start > joined_stop + _LONGEST_PRELOADED_GAP:
            yield joined_start, joined_stop
            joined_start = start
        joined_stop = max(joined_stop, stop)
    yield joined_start, joined_stop
