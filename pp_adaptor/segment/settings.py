"""Works out between which two libraries a conversion carries the config's settings."""

from __future__ import annotations

import dataclasses

from msgspec.structs import replace

from ..changes.library_settings import carry_settings
from ..changes.settings_carrier import Carrier, reader_of_build, reader_of_transformers
from ..conventions.config import of_the_text
from ..evidence.family import build_of, builder_of, libraries_with
from ..families import entries
from ..families.catalog import ROOT, TRANSFORMERS, load_family
from ..families.family import Family
from ..model import steps
from ..model.job import Job
from ..model.model import Model
from .work import Work


def carry_config_settings(step: steps.CarrySettings, work: Work) -> None:
    """Gives the model a config that the target's library reads as the source's library did."""
    model = work.model
    source = work.source
    family = build_of(model, source)
    if family is None or family.file.huggingface is None or model.config is None:
        return
    mapping = family.file.huggingface
    is_import = source.library.value == TRANSFORMERS
    is_export = step.library == TRANSFORMERS

    if is_export:
        target_reader = reader_of_transformers(mapping)
    elif step.library in family.file.libraries or not family.file.libraries:
        target_family = load_family(family.origin, step.library)
        target_reader = reader_of_build(target_family, mapping, model.config, work.target.ep.value)
    else:
        return  # Nothing is known of how that library reads this architecture's config.

    is_source_known = True
    if is_import:
        source_reader = reader_of_transformers(mapping)
    elif not _is_other_code(model, source):
        source_reader = reader_of_build(family, mapping, model.config, source.ep.value)
        is_source_known = _is_builder_known(model, source, family)
    elif is_export:
        return
    else:
        as_written = reader_of_transformers(mapping)
        source_reader = dataclasses.replace(as_written, title="the source", fixed={})

    layer_count = _count_layers(model, family)
    carrier = Carrier(
        model.config,
        source_reader,
        target_reader,
        mapping,
        layer_count,
        is_source_known,
        work.notes,
    )
    work.model = replace(model, config=carry_settings(carrier, list(model.full_keys())))


def _is_other_code(model: Model, job: Job) -> bool:
    """Whether code that the family does not list built the model. Its config is then believed."""
    return job.is_library_settled and job.library.value != builder_of(model, job)


def _is_builder_known(model: Model, job: Job, family: Family) -> bool:
    if job.is_library_settled:
        return True
    has_own_root = family.file.root != ROOT
    if has_own_root and builder_of(model, job) in libraries_with(model.full_keys(), model):
        return True
    # Where the checkpoint shows nothing, a config that the library itself has saved does.
    return family.library.config_mark in (model.config or {})


def _count_layers(model: Model, family: Family) -> int:
    """The config's count comes first, since the keys may be those of a pipeline."""
    count = of_the_text(model.config or {}).get("num_hidden_layers")
    if isinstance(count, int) and 0 < count <= len(list(model.full_keys())):
        return count
    return len(entries.block_numbers(model, family))
