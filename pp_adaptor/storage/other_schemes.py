"""Reads from the Hugging Face Hub and other clouds, with fsspec. remote.py defines the terms.

Each scheme's own library finds its credentials and repeats failed requests. Its messages can quote
a signed URL, so an error here is worded from the exception's class alone.
"""

from __future__ import annotations

import errno
import os
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from ..errors import InputError, StorageFailure
from .remote import FOLDER, Entry, make_stamp

PACKAGE_BY_SCHEME = {"hf": "pp-adapt[hub]", "gs": "gcsfs", "az": "adlfs", "oss": "ossfs"}
"""fsspec's other schemes are left out: they are not object stores, or follow URLs in files."""

_VERSION_FIELDS = ("blob_id", "etag", "ETag", "generation", "last_modified", "LastModified")


@cache
def _open_file_system(scheme: str, process_id: int) -> Any:
    """`process_id` is only part of the cache's key, so that a forked worker gets its own."""
    import fsspec

    return fsspec.filesystem(scheme, skip_instance_cache=True)


class FsspecStorage:
    """This implements `RemoteStorage`. On the Hub, the "bucket" is the organisation."""

    def __init__(self, scheme: str, bucket: str) -> None:
        self._scheme = scheme
        self._bucket = bucket

    def list_folder(self, key: str) -> dict[str, Entry]:
        path = self._make_path(key)
        try:
            with self._using_file_system(key) as file_system:
                items = file_system.ls(path, detail=True, refresh=True)
        except FileNotFoundError:
            return {}
        entries = {}
        for item in items:
            item_path = item["name"].strip("/")
            # Listing a file returns the file itself, so we keep only paths below the folder.
            if item_path.count("/") > path.count("/"):
                entries[posixpath.basename(item_path)] = _make_entry(item)
        return entries

    def list_below(self, key: str) -> dict[str, Entry]:
        entries = {}
        for name, entry in self.list_folder(key).items():
            if not entry.is_folder:
                entries[name] = entry
                continue
            for inner_key, inner_entry in self.list_below(posixpath.join(key, name)).items():
                entries[f"{name}/{inner_key}"] = inner_entry
        return entries

    def describe_object(self, key: str) -> Entry | None:
        folder_key, name = posixpath.split(key)
        if self._scheme == "hf" and not folder_key:  # This is a repository, and so no file.
            return None
        return self.list_folder(folder_key).get(name)

    def read_range(self, key: str, start: int, stop: int) -> bytes:
        with (
            self._using_file_system(key) as file_system,
            file_system.open(self._make_path(key), "rb", cache_type="none") as file,
        ):
            file.seek(start)
            data: bytes = file.read(stop - start)
        return data

    def _make_path(self, key: str) -> str:
        return f"{self._bucket}/{key}".removesuffix("/")

    @contextmanager
    def _using_file_system(self, key: str) -> Iterator[Any]:
        url = f"{self._scheme}://{self._make_path(key)}"
        try:
            yield _open_file_system(self._scheme, os.getpid())
        except ImportError:
            package = PACKAGE_BY_SCHEME[self._scheme]
            raise InputError(f"{url}: this scheme needs a client\nInstall {package}.") from None
        except (FileNotFoundError, NotADirectoryError):
            raise FileNotFoundError(errno.ENOENT, "no such object", url) from None
        except Exception as error:  # Each library has its own classes of errors.
            cause = f"it cannot be read ({type(error).__name__})"
            raise StorageFailure.at_url(url, cause) from None


def _make_entry(item: dict[str, Any]) -> Entry:
    if item["type"] == "directory":
        return FOLDER
    versions = [str(item.get(field)) for field in _VERSION_FIELDS]
    return Entry(item["size"], stamp=make_stamp(*versions))
