"""States what a tied source is once its output layer has weights of its own."""

from __future__ import annotations

import dataclasses

from msgspec.structs import replace

from ..conventions.config import TIE, tie_setting
from ..evidence.family import build_of
from ..families import word_table
from ..families.spelling import Spelling, plain_keys, spelling_of
from ..formats.manifest_changes import Changes
from ..model.model import Layer
from . import views
from .copies import Copy
from .findings import Findings
from .forms import Side


def untie_if_asked(source: Side, target: Side, changes: Changes, findings: Findings) -> None:
    """Changes the source, if a --config has said that the model is untied."""
    model = source.found.model
    is_asked_now = bool(source.found.storage.hints.config) and _says_untied(source)
    if not (changes.untied_head or (is_asked_now and _says_untied(target))):
        return
    job = source.found.job
    spelling = spelling_of(model, job, build_of(model, job))
    tables = word_table.find_tables(model, spelling, plain_keys(model, job, spelling))
    if not tables:
        return
    if source.is_pytorch:
        has_no_head = not word_table.has_head_of_its_own(model, tables[0])
        needs_head = has_no_head and not word_table.lacks_output_layer(model.config or {})
    else:
        needs_head = word_table.is_tied(model, spelling, tables)
    if needs_head:
        untie_source(source, spelling, tables[0], findings)
    elif source.is_pytorch:
        _declare_untied(source)


def untie_source(source: Side, spelling: Spelling, table_key: str, findings: Findings) -> None:
    """Adds the output layer to the source's copies, and has its config say so."""
    head_key = spelling.own(spelling.head)
    table = next(copy for copy in source.copies if copy.key == table_key)
    old_head = next((copy for copy in source.copies if copy.key == head_key), None)
    head = dataclasses.replace(
        table,
        key=head_key,
        label=head_key,
        layer=Layer(source.found.job.pipeline.entry_count.value - 1, table.layer.stage, ()),
        parameter=replace(table.parameter, key=head_key, name="", tied_to=""),
        roles=table.roles | (old_head.roles if old_head else {}),
    )
    match = spelling.family.match(head_key) if spelling.family else None
    if match and match.rule.split == "column" and not source.is_pytorch:
        head = _transpose_copy(head)
    source.copies = [*(copy for copy in source.copies if copy is not old_head), head]
    _declare_untied(source)
    findings.accept("the output layer is untied from the word table")


def _says_untied(side: Side) -> bool:
    model = side.found.model
    if tie_setting(model.config or {}) is not False:
        return False
    family = build_of(model, side.found.job)
    return side.is_pytorch or family is None or not family.is_always_tied


def _transpose_copy(copy: Copy) -> Copy:
    axis = copy.parameter.axis
    parameter = replace(copy.parameter, axis=None if axis is None else 1 - axis)
    return dataclasses.replace(copy.changed(views.turned), parameter=parameter)


def _declare_untied(source: Side) -> None:
    model = source.found.model
    config = None if model.config is None else model.config | {TIE: False}
    layers = tuple(replace(layer, shared_name="") for layer in model.layers)
    model = replace(model, config=config, has_tied_head=False, layers=layers)
    source.found = dataclasses.replace(source.found, model=model)
