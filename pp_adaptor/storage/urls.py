"""Defines the `Url`, which names an object or a folder in remote storage as a Path would a file.

Each query to such storage is a round trip. So a URL caches the folder *listings* that it has
fetched, and shares them with every URL that is derived from it. It thus shows the storage as it was
at the first query. `refresh` returns a URL with an empty cache.
"""

from __future__ import annotations

import errno
import posixpath
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import PurePath, PurePosixPath

from .other_schemes import FsspecStorage
from .remote import FOLDER, Entry, RemoteStorage
from .s3 import S3Bucket

S3 = "s3"
_NAMES_THAT_NO_PATH_CAN_HAVE = ("", ".", "..")

Listing = dict[str, Entry]


@dataclass
class _Memory:
    """This caches listings and objects' entries, for a URL and all those derived from it."""

    listing_by_key: dict[str, Listing] = field(default_factory=dict)
    object_by_key: dict[str, Entry | None] = field(default_factory=dict)


@dataclass(frozen=True, order=True)
class Url:
    """A URL is `scheme://bucket/key`. The key is not escaped, and may hold any character."""

    scheme: str
    bucket: str
    key: str
    _memory: _Memory = field(default_factory=_Memory, compare=False, repr=False)

    @classmethod
    def from_text(cls, text: str) -> Url:
        scheme, _, rest = text.partition("://")
        bucket, _, key = rest.partition("/")
        return cls(scheme, bucket, key)

    def __str__(self) -> str:
        return f"{self.scheme}://{self.bucket}/{self.key}".removesuffix("/")

    def __truediv__(self, name: str | PurePath) -> Url:
        return self._with_key(PurePosixPath(self.key, str(name).lstrip("/")))

    def _with_key(self, key: PurePosixPath) -> Url:
        return replace(self, key="/".join(key.parts))

    @property
    def name(self) -> str:
        return posixpath.basename(self.key)

    @property
    def stem(self) -> str:
        return PurePosixPath(self.key).stem

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.key).suffix

    @property
    def parent(self) -> Url:
        return replace(self, key=posixpath.dirname(self.key))

    @property
    def parents(self) -> list[Url]:
        return [self._with_key(key) for key in PurePosixPath(self.key).parents]

    def with_name(self, name: str) -> Url:
        return self.parent / name

    def with_suffix(self, suffix: str) -> Url:
        return self.with_name(self.stem + suffix)

    def resolve(self) -> Url:
        """Returns the URL itself, since remote storage has no links."""
        return self

    def is_symlink(self) -> bool:
        return False

    def refresh(self) -> Url:
        return replace(self, _memory=_Memory())

    @property
    def storage(self) -> RemoteStorage:
        if self.scheme == S3:
            return S3Bucket(self.bucket)
        return FsspecStorage(self.scheme, self.bucket)

    def exists(self) -> bool:
        return self._find_entry() is not None

    def is_dir(self) -> bool:
        entry = self._find_entry()
        return entry is not None and entry.is_folder

    def is_file(self) -> bool:
        entry = self._find_entry()
        return entry is not None and not entry.is_folder

    def stat(self) -> Entry:
        entry = self._find_entry()
        if entry is None:
            raise FileNotFoundError(errno.ENOENT, "no such object", str(self))
        return entry

    def _find_entry(self) -> Entry | None:
        memory = self._memory
        if self.key and self.parent.key in memory.listing_by_key:
            return memory.listing_by_key[self.parent.key].get(self.name)
        # We do not list the parent, since it may be vast, or this user may not be allowed to.
        if self.list_entries() or not self.key:
            return FOLDER
        if self.key not in memory.object_by_key:
            memory.object_by_key[self.key] = self.storage.describe_object(self.key)
        return memory.object_by_key[self.key]

    def list_entries(self) -> Listing:
        """Returns what lies directly in this folder. A folder that does not exist is empty."""
        listing_by_key = self._memory.listing_by_key
        if self.key not in listing_by_key:
            listing = self.storage.list_folder(self.key)
            for name in _NAMES_THAT_NO_PATH_CAN_HAVE:
                listing.pop(name, None)
            listing_by_key[self.key] = listing
        return listing_by_key[self.key]

    def iterdir(self) -> Iterator[Url]:
        return (self / name for name in self.list_entries())

    def list_files_below(self) -> dict[str, Url]:
        """Returns the objects at any depth, by relative name, and caches every folder's listing."""
        listing_by_key = _arrange_in_folders(self.key, self.storage.list_below(self.key))
        self._memory.listing_by_key.update(listing_by_key)
        files = {}
        for folder_key, listing in listing_by_key.items():
            for name, entry in listing.items():
                if not entry.is_folder:
                    key = posixpath.join(folder_key, name)
                    files[key.removeprefix(self.key).lstrip("/")] = replace(self, key=key)
        return files

    def read_bytes(self) -> bytes:
        entry = self.stat()
        if entry.is_folder:
            raise IsADirectoryError(errno.EISDIR, "it is a folder", str(self))
        if entry.st_size == 0:
            return b""
        return self.storage.read_range(self.key, 0, entry.st_size)


def _arrange_in_folders(root_key: str, entry_by_name: Mapping[str, Entry]) -> dict[str, Listing]:
    """Returns a listing for each folder, by its key.

    An object with a name such as `../a` is left out. As a side file, it would otherwise be copied
    to a place outside the target.
    """
    listing_by_key: dict[str, Listing] = {root_key: {}}
    for relative_name, entry in entry_by_name.items():
        *folder_names, file_name = relative_name.split("/")
        if any(name in _NAMES_THAT_NO_PATH_CAN_HAVE for name in folder_names):
            continue
        folder_key = root_key
        for name in folder_names:
            listing_by_key[folder_key][name] = FOLDER
            folder_key = posixpath.join(folder_key, name)
            listing_by_key.setdefault(folder_key, {})
        if file_name not in _NAMES_THAT_NO_PATH_CAN_HAVE:
            listing_by_key[folder_key].setdefault(file_name, entry)
    return listing_by_key
