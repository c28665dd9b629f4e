"""Provides operations like those of `os` and `os.path`, for both local paths and URLs.

As in `os.path`, checks such as `exists` never raise for a local path. For a URL they raise if the
storage cannot be reached, since a failed request must not look like a missing file.
"""

from __future__ import annotations

import filecmp
import io
import os
import posixpath
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from .ranges import RemoteFile
from .urls import Url

Location = Path | Url
LocationT = TypeVar("LocationT", bound=Location)
ItemT = TypeVar("ItemT")
ResultT = TypeVar("ResultT")

REQUESTS_SIDE_BY_SIDE = 16
_COMPARED_BYTES = 1 << 20


def is_url(text: str) -> bool:
    """Tells whether `str(location)` is a URL's. The text of a Path never contains `://`."""
    return "://" in text


def locate(text: str) -> Location:
    """Parses the result of `str(location)`. Never pass it text that has come from a checkpoint."""
    return Url.from_text(text) if is_url(text) else Path(text)


def locate_all(texts: Iterable[str]) -> dict[str, Location]:
    """Calls `locate` for many files, and fetches one fresh listing of each remote folder."""
    locations: dict[str, Location] = {}
    remote_folders: dict[Url, Url] = {}
    for text in texts:
        location = locate(text)
        if isinstance(location, Url):
            # Files in one folder derive from the same Url object, so that they share its listing.
            folder = remote_folders.setdefault(location.parent, location.parent)
            location = folder / location.name
        locations[text] = location
    map_side_by_side(Url.list_entries, list(remote_folders))
    return locations


def map_side_by_side(function: Callable[[ItemT], ResultT], items: Sequence[ItemT]) -> list[ResultT]:
    """Maps a function over the items in threads. It is for functions that wait for storage."""
    if len(items) <= 1:
        return [function(item) for item in items]
    with ThreadPoolExecutor(REQUESTS_SIDE_BY_SIDE) as threads:
        return list(threads.map(function, items))


def refresh(location: Location) -> Location:
    """Returns the same location, without the listings that a URL has cached."""
    return location.refresh() if isinstance(location, Url) else location


def exists(location: Location) -> bool:
    return location.exists() if isinstance(location, Url) else os.path.exists(location)


def is_name_taken(location: Location) -> bool:
    """Tells whether the location exists, and counts a broken link as existing."""
    return location.exists() if isinstance(location, Url) else os.path.lexists(location)


def is_file(location: Location) -> bool:
    return location.is_file() if isinstance(location, Url) else os.path.isfile(location)


def is_folder(location: Location) -> bool:
    return location.is_dir() if isinstance(location, Url) else os.path.isdir(location)


def is_link(location: Location) -> bool:
    return isinstance(location, Path) and os.path.islink(location)


def is_readable(location: Location) -> bool:
    """Tells whether this user may read the location. For a URL, only reading would show it."""
    return isinstance(location, Url) or os.access(location, os.R_OK)


def follow_links(location: Location) -> Location:
    """Resolves links as `Path.resolve` does, but does not raise for a loop of links."""
    return location if isinstance(location, Url) else Path(os.path.realpath(location))


def is_same_place(first: Location, second: Location) -> bool:
    if isinstance(first, Url) or isinstance(second, Url):
        return first == second
    return first.samefile(second)


def is_within(location: Location, folder: Location) -> bool:
    """Tells by the names alone whether a location is the folder, or lies in it."""
    return location == folder or folder in location.parents


def name_relatively(location: Location | str, start: Location | str) -> str:
    """Returns a location's path relative to `start`, or its full text if it is in other storage."""
    text = str(location)
    start_text = str(start)
    if not is_url(text) and not is_url(start_text):
        return os.path.relpath(text, start_text)
    scheme_and_bucket = text.split("/")[:3]
    if scheme_and_bucket != start_text.split("/")[:3]:
        return text
    return posixpath.relpath(f"/{text}", f"/{start_text}")


def list_names(folder: Location) -> list[str]:
    return list(folder.list_entries()) if isinstance(folder, Url) else os.listdir(folder)


def list_files_below(folder: Location) -> dict[str, Location]:
    """Returns the files at any depth, by relative name. No link to a folder is followed."""
    if isinstance(folder, Url):
        return dict(folder.list_files_below())
    files: dict[str, Location] = {}
    for inner_folder, _, file_names in os.walk(folder):
        for file_name in file_names:
            path = Path(inner_folder, file_name)
            files[path.relative_to(folder).as_posix()] = path
    return files


def open_for_reading(
    location: Location, buffer_bytes: int = io.DEFAULT_BUFFER_SIZE
) -> io.BufferedReader:
    raw_file = RemoteFile(location) if isinstance(location, Url) else io.FileIO(str(location))
    return io.BufferedReader(raw_file, buffer_bytes)


def measure_open_file(file: io.BufferedReader) -> int:
    """Returns the size of a file that has just been opened."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    return size


def have_same_bytes(first: Location, second: Location) -> bool:
    if isinstance(first, Path) and isinstance(second, Path):
        filecmp.clear_cache()  # The cache takes a file of the same size and mtime to be unchanged.
        return filecmp.cmp(first, second, shallow=False)
    if first.stat().st_size != second.stat().st_size:
        return False
    with open_for_reading(first) as first_file, open_for_reading(second) as second_file:
        while data := first_file.read(_COMPARED_BYTES):
            if data != second_file.read(_COMPARED_BYTES):
                return False
    return True
