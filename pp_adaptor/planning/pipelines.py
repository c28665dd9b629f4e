"""Finds out whether a library's Pipe class can build a job's stages, and with which settings.

A Pipe class, such as `LlamaForCausalLMPipe`, cuts the model by its *settings*: a method, and a
number of *empty layers*, which pad the end of the pipeline. The job's file can give these, so a
plan changes them where the old ones do not suit its degrees.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, field

from ..errors import InputError
from ..families.catalog import load_libraries
from ..families.pipe_entries import (
    PipeEntries,
    PipeSettings,
    find_pipe_class,
    overrule_pipe_settings,
    spell_pipe_settings,
)
from ..model.notes import Notes
from ..segment.pipe_cut import PipeCut, PipeCutter
from ..segment.work import Work

PipeSettingValues = dict[str, str | int]
"""These are settings of the cut, under the library's keys for them."""


@dataclass(frozen=True)
class LibraryCut:
    """This is how a job's Pipe class cuts its model. It is empty for a job that has none."""

    stages: tuple[int, ...] = ()
    """This gives the stage of each of the model's layers, in order."""
    new_settings: PipeSettingValues = field(default_factory=dict)
    """The cut needs these settings in place of the old job's."""
    is_uneven: bool = False
    """This is set if the degrees do not divide the layers that the old job had."""


def cut_as_library(work: Work, job_settings: PipeSettingValues | None) -> LibraryCut:
    """Returns the cut of the target job's Pipe class, and refuses degrees that it cannot build.

    `job_settings` are those of the old job's file, or None if there is no such file.
    """
    target = work.target
    runs_pipe_class = target.is_library_settled and load_libraries()[target.library.value].trainer
    pipe_class = find_pipe_class(work.model, target) if runs_pipe_class else None
    if pipe_class is None or target.pp.value == 1 or not work.source.pipeline.blocks.value:
        return LibraryCut()

    cutter = PipeCutter(work.model, work.source, target, pipe_class, Notes())
    if job_settings is not None:
        old_settings = overrule_pipe_settings(cutter.configured_settings, job_settings, pipe_class)
        return _describe_cut(_cut_with_any_settings(cutter, old_settings), old_settings, cutter.pp)
    if target.files.is_per_rank:  # The converter cuts such files as the class does, or refuses.
        entries = PipeEntries(work.model, work.source, pipe_class, cutter.recorded_settings)
        return LibraryCut(is_uneven=entries.falls_back_to_uniform(cutter.pp))
    pipe_cut = cutter.choose_cut(segment_method=None, learns_from_source=False)
    return _describe_cut(pipe_cut, cutter.recorded_settings, cutter.pp)


def _cut_with_any_settings(cutter: PipeCutter, old_settings: PipeSettings) -> PipeCut:
    """Cuts with the first settings that work, or raises the refusal of the old ones."""
    refusals = []
    for settings in _list_settings(cutter, old_settings):
        try:
            return cutter.cut_as_job(spell_pipe_settings(settings, cutter.pipe_class), None)
        except InputError as refusal:
            refusals.append(refusal)
    raise refusals[0]


def _list_settings(cutter: PipeCutter, old_settings: PipeSettings) -> Iterator[PipeSettings]:
    """Yields the old settings, then those with other padding, and then the default method."""
    for method in (old_settings.method, cutter.pipe_class.method):
        settings = dataclasses.replace(old_settings, method=method)
        yield settings

        unpadded = dataclasses.replace(settings, empty_in_tail=0)
        entries = PipeEntries(cutter.model, cutter.source, cutter.pipe_class, unpadded)
        layer_count = len(entries.find_counted_entries())
        chunk_count = cutter.pp * cutter.vp
        # This is the fewest empty layers that make the count a multiple of `chunk_count`.
        empty_count = -layer_count % chunk_count
        chunk_length = (layer_count + empty_count) // chunk_count
        if empty_count < chunk_length:  # With more, a whole chunk would be empty.
            yield dataclasses.replace(settings, empty_in_tail=empty_count)


def _describe_cut(pipe_cut: PipeCut, old_settings: PipeSettings, pp: int) -> LibraryCut:
    entries = pipe_cut.entries
    old_values = spell_pipe_settings(old_settings, entries.pipe_class)
    new_values = pipe_cut.job_settings
    has_more_padding = entries.settings.empty_in_tail > old_settings.empty_in_tail
    return LibraryCut(
        stages=tuple(entries.find_stages(pipe_cut.bounds, pp)),
        new_settings={key: value for key, value in new_values.items() if value != old_values[key]},
        is_uneven=has_more_padding or entries.falls_back_to_uniform(pp),
    )
