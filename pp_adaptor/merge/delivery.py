"""One thing that appears whole at a path: a checkpoint's folder, or a file with its companions."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import msgspec

from ..errors import InputError
from ..formats.file_kinds import holds_tensors
from ..formats.manifest import MANIFEST, Manifest, crc32_of, read_manifest
from ..formats.output import OutputFile
from ..model.fingerprints import Fingerprints


def names_of(path: Path, is_file: bool) -> list[str]:
    """What a target occupies in its parent folder. The last is the one whose presence counts."""
    if not path.name:
        raise InputError(f"the target {path} holds the source\nChoose a path beside it.")
    if not is_file:
        return [path.name]
    optimizer = [f"{path.stem}.pdopt"] if path.suffix.lower() == ".pdparams" else []
    return [f"{path.name}.{MANIFEST}", *optimizer, path.name]


@dataclass(frozen=True)
class Origin:
    """The files that a delivery is made from."""

    roots: Sequence[Path]
    fingerprints: Fingerprints
    loose: frozenset[str] = frozenset()
    """The paths of logs and the like, which may change while the run goes on."""
    watched: Path | None = None
    """The folder in which `watch` found it."""

    @cached_property
    def fixed(self) -> Fingerprints:
        return {path: mark for path, mark in self.fingerprints.items() if path not in self.loose}


@dataclass(frozen=True)
class Delivery:
    path: Path
    lay_out: Callable[[], Sequence[OutputFile]]
    manifest: Manifest
    """Its digest and its files are filled in when it is written."""
    origin: Origin
    is_file: bool = False

    @cached_property
    def files(self) -> Sequence[OutputFile]:
        return self.lay_out()

    @property
    def names(self) -> list[str]:
        return names_of(self.path, self.is_file)

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @cached_property
    def fixed_files(self) -> list[OutputFile]:
        return [file for file in self.files if file.copy_of not in self.origin.loose]

    @property
    def loose_files(self) -> list[OutputFile]:
        return [file for file in self.files if file.copy_of in self.origin.loose]

    def root(self, parent: Path) -> Path:
        """Where its files lie, if it is put in `parent`."""
        return parent if self.is_file else parent / self.path.name

    def manifest_path(self, parent: Path) -> Path:
        return parent / self.names[0] if self.is_file else self.root(parent) / MANIFEST

    @cached_property
    def digest(self) -> str:
        """Equal digests mean equal contents, whatever options led to them."""
        return _digest(map(msgspec.msgpack.encode, _plan(self.origin.fixed, self.fixed_files)))

    @cached_property
    def watch_marks(self) -> dict[str, str]:
        """What lets `watch` know its output once the folder that holds them both is renamed."""
        if self.origin.watched is None:
            return {}
        folder = msgspec.json.encode(str(self.origin.watched)).strip(b'"')
        texts = map(msgspec.json.encode, _plan(self.origin.fixed, self.fixed_files))
        return {
            "watched_folder": os.path.relpath(self.origin.watched, self.path.parent),
            "watched_conversion": _digest(text.replace(folder, b"") for text in texts),
        }

    def _own_manifest(self) -> Manifest | None:
        try:
            found = read_manifest(self.manifest_path(self.path.parent))
        except (InputError, OSError):
            return None
        mark = "watched_conversion"
        if found.conversion == self.digest or found.source.get(mark, 0) == self.watch_marks.get(
            mark
        ):
            return found
        # Version 0.1.0 counted the loose files too.
        with_loose = map(msgspec.msgpack.encode, _plan(self.origin.fingerprints, self.files))
        return found if self.origin.loose and found.conversion == _digest(with_loose) else None

    def is_there(self, checksum: bool) -> bool:
        """Whether this same conversion is at the path, whole, and with any checksums right."""
        found, root = self._own_manifest(), self.root(self.path.parent)
        if found is None or (checksum and not all(f.crc32 for f in found.files.values())):
            return False

        def is_whole(file: OutputFile) -> bool:
            path, record = root / file.path, found.files.get(file.path)
            if record is None or not path.is_file() or path.stat().st_size != record.size:
                return False
            return record.crc32 is None or record.crc32 == crc32_of(path)

        return not self._has_other_ranks(found) and all(map(is_whole, self.fixed_files))

    def _has_other_ranks(self, manifest: Manifest) -> bool:
        kinds = {re.sub(r"\d+", "#", name) for name in manifest.files if holds_tensors(name)}
        paths = () if self.is_file else self.path.rglob("*")
        added = {path.relative_to(self.path).as_posix() for path in paths} - manifest.files.keys()
        return any(re.sub(r"\d+", "#", name) in kinds for name in added)

    def occupants(self) -> list[Path]:
        """What putting this in place would replace."""
        if self.is_file and not self.path.exists() and self._own_manifest():
            return []  # The companions of a run that was killed before its last rename.
        if not self.is_file and self.path.is_dir() and not any(self.path.iterdir()):
            return []
        return [path for name in self.names if os.path.lexists(path := self.path.parent / name)]

    def refuse_occupants(self) -> None:
        for path in self.occupants()[::-1]:
            raise InputError(
                f"{path} exists, and holds something other than this whole conversion\n"
                "Move it away, or choose another path.\nOr pass --overwrite to replace it."
            )


def _plan(fingerprints: Fingerprints, files: Iterable[OutputFile]) -> list[object]:
    """Fillers do not count, so that a target of version 0.1.0, which has none, is still known."""
    return [fingerprints, *((file.path, file.unpadded or file.parts) for file in files)]


def _digest(encoded: Iterable[bytes]) -> str:
    digest = hashlib.blake2b(digest_size=16)
    for data in encoded:
        digest.update(data)
    return digest.hexdigest()
