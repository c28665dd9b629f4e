"""Writes a target on a file system that allows only sequential writes, such as a mounted bucket.

Each file is one worker's task, and is visible as soon as it is created. A second run keeps the
files that have their full size, and rewrites the others. Files appear in turns (file_order.py).
"""

from __future__ import annotations

from collections.abc import Sequence

import msgspec

from ...model.fingerprints import find_changed_files, refuse_changes
from ...storage.locations import is_url
from ...storage.writing import write_file
from ..chunks import list_file_chunks
from ..privacy import LACK_OF_PRIVACY, find_permissions_to_withhold
from ..progress import MergeCounts
from ..tasks import Task
from .file_order import Turn, find_turn
from .filling import may_overflow
from .running import InPlaceRun, TargetFile
from .streaming import StreamingOrder

_NO_GROUP = -1


def write_on_mount(run: InPlaceRun) -> MergeCounts:
    run.check_workers()
    for target in run.targets:
        target.delete_files_of_other_conversion()
    finished_names = {target: target.list_finished_names() for target in run.targets}
    finished_files = [file for file in run.files if file.name in finished_names[file.target]]
    run.earlier_bytes = sum(file.output.size for file in finished_files)
    finished_numbers = {file.number for file in finished_files}
    local_sources = [path for path in run.fingerprints if not is_url(path)]
    if find_permissions_to_withhold(local_sources, _NO_GROUP):
        run.workspace.notices.append(LACK_OF_PRIVACY)

    for target in run.targets:
        target.write_mark()
    try:
        run.copy_loose_files()
        for turn in Turn:
            files = [file for file in run.files if find_turn(file.name) == turn]
            _write_files(run, files, finished_numbers)
            run.refuse_missing_files(files)
            run.confirm_source_and_place()
    except Exception:
        if not run.workspace.lease.is_lost and find_changed_files(run.fingerprints):
            for target in run.targets:
                target.delete_files()
            refuse_changes(run.fingerprints)  # The change may have caused the original error.
        raise
    return run.finish_targets()


def _write_files(run: InPlaceRun, files: Sequence[TargetFile], finished_numbers: set[int]) -> None:
    tasks = []
    # The largest files start first, so that no worker is left with a large one at the end.
    for file in sorted(files, key=lambda file: -file.output.size):
        chunks = list(list_file_chunks(file.number, file.output))
        is_finished = file.number in finished_numbers
        if not file.output.size:
            write_file(file.location, b"")
        elif not is_finished or run.wants_checksums or may_overflow(chunks):
            # A finished file is only read again, for its checksum or its count of overflows.
            tasks.append(Task(file.number, chunks))

    def encode_order(task: Task) -> bytes:
        path = None if task.number in finished_numbers else str(run.files[task.number].location)
        return msgspec.msgpack.encode(StreamingOrder(task, path, run.wants_checksums))

    run.run_tasks(tasks, encode_order)
