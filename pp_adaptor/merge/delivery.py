"""Describes a target that is to be written, and compares it with what is already at its path.

A delivery is one output that appears atomically: either a checkpoint's folder, or a single weights
file with its companions, which are its manifest and its optimizer file. The manifest lists the
files and has a digest of the conversion, by which a later run knows that its work is done.

Files are either fixed or loose. A loose file is a log or the like, which may change while the run
goes on, and so counts in no comparison. All the others are fixed. A file's `copy_of` is the source
file that it is a plain copy of, if there is one.
"""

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
from ..formats.manifest import MANIFEST, FileRecord, Manifest, compute_crc32, read_manifest
from ..formats.output import OutputFile
from ..model.fingerprints import Fingerprints

_DIGEST_BYTES = 16


def list_target_names(path: Path, is_file: bool) -> list[str]:
    """Returns the names that a target takes in its parent folder, with its own name last.

    They are moved into place in this order, so the target is complete once the last one is there.
    """
    if not path.name:  # Only the root folder has no name.
        raise InputError(f"the target {path} holds the source\nChoose a path beside it.")
    names = []
    if is_file:
        names.append(_name_manifest_of_file(path))
        if path.suffix.lower() == ".pdparams":
            names.append(f"{path.stem}.pdopt")
    names.append(path.name)
    return names


def _name_manifest_of_file(path: Path) -> str:
    return f"{path.name}.{MANIFEST}"


@dataclass(frozen=True)
class Origin:
    """An origin is the source files that a delivery is made from."""

    roots: Sequence[Path]
    """`roots` are the folders or files that the user named as the source."""
    fingerprints: Fingerprints
    """`fingerprints` has each file's size and modification time, from when it was first read."""
    loose_paths: frozenset[str] = frozenset()
    """`loose_paths` are the source files that may change during the run, such as logs."""
    watched_folder: Path | None = None
    """`watched_folder` is the folder in which `pp-adapt watch` found the source, if it did."""

    @cached_property
    def guarded_fingerprints(self) -> Fingerprints:
        """These are the fingerprints of the files that must not change during the run."""
        return {
            path: fingerprint
            for path, fingerprint in self.fingerprints.items()
            if path not in self.loose_paths
        }


@dataclass(frozen=True)
class Delivery:
    """A delivery is a folder, or a file with its companions, that is to appear at `path`."""

    path: Path
    lay_out_files: Callable[[], Sequence[OutputFile]]
    """`lay_out_files` describes each file's bytes, and writes none.

    It can be slow, so it is called only when the files are first needed.
    """
    manifest: Manifest
    """`manifest` still lacks its digest and its list of files, which are added as it is written."""
    origin: Origin
    is_file: bool = False

    @cached_property
    def files(self) -> Sequence[OutputFile]:
        return self.lay_out_files()

    @cached_property
    def fixed_files(self) -> list[OutputFile]:
        return [file for file in self.files if file.copy_of not in self.origin.loose_paths]

    @property
    def loose_files(self) -> list[OutputFile]:
        return [file for file in self.files if file.copy_of in self.origin.loose_paths]

    @property
    def names(self) -> list[str]:
        return list_target_names(self.path, self.is_file)

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    def locate_files(self, parent: Path) -> Path:
        """Returns the folder that the files' paths start from, if the delivery is in `parent`."""
        if self.is_file:
            return parent
        return parent / self.path.name

    def locate_manifest(self, parent: Path) -> Path:
        """Returns the manifest's path, if the delivery is in `parent`."""
        if self.is_file:
            return parent / _name_manifest_of_file(self.path)
        return parent / self.path.name / MANIFEST

    @cached_property
    def digest(self) -> str:
        """The digest identifies the target's contents, whatever options led to them."""
        return _digest_conversion(self.origin.guarded_fingerprints, self.fixed_files)

    @cached_property
    def watch_manifest_fields(self) -> dict[str, str]:
        """These fields of the manifest let `pp-adapt watch` recognise its targets after a move.

        That command converts each checkpoint that appears in a folder. `digest` covers the source's
        absolute paths. These fields leave the watched folder's path out, so they still match once
        the folder that holds both source and target is renamed.
        """
        watched_folder = self.origin.watched_folder
        if watched_folder is None:
            return {}
        folder_in_json = msgspec.json.encode(str(watched_folder)).strip(b'"')
        items = _list_items_to_digest(self.origin.guarded_fingerprints, self.fixed_files)
        encoded_items = (msgspec.json.encode(item).replace(folder_in_json, b"") for item in items)
        return {
            "watched_folder": os.path.relpath(watched_folder, self.path.parent),
            "watched_conversion": _compute_digest(encoded_items),
        }

    def is_already_written(self, wants_checksums: bool) -> bool:
        """Returns whether the path holds this conversion, complete and with matching checksums."""
        manifest = self._read_matching_manifest()
        if manifest is None:
            return False
        if wants_checksums and not all(record.crc32 for record in manifest.files.values()):
            return False
        if self._has_unlisted_rank_files(manifest):
            return False
        folder = self.locate_files(self.path.parent)
        for file in self.fixed_files:
            record = manifest.files.get(file.path)
            if record is None or not _matches_record(folder / file.path, record):
                return False
        return True

    def _read_matching_manifest(self) -> Manifest | None:
        """Returns the manifest at the target's path, if it is that of this same conversion."""
        try:
            manifest = read_manifest(self.locate_manifest(self.path.parent))
        except (InputError, OSError):
            return None
        if self._is_same_conversion(manifest):
            return manifest
        return None

    def _is_same_conversion(self, manifest: Manifest) -> bool:
        # `manifest.conversion` is the digest that the earlier run recorded.
        if manifest.conversion == self.digest:
            return True
        watch_digest = self.watch_manifest_fields.get("watched_conversion")
        if watch_digest and manifest.source.get("watched_conversion") == watch_digest:
            return True
        if self.origin.loose_paths:  # Version 0.1.0 counted the loose files in its digest.
            return manifest.conversion == _digest_conversion(self.origin.fingerprints, self.files)
        return False

    def _has_unlisted_rank_files(self, manifest: Manifest) -> bool:
        """Returns whether the folder has an extra file that a loader would read as a rank's.

        Such a file's path differs from a path in the manifest only in its numbers, as
        `model_state.tp02.pdparams` does from `model_state.tp00.pdparams`.
        """
        if self.is_file:
            return False
        rank_patterns = {_mask_numbers(name) for name in manifest.files if holds_tensors(name)}
        for path in self.path.rglob("*"):
            name = path.relative_to(self.path).as_posix()
            if name not in manifest.files and _mask_numbers(name) in rank_patterns:
                return True
        return False

    def list_occupants(self) -> list[Path]:
        """Returns the files or the folder that putting this delivery in place would replace."""
        if self.is_file:
            if not self.path.exists() and self._read_matching_manifest():
                return []  # These are the companions of a run that died before its last rename.
        elif self.path.is_dir() and not any(self.path.iterdir()):
            return []  # An empty folder is not in the way.
        paths = [self.path.parent / name for name in self.names]
        return [path for path in paths if os.path.lexists(path)]

    def refuse_occupants(self) -> None:
        """Raises if anything would be overwritten. The error names the target, if that exists."""
        occupants = self.list_occupants()
        if occupants:
            raise InputError(
                f"{occupants[-1]} exists, and holds something other than this whole conversion\n"
                "Move it away, or choose another path.\nOr pass --overwrite to replace it."
            )


def _matches_record(path: Path, record: FileRecord) -> bool:
    """Returns whether a file has the size, and any checksum, that a manifest records for it."""
    if not path.is_file() or path.stat().st_size != record.size:
        return False
    return record.crc32 is None or record.crc32 == compute_crc32(path)


def _mask_numbers(name: str) -> str:
    return re.sub(r"\d+", "#", name)


def _digest_conversion(fingerprints: Fingerprints, files: Iterable[OutputFile]) -> str:
    items = _list_items_to_digest(fingerprints, files)
    return _compute_digest(msgspec.msgpack.encode(item) for item in items)


def _list_items_to_digest(fingerprints: Fingerprints, files: Iterable[OutputFile]) -> list[object]:
    """Returns what decides a target's bytes: the source's fingerprints, and each file's parts.

    A file's parts are its literal bytes and its tensors, in order. Released manifests hold digests
    of exactly these items, so their form must not change. The padding that aligns tensors with disk
    blocks is left out, since version 0.1.0 wrote none.
    """
    items: list[object] = [fingerprints]
    for file in files:
        parts = file.unpadded or file.parts  # `unpadded` is set only for an aligned pickle.
        items.append((file.path, parts))
    return items


def _compute_digest(encoded_items: Iterable[bytes]) -> str:
    digest = hashlib.blake2b(digest_size=_DIGEST_BYTES)
    for encoded_item in encoded_items:
        digest.update(encoded_item)
    return digest.hexdigest()
