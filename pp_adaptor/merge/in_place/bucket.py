"""Writes a target into an S3 bucket.

1. An *upload* is started for each file, under the file's final key. No reader sees an upload.
2. The workers send or copy every *part* of every upload. A second run skips the stored parts.
3. The source is checked for changes.
4. The uploads are completed, which makes the files appear, in the *turns* of file_order.py.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress

import msgspec

from ...errors import AdaptError, InputError, WriteError
from ...model.fingerprints import find_changed_files, refuse_changes
from ...storage.locations import map_side_by_side
from ...storage.s3_client import UnsupportedRequest
from ...storage.s3_uploads import Upload
from ...storage.urls import Url
from ...storage.writing import delete_file, write_file
from ..chunks import Chunk, SourceRead, find_first_read
from ..progress import MergeCounts
from ..tasks import Task
from .file_order import Turn, find_turn
from .filling import may_overflow
from .parts import Part, find_copied_range, plan_parts
from .running import InPlaceRun, TargetFile
from .sending import JOINT_PREFIX, FileInUpload, SendingOrder, start_scratch_upload
from .upload_records import UploadRecord, delete_scratch_objects

_TASK_BYTES = 1 << 27
"""A task is large, since it starts with empty caches. A second run resumes by part, not by task."""
_MOST_PARTS_OF_A_TASK = 64


class BucketWriter:
    def __init__(self, run: InPlaceRun, workspace: Url, may_share: bool) -> None:
        """`may_share` allows the server to copy unchanged ranges of a source in a bucket."""
        self._run = run
        self._workspace = workspace
        self._records = {target: UploadRecord(workspace, target.delivery) for target in run.targets}
        self._can_copy = may_share
        self._parts: list[list[Part]] = []
        """These are each file's parts, by the file's number."""
        self._open_files: dict[int, TargetFile] = {}
        """These are the files that have an upload, by number."""

    def write_targets(self) -> MergeCounts:
        run = self._run
        run.check_workers()
        delete_scratch_objects(self._workspace)
        try:
            self._plan_parts()
            self._provide_uploads()
            self._send_parts()
            run.confirm_source_and_place()
        except Exception:
            self._tidy_after_failure()
            raise
        counts = self._reveal_files()
        delete_scratch_objects(self._workspace)  # A cluster's lost worker may have left some.
        for record in self._records.values():
            record.delete()
        return counts

    def _plan_parts(self) -> None:
        files = self._run.files
        self._parts = [plan_parts(file.number, file.output, self._can_copy) for file in files]
        copies = [part.copy for parts in self._parts for part in parts if part.copy]
        # We test server-side copying once for each source bucket.
        copy_by_bucket = {}
        for copy in copies:
            source_url = Url.from_text(find_copied_range(copy).path)
            copy_by_bucket[source_url.bucket] = copy
        if not all(self._try_copying(copy) for copy in copy_by_bucket.values()):
            self._run.workspace.notices.append(
                "the service would not copy from the source, so every byte was sent from here"
            )
            self._can_copy = False
            self._parts = [plan_parts(file.number, file.output, can_copy=False) for file in files]

    def _try_copying(self, copy: Chunk) -> bool:
        """Tells whether the server can copy from this chunk's source, by copying one byte of it."""
        path, start, _ = find_copied_range(copy)
        source = Url.from_text(path)
        scratch = self._workspace / f"{JOINT_PREFIX}trial"
        upload = start_scratch_upload(scratch)
        try:
            upload.copy_part(1, source.bucket, source.key, range(start, start + 1))
            copied_sizes = [part.size for part in (upload.list_parts() or {}).values()]
        except (InputError, UnsupportedRequest):
            copied_sizes = []
        upload.abort()
        delete_file(scratch)
        return copied_sizes == [1]

    def _provide_uploads(self) -> None:
        """Opens an upload for each unfinished file, or reuses that of an earlier run."""
        for target, record in self._records.items():
            target.delete_files_of_other_conversion()
            finished_names = target.list_finished_names()
            names = []
            for file in self._run.files:
                if file.target is target and file.output.size and file.name not in finished_names:
                    self._open_files[file.number] = file
                    names.append(file.name)
            loose_names = [file.path for file in target.delivery.loose_files]
            # The parts depend on whether the server copies, so an earlier run's uploads are reused
            # only if that run made the same choice.
            plan = f"{target.conversion} {'copied' if self._can_copy else 'sent'}"
            record.provide_uploads(plan, names, loose_names)

    def _find_upload(self, file: TargetFile) -> Upload | None:
        if file.number not in self._open_files:
            return None
        return self._records[file.target].get_upload(file.name)

    def _is_stored(self, part: Part) -> bool:
        file = self._open_files.get(part.file_number)
        if file is None:  # An earlier run has finished the whole file.
            return True
        stored_part = self._records[file.target].stored_parts.get(file.name, {}).get(part.number)
        return stored_part is not None and stored_part.size == part.size

    def _send_parts(self) -> None:
        run = self._run
        parts_to_read = []
        for file_parts in self._parts:
            for part in file_parts:
                is_stored = self._is_stored(part)
                if is_stored:
                    run.earlier_bytes += part.size
                # A stored part is read again if we need its checksum or its count of overflows.
                if not is_stored or run.wants_checksums or may_overflow(part.chunks):
                    parts_to_read.append(part)
        batches = list(_batch_parts(parts_to_read))

        def encode_order(task: Task) -> bytes:
            files = {}
            for number in task.file_numbers:
                file = run.files[number]
                files[number] = FileInUpload(file.output.size, self._find_upload(file))
            order = SendingOrder(
                task.number,
                missing_parts=[part for part in batches[task.number] if not self._is_stored(part)],
                stored_parts=[part for part in batches[task.number] if self._is_stored(part)],
                files=files,
                workspace=str(self._workspace),
                wants_checksums=run.wants_checksums,
            )
            return msgspec.msgpack.encode(order)

        tasks = []
        for number, batch in enumerate(batches):
            tasks.append(Task(number, [chunk for part in batch for chunk in part.chunks]))
        run.run_tasks(tasks, encode_order)

    def _tidy_after_failure(self) -> None:
        """Keeps the uploads for the next run, unless the next run could not use them.

        If the source has changed, we raise that error instead, since it may have caused the first.
        """
        run = self._run
        has_source_changed = False
        with suppress(AdaptError, OSError):  # If the storage is failing, the next run tidies up.
            run.workspace.lease.confirm()
            delete_scratch_objects(self._workspace)
            has_source_changed = bool(find_changed_files(run.fingerprints))
            for target, record in self._records.items():
                if has_source_changed or target.delivery.list_occupants():
                    record.abandon()
                if has_source_changed:
                    target.delete_files()
        if has_source_changed:
            refuse_changes(run.fingerprints)

    def _reveal_files(self) -> MergeCounts:
        run = self._run
        for target in run.targets:
            target.write_mark()
        run.copy_loose_files()
        for turn in Turn:
            files = [file for file in run.files if find_turn(file.name) == turn]
            map_side_by_side(self._reveal_file, files)
            run.refuse_missing_files(files)
            run.workspace.lease.raise_if_lost()
        return run.finish_targets()

    def _reveal_file(self, file: TargetFile) -> None:
        if not file.output.size:  # Some services refuse an empty multipart upload.
            write_file(file.location, b"")
        upload = self._find_upload(file)
        if upload is None:
            return
        stored_parts = upload.list_parts() or {}
        stored_sizes = {number: part.size for number, part in stored_parts.items()}
        if stored_sizes != {part.number: part.size for part in self._parts[file.number]}:
            raise WriteError(
                f"the service has lost parts of {file.location}\nRun the same command to go on."
            )
        upload.complete(stored_parts)


def _batch_parts(parts: Sequence[Part]) -> Iterator[list[Part]]:
    """Groups the parts into tasks in the source's order, so that shared reads happen once."""
    batch: list[Part] = []
    batch_size = 0
    for part in sorted(parts, key=_find_main_read):
        batch.append(part)
        batch_size += part.size
        if batch_size >= _TASK_BYTES or len(batch) == _MOST_PARTS_OF_A_TASK:
            yield batch
            batch = []
            batch_size = 0
    if batch:
        yield batch


def _find_main_read(part: Part) -> SourceRead:
    largest_chunk = max(part.chunks, key=lambda chunk: chunk.size)
    return find_first_read(largest_chunk)
