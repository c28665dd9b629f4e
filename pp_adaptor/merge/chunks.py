"""Cuts the target's files into ranges of a bounded size, and groups them by what they read.

A `Tensor` holds no values. It is made of pieces, and each piece points at strided bytes in a
store, which is usually a source file. When a tensor is split by columns, every rank's part reads
the same range of that file. Grouping those parts lets one worker read the range once.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from operator import itemgetter

from msgspec import Struct

from ..formats.output import OutputFile
from ..model.arithmetic import list_stored_pieces
from ..model.tensor import InFile, InText, Tensor, split_rows_at_pieces

_ROW_AXIS = 0
_EMPTY_TENSOR = Tensor("uint8", (0,))


class Chunk(Struct, frozen=True, array_like=True, gc=False):
    """A chunk is a range of one target file: literal bytes (`head`), then a tensor's bytes."""

    file_number: int
    """`file_number` is the file's index in the list of the target's files."""
    offset: int
    """`offset` is where the head starts in that file."""
    head: bytes
    """`head` holds the literal bytes, such as the opcodes of a pickle."""
    tensor: Tensor

    @property
    def size(self) -> int:
        return len(self.head) + self.tensor.nbytes


class SourceRead(Struct, frozen=True, order=True, gc=False):
    """A source read is a range of bytes in a source file. Reads sort in the source's order."""

    path: str
    text_start: int
    """`text_start` is 0, except in an old pickle that stores the bytes encoded as a string.

    It is then where that string starts in the file.
    """
    start: int
    stop: int


_NO_READ = SourceRead(path="", text_start=0, start=0, stop=0)
"""This stands in for the read of a chunk that takes nothing from any file."""


def make_literal_chunk(file_number: int, offset: int, data: bytes) -> Chunk:
    return Chunk(file_number, offset, data, _EMPTY_TENSOR)


def list_file_chunks(
    file_number: int,
    file: OutputFile,
    cut_tensor: Callable[[Tensor, int], list[Tensor]] = lambda tensor, offset: [tensor],
) -> Iterator[Chunk]:
    """Yields a chunk for each tensor of the file, with the literal bytes before it as its head.

    `cut_tensor` is given each tensor and its offset, and may make several of it.
    """
    offset = 0
    head = b""
    for part in file.parts:
        if isinstance(part, bytes):
            head += part
            continue
        for tensor in cut_tensor(part, offset + len(head)):
            yield Chunk(file_number, offset, head, tensor)
            offset += len(head) + tensor.nbytes
            head = b""
    if head:  # The file ends in literal bytes, with no tensor after them.
        yield make_literal_chunk(file_number, offset, head)


def group_by_common_reads(chunks: Iterable[Chunk], byte_limit: int) -> Iterator[list[Chunk]]:
    """Cuts the chunks to about `byte_limit` bytes, and groups those whose reads overlap.

    The groups come in the source's order. A group stops growing once its reads would span more
    than twice the limit, since a worker keeps them in memory.
    """
    small_chunks: list[Chunk] = []
    for chunk in chunks:
        small_chunks.extend(cut_chunk(chunk, byte_limit))
    reads = map(find_first_read, small_chunks)
    by_read = itemgetter(0)  # Chunks themselves have no order.

    group: list[Chunk] = []
    first_read = _NO_READ
    group_stop = 0
    for read, chunk in sorted(zip(reads, small_chunks), key=by_read):
        is_same_store = read.path == first_read.path and read.text_start == first_read.text_start
        overlaps_group = is_same_store and read.start < group_stop
        if overlaps_group and read.stop - first_read.start <= 2 * byte_limit:
            group.append(chunk)
            group_stop = max(group_stop, read.stop)
            continue
        if group:
            yield group
        group = [chunk]
        first_read = read
        group_stop = read.stop
    if group:
        yield group


def find_first_read(chunk: Chunk) -> SourceRead:
    """Returns the read of the chunk's first piece that is in a file. Chunks are sorted by it."""
    for piece in list_stored_pieces(chunk.tensor):
        store = piece.store
        if isinstance(store, InFile):
            return SourceRead(store.path, 0, piece.offset, piece.end)
        if isinstance(store, InText):
            return SourceRead(store.path, store.start, piece.offset, piece.end)
    return _NO_READ


def cut_chunk(chunk: Chunk, byte_limit: int) -> list[Chunk]:
    """Cuts a chunk into consecutive chunks of about `byte_limit` bytes. The first gets the head."""
    if is_within_limit(chunk.tensor, byte_limit):
        return [chunk]
    chunks = []
    offset = chunk.offset
    head = chunk.head
    for band in _cut_into_bands(chunk.tensor, byte_limit):
        chunks.append(Chunk(chunk.file_number, offset, head, band))
        offset += len(head) + band.nbytes
        head = b""
    return chunks


def is_within_limit(tensor: Tensor, byte_limit: int) -> bool:
    """Tells whether both the tensor and the stretches of the source that it reads are so small."""
    bytes_to_read = 0
    for piece in tensor.pieces:
        bytes_to_read += piece.span  # A span includes the gaps between the piece's elements.
    return bytes_to_read <= byte_limit and tensor.nbytes <= byte_limit


def _cut_into_bands(tensor: Tensor, byte_limit: int) -> Iterator[Tensor]:
    """Cuts a tensor into bands, which are runs of rows that lie end to end in the target.

    The limit applies both to the bytes that a band writes and to the source range that it reads.
    A single row that is too large is cut in turn, along its own first axis.
    """
    if is_within_limit(tensor, byte_limit) or tensor.size <= 1:
        yield tensor
        return
    # A section is a run of rows within which no piece starts or ends.
    for section in split_rows_at_pieces(tensor):
        row_count = section.shape[0]
        if row_count == 1:
            only_row = section.reshape(section.shape[1:])
            yield from _cut_into_bands(only_row, byte_limit)
            continue
        rows_per_band = max(byte_limit // _count_row_bytes(section), 1)
        for start in range(0, row_count, rows_per_band):
            stop = min(start + rows_per_band, row_count)
            band = section.slice(_ROW_AXIS, start, stop)
            if rows_per_band == 1:  # Even the one row may be over the limit.
                yield from _cut_into_bands(band, byte_limit)
            else:
                yield band


def _count_row_bytes(tensor: Tensor) -> int:
    """Returns the bytes that a row takes in the target or in the source, whichever is more.

    A column slice's rows are as far apart in the source as the whole tensor's. So all the column
    slices of one tensor are cut at the same rows, and their bands read the same ranges.
    """
    row_bytes = tensor.nbytes // tensor.shape[0]
    for piece in tensor.pieces:
        row_bytes = max(row_bytes, piece.strides[0])
    return row_bytes
