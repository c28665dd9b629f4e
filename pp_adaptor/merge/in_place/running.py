"""Holds the steps of writing a target in place that are shared by buckets and mounts.

A *delivery* is one output, such as a folder. Its *fixed* files are those that the workers write,
and each has a number. The workers get *orders*, and answer with *receipts*.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing
from typing import NamedTuple

from ...errors import InputError, WriteError
from ...formats.output import OutputFile
from ...model.fingerprints import refuse_changes
from ...storage.locations import Location
from ..handover import Handover
from ..progress import MergeCounts, Progress
from ..tasks import Task
from ..workers import EncodeOrder, Workers
from .unfinished import UnfinishedTarget
from .workspace import InPlaceWorkspace


class TargetFile(NamedTuple):
    number: int
    output: OutputFile
    target: UnfinishedTarget

    @property
    def name(self) -> str:
        return self.output.path

    @property
    def location(self) -> Location:
        return self.target.root / self.name


class InPlaceRun:
    """A run sends tasks to the workers, and adds up their receipts."""

    def __init__(
        self, workspace: InPlaceWorkspace, handover: Handover, workers: Workers, progress: Progress
    ) -> None:
        self.workspace = workspace
        self.wants_checksums = handover.wants_checksums
        self.targets = [UnfinishedTarget(delivery) for delivery in handover.pending_deliveries]
        self.fingerprints = handover.pending_deliveries[0].origin.guarded_fingerprints
        self.files: list[TargetFile] = []
        for target in self.targets:
            for output in target.delivery.fixed_files:
                self.files.append(TargetFile(len(self.files), output, target))
        self.earlier_bytes = 0
        """An earlier run has already written this many bytes of the target."""
        self.written_bytes = 0
        self._workers = workers
        self._progress = progress
        self._crcs = [0] * len(self.files)
        self._overflow_count = 0

    def check_workers(self) -> None:
        source_sizes = {path: size for path, (size, _) in self.fingerprints.items()}
        self._workers.check_paths(source_sizes, str(self.workspace.folder))

    def run_tasks(self, tasks: Sequence[Task], encode_order: EncodeOrder) -> None:
        total_bytes = sum(file.output.size for file in self.files)
        self._progress.on_progress(self.earlier_bytes + self.written_bytes, total_bytes)
        with closing(
            self._workers.run_tasks(tasks, encode_order, keeps_tasks_whole=True)
        ) as receipts:
            for receipt in receipts:
                self.workspace.lease.raise_if_lost()
                receipt.raise_failure()
                for file_number, partial_crc in receipt.crcs.items():
                    self._crcs[file_number] ^= partial_crc
                self._overflow_count += receipt.overflowed
                self.written_bytes += receipt.size
                self._progress.on_progress(self.earlier_bytes + self.written_bytes, total_bytes)

    def confirm_source_and_place(self) -> None:
        """Raises if the source has changed, or if anyone else has written to the target's path."""
        refuse_changes(self.fingerprints)
        self.workspace.lease.confirm()
        for target in self.targets:
            target.delivery.refuse_occupants(can_replace=False)
            # Two runs of `split` for different sets of ranks hold different leases.
            if target.has_mark_of_other_conversion():
                raise InputError(f"another run is writing {target.root}\nWait for it to end.")

    def copy_loose_files(self) -> None:
        for target in self.targets:
            self.written_bytes += target.copy_loose_files(self.wants_checksums)

    def finish_targets(self) -> MergeCounts:
        """Writes the manifests, and removes the files that mark the targets as unfinished."""
        self.workspace.lease.confirm()
        for target in self.targets:
            crc_by_name = None
            if self.wants_checksums:
                own_files = [file for file in self.files if file.target is target]
                crc_by_name = {file.name: self._crcs[file.number] for file in own_files}
            target.finish(crc_by_name)
        return MergeCounts(self.written_bytes, bytes_shared=0, overflow_count=self._overflow_count)

    def refuse_missing_files(self, files: Sequence[TargetFile]) -> None:
        """Raises unless the storage lists these files at their full size."""
        for target in dict.fromkeys(file.target for file in files):
            whole_names = target.list_whole_files()
            for file in files:
                if file.target is target and file.name not in whole_names:
                    raise WriteError(
                        f"{file.location} was written, but the storage does not have all of it\n"
                        "Run the same command to go on."
                    )
