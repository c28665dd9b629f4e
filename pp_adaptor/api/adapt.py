"""adapt: extract, segment, merge."""

from __future__ import annotations

import dataclasses
import time
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from ..errors import InputError, reading
from ..extract import extract
from ..extract.records import read_records, remove_records, write_records
from ..formats.manifest import Changes, Manifest
from ..layouts.single import target_file
from ..layouts.source import absolute
from ..merge import explaining_failures, merge, workers_for
from ..merge.delivery import Delivery, names_of, refuse_overlap
from ..merge.workers import Workers
from ..merge.workspace import Workspace, free_bytes
from ..model.checkpoint import Checkpoint
from ..model.notes import Notes
from ..model.values import Reader
from ..options import AdaptOptions, Hints
from ..rules.family import family_of
from ..rules.rules_file import read_rules
from ..segment import Segmenter
from ..segment.replicas import Replicas, refuse_disagreeing_overlaps
from ..segment.target import resolve_target
from .listener import Listener
from .outputs import target_files
from .reports import AdaptReport
from .summaries import facts_of, stage_summaries


def run_adapt(
    options: AdaptOptions, listener: Listener, shared: Workers | None = None
) -> AdaptReport:
    started = time.monotonic()
    with workers_for(options, shared) as workers:
        with reading():
            conversion = _Conversion(options)
        report = conversion.rehearse() if workers is None else conversion.perform(workers, listener)
    return dataclasses.replace(report, seconds=round(time.monotonic() - started, 3))


class _Conversion:
    def __init__(self, options: AdaptOptions) -> None:
        self.options, self.notes = options, Notes()
        self.rules = read_rules(Path(options.rules).expanduser()) if options.rules else []
        needs_optimizer = not options.weights_only or bool(options.dtype)  # for its master weights
        found = extract(options.src_path, options, self.notes, needs_optimizer=needs_optimizer)
        self.checkpoint, self.fingerprints = found.checkpoint, found.fingerprints
        self.roots, self.hints = found.source.roots, found.source.hints
        if options.replicas is None:
            with Reader() as reader:
                refuse_disagreeing_overlaps(reader, found.source.overlaps)
        model = extract(options.like, self._like_hints(), Notes()) if options.like else None
        self.target = resolve_target(
            self.checkpoint, model.checkpoint if model else None, options, self.notes
        )
        self.path = absolute(options.dst_path or self._default_path())
        self.names = names_of(self.path, bool(target_file(options)))
        self.records = self._records_folder()
        kept = [*self.roots, *map(Path, self.fingerprints), *(model.source.roots if model else ())]
        for name in self.names:
            refuse_overlap(self.path.with_name(name), kept)
        if self.records:
            refuse_overlap(self.records, self.roots, "--temp_dir")
            if self.records.is_relative_to(self.path):
                raise InputError(
                    f"--temp_dir {options.temp_dir} lies in the target\nChoose another."
                )

    def _like_hints(self) -> Hints:
        options = self.options
        return Hints(family=options.family, src_sharding_kind=options.dst_sharding_kind)

    def _default_path(self) -> Path:
        source, target, root = self.checkpoint, self.target, self.roots[0]
        old, new = source.degrees.as_dict(), target.degrees.as_dict()
        words = [target.layout.name] if target.layout.name != source.layout else []
        is_told = target.layout.name != source.layout or not target.layout.records_degrees
        words += [f"{name}{n}" for name, n in new.items() if (n > 1 if is_told else n != old[name])]
        words += filter(None, [self.options.dtype, "weights" * self.options.weights_only])
        stem = root.stem if root.is_file() else root.name
        return root.parent / "_".join([stem, *(words or ["adapted"])])

    def _records_folder(self) -> Path | None:
        """None where the per-layer files need not outlive the run, and so go in its workspace."""
        if self.options.temp_dir:
            return absolute(self.options.temp_dir) / f"{self.path.name}.layers"
        return self.path.with_name(f"{self.path.name}.layers") if self.options.keep_temp else None

    def _through_records(self, folder: Path) -> None:
        """The later stages work from these files, so what a user inspects is what is used."""
        made = [path for path in folder.parents if not path.exists()]
        try:
            write_records(folder, self.checkpoint, self.fingerprints)
            self.checkpoint = replace(self.checkpoint, layers=())  # frees them before they are read
            self.checkpoint = read_records(folder)
        finally:
            if not self.options.keep_temp:
                remove_records(folder)
                for path in made:
                    with suppress(OSError):
                        path.rmdir()
        if self.options.keep_temp:
            self.notes.notice(f"the per-layer files are kept in {folder}")

    def rehearse(self) -> AdaptReport:
        with explaining_failures(self.path):
            if self.options.keep_temp and self.records:
                self._through_records(self.records)
        delivery, report = self._plan()
        if delivery.is_there(self.options.checksum):
            return dataclasses.replace(
                report, notices=[*report.notices, "the target is there already"]
            )
        if not self.options.overwrite:
            delivery.refuse_other()
        return report

    def perform(self, workers: Workers, listener: Listener) -> AdaptReport:
        with explaining_failures(self.path), Workspace(self.path, [self.names]) as workspace:
            self._through_records(self.records or workspace.folder / "layers")
            delivery, report = self._plan()
            is_there = delivery.is_there(self.options.checksum)
            if not is_there:
                listener.planned(report)
            written = merge(workspace, [delivery], workers, self.options, listener)
        return dataclasses.replace(
            report, status="unchanged" if is_there else "written", bytes_written=written
        )

    def _plan(self) -> tuple[Delivery, AdaptReport]:
        source, options, notes = self.checkpoint, self.options, self.notes
        with reading(), Reader() as reader:
            replicas = Replicas(reader, options.replicas, notes)
            segmenter = Segmenter(self.target, options, self.hints, replicas, notes)
            target = segmenter.segment(source, self.rules)
            files, advice = target_files(source, target, options, notes)
        roots = [str(root) for root in self.roots]
        manifest = Manifest(
            source={"paths": roots, "layout": source.layout, "degrees": source.degrees.as_dict()},
            layout=target.layout,
            degrees=target.degrees.as_dict(),
            cuts=target.cuts,
            assumptions=notes.assumptions,
            losses=notes.losses,
            changes=self._changes(source, target, segmenter.vocabulary_size),
            facts=facts_of(target, segmenter.numbering),
        )
        delivery = Delivery(self.path, files, manifest, self.fingerprints, len(self.names) > 1)
        family = family_of(source)
        return delivery, AdaptReport(
            status="planned",
            source=roots,
            target=str(self.path),
            source_layout=source.layout,
            source_degrees=source.degrees.as_dict(),
            layout=target.layout,
            degrees=target.degrees.as_dict(),
            family=family.name if family else None,
            cuts=list(target.cuts),
            stages=stage_summaries(target),
            assumptions=notes.assumptions,
            notices=notes.notices,
            losses=notes.losses,
            advice=advice,
            files=len(files),
            bytes=delivery.size,
            bytes_free=free_bytes(self.path.parent),
        )

    def _changes(self, source: Checkpoint, target: Checkpoint, vocab_size: int | None) -> Changes:
        options, model = self.options, self.target.like
        return Changes(
            weights_only=source.has_optimizer and not target.has_optimizer,
            dtype=options.dtype,
            cast_all=options.cast_all,
            vocab_size=vocab_size,
            replicas=options.replicas,
            rules=msgspec.to_builtins(self.rules),
            like=model is not None,
        )
