"""Runs in a worker that writes the target, and answers each *order* with a *receipt*.

An order holds one task, which is to write some of the target's bytes. There is a kind of order for
each kind of storage: a local disk, a bucket, and a file system that allows only sequential writes.
"""

from __future__ import annotations

import errno
import traceback

import msgspec

from ..errors import InputError, StorageFailure
from .copying import fill_files
from .in_place.sending import SendingOrder, send_parts
from .in_place.streaming import StreamingOrder, stream_file
from .orders import Order, OsFailure, Receipt

_AnyOrder = Order | SendingOrder | StreamingOrder
_DECODER = msgspec.msgpack.Decoder(_AnyOrder)


def execute_order(encoded_order: bytes) -> bytes:
    """Does the order's task and returns the encoded receipt, which also reports any failure.

    Both messages are bytes, so that a pipe or a cluster can carry them alike.
    """
    order: _AnyOrder = _DECODER.decode(encoded_order)
    task_number = order.task_number
    try:
        receipt = _do_task(order)
    except InputError as error:
        receipt = Receipt(task_number, problems=error.problems)
    except StorageFailure as error:
        receipt = Receipt(task_number, storage_problems=error.problems)
    except OSError as error:
        failure = OsFailure(error.errno, error.strerror, error.filename)
        receipt = Receipt(task_number, os_error=failure)
    except MemoryError:
        failure = OsFailure(errno.ENOMEM, "memory ran out", filename=None)
        receipt = Receipt(task_number, os_error=failure)
    except Exception:  # The error is sent as text, since the parent may be on another machine.
        receipt = Receipt(task_number, traceback=traceback.format_exc())
    return msgspec.msgpack.encode(receipt)


def _do_task(order: _AnyOrder) -> Receipt:
    if isinstance(order, SendingOrder):
        return send_parts(order)
    if isinstance(order, StreamingOrder):
        return stream_file(order)
    return fill_files(order)
