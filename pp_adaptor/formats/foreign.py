"""Names the files that are often found where a checkpoint should be."""

_STARTS = {
    b"version https://git-lfs": "the file is a Git LFS pointer, not the data\nRun `git lfs pull`.",
    b"<!doctype html": "the file is a web page\nDownload it again.",
    b"pk\x03\x04": "the file is a zip archive, such as torch.save writes",
    b"<html": "the file is a web page\nDownload it again.",
}


def what_else(head: bytes) -> str | None:
    """What a file is, by its first bytes, if that is plainly no checkpoint."""
    if not head:
        return "the file is empty\nThe job may have stopped while it was saving."
    return next((cause for start, cause in _STARTS.items() if head.lower().startswith(start)), None)
