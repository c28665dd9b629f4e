"""Unties the source's output layer in memory, for verify to compare with an untied target.

A tied model uses its embedding table (or word table) as its output layer, which is also called the
head. Untying gives the head a copy of the table, with the table's optimizer state. A `Spelling`
says which keys a checkpoint has for the architecture's tensors. A `Copy` is one parameter as one
pipeline stage holds it, and its `roles` are its tensors: the weight, the moments and so on.
A `Side` is the source or the target: its `checkpoint`, as it was read, and its copies.
"""

from __future__ import annotations

import dataclasses

from msgspec.structs import replace

from ..conventions.config import TIE_KEY, read_tie_setting
from ..evidence.family import load_build
from ..extract import Extraction
from ..families import word_table
from ..families.catalog import TRANSFORMERS
from ..families.spelling import Spelling, find_plain_keys, find_spelling
from ..model.model import Layer
from . import views
from .copies import Copy
from .findings import Findings
from .sides import Side


def is_untied_by_config_flag(source: Extraction, target: Extraction) -> bool:
    """Tells whether verify was given a --config, and both it and the target's say "untied"."""
    has_config_option = bool(source.storage.hints.config)
    if not has_config_option:
        return False
    return _is_untied_by_config(source) and _is_untied_by_config(target)


def untie_if_tied(source: Side, findings: Findings) -> None:
    """Gives the source a head of its own, if its head is tied to the embedding table."""
    model = source.checkpoint.model
    job = source.checkpoint.job
    family = load_build(model, job)  # This is the architecture as the source's library builds it.
    spelling = find_spelling(model, job, family)
    plain_keys = find_plain_keys(model, job, spelling)
    table_keys = word_table.find_tables(model, spelling, plain_keys)
    if not table_keys:
        return
    if source.is_pytorch:  # PyTorch saves no key for a tied head.
        has_head = word_table.has_head_of_its_own(model, table_keys[0])
        needs_head = not has_head and not word_table.lacks_output_layer(model.config or {})
    else:
        needs_head = word_table.is_head_tied(model, spelling, table_keys)
    if needs_head:
        untie_source(source, spelling, table_keys[0], findings)
    elif source.is_pytorch:
        _declare_untied(source)


def untie_source(source: Side, spelling: Spelling, table_key: str, findings: Findings) -> None:
    """Appends the output layer to the source's copies, and marks its config as untied."""
    table = _find_by_original_key(source.copies, table_key)
    if table:  # An earlier step of the conversion may have dropped the table.
        _add_head(source, spelling, table)
    _declare_untied(source)
    findings.accept("the output layer is untied from the word table")


def _add_head(source: Side, spelling: Spelling, table: Copy) -> None:
    # `output_layer_key` is common to all libraries, and `spell_key` gives the source's own.
    head_key = spelling.spell_key(spelling.output_layer_key)
    # The head is the last entry in the pipeline's list of layers.
    last_entry = source.checkpoint.job.pipeline.entry_count.value - 1
    head = replace(
        table,
        key=head_key,
        label=head_key,
        layer=Layer(index=last_entry, stage=table.layer.stage, parameters=()),
        parameter=replace(table.parameter, key=head_key, name="", tied_to=""),
    )
    tied_head = _find_by_original_key(source.copies, head_key)
    if tied_head:  # The source has saved the tied head too, and those tensors take precedence.
        head = replace(head, key=tied_head.key, roles=table.roles | tied_head.roles)

    # The table is [vocabulary, hidden], and a head that Paddle splits by columns is the reverse.
    # A PyTorch head is always like the table. `match` finds the architecture's rule for a key.
    match = spelling.family.match(head_key) if spelling.family else None
    if match and match.rule.split == "column" and not source.is_pytorch:
        head = _transpose_copy(head)
    source.copies = [copy for copy in source.copies if copy is not tied_head]
    source.copies.append(head)


def _find_by_original_key(copies: list[Copy], key: str) -> Copy | None:
    """Returns the copy that had this key in the source, even if it has been renamed since."""
    for copy in copies:
        if copy.layer.prefix + copy.parameter.key == key:
            return copy
    return None


def _is_untied_by_config(checkpoint: Extraction) -> bool:
    if read_tie_setting(checkpoint.model.config or {}) is not False:
        return False
    # transformers obeys the setting, but a Paddle library may tie a model whatever it says.
    if checkpoint.job.library.value == TRANSFORMERS:
        return True
    family = load_build(checkpoint.model, checkpoint.job)
    return family is None or not family.is_always_tied


def _transpose_copy(copy: Copy) -> Copy:
    parameter = replace(copy.parameter, split=None)
    if parameter.axis is not None:  # The axis that tensor parallelism splits becomes the other.
        parameter = replace(parameter, axis=1 - parameter.axis)
    return replace(copy.map_views(views.transpose), parameter=parameter)


def _declare_untied(source: Side) -> None:
    """Makes the source's config and model say that the head is untied and no layer is shared."""
    model = source.checkpoint.model
    if model.config is not None:
        model = replace(model, config=model.config | {TIE_KEY: False})
    layers = tuple(replace(layer, shared_name="") for layer in model.layers)
    model = replace(model, has_tied_head=False, layers=layers)
    source.checkpoint = dataclasses.replace(source.checkpoint, model=model)
