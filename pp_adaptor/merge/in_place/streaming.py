"""Runs in a worker, and writes one whole file of the target from its start to its end."""

from __future__ import annotations

from contextlib import ExitStack
from pathlib import Path

from msgspec import Struct

from ...model.values import Reader
from ...storage.writing import writing_in_order
from ..checksums import compute_partial_crc
from ..orders import Receipt
from ..tasks import Task
from .filling import make_bytes_in_bands


class StreamingOrder(Struct, frozen=True, tag="stream"):
    task: Task
    """The task holds all the chunks of one file, and its number is the file's number."""
    path: str | None
    """This is None if the file is finished, and is only read for its checksum or overflow count."""
    wants_checksums: bool

    @property
    def task_number(self) -> int:
        return self.task.number


def stream_file(order: StreamingOrder) -> Receipt:
    file_size = order.task.size
    crc = 0
    with Reader() as reader, ExitStack() as stack:
        file = stack.enter_context(writing_in_order(Path(order.path))) if order.path else None
        for first_chunk, data in make_bytes_in_bands(reader, order.task.chunks):
            if file:
                file.write(data)
            if order.wants_checksums:
                crc ^= compute_partial_crc(data, first_chunk.offset, file_size)
    written_bytes = file_size if order.path else 0
    return Receipt(order.task_number, written_bytes, {order.task_number: crc}, reader.overflowed)
