"""One conversion from end to end: extract, segment, lay out, merge."""

from __future__ import annotations

import dataclasses
from functools import cache, partial
from pathlib import Path

import msgspec

from ..changes.adapter_health import note_unusable_adapter
from ..changes.lora_jobs import check_lora_target, mark_lora_job
from ..changes.rules import read_rules
from ..changes.untying import has_shared_layers, needs_untying
from ..errors import InputError, reading
from ..evidence.memory import memory_of
from ..extract import Extraction, extract
from ..extract.records import read_records, write_records
from ..extract.scratch import check_scratch_parent, keep, scratch_folder
from ..families.catalog import family_of, libraries
from ..families.family import Family
from ..formats.listing import list_files, measure_files
from ..formats.manifest import MANIFEST, Changes, Manifest
from ..formats.output import OutputFile
from ..hints import Hints
from ..layouts import files_of, refuse_missing_degrees
from ..layouts.common.assets import Assets
from ..layouts.common.layout import Layout, Writing
from ..layouts.huggingface import HuggingFace
from ..merge import merge
from ..merge.delivery import Delivery, Origin, names_of
from ..merge.failures import explaining_failures
from ..merge.handover import Handover
from ..merge.overlap import overlap, refuse_overlap
from ..merge.sharing import foreseen_bytes
from ..merge.workers import Workers
from ..merge.workspace import (
    Workspace,
    check_access,
    check_place,
    free_bytes,
    nearest_folder,
    workspace_of,
)
from ..model.job import Job
from ..model.notes import Notes
from ..model.values import Reader
from ..paths import absolute, expanded
from ..segment import Segmenter
from ..segment.replicas import Replicas, refuse_disagreeing_overlaps
from . import asset_choice, request
from .adapters import read_adapter
from .listener import Listener
from .old_target import why_kept
from .options import AdaptOptions, hints_of
from .recorded_request import record_request
from .reports import AdaptReport
from .summaries import stage_summaries


class Conversion:
    def __init__(
        self,
        options: AdaptOptions,
        watched: Path | None = None,
        layouts: tuple[Layout, Layout] | None = None,
    ) -> None:
        self.options, self.notes = options, Notes()
        found = extract(
            options.src_path,
            hints_of(options),
            self.notes,
            layout=layouts and layouts[0],
            # A cast takes the master weights.
            needs_optimizer=not (options.weights_only or options.merge_lora) or bool(options.dtype),
            has_model=bool(options.model),
        )
        self.model, self.job, self.source = found.model, found.job, found.source
        self.source_files = measure_files(list_files(self.source.roots, self.source.files))
        adapter = (
            read_adapter(options.merge_lora, found, self.notes) if options.merge_lora else None
        )
        self.read_folders = [*self.source.roots, *(adapter.source.roots if adapter else ())]
        if options.replicas is None:
            with Reader() as reader:
                refuse_disagreeing_overlaps(reader, self.source.overlaps)
        of_like = Hints(family=options.family, src_sharding_kind=options.dst_sharding_kind)
        self.example = request.like_example(options.like, options.model, of_like)
        self.style = request.file_style(options)
        pattern = self.example.job if self.example else self.job
        self.layout = layouts[1] if layouts else request.target_layout(options, pattern)
        if not options.merge_lora:
            rules = read_rules(expanded(options.rules)) if options.rules else []
            self.model = mark_lora_job(self.model, self.job, self.layout.name, rules)
        self.target = self._target(found, pattern)
        self.form = request.form_of(options, self.source.hints, self.example, adapter)
        if options.config and not self.example:
            unties_head = needs_untying(self.model, self.job, self.target)
            self.form = dataclasses.replace(self.form, unties_head=unties_head)
        if self.example:
            request.check_against_example(options, self.example)
        if found.manifest and (inherited := len(found.manifest.assumptions)):
            self.notes.notice(
                f"the source is itself a conversion, which rests on {inherited} "
                f"assumption{'s' * (inherited > 1)} that its {MANIFEST} lists"
            )
        for flag in request.unused_flags(options, self.layout, self.job, self.target):
            self.notes.notice(f"{flag} has no effect on this target")
        self.path = absolute(options.dst_path or request.default_path(options, found, self.target))
        self.parts = [self.path / folder for folder in self.layout.folders()]
        # Nodes that write other parts of the same target have locks of their own.
        span = f"{self.parts[0].name}-{self.parts[-1].name}"
        self.locked = self.path if self.parts == [self.path] else self.path / span
        self.assets = self._choose_assets(found, adapter)
        fingerprints = self.source.fingerprints | (adapter.source.in_use() if adapter else {})
        fingerprints |= self.assets.fingerprints
        self.origin = Origin(self.source.roots, fingerprints, self.source.loose(), watched)
        self._check_places()

    def _choose_assets(self, base: Extraction, adapter: Extraction | None) -> Assets:
        is_one_file = bool(self.style.file_name)
        if is_one_file:
            assets = Assets()
            asset_choice.note_assets_of_one_file(base, adapter, self.notes)
        else:
            is_export = isinstance(self.layout, HuggingFace)
            assets = asset_choice.choose_assets(base, adapter, is_export, self.notes)
        leaves_state = self.options.weights_only or self.options.merge_lora
        wants_optimizer = not leaves_state and self.target.finds_state != "never"
        for source in [base.source, *([adapter.source] if adapter else [])]:
            # A file that is written next to its source has the same neighbours.
            if not (is_one_file and source.roots[0].parent == self.path.parent):
                asset_choice.note_files_beside(
                    source, assets, is_one_file, wants_optimizer, self.notes
                )
        return assets

    def _target(self, found: Extraction, pattern: Job) -> Job:
        wishes = request.wishes_of(self.options, self.example)
        refuse_missing_degrees(self.layout, wishes.degrees)
        model = self.model
        if self.options.merge_lora:  # The target is a whole model, even if the source is a LoRA.
            model = msgspec.structs.replace(model, lora=None)
        if self.options.model:  # The degrees come first, since the model is built for them.
            degrees = self.layout.target(model, pattern, wishes, self.style, Notes()).degrees
            self.example = request.live_example(self.options.model, degrees, found)
            wishes = request.as_the_model_has_it(wishes, self.example)
        return self.layout.target(model, pattern, wishes, self.style, self.notes)

    def _names_of(self, part: Path) -> list[str]:
        return names_of(part, bool(self.style.file_name))

    def _check_places(self) -> None:
        options, sources = self.options, [*self.read_folders, *map(Path, self.origin.fingerprints)]
        for name in self._names_of(self.path):
            refuse_overlap(self.path.with_name(name), sources)
        like = [absolute(options.like)] if options.like else []
        if (found := overlap(self.path, like)) and found[0] == "lies inside":
            raise InputError(f"the target {self.path} lies inside --like\nChoose a path beside it.")
        check_place(self.locked, [*sources, *options.other_inputs()])
        if options.temp_dir:
            folder = absolute(options.temp_dir)
            refuse_overlap(folder / f"{self.path.name}.layers", self.origin.roots, "--temp_dir")
            if any(map(folder.is_relative_to, (self.path, workspace_of(self.path)))):
                raise InputError(f"--temp_dir {folder} lies in the target\nChoose another.")

    def rehearse(self) -> AdaptReport:
        if self.options.temp_dir:
            check_scratch_parent(absolute(self.options.temp_dir))
        if self.options.keep_temp:
            with explaining_failures(self.path):
                self._through_records(self.path.parent)
        handover, report = self._plan()
        check_access(self.locked, [delivery.path for delivery in handover.due])
        if handover.due:
            return report
        return dataclasses.replace(report, notices=[*report.notices, "the target is there already"])

    def perform(self, workers: Workers, listener: Listener) -> AdaptReport:
        workspace = Workspace(self.locked, list(map(self._names_of, self.parts)))
        with explaining_failures(self.path), workspace:
            self._through_records(workspace.folder)
            handover, report = self._plan()
            if handover.due:
                listener.planned(report)
            may_share = not self.options.copy
            written, shared, overflowed = merge(workspace, handover, workers, listener, may_share)
        if overflowed:
            workspace.notices.append(
                f"warning: {overflowed:,} values are too large for "
                f"{self.options.dtype or 'their type'}, "
                "and became infinity. `pp-adapt verify` names their tensors."
            )
        for notice in workspace.notices:
            listener.noted(notice)
        return dataclasses.replace(
            report,
            status="written" if handover.due else "unchanged",
            bytes_written=written,
            bytes_shared=shared,
            notices=[*report.notices, *workspace.notices],
        )

    def _through_records(self, workspace: Path) -> None:
        """The later stages work from these files, so what a user inspects is what is used."""
        options = self.options
        parent = self.path.parent if options.keep_temp else workspace
        parent = absolute(options.temp_dir) if options.temp_dir else parent
        with scratch_folder(parent) as folder:
            write_records(folder, self.model, self.job, self.origin.fixed)
            self.model = self.model.with_layers(())  # frees them before they are read
            self.model, self.job = read_records(folder)
            if options.keep_temp:
                kept = keep(folder, parent / f"{self.path.name}.layers", self.origin.fixed)
                self.notes.notice(f"the per-layer files are kept in {kept}")

    def _plan(self) -> tuple[Handover, AdaptReport]:
        options, notes = self.options, self.notes
        with reading(), Reader() as reader:
            replicas = Replicas(reader, options.replicas, notes, options.shared_copy)
            segmenter = Segmenter(
                self.target, self.form, self.example, options.segment_method, replicas, notes
            )
            model, job = segmenter.segment(self.model, self.job)
            check_lora_target(model, self.job, job, notes)
            adapter = self.form.lora.model if self.form.lora else self.model
            note_unusable_adapter(adapter, options.lora_alpha, reader, notes)
            writing = Writing(
                model, job, self.job, self.source, self.style, notes, assets=self.assets
            )
            deliveries = self._deliveries(writing)
            if options.strict:
                notes.refuse_assumptions()
            input_files = {**self.source.files, **self.assets.borrowed}
            handover = Handover(
                deliveries,
                self.layout.surplus(self.path, writing, options.overwrite),
                partial(why_kept, options.other_inputs(), input_files),
                overwrite=options.overwrite,
                checksum=options.checksum,
            )
        shareable = foreseen_bytes(deliveries[0].fixed_files, nearest_folder(self.locked.parent))
        if options.copy and shareable and not handover.due:
            notes.notice("the target may share blocks with the source: --overwrite copies it anew")
        shared = 0 if options.copy else shareable * len(deliveries)
        return handover, self._report(writing, deliveries, handover.notices, shared)

    def _deliveries(self, writing: Writing) -> list[Delivery]:
        @cache
        def files(folder: str) -> list[OutputFile]:
            return files_of(self.layout, dataclasses.replace(writing, folder=folder))

        folders, is_file = self.layout.folders(), bool(self.style.file_name)
        files(folders[0])  # The manifest needs its notes. A dry run never lays out the others.
        manifest = self._manifest(writing)
        return [
            Delivery(part, partial(files, folder), manifest, self.origin, is_file)
            for part, folder in zip(self.parts, folders)
        ]

    def _manifest(self, writing: Writing) -> Manifest:
        roots, form = list(map(str, self.origin.roots)), self.form
        return Manifest(
            source={
                "paths": roots,
                "layout": self.job.layout,
                "degrees": self.job.degrees.as_dict(),
            },
            request=record_request(self.options),
            source_files=self.source_files,
            layout=writing.job.layout,
            degrees=dict(self.layout.degrees(writing.job)),
            cuts=writing.job.cuts.value,
            assumptions=self.notes.assumptions,
            losses=self.notes.losses,
            changes=Changes(
                weights_only=self.model.has_optimizer and not writing.model.has_optimizer,
                dtype=form.dtype,
                cast_all=form.cast_all,
                vocab_size=form.vocabulary_size,
                replicas=self.options.replicas,
                rules=msgspec.to_builtins(form.rules),
                like=self.example is not None,
                shared_copy=self.options.shared_copy,
                from_ema=form.from_ema,
                merge_lora=str(self.read_folders[-1]) if form.merges_lora else None,
                lora_alpha=form.lora_alpha,
                untied_head=form.unties_head and not has_shared_layers(writing.model),
            ),
            facts=memory_of(writing.model, writing.job),
        )

    def _report(
        self, writing: Writing, deliveries: list[Delivery], notices: list[str], shared: int
    ) -> AdaptReport:
        first, family = deliveries[0], family_of(self.model, self.job)
        return AdaptReport(
            status="planned",
            source=list(map(str, self.origin.roots)),
            target=str(self.path),
            source_layout=self.job.layout,
            source_degrees=self.job.degrees.as_dict(),
            layout=writing.job.layout,
            degrees=first.manifest.degrees,
            family=family.name if family else None,
            is_family_assumed=bool(self.model.family.doubt),
            source_library=_known(self.job, family),
            library=_known(writing.job, family),
            cuts=list(writing.job.cuts.value),
            source_stages=stage_summaries(self.model, self.job),
            stages=stage_summaries(writing.model, writing.job),
            assumptions=self.notes.assumptions,
            notices=[*self.notes.notices, *notices],
            losses=self.notes.losses,
            advice=self.layout.advise(writing),
            files=len(first.files) * len(deliveries),
            bytes=first.size * len(deliveries),
            bytes_shared=shared,
            bytes_free=free_bytes(self.locked.parent),
        )


def _known(job: Job, family: Family | None) -> str | None:
    """A guess is left unsaid, unless it is the library that a model has been imported for."""
    is_built_so = family is not None and job.library.value in family.file.libraries
    is_trainers = is_built_so and libraries()[job.library.value].trainer
    return job.library.value if job.library.basis != "assumed" or is_trainers else None
