"""Looks after a target that is written in place, from its first file until its last.

A *delivery* is one output: a folder, or a weights file with its companions. While it is unfinished
it has a *mark*, a small file that lists the names which a conversion is writing. Its *loose* files
are logs and the like, which are copied as they are at the end.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from ...formats.manifest import FileRecord, compute_crc32
from ...formats.output import OutputFile
from ...storage.locations import Location, locate_all, map_side_by_side, refresh
from ...storage.writing import copy_file, delete_file, write_file
from ...version import __version__
from ..delivery import Delivery, UnfinishedMark


class UnfinishedTarget:
    def __init__(self, delivery: Delivery) -> None:
        self.delivery = delivery
        self.root: Location = delivery.locate_files(delivery.path.parent)
        """The files' names are relative to this folder."""
        self.conversion = f"{__version__} {delivery.digest}"
        """This identifies the conversion. Runs with the same value write the same bytes."""
        self._loose_records: dict[str, FileRecord] = {}

    def has_mark_of_other_conversion(self) -> bool:
        mark = self.delivery.read_unfinished_mark()
        return mark is not None and mark.conversion != self.conversion

    def delete_files_of_other_conversion(self) -> None:
        if self.has_mark_of_other_conversion():
            self.delete_files()

    def list_finished_names(self) -> set[str]:
        """Returns the files that an earlier run has finished. Without a mark there are none."""
        if self.delivery.read_unfinished_mark() is None:
            return set()
        return self.list_whole_files()

    def list_whole_files(self) -> set[str]:
        """Returns the files of full size. Writes are sequential or atomic, so these are whole."""
        present_files = self.delivery.list_present_files()
        names = set()
        for file in self.delivery.fixed_files:
            path = present_files.get(file.path)
            if path and path.stat().st_size == file.size:
                names.add(file.path)
        return names

    def write_mark(self) -> None:
        # A mount cannot replace a file in one step, and the mark must never be missing.
        if self.delivery.read_unfinished_mark() is None:
            mark = UnfinishedMark(self.conversion, self.delivery.list_file_names())
            write_file(self.delivery.locate_unfinished_mark(), msgspec.json.encode(mark))

    def delete_files(self) -> None:
        """Deletes the files that the mark lists, and then the mark."""
        mark = self.delivery.read_unfinished_mark()
        if mark is None:
            return
        # The mark's names only select among listed files, and are never turned into paths.
        present_files = self.delivery.list_present_files()
        paths = [present_files[name] for name in mark.names if name in present_files]
        map_side_by_side(delete_file, paths)
        # We remove empty rank folders first. Without the mark they would look like someone else's.
        self._remove_empty_folders()
        delete_file(self.delivery.locate_unfinished_mark())
        self._remove_empty_folders()

    def _remove_empty_folders(self) -> None:
        if isinstance(self.root, Path) and not self.delivery.is_file:
            for path in [*sorted(self.root.rglob("*"), reverse=True), self.root]:
                with suppress(OSError):  # It is a file, or still holds one.
                    path.rmdir()

    def copy_loose_files(self, wants_checksums: bool) -> int:
        """Copies the loose files as they are now, and returns how many bytes they have."""

        def copy_loose_file(file: OutputFile) -> None:
            copy = refresh(self.root / file.path)
            with suppress(FileNotFoundError):  # The log has been removed since the plan was made.
                copy_file(originals[file.copy_of], copy)
                checksum = compute_crc32(copy) if wants_checksums else None
                self._loose_records[file.path] = FileRecord(copy.stat().st_size, checksum)

        originals = locate_all(file.copy_of for file in self.delivery.loose_files)
        map_side_by_side(copy_loose_file, self.delivery.loose_files)
        return sum(record.size for record in self._loose_records.values())

    def finish(self, crc_by_name: Mapping[str, int] | None) -> None:
        """Writes the manifest, and removes the mark. All other files must be whole by now."""
        records = {}
        for file in self.delivery.fixed_files:
            checksum = None if crc_by_name is None else f"{crc_by_name[file.path]:08x}"
            records[file.path] = FileRecord(file.size, checksum)
        records |= sorted(self._loose_records.items())
        manifest = self.delivery.encode_manifest(records)
        write_file(self.delivery.locate_manifest(self.delivery.path.parent), manifest)
        delete_file(self.delivery.locate_unfinished_mark())
