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
from ..model.job import Job
from ..model.model import Model
from ..model.notes import Notes
from .form import Form, job_in_paddle, moves_to_another_library


def with_settings_carried(
    model: Model, source: Job, target: Job, form: Form, notes: Notes
) -> Model:
    """Returns the model with a config that the target's library reads as the source's did."""
    family = build_of(model, source)
    spec = family.file.huggingface if family else None
    if family is None or spec is None or model.config is None:
        return model
    is_import = source.library.value == TRANSFORMERS
    is_export = target.library.value == TRANSFORMERS
    if is_import and is_export:
        return model
    if not (is_import or is_export or moves_to_another_library(model, source, form)):
        return model

    target_reader = reader_of_transformers(spec)
    if not is_export:
        library = job_in_paddle(model, source, form.library).library.value
        if library not in family.file.libraries and family.file.libraries:
            return model  # Nothing is known of how that library reads this architecture's config.
        target_family = load_family(family.origin, library)
        target_reader = reader_of_build(target_family, spec, model.config, target.ep.value)

    source_reader = reader_of_transformers(spec)
    is_source_known = True
    if not is_import and _is_other_code(model, source):
        if is_export:
            return model
        source_reader = dataclasses.replace(source_reader, title="the source", fixed={})
    elif not is_import:
        source_reader = reader_of_build(family, spec, model.config, source.ep.value)
        is_source_known = _is_builder_known(model, source, family)

    layer_count = _count_layers(model, family)
    carrier = Carrier(
        model.config, source_reader, target_reader, spec, layer_count, is_source_known, notes
    )
    return replace(model, config=carry_settings(carrier, list(model.full_keys())))


def _is_other_code(model: Model, job: Job) -> bool:
    """Whether code that the family does not list built the model. Its config is then believed."""
    return job.library.basis != "assumed" and job.library.value != builder_of(model, job)


def _is_builder_known(model: Model, job: Job, family: Family) -> bool:
    if job.library.basis != "assumed":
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
