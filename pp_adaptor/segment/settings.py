"""The step that carries a config's settings from the source's library to the target's.

Libraries read the same config.json differently: they have other defaults, and other names for some
settings. A *reader* describes how one of them reads it. This module chooses the two readers, and
`changes/library_settings.py` then rewrites the config so that both build the same model.

A *family* describes an architecture, and lists the libraries that build it. Its `huggingface`
section, here the *mapping*, relates Paddle's settings to those of transformers. A *build* is the
family as one library implements it. A job's `library` is a fact: its `.value` may be only a guess,
unless `is_library_settled`. `work` holds the model being converted, and the source and target jobs.
"""

from __future__ import annotations

import dataclasses

from msgspec.structs import replace

from ..changes.library_settings import carry_settings
from ..changes.settings_carrier import SettingsCarrier, make_paddle_reader, make_transformers_reader
from ..conventions.config import flatten_text_config
from ..evidence.family import find_building_library, list_libraries_with_keys, load_build
from ..families import entries
from ..families.catalog import TRANSFORMERS, load_family
from ..families.family import Family
from ..families.schema import PLAIN_ROOT
from ..model import steps
from ..model.job import Job
from ..model.model import Model
from .work import Work


def carry_config_settings(step: steps.CarrySettings, work: Work) -> None:
    """Gives the model a config that the target's library reads as the source's library did."""
    model = work.model
    source = work.source
    config = model.config
    family = load_build(model, source)
    if family is None or family.file.huggingface is None or config is None:
        return
    mapping = family.file.huggingface

    is_export = step.library == TRANSFORMERS
    if is_export:
        target_reader = make_transformers_reader(mapping)
    elif _is_built_by(family, step.library):
        # `origin` is the name or path that the family was loaded from. `ep` is the expert degree.
        target_family = load_family(family.origin, step.library)
        target_reader = make_paddle_reader(target_family, mapping, config, work.target.ep.value)
    else:
        return  # Nothing is known of how that library reads this architecture's config.

    is_source_known = True
    if source.library.value == TRANSFORMERS:
        source_reader = make_transformers_reader(mapping)
    elif _is_built_by_unlisted_code(model, source):
        # The family does not say how the source's code reads a config, so the config is taken
        # literally. `fixed={}` means that the reader overrides none of the config's values.
        if is_export:
            return
        literal_reader = make_transformers_reader(mapping)
        source_reader = dataclasses.replace(literal_reader, title="the source", fixed={})
    else:
        source_reader = make_paddle_reader(family, mapping, config, source.ep.value)
        is_source_known = _is_source_library_known(model, source, family)

    layer_count = _count_layers(model, family)
    carrier = SettingsCarrier(
        config, source_reader, target_reader, mapping, layer_count, is_source_known, work.notes
    )
    work.model = replace(model, config=carry_settings(carrier, list(model.full_keys())))


def _is_built_by(family: Family, library: str) -> bool:
    """Tells whether the library builds this architecture. A family that lists none allows any."""
    return library in family.file.libraries or not family.file.libraries


def _is_built_by_unlisted_code(model: Model, job: Job) -> bool:
    """Tells whether the job's library is known, and is not one that the model's family lists."""
    # `find_building_library` returns another library only if the family does not list the job's.
    return job.is_library_settled and job.library.value != find_building_library(model, job)


def _is_source_library_known(model: Model, job: Job, family: Family) -> bool:
    """Tells whether anything shows which library built the source: the job, a key or the config."""
    if job.is_library_settled:
        return True
    # The root is the first component of the keys. `PLAIN_ROOT` is too common to show a library.
    has_distinct_root = family.file.root != PLAIN_ROOT
    if has_distinct_root:
        library = find_building_library(model, job)
        if library in list_libraries_with_keys(model.full_keys(), model):
            return True
    # `config_mark` is a key that the library writes into every config that it saves.
    return family.library.config_mark in (model.config or {})


def _count_layers(model: Model, family: Family) -> int:
    """Returns the number of transformer layers.

    The config's count is preferred, since a pipeline's keys do not number the transformer layers.
    It is ignored if it exceeds the number of keys, as each layer has at least one.
    """
    configured_count = flatten_text_config(model.config or {}).get("num_hidden_layers")
    key_count = len(list(model.full_keys()))
    if isinstance(configured_count, int) and 0 < configured_count <= key_count:
        return configured_count
    return len(entries.find_block_numbers(model, family))
