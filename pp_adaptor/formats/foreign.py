"""This module recognises files that often lie where a checkpoint should be, by how they start."""

HEAD_BYTES = 64
"""This many bytes from the start of a file are enough to recognise it."""

# The starts are in lower case, because HTML may be in either.
_MESSAGE_BY_START = {
    b"version https://git-lfs": "the file is a Git LFS pointer, not the data\nRun `git lfs pull`.",
    b"<!doctype html": "the file is a web page\nDownload it again.",
    b"<html": "the file is a web page\nDownload it again.",
    b"pk\x03\x04": "the file is a zip archive, such as torch.save writes",
}


def describe_foreign_file(head: bytes) -> str | None:
    """Returns an error message if a file that starts so is plainly no checkpoint, or else None."""
    if not head:
        return "the file is empty\nThe job may have stopped while it was saving."
    for start, message in _MESSAGE_BY_START.items():
        if head.lower().startswith(start):
            return message
    return None
