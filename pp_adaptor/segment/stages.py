"""Gives each layer its stage in the target job.

A job that builds its own PipelineLayer is cut as its source suggests. A job that runs a library's
Pipe model is cut as that class does it.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from ..conventions import cuts
from ..errors import InputError
from ..evidence.cuts import Cutter, parse_method
from ..families.catalog import libraries
from ..families.pipe_entries import (
    PipeSettings,
    count_empty_in_head,
    in_pipe_order,
    pipe_class_of,
    read_settings,
)
from ..families.schema import PipeClass
from ..model.facts import Fact, given
from ..model.job import Job
from ..model.model import Model
from ..model.notes import Notes
from .pipe_cut import PipeCut, PipeCutter


class Stages(NamedTuple):
    model: Model
    job: Job
    pipe_cut: PipeCut | None = None
    """Set where the job numbers its entries otherwise than the model's layers are numbered."""


@dataclass(frozen=True)
class StageCutter:
    model: Model
    """It has the target's kind of keys, and is still on the source's stages."""
    source: Job
    segment_method: str | None
    has_same_keys: bool
    """The source has that kind of keys too."""
    has_same_library: bool
    uses_names: bool
    """The target will have optimizer state, which its job finds by tensor name."""
    notes: Notes

    def cut(self, target: Job) -> Stages:
        job = target.replace_pipeline(
            entry_count=self.source.pipeline.entry_count,
            blocks=self.source.pipeline.blocks,
            shared_uses=self.source.pipeline.shared_uses,
            method=self.source.pipeline.method,
            is_whole=self.source.pipeline.is_whole,
        )
        pipe_class = self._find_pipe_class(job)
        if pipe_class is None:
            return self._cut_own_pipeline(job, self.notes)
        if job.pp.value == 1:
            # The empty layers in front shift the blocks' keys even without a pipeline.
            if count := count_empty_in_head(self.model, job, pipe_class):
                job = job.replace_pipeline(pipe_settings={pipe_class.head_setting: count})
            return self._cut_own_pipeline(job, self.notes)
        if job.files.has_whole_tensors:
            return self._cut_whole_tensors(job, pipe_class)
        return self._cut_rank_files(job, pipe_class)

    def _find_pipe_class(self, job: Job) -> PipeClass | None:
        """Returns None unless there is a reason to believe that the job runs the library's."""
        pipe_class = pipe_class_of(self.model, job)
        if (
            pipe_class is None
            or self.source.pipeline.blocks.is_given
            or not self.source.pipeline.blocks.value
        ):
            return None
        if job.files.is_per_rank:
            return pipe_class if job.uses_library_classes else None
        if libraries()[job.library.value].layout != job.layout:
            return None
        if job.is_library_settled or job.pp.value == 1:
            return pipe_class
        has_settings = read_settings(self.model, job, pipe_class) != PipeSettings(pipe_class.method)
        return pipe_class if has_settings else None

    def _shows_its_cut(self) -> bool:
        source = self.source
        return self.has_same_keys and source.files.is_per_rank and source.pp.value > 1

    def _may_keep_cuts(self, job: Job) -> bool:
        source = self.source
        has_same_degrees = (job.pp.value, job.vp.value) == (source.pp.value, source.vp.value)
        is_comparable = self.has_same_keys and source.files.is_per_rank
        return has_same_degrees and is_comparable and not self.segment_method

    def _cut_own_pipeline(self, job: Job, notes: Notes) -> Stages:
        source = self.source
        if self._may_keep_cuts(job):
            return Stages(
                self.model,
                job.replace_pipeline(
                    cuts=source.pipeline.cuts, is_dualpipe=source.pipeline.is_dualpipe
                ),
            )
        if source.pipeline.is_dualpipe.value:
            notes.add_notice(
                "the source is laid out for DualPipeV, and the target for the usual schedules"
            )
        cutter = Cutter(self.model, source, job, self.uses_names, notes)
        method, bounds = cutter.cut(self.segment_method)
        job = job.replace_pipeline(method=method, cuts=Fact(bounds, method.basis))
        return Stages(_place_on_stages(self.model, job), job)

    def _cut_rank_files(self, job: Job, pipe_class: PipeClass) -> Stages:
        """Each rank loads one file, so the cut must be the job's own."""
        cutter = PipeCutter(self.model, self.source, job, pipe_class, self.notes)
        keeps_cuts = self._may_keep_cuts(job) and self.has_same_library
        if keeps_cuts and not cutter.config_overrules_source():
            pipe_cut = cutter.describe_source()
            if pipe_cut is None or pipe_cut.place_layers(self.model, job.pp.value) != self.model:
                return self._cut_own_pipeline(job, self.notes)
            return self._apply(pipe_cut, self.model, job)
        pipe_cut = cutter.cut(self.segment_method, self._shows_its_cut() and self.has_same_library)
        if self.segment_method:
            job = job.replace_pipeline(method=given(parse_method(self.segment_method)))
        return self._apply(pipe_cut, cutter.with_settings_in_config(self.model, pipe_cut), job)

    def _apply(self, pipe_cut: PipeCut, model: Model, job: Job) -> Stages:
        job = job.replace_pipeline(
            cuts=Fact(pipe_cut.bounds, job.pipeline.method.basis), pipe_settings=pipe_cut.settings
        )
        model = in_pipe_order(pipe_cut.place_layers(model, job.pp.value), job)
        return Stages(model, job, pipe_cut)

    def _cut_whole_tensors(self, job: Job, pipe_class: PipeClass) -> Stages:
        """The job finds each tensor in any rank's file, so the cut only has to exist."""
        cutter = PipeCutter(self.model, self.source, job, pipe_class, Notes())
        try:
            learns_from_source = self._shows_its_cut() and self.has_same_library
            pipe_cut = cutter.cut(self.segment_method, learns_from_source)
        except InputError as refusal:
            stages = self._try_own_pipeline(job)
            if stages is None:
                raise
            if not self.segment_method:
                self.notes.add_notice(f"warning: in {cutter.title}, {refusal}")
            return stages
        for notice in cutter.notes.notices:
            self.notes.add_notice(notice)
        settings = pipe_cut.entries.settings
        if not settings == cutter.configured == PipeSettings(pipe_class.method):
            job = job.replace_pipeline(pipe_settings=pipe_cut.settings)
        if stages := self._try_own_pipeline(job):
            return stages
        job = job.replace_pipeline(cuts=Fact(pipe_cut.bounds, job.pipeline.method.basis))
        return Stages(pipe_cut.place_layers(self.model, job.pp.value), job, pipe_cut)

    def _try_own_pipeline(self, job: Job) -> Stages | None:
        try:
            return self._cut_own_pipeline(job, Notes())
        except InputError:
            return None


def _place_on_stages(model: Model, job: Job) -> Model:
    return model.replace_layers(
        replace(layer, stage=cuts.stage_of(job.pipeline.cuts.value, layer.index, job.pp.value))
        for layer in model.layers
    )
