"""One thing that appears whole at a path: a checkpoint's folder, or a file with its companions."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import msgspec

from ..errors import InputError
from ..formats.manifest import MANIFEST, Manifest, read_manifest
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


def refuse_overlap(target: Path, sources: Iterable[Path], flag: str = "the target") -> None:
    """By identity on disk, which links, bind mounts and letter case cannot hide."""
    own, above = _identities([target]), _identities(target.parents)
    for source in _with_folders_between(sources):
        identity = _identities([source])
        if identity & own:
            how = "is"
        elif identity & above:
            how = "lies inside"
        elif own and own & _identities({*source.parents, *source.resolve().parents}):
            how = "holds"
        else:
            continue
        raise InputError(
            f"{flag} {target} {how} the source {source}\n"
            "The source is never touched. Choose a path beside it."
        )


def _identities(paths: Iterable[Path]) -> set[tuple[int, int]]:
    stats = (path.stat() for path in paths if path.exists())
    return {(stat.st_dev, stat.st_ino) for stat in stats}


def _with_folders_between(sources: Iterable[Path]) -> list[Path]:
    """A folder between a source and one of its files may be a link to somewhere else."""
    given = dict.fromkeys(sources)
    folders = dict.fromkeys(folder for source in given for folder in source.parents)
    return [*given, *(folder for folder in folders if any(p in given for p in folder.parents))]


@dataclass(frozen=True)
class Delivery:
    path: Path
    files: Sequence[OutputFile]
    manifest: Manifest
    """Its digest and its files are filled in when it is written."""
    fingerprints: Fingerprints
    is_file: bool = False

    @property
    def names(self) -> list[str]:
        return names_of(self.path, self.is_file)

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    def root(self, parent: Path) -> Path:
        """Where its files lie, if it is put in `parent`."""
        return parent if self.is_file else parent / self.path.name

    def manifest_path(self, parent: Path) -> Path:
        return parent / self.names[0] if self.is_file else self.root(parent) / MANIFEST

    @cached_property
    def digest(self) -> str:
        """Equal digests mean equal bytes, whatever options led to them."""
        digest = hashlib.blake2b(msgspec.msgpack.encode(self.fingerprints), digest_size=16)
        for file in self.files:
            digest.update(msgspec.msgpack.encode((file.path, file.parts)))
        return digest.hexdigest()

    def _own_manifest(self) -> Manifest | None:
        try:
            found = read_manifest(self.manifest_path(self.path.parent))
        except (InputError, OSError):
            return None
        return found if found.conversion == self.digest else None

    def is_there(self, checksum: bool) -> bool:
        """Whether this same conversion is at the path, whole."""
        found, root = self._own_manifest(), self.root(self.path.parent)
        if found is None or (checksum and not all(f.crc32 for f in found.files.values())):
            return False
        paths = ((root / file.path, file.size) for file in self.files)
        return all(path.is_file() and path.stat().st_size == size for path, size in paths)

    def refuse_other(self) -> None:
        """Raises if putting this in place would replace anything."""
        if self.is_file and not self.path.exists() and self._own_manifest():
            return  # The companions of a run that was killed before its last rename.
        for path in (self.path.parent / name for name in self.names):
            is_empty_folder = not self.is_file and path.is_dir() and not any(path.iterdir())
            if os.path.lexists(path) and not is_empty_folder:
                raise InputError(
                    f"{path} exists, and is not the whole result of this conversion\n"
                    "Choose another path, or pass --overwrite to replace it."
                )
