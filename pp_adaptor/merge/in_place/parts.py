"""Cuts a file of the target into the *parts* of an upload, and has the server copy all it can.

A file is a list of *chunks*, each of some literal bytes and then a tensor's bytes. A *copy* is a
chunk that is one large range of a source object, which the server can put into a part by itself.
The chunks between two copies are a *stretch*, whose bytes must be sent.

Every part but the last must have 5 MiB, but a stretch is often only the few bytes of a pickle that
come between two tensors. Padding it to 5 MiB with those tensors' bytes would mean sending a third
of a checkpoint. So it goes into a *joint*: a part made of the end of the preceding copy and then
the stretch. sending.py has the server assemble a joint.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from math import ceil

from msgspec import Struct

from ...formats.alignment import FileRange, find_source_range
from ...formats.output import OutputFile
from ...model.tensor import Tensor
from ...model.values import BLOCK_BYTES
from ...storage.s3_uploads import LEAST_PART_BYTES, MOST_PARTS
from ...storage.urls import S3
from ..chunks import Chunk, cut_chunk, make_literal_chunk

_USUAL_COPY_BYTES = 1 << 26


class Part(Struct, frozen=True):
    """A part's bytes are those of its copy, if it has one, and then those that are sent."""

    file_number: int
    number: int
    copy: Chunk | None
    sent_chunks: list[Chunk]

    @property
    def chunks(self) -> list[Chunk]:
        return [self.copy, *self.sent_chunks] if self.copy else self.sent_chunks

    @property
    def size(self) -> int:
        return sum(chunk.size for chunk in self.chunks)

    @property
    def sent_size(self) -> int:
        return sum(chunk.size for chunk in self.sent_chunks)


@dataclass
class _Section:
    """A section is a copy with the stretch after it. A file's first section has no copy."""

    copy: Chunk | None
    stretch: list[Chunk] = field(default_factory=list)

    @property
    def chunks(self) -> list[Chunk]:
        return [self.copy, *self.stretch] if self.copy else self.stretch

    @property
    def stretch_size(self) -> int:
        return sum(chunk.size for chunk in self.stretch)


def plan_parts(file_number: int, file: OutputFile, can_copy: bool) -> list[Part]:
    """Returns a file's parts. They depend only on the arguments, so any run can resume them."""
    # A very large file needs larger parts, to stay within the limit on their number.
    least_bytes = max(LEAST_PART_BYTES, ceil(file.size / (MOST_PARTS - 1)))
    sections = [_Section(copy=None)]
    for chunk in _list_chunks(file_number, file):
        if can_copy and _is_worth_copying(chunk, least_bytes):
            sections.append(_Section(chunk))
        else:
            sections[-1].stretch.append(chunk)
    _fill_first_stretch(sections, least_bytes)

    parts: list[Part] = []
    for section in sections:
        is_last = section is sections[-1]
        for copy, sent_chunks in _cut_section(section, least_bytes, is_last):
            parts.append(Part(file_number, len(parts) + 1, copy, sent_chunks))
    return parts


def _list_chunks(file_number: int, file: OutputFile) -> Iterator[Chunk]:
    """Yields chunks that have either literal bytes or a tensor, and that are not empty."""
    offset = 0
    for item in _join_neighbouring_ranges(file.parts):
        if isinstance(item, bytes):
            chunk = make_literal_chunk(file_number, offset, item)
        else:
            chunk = Chunk(file_number, offset, b"", item)
        if chunk.size:
            yield chunk
        offset += chunk.size


def _join_neighbouring_ranges(items: Iterable[bytes | Tensor]) -> list[bytes | Tensor]:
    """Merges consecutive tensors that are adjacent in the source file too, as in safetensors."""
    joined_items: list[bytes | Tensor] = []
    last_range = None
    for item in items:
        if item == b"":
            continue
        new_range = find_source_range(item) if isinstance(item, Tensor) else None
        if last_range and new_range and new_range.follows(last_range):
            new_range = last_range._replace(size=last_range.size + new_range.size)
            joined_items[-1] = new_range.tensor
        else:
            joined_items.append(item)
        last_range = new_range
    return joined_items


def _is_worth_copying(chunk: Chunk, least_bytes: int) -> bool:
    # Amazon S3 copies a range only from an object that is larger than the minimum part size.
    if chunk.size <= least_bytes:
        return False
    source_range = find_source_range(chunk.tensor)
    return source_range is not None and source_range.path.startswith(f"{S3}://")


def _fill_first_stretch(sections: list[_Section], least_bytes: int) -> None:
    """Lengthens a short stretch at the file's start, which has no copy before it to join."""
    first = sections[0]
    while len(sections) > 1 and 0 < first.stretch_size < least_bytes:
        second = sections[1]
        missing_bytes = least_bytes - first.stretch_size
        if second.copy and second.copy.size - missing_bytes >= least_bytes:
            start, second.copy = _cut_copy(second.copy, missing_bytes)
            first.stretch.append(start)
        else:
            first.stretch += second.chunks
            del sections[1]


def _cut_section(
    section: _Section, least_bytes: int, is_last: bool
) -> Iterator[tuple[Chunk | None, list[Chunk]]]:
    """Yields the copy and the sent chunks of each part."""
    copy = section.copy
    needs_joint = not is_last and 0 < section.stretch_size < least_bytes
    if copy and needs_joint:
        joined_copy = copy
        if copy.size >= 2 * least_bytes:  # The server copies a joint twice, so it is kept short.
            copy, joined_copy = _cut_copy(copy, copy.size - least_bytes)
            yield from ((piece, []) for piece in _divide_copy(copy, least_bytes))
        yield joined_copy, section.stretch
        return
    if copy:
        yield from ((piece, []) for piece in _divide_copy(copy, least_bytes))
    for chunks in _divide_stretch(section.stretch, least_bytes):
        yield None, chunks


def _divide_copy(copy: Chunk, least_bytes: int) -> Iterator[Chunk]:
    """Divides a long copy, so that no request takes long and an interruption loses little."""
    piece_bytes = max(_USUAL_COPY_BYTES, least_bytes)
    while copy.size >= piece_bytes + least_bytes:
        piece, copy = _cut_copy(copy, piece_bytes)
        yield piece
    yield copy


def _cut_copy(copy: Chunk, first_size: int) -> tuple[Chunk, Chunk]:
    all_bytes = find_copied_range(copy).tensor
    first, second = all_bytes.cut(0, [first_size, copy.size - first_size])
    return (
        Chunk(copy.file_number, copy.offset, b"", first),
        Chunk(copy.file_number, copy.offset + first_size, b"", second),
    )


def find_copied_range(copy: Chunk) -> FileRange:
    source_range = find_source_range(copy.tensor)
    if source_range is None:
        raise ValueError("the chunk is no range of a source file")
    return source_range


def _divide_stretch(stretch: list[Chunk], least_bytes: int) -> Iterator[list[Chunk]]:
    """Yields the chunks of each part. A remainder that is too short joins the previous part."""
    bytes_left = sum(chunk.size for chunk in stretch)
    part_chunks: list[Chunk] = []
    part_size = 0
    for chunk in stretch:
        for band in cut_chunk(chunk, BLOCK_BYTES):
            part_chunks.append(band)
            part_size += band.size
            bytes_left -= band.size
            if part_size >= least_bytes and bytes_left >= least_bytes:
                yield part_chunks
                part_chunks = []
                part_size = 0
    if part_chunks:
        yield part_chunks
