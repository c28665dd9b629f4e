"""The target's files while they lie in the workspace."""

from __future__ import annotations

import hashlib
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from ..errors import WriteError, human_bytes, with_filename
from ..formats.file_kinds import holds_tensors
from ..formats.manifest import FileRecord, crc32_of
from ..version import __version__
from . import privacy
from .delivery import Delivery
from .durable import sync, write_durably
from .journal import Journal
from .sharing import foreseen_bytes
from .workspace import Workspace, free_bytes


class Staging:
    def __init__(
        self, workspace: Workspace, due: Sequence[Delivery], checksum: bool, may_share: bool
    ) -> None:
        self.workspace, self.due, self.checksum = workspace, due, checksum
        self.origin, self.may_share = due[0].origin, may_share
        identity = [__version__, checksum, may_share, *((d.path.name, d.digest) for d in due)]
        key = hashlib.blake2b(repr(identity).encode(), digest_size=8).hexdigest()
        # A worker that outlives its run can only write under its own plan's key.
        self.folder = workspace.folder / key
        self.files = [file for delivery in due for file in delivery.fixed_files]
        self.paths = [str(d.root(self.folder) / file.path) for d in due for file in d.fixed_files]

    def open(self) -> Journal:
        """Makes every file at its full size, unless an earlier run of this same plan has."""
        journal_path = self.folder.with_suffix(".journal")
        if self._is_made():
            self.workspace.clear(keep=[self.folder, journal_path])
        else:
            self._make()
        self._restrict()
        return Journal(journal_path)

    def _is_made(self) -> bool:
        return all(
            os.path.isfile(path) and os.path.getsize(path) == file.size
            for path, file in zip(self.paths, self.files)
        )

    def _make(self) -> None:
        self.workspace.is_resumable = False
        self.workspace.clear()
        needed, free = sum(d.size for d in self.due), free_bytes(self.workspace.folder)
        if needed > free and self.may_share:
            needed -= foreseen_bytes(self.files, self.workspace.folder)
        if needed > free:
            raise WriteError(
                f"the disk is too full for {self.workspace.target}: "
                f"it needs {human_bytes(needed)}, and {human_bytes(free)} is free"
            )
        for delivery in self.due:
            delivery.root(self.folder).mkdir(parents=True)
            privacy.take_after(delivery.path, delivery.root(self.folder))
        for path, file in zip(self.paths, self.files):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(path, "wb") as made, with_filename(path):
                os.ftruncate(made.fileno(), file.size)

    def _restrict(self) -> None:
        """A private side file keeps only its own copy private. Any other, the whole target."""
        copied = {file.copy_of for delivery in self.due for file in delivery.files}
        old = [delivery.path.parent / name for delivery in self.due for name in delivery.names]
        old += [path for root in old for path in root.rglob("*") if holds_tensors(path.name)]
        models = {*map(Path, self.origin.fixed.keys() - copied), *old}
        # What closes the way to the target itself need not close the target too.
        above = {folder for path in models for folder in path.resolve().parents}
        models |= above - set(self.workspace.target.parents)
        group = self.due[0].root(self.folder).stat().st_gid
        bits = privacy.withheld_bits(models, group)
        for delivery in self.due:
            root = delivery.root(self.folder)
            origins = {root / file.path: file.copy_of for file in delivery.files if file.copy_of}
            for path in [root, *root.rglob("*")]:
                own = [origins[path], os.path.dirname(origins[path])] if path in origins else []
                self._withhold(path, bits | privacy.withheld_bits(own, group))

    def _withhold(self, path: Path, bits: int) -> None:
        notice = "the target's file system cannot keep it as private as the source"
        if not privacy.withhold(path, bits) and notice not in self.workspace.notices:
            self.workspace.notices.append(notice)

    def finish(self, journal: Journal) -> int:
        """Adds the loose files and the manifests, and flushes. Returns the loose files' bytes."""
        crcs = [0] * len(self.files)
        for (_, file), share in journal.crcs.items():
            crcs[file] ^= share
        in_order = iter(f"{crc:08x}" if self.checksum else None for crc in crcs)
        loose_bytes = 0
        for delivery in self.due:
            records = {f.path: FileRecord(f.size, next(in_order)) for f in delivery.fixed_files}
            loose = self._copy_loose_files(delivery)
            loose_bytes += sum(record.size for record in loose.values())
            manifest = replace(
                delivery.manifest,
                conversion=delivery.digest,
                source=delivery.manifest.source | delivery.watch_marks,
                files=records | loose,
            )
            write_durably(delivery.manifest_path(self.folder), manifest.encoded())
        self._restrict()
        for folder, _, _ in os.walk(self.folder):
            sync(folder)
        return loose_bytes

    def _copy_loose_files(self, delivery: Delivery) -> dict[str, FileRecord]:
        """As they are now. A log may have grown since the plan was made, or have been removed."""
        records = {}
        for file in delivery.loose_files:
            path = delivery.root(self.folder) / file.path
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
            try:
                privacy.withhold(path, privacy.withheld_bits([file.copy_of], path.stat().st_gid))
                sync(shutil.copyfile(file.copy_of, path))
            except FileNotFoundError:
                path.unlink()
                continue
            crc = crc32_of(path) if self.checksum else None
            records[file.path] = FileRecord(path.stat().st_size, crc)
        return records
