"""Runs in a worker, and stores some parts of the target's files in their multipart uploads.

A *part* consists of a *copy* (a range of a source object that the server copies), or of chunks
whose bytes we build and send, or of both. A part with both is a *joint* (see parts.py). The worker
builds one part's bytes after another, while threads wait for the server.
"""

from __future__ import annotations

import secrets
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor

from msgspec import Struct

from ...model.values import Reader
from ...storage.s3 import S3Bucket
from ...storage.s3_uploads import StoredPart, Upload, delete_version, start_upload
from ...storage.urls import Url
from ..checksums import compute_partial_crc
from ..chunks import Chunk
from ..orders import Receipt
from .filling import make_bytes, make_bytes_in_bands
from .parts import Part, find_copied_range

JOINT_PREFIX = "joint-"

_THREAD_COUNT = 6
_MOST_WAITING_BYTES = 24 << 20
"""A worker builds no further part while more than this many bytes are still being sent."""


class FileInUpload(Struct, frozen=True):
    size: int
    upload: Upload | None
    """This is None if an earlier run has finished the file."""


class SendingOrder(Struct, frozen=True, tag="send"):
    task_number: int
    missing_parts: list[Part]
    stored_parts: list[Part]
    """An earlier run sent these. They are read again for checksums, or to count cast overflows."""
    files: dict[int, FileInUpload]
    workspace: str
    wants_checksums: bool


def send_parts(order: SendingOrder) -> Receipt:
    with Reader() as reader, ThreadPoolExecutor(_THREAD_COUNT) as threads:
        sender = _Sender(order, reader, threads)
        try:
            for part in order.missing_parts:
                sender.send_part(part)
            for part in order.stored_parts:
                sender.read_through(part.chunks)
            sender.wait_for_all_parts()
        finally:
            threads.shutdown(cancel_futures=True)
    size = sum(part.size for part in order.missing_parts)
    return Receipt(order.task_number, size, sender.partial_crcs, reader.overflowed)


class _Sender:
    def __init__(self, order: SendingOrder, reader: Reader, threads: ThreadPoolExecutor) -> None:
        self.partial_crcs = dict.fromkeys(order.files, 0)
        self._order = order
        self._reader = reader
        self._threads = threads
        self._requests: deque[tuple[Future[None], int]] = deque()
        """These are the parts that the threads have not finished, each with the bytes to send."""

    def send_part(self, part: Part) -> None:
        while sum(size for _, size in self._requests) > _MOST_WAITING_BYTES:
            self._wait_for_oldest_part()
        data = make_bytes(self._reader, part.sent_chunks)
        self._requests.append((self._threads.submit(self._store_part, part, data), len(data)))
        if part.sent_chunks:
            self._add_to_checksum(part.sent_chunks[0], data)
        if part.copy and self._order.wants_checksums:
            self.read_through([part.copy])

    def read_through(self, chunks: list[Chunk]) -> None:
        """Reads chunks without sending them, to compute their checksum and count overflows."""
        for first_chunk, data in make_bytes_in_bands(self._reader, chunks):
            self._add_to_checksum(first_chunk, data)

    def wait_for_all_parts(self) -> None:
        while self._requests:
            self._wait_for_oldest_part()

    def _wait_for_oldest_part(self) -> None:
        future, _ = self._requests.popleft()
        future.result()

    def _add_to_checksum(self, first_chunk: Chunk, data: bytearray) -> None:
        if self._order.wants_checksums:
            number = first_chunk.file_number
            file_size = self._order.files[number].size
            self.partial_crcs[number] ^= compute_partial_crc(data, first_chunk.offset, file_size)

    def _store_part(self, part: Part, data: bytearray) -> None:
        upload = self._order.files[part.file_number].upload
        if upload is None:
            raise ValueError("a part is missing from a finished file")
        if part.copy is None:
            upload.send_part(part.number, data)
        elif not data:
            copy_into_part(upload, part.number, part.copy)
        else:
            scratch = Url.from_text(self._order.workspace) / (JOINT_PREFIX + secrets.token_hex(8))
            _store_joint(upload, part.number, part.copy, data, scratch)


def copy_into_part(upload: Upload, number: int, copy: Chunk) -> StoredPart:
    path, start, size = find_copied_range(copy)
    source = Url.from_text(path)
    return upload.copy_part(number, source.bucket, source.key, range(start, start + size))


def start_scratch_upload(scratch: Url) -> Upload:
    """Starts a temporary upload, and writes an empty object under the same key.

    A later run finds that object in a listing, and so can abort the upload.
    """
    S3Bucket(scratch.bucket).write_object(scratch.key, b"")
    return start_upload(scratch.bucket, scratch.key)


def _store_joint(upload: Upload, number: int, copy: Chunk, data: bytearray, scratch: Url) -> None:
    """Stores a part that consists of a copied range and then `data`, which is short.

    Only an upload's last part may be short. So we build a scratch object with `data` as its last
    part, and have the server copy that whole object into the real upload.
    """
    scratch_upload = start_scratch_upload(scratch)
    copied_part = copy_into_part(scratch_upload, 1, copy)
    sent_part = scratch_upload.send_part(2, data)
    version = scratch_upload.complete({1: copied_part, 2: sent_part})
    upload.copy_part(number, scratch.bucket, scratch.key, range(copy.size + len(data)))
    if version:
        delete_version(scratch.bucket, scratch.key, version)
    S3Bucket(scratch.bucket).delete_object(scratch.key)
