"""Works out from a source's stages how its job set up the library's Pipe class.

PaddleFormers leaves the numbers of empty layers out of the config that it saves.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from ..errors import InputError
from ..families.pipe_entries import (
    UNIFORM,
    PipeEntries,
    PipeSettings,
    pipe_class_of,
    read_settings,
)
from ..families.schema import PipeClass
from ..model.facts import proved
from ..model.job import Job
from ..model.model import Model


def gives_stages(entries: PipeEntries, pp: int, vp: int) -> bool:
    """Whether the class would put each layer on the stage where the model has it."""
    bounds = entries.cut(pp, vp)
    stages = [layer.stage for layer in entries.model.layers]
    return bounds is not None and entries.find_stages(bounds, pp) == stages


def infer_settings(model: Model, source: Job, pipe_class: PipeClass) -> PipeSettings | None:
    """Returns the plainest settings that agree with the config and give the source's stages."""
    pp = source.pp.value
    fitting = []
    for settings in _possible_settings(model, source, pipe_class):
        entries = PipeEntries(model, source, pipe_class, settings)
        if not gives_stages(entries, pp, source.vp.value):
            continue
        # Empty layers are added so that the job can cut by layer, and need not fall back.
        if not (settings.empty_in_tail and entries.falls_back(pp)):
            return settings
        fitting.append(settings)
    return next(iter(fitting), None)


def _possible_settings(model: Model, source: Job, pipe_class: PipeClass) -> Iterator[PipeSettings]:
    configured = read_settings(model, source, pipe_class)
    tails = [configured.empty_in_tail]
    if pipe_class.tail_setting and not configured.empty_in_tail:
        tails = list(range(len(source.pipeline.blocks.value) + 1))
    methods = [configured.method]
    if pipe_class.method_setting and pipe_class.method_setting not in (model.config or {}):
        methods += [pipe_class.method, UNIFORM]
    for method in dict.fromkeys(methods):
        for tail in tails:
            yield dataclasses.replace(configured, method=method, empty_in_tail=tail)


def with_hidden_chunks(model: Model, job: Job) -> Job:
    """Chunks of empty layers alone have no keys, so only the config shows that vp is larger."""
    pipe_class = pipe_class_of(model, job)
    pp = job.pp.value
    if pipe_class is None or pp == 1 or job.files.has_whole_tensors:
        return job
    try:
        settings = read_settings(model, job, pipe_class)
    except InputError:  # It is reported if the target's cut depends on it.
        return job
    if not (settings.empty_in_head or settings.empty_in_tail):
        return job
    entries = PipeEntries(model, job, pipe_class, settings)
    for vp in range(job.vp.value, len(entries.classes) // pp + 1):
        if gives_stages(entries, pp, vp):
            if vp == job.vp.value:
                return job
            hidden = (0,) * (pp * (vp - job.vp.value))
            return job.replace_parallelism(vp=proved(vp)).replace_pipeline(
                cuts=proved(hidden + job.pipeline.cuts.value)
            )
    return job
