"""Writes and reads the per-layer files, which pass a source's index on to the later stages.

They are small JSON records that point into the source, and copy none of it. Each layer has one,
such as `layer_00003.json`, and `checkpoint.json`, the *index*, holds the rest of the model and the
job. Each record has the *fingerprints* of the source files that it points into, so that a source
which has changed since is noticed. Files of every released format can still be read.
"""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import orjson
from msgspec import Struct
from msgspec.structs import replace

from ..errors import InputError
from ..model.fingerprints import Fingerprints, refuse_changes
from ..model.job import Job
from ..model.model import Adapter, FullModel, Layer, Model, ServingRanks
from ..model.tensor import InFile, InText
from ..text import escape_all_surrogates
from . import format_1, format_2

FORMAT_VERSION = 3
INDEX = "checkpoint.json"
_RECORD_NAME = re.compile(r"layer_\d{5,}\.json|checkpoint\.json")
"""This matches the name of a layer's record or of the index."""

RecordT = TypeVar("RecordT")


class _RecordHeader(Struct):
    """These fields can be read from any record, before its format is known."""

    format_version: int
    sources: Fingerprints = {}


class _LayerRecord(Struct):
    format_version: int
    sources: Fingerprints
    layer: Layer


class _CommonIndex(Struct):
    """These fields of the index are the same in every format."""

    format_version: int
    sources: Fingerprints
    layers: int
    """`layers` is the number of layer records."""
    configs: str
    """This is the config and the LoRA settings as text, since they may hold NaN or huge numbers."""


class _IndexRecord(_CommonIndex):
    """This is the index in today's format. The next two are those of formats 2 and 1."""

    model: FullModel | Adapter | ServingRanks
    job: Job


class _IndexRecord2(_CommonIndex):
    model: format_2.ModelRecord2
    job: format_2.JobRecord2


class _IndexRecord1(_CommonIndex):
    checkpoint: format_1.CheckpointRecord1


def write_records(folder: Path, model: Model, job: Job, fingerprints: Fingerprints) -> None:
    """Writes the layers' records and the index into a folder that is empty, and this run's own."""
    for number, layer in enumerate(model.layers):
        sources = {path: fingerprints[path] for path in _list_source_paths(layer)}
        record = msgspec.to_builtins(_LayerRecord(FORMAT_VERSION, sources, layer))
        _make_layer_path(folder, number).write_bytes(orjson.dumps(record))

    index = msgspec.to_builtins(_make_index(model, job, fingerprints))
    # A doubt may quote a config, whose text need not be valid Unicode.
    (folder / INDEX).write_bytes(orjson.dumps(escape_all_surrogates(index)))


def _make_layer_path(folder: Path, number: int) -> Path:
    return folder / f"layer_{number:05d}.json"


def _list_source_paths(layer: Layer) -> list[str]:
    """Returns the files in which the layer's tensors lie."""
    stores = set()
    for parameter in layer.parameters:
        for value in (*parameter.state.values(), *parameter.copies):
            for tensor in value:
                for piece in tensor.pieces:
                    stores.add(piece.store)
    return sorted({store.path for store in stores if isinstance(store, InFile | InText)})


def _make_index(model: Model, job: Job, fingerprints: Fingerprints) -> _IndexRecord:
    """Returns the index, whose model lacks the layers and configs that are stored apart from it."""
    bare_model: Any = replace(model, layers=(), config=None)
    lora_settings = None
    if isinstance(model, Adapter):
        lora_settings = model.settings
        bare_model = replace(bare_model, settings={})
    configs = json.dumps([model.config, lora_settings])
    return _IndexRecord(FORMAT_VERSION, fingerprints, len(model.layers), configs, bare_model, job)


def read_records(folder: Path) -> tuple[Model, Job]:
    """Returns the model and the job that the folder's records hold.

    It refuses records whose source has changed since, or that are of several sources.
    """
    index = _read_record(folder / INDEX, _CommonIndex)
    layers = []
    for number in range(index.layers):
        path = _make_layer_path(folder, number)
        record = _read_record(path, _LayerRecord)
        is_of_same_source = record.sources.items() <= index.sources.items()
        if not is_of_same_source:
            raise InputError(f"{path}: it is of another source than {INDEX}")
        layers.append(record.layer)
    refuse_changes(index.sources)
    return _read_model_and_job(folder / INDEX, index, tuple(layers))


def _read_record(path: Path, record_type: type[RecordT]) -> RecordT:
    """Reads one record. Its format is checked first, so that a newer one is not called damaged."""
    data = path.read_bytes()
    try:
        version = msgspec.json.decode(data, type=_RecordHeader).format_version
        if not 1 <= version <= FORMAT_VERSION:
            raise InputError(
                f"{path}: it has format {version}, and this pp-adapt reads 1 to {FORMAT_VERSION}"
            )
        return msgspec.json.decode(data, type=record_type)
    except msgspec.DecodeError as error:
        raise InputError(f"{path}: the per-layer file is damaged: {error}") from None


def _read_model_and_job(
    path: Path, index: _CommonIndex, layers: tuple[Layer, ...]
) -> tuple[Model, Job]:
    """Reads the model and the job in the shapes of the index's format, and migrates them."""
    config, lora_settings = json.loads(index.configs)
    if index.format_version == 1:
        checkpoint = _read_record(path, _IndexRecord1).checkpoint
        return format_1.migrate_checkpoint(checkpoint, layers, config, lora_settings)
    model: Model
    if index.format_version == 2:
        old_record = _read_record(path, _IndexRecord2)
        model = format_2.migrate_model(old_record.model, lora_settings)
        job = format_2.migrate_job(old_record.job, isinstance(model, Adapter))
    else:
        record = _read_record(path, _IndexRecord)
        model = record.model
        job = record.job
        if isinstance(model, Adapter):
            model = replace(model, settings=lora_settings)
    return replace(model, layers=layers, config=config), job


def has_only_records_of_source(folder: Path, fingerprints: Fingerprints) -> bool:
    """Tells whether the folder holds nothing but records that point into these same files."""
    try:
        if not all(_RECORD_NAME.fullmatch(path.name) for path in folder.iterdir()):
            return False
        header = _read_record(folder / INDEX, _RecordHeader)
    except (InputError, OSError):
        return False
    return header.sources.keys() == fingerprints.keys()
