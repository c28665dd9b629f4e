"""Words a failure of the disk, with the remedy that fits it."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..errors import WriteError

_AGAIN = "the same command to go on."
_REMEDIES = {
    (errno.ENOSPC, errno.EDQUOT): f"Free some space, then run {_AGAIN}",
    (errno.EACCES, errno.EPERM, errno.EROFS): "Give this user access, or choose another path.",
    (errno.EFBIG,): "Raise `ulimit -f`, or choose a file system that takes larger files.",
    (errno.EMFILE, errno.ENFILE): "Raise `ulimit -n`, or pass fewer --workers.",
    (errno.ENOMEM,): "Pass fewer --workers.",
    (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.EAGAIN): f"Run {_AGAIN}",
}


@contextmanager
def explaining_failures(target: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        cause = f"the disk is full ({error.strerror})" if is_full else error.strerror or error
        where = f", at {error.filename}" if error.filename else ""
        remedy = "".join(f"\n{text}" for codes, text in _REMEDIES.items() if error.errno in codes)
        raise WriteError(f"writing {target} failed: {cause}{where}{remedy}") from None
