"""The step that carries a config's settings from the source's library to the target's.

Libraries read the same config.json differently: they have other defaults, and other names for some
settings. A *reader* describes how one of them reads it. This module chooses the two readers, and
`changes/library_settings.py` then rewrites the config so that both build the same model.

A *family* describes an architecture, and lists the libraries that build it. It is loaded as one of
them builds it. Its `huggingface` section, here the *mapping*, relates Paddle's settings to those of
transformers. A job's `library` is a fact: its `.value` may be only a guess, unless
`is_library_settled`. `work` holds the model being converted, and the source and target jobs.
"""

from __future__ import annotations

import dataclasses

from msgspec.structs import replace

from ..changes.library_settings import carry_settings
from ..changes.settings_carrier import (
    ConfigReader,
    SettingsCarrier,
    make_paddle_reader,
    make_transformers_reader,
)
from ..conventions.config import flatten_text_config
from ..evidence.family import find_building_library, list_libraries_with_keys, load_build
from ..families import entries
from ..families.catalog import TRANSFORMERS, load_family
from ..families.family import Family
from ..families.schema import PLAIN_ROOT, HuggingFace
from ..model import steps
from ..model.job import Job
from ..model.model import Model
from .work import Work


def carry_config_settings(step: steps.CarrySettings, work: Work) -> None:
    """Gives the model a config that the target's library reads as the source's library did."""
    model = work.model
    source = work.source
    config = model.config
    source_family = load_build(model, source)
    if source_family is None or source_family.file.huggingface is None or config is None:
        return
    mapping = source_family.file.huggingface

    is_export = step.library == TRANSFORMERS
    if is_export:
        target_reader = make_transformers_reader(mapping)
    elif _is_built_by(source_family, step.library):
        # `origin` is the name or path that the family was loaded from. A library may read its
        # routers' settings differently under expert parallelism, so the reader needs ep.
        target_family = load_family(source_family.origin, step.library)
        target_reader = make_paddle_reader(target_family, mapping, config, work.target.ep.value)
    else:
        return  # Nothing is known of how that library reads this architecture's config.

    is_source_library_shown = True
    if source.library.value == TRANSFORMERS:
        source_reader = make_transformers_reader(mapping)
    elif source.is_library_settled and not _is_built_by(source_family, source.library.value):
        # The source's library is known, but the family does not say how it reads a config.
        if is_export:
            return  # We would assume that it reads it as transformers does, so nothing changes.
        source_reader = _make_literal_reader(mapping)
    else:
        source_reader = make_paddle_reader(source_family, mapping, config, source.ep.value)
        is_source_library_shown = _has_evidence_of_library(model, source, source_family)

    layer_count = _count_layers(model, source_family)
    carrier = SettingsCarrier(
        config,
        source_reader,
        target_reader,
        mapping,
        layer_count,
        is_source_library_shown,
        work.notes,
    )
    work.model = replace(model, config=carry_settings(carrier, list(model.full_keys())))


def _is_built_by(family: Family, library: str) -> bool:
    """Tells whether the library builds this architecture. A family that lists none allows any."""
    return library in family.file.libraries or not family.file.libraries


def _make_literal_reader(mapping: HuggingFace) -> ConfigReader:
    """Returns a reader that obeys every setting, to stand for code of which nothing is known.

    Settings have the meanings and defaults that transformers gives them, but none is hard-coded.
    """
    return dataclasses.replace(make_transformers_reader(mapping), title="the source", fixed={})


def _has_evidence_of_library(model: Model, job: Job, family: Family) -> bool:
    """Tells whether anything shows which library built the source: the job, a key or the config."""
    if job.is_library_settled:
        return True
    # A key's first component is its root. One such as `llama` in `llama.layers.0` can show a
    # library, but `PLAIN_ROOT`, which is `model`, is too common.
    has_distinct_root = family.file.root != PLAIN_ROOT
    if has_distinct_root:
        libraries_whose_keys_match = list_libraries_with_keys(model.full_keys(), model)
        if find_building_library(model, job) in libraries_whose_keys_match:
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
