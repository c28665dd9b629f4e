"""From files and flags to facts. Whatever a checkpoint does not record is worked out here."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec.structs import replace

from ..conventions.keys import is_pipeline_key
from ..errors import InputError, some
from ..families.catalog import TRANSFORMERS, family_of
from ..hints import Hints
from ..model.facts import Fact, recorded
from ..model.job import Job
from ..model.model import Duplicate, Model, Parameter
from . import model_keys, pipeline_keys
from .blocks import with_blocks
from .completeness import looks_partial
from .family import family_fact, source_library
from .fused_orders import is_known_to_follow_family
from .pipe_settings import with_hidden_chunks
from .ties import with_table_of_tied_head, with_tied_head, with_ties, without_impossible_tie


def settle(
    model: Model,
    job: Job,
    stages: Sequence[Sequence[Parameter]],
    hints: Hints,
    duplicates: list[Duplicate],
) -> tuple[Model, Job]:
    """Completes what a layout has read: each stage's parameters, under their full keys.

    `model` and `job` hold what the files record. Second copies of a tensor go into `duplicates`.
    """
    parameters = [parameter for stage in stages for parameter in stage]
    odd = [p.key for p in parameters if not is_pipeline_key(p.key)]
    if len(stages) > 1 and 0 < len(odd) < len(parameters):
        raise InputError(f"these keys belong to no entry of the pipeline: {some(odd)}")
    model = replace(model, has_pipeline_keys=bool(parameters) and not odd)
    model, job = identified(model, job, parameters, hints)
    model = without_impossible_tie(model, job)
    naming = job.naming
    if hints.names:
        naming = replace(naming, rule=Fact(hints.names, hints.basis_of("names")))
    if hints.steps:
        naming = replace(naming, steps=Fact(hints.steps, hints.basis_of("name_steps")))
    job = replace(
        job, key_style=recorded("pipeline" if model.has_pipeline_keys else "model"), naming=naming
    )
    if model.has_pipeline_keys:
        model, job = pipeline_keys.decode(model, job, stages, hints, duplicates)
        return with_ties(model, duplicates), _with_blocks_counted(model, job, hints)
    family = None if job.library.value == TRANSFORMERS else family_of(model, job)
    model, job = model_keys.decode(
        model, job, with_table_of_tied_head(stages, model, family), family
    )
    job = with_hidden_chunks(model, job)
    if hints.src_vp not in (None, job.vp.value) and model.has_key_order:
        raise InputError(f"--src_vp is {hints.src_vp}, but the keys show vp={job.vp.value}")
    return with_tied_head(with_ties(model, duplicates), family, duplicates), _with_blocks_counted(
        model, job, hints
    )


def identified(
    model: Model, job: Job, parameters: Sequence[Parameter], hints: Hints
) -> tuple[Model, Job]:
    """With its family and its library, for a layout that cannot read on without them."""
    model = replace(model, family=family_fact(model, parameters, hints))
    job = replace(job, library=source_library(model, job, parameters, hints.src_library))
    keys = [parameter.key for parameter in parameters]
    return replace(model, follows_family=is_known_to_follow_family(model, job, keys, hints)), job


def _with_blocks_counted(model: Model, job: Job, hints: Hints) -> Job:
    job = with_blocks(model, job, hints)
    return job.replace_pipeline(is_whole=Fact(True, "assumed", looks_partial(model, job, hints)))
