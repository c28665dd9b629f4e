"""adapt: extract, segment, merge."""

from __future__ import annotations

import dataclasses
import time
from functools import partial
from pathlib import Path

import msgspec
from msgspec.structs import replace

from ..errors import InputError, reading
from ..extract import extract
from ..extract.records import read_records, write_records
from ..extract.scratch import keep, scratch_folder
from ..families.catalog import family_of
from ..formats.manifest import Changes, Manifest
from ..layouts.single import target_file
from ..merge import merge, workers_for
from ..merge.delivery import Delivery, Origin, names_of
from ..merge.failures import explaining_failures
from ..merge.handover import Handover
from ..merge.overlap import overlap, refuse_overlap
from ..merge.workers import Workers
from ..merge.workspace import Workspace, check_place, free_bytes, workspace_of
from ..model.checkpoint import Checkpoint
from ..model.notes import Notes
from ..model.values import Reader
from ..options import AdaptOptions, Hints
from ..paths import absolute, expanded
from ..rules.rules_file import read_rules
from ..segment import Segmenter
from ..segment.replicas import Replicas, refuse_disagreeing_overlaps
from ..segment.target import resolve_target
from .listener import Listener
from .old_target import why_kept
from .outputs import target_files
from .reports import AdaptReport
from .summaries import facts_of, stage_summaries


def run_adapt(
    options: AdaptOptions,
    listener: Listener,
    shared: Workers | None = None,
    watched: Path | None = None,
) -> AdaptReport:
    started = time.monotonic()
    with workers_for(options, shared) as workers:
        with reading():
            conversion = _Conversion(options, watched)
        report = conversion.rehearse() if workers is None else conversion.perform(workers, listener)
    return dataclasses.replace(report, seconds=round(time.monotonic() - started, 3))


def target_paths(options: AdaptOptions) -> list[Path]:
    """What the target will occupy. A target with no path is named after what the source holds."""
    with reading():
        path = absolute(options.dst_path) if options.dst_path else _Conversion(options).path
    return [path.with_name(name) for name in names_of(path, bool(target_file(options)))]


class _Conversion:
    def __init__(self, options: AdaptOptions, watched: Path | None = None) -> None:
        self.options, self.notes = options, Notes()
        self.rules = read_rules(expanded(options.rules)) if options.rules else []
        needs_optimizer = not options.weights_only or bool(options.dtype)  # for its master weights
        found = extract(options.src_path, options, self.notes, needs_optimizer=needs_optimizer)
        self.checkpoint, self.paths = found.checkpoint, found.source.files
        self.origin = Origin(found.source.roots, found.fingerprints, found.loose, watched)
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
        self.inputs = options.other_inputs()
        self._check_places()

    def _check_places(self) -> None:
        sources = [*self.roots, *map(Path, self.origin.fingerprints)]
        for name in self.names:
            refuse_overlap(self.path.with_name(name), sources)
        like = [absolute(self.options.like)] if self.options.like else []
        if (found := overlap(self.path, like)) and found[0] == "lies inside":
            raise InputError(f"the target {self.path} lies inside --like\nChoose a path beside it.")
        check_place(self.path, [*sources, *self.inputs])
        if self.options.temp_dir:
            folder = absolute(self.options.temp_dir)
            refuse_overlap(folder / f"{self.path.name}.layers", self.roots, "--temp_dir")
            if any(map(folder.is_relative_to, (self.path, workspace_of(self.path)))):
                raise InputError(f"--temp_dir {folder} lies in the target\nChoose another.")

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

    def _through_records(self, workspace: Path) -> None:
        """The later stages work from these files, so what a user inspects is what is used."""
        options = self.options
        parent = self.path.parent if options.keep_temp else workspace
        parent = absolute(options.temp_dir) if options.temp_dir else parent
        with scratch_folder(parent) as folder:
            write_records(folder, self.checkpoint, self.origin.fixed)
            self.checkpoint = replace(self.checkpoint, layers=())  # frees them before they are read
            self.checkpoint = read_records(folder)
            if options.keep_temp:
                kept = keep(folder, parent / f"{self.path.name}.layers", self.origin.fixed)
                self.notes.notice(f"the per-layer files are kept in {kept}")

    def rehearse(self) -> AdaptReport:
        with explaining_failures(self.path):
            if self.options.keep_temp:
                self._through_records(self.path.parent)
        handover, report = self._plan()
        if handover.due:
            return report
        return dataclasses.replace(report, notices=[*report.notices, "the target is there already"])

    def perform(self, workers: Workers, listener: Listener) -> AdaptReport:
        with explaining_failures(self.path), Workspace(self.path, [self.names]) as workspace:
            self._through_records(workspace.folder)
            handover, report = self._plan()
            if handover.due:
                listener.planned(report)
            written = merge(workspace, handover, workers, listener)
        for notice in workspace.notices:
            listener.noted(notice)
        return dataclasses.replace(
            report,
            status="written" if handover.due else "unchanged",
            bytes_written=written,
            notices=[*report.notices, *workspace.notices],
        )

    def _plan(self) -> tuple[Handover, AdaptReport]:
        source, options, notes = self.checkpoint, self.options, self.notes
        with reading(), Reader() as reader:
            replicas = Replicas(reader, options.replicas, notes)
            segmenter = Segmenter(self.target, options, self.hints, replicas, notes)
            target = segmenter.segment(source, self.rules)
            files, advice = target_files(source, self.paths, target, options, notes)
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
        delivery = Delivery(self.path, files, manifest, self.origin, len(self.names) > 1)
        with reading():
            handover = Handover(
                [delivery],
                [],
                partial(why_kept, self.inputs, self.paths),
                overwrite=options.overwrite,
                checksum=options.checksum,
            )
        family = family_of(source)
        return handover, AdaptReport(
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
            notices=[*notes.notices, *handover.notices],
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
