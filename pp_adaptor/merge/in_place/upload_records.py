"""Keeps track of a target's unfinished uploads, so that each is either completed or aborted.

Some services can list the uploads of one key only. So the workspace has a *record* for each
*delivery* (a folder, or a file with its companions), which names a file before any upload of it is
started. Which parts an upload has is never recorded, since the server knows that.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import partial

import msgspec
from msgspec import Struct

from ...errors import InputError
from ...storage.locations import map_side_by_side
from ...storage.s3_uploads import StoredPart, Upload, abort_uploads, start_upload
from ...storage.urls import Url
from ...storage.writing import delete_file, write_file
from ..delivery import Delivery
from .sending import JOINT_PREFIX

FORMAT_VERSION = 1
_NO_ID = ""


class _StoredRecord(Struct):
    format_version: int
    plan: str
    """Two runs cut the same files into the same parts if this is the same."""
    id_by_name: dict[str, str]
    """A file has no id if it is not known whether, or under which id, its upload has started."""


class UploadRecord:
    """An upload record lists the open uploads of one delivery, and is stored in the workspace."""

    def __init__(self, workspace: Url, delivery: Delivery) -> None:
        self._url = workspace / f"{delivery.path.name}.uploads"
        self._root = Url.from_text(str(delivery.locate_files(delivery.path.parent)))
        """The files' names are relative to this folder."""
        self._record = self._read_record()
        self.stored_parts: dict[str, dict[int, StoredPart]] = {}
        """These are the parts that each upload had when this run began, by the file's name."""

    def _read_record(self) -> _StoredRecord:
        try:
            record = msgspec.json.decode(self._url.refresh().read_bytes(), type=_StoredRecord)
        except FileNotFoundError:
            return _StoredRecord(FORMAT_VERSION, plan="", id_by_name={})
        except msgspec.DecodeError:
            record = None
        if record is None or record.format_version != FORMAT_VERSION:
            raise InputError(
                f"{self._url} is no record of this pp-adapt\nDelete it, or choose another target."
            )
        return record

    def get_upload(self, name: str) -> Upload:
        return Upload(self._root.bucket, (self._root / name).key, self._record.id_by_name[name])

    def provide_uploads(self, plan: str, names: Sequence[str], other_names: Sequence[str]) -> None:
        """Opens an upload for each name. An earlier run's are reused if its plan was the same.

        `other_names` are files that may be uploaded later, by other means.
        """
        if self._record.plan == plan:
            self._find_stored_parts([name for name in names if self._record.id_by_name.get(name)])
        self._abort_uploads(kept_names=self.stored_parts.keys())

        id_by_name = dict.fromkeys([*names, *other_names], _NO_ID)
        id_by_name |= {name: self._record.id_by_name[name] for name in self.stored_parts}
        self._record = _StoredRecord(FORMAT_VERSION, plan, id_by_name)
        # The names are stored first, so that a run which is killed now leaves no unknown upload.
        self._write_record()

        new_names = [name for name in names if name not in self.stored_parts]
        new_keys = [(self._root / name).key for name in new_names]
        new_uploads = map_side_by_side(partial(start_upload, self._root.bucket), new_keys)
        for name, upload in zip(new_names, new_uploads):
            self._record.id_by_name[name] = upload.id
        self._write_record()
        # Completing an upload needs permission to list its parts. Without that, we fail early.
        if new_uploads:
            new_uploads[0].list_parts()

    def _find_stored_parts(self, names: Sequence[str]) -> None:
        uploads = [self.get_upload(name) for name in names]
        for name, parts in zip(names, map_side_by_side(Upload.list_parts, uploads)):
            if parts is not None:  # A rule of the bucket may have aborted it.
                self.stored_parts[name] = parts

    def _write_record(self) -> None:
        write_file(self._url, msgspec.json.encode(self._record))

    def _abort_uploads(self, kept_names: Collection[str]) -> None:
        map_side_by_side(
            self._abort_upload, [name for name in self._record.id_by_name if name not in kept_names]
        )

    def _abort_upload(self, name: str) -> None:
        if ".." in name.split("/"):  # The record's text must not lead out of the target.
            return
        upload = self.get_upload(name)
        if upload.id == _NO_ID:
            abort_uploads(upload.bucket, upload.key)
        else:
            upload.abort()

    def abandon(self) -> None:
        """Aborts whatever is still open, and deletes the record."""
        if self._record.id_by_name:
            self._abort_uploads(kept_names=())
            self.delete()

    def delete(self) -> None:
        delete_file(self._url)


def delete_scratch_objects(workspace: Url) -> None:
    """Deletes the scratch objects that stopped workers have left, and aborts their uploads.

    A worker uses such an object to join its own bytes with a range that the server copies.
    """

    def delete_scratch_object(url: Url) -> None:
        abort_uploads(url.bucket, url.key)
        delete_file(url)

    urls = [url for url in workspace.refresh().iterdir() if url.name.startswith(JOINT_PREFIX)]
    map_side_by_side(delete_scratch_object, urls)
