"""The per-layer files: small JSON records that point into the source, and copy none of it."""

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

T = TypeVar("T")


class _Header(Struct):
    format_version: int
    sources: Fingerprints = {}


class _LayerRecord(Struct):
    format_version: int
    sources: Fingerprints
    layer: Layer


class _Index(Struct):
    """These fields of the index are the same in every format."""

    format_version: int
    sources: Fingerprints
    layers: int
    configs: str
    """This is the config and the LoRA settings as text, since they may hold NaN or huge numbers."""


class _IndexRecord(_Index):
    model: FullModel | Adapter | ServingRanks
    job: Job


class _IndexRecord2(_Index):
    model: format_2.ModelRecord2
    job: format_2.JobRecord2


class _IndexRecord1(_Index):
    checkpoint: format_1.CheckpointRecord1


def _layer_name(number: int) -> str:
    return f"layer_{number:05d}.json"


def _write(path: Path, record: Struct) -> None:
    values = msgspec.to_builtins(record)
    if isinstance(record, _IndexRecord):  # Its doubts may quote a config.
        values = escape_all_surrogates(values)
    path.write_bytes(orjson.dumps(values))


def _read(path: Path, kind: type[T]) -> T:
    data = path.read_bytes()
    try:
        version = msgspec.json.decode(data, type=_Header).format_version
        if not 1 <= version <= FORMAT_VERSION:
            raise InputError(
                f"{path}: it has format {version}, and this pp-adapt reads 1 to {FORMAT_VERSION}"
            )
        return msgspec.json.decode(data, type=kind)
    except msgspec.DecodeError as error:
        raise InputError(f"{path}: the per-layer file is damaged: {error}") from None


def write_records(folder: Path, model: Model, job: Job, fingerprints: Fingerprints) -> None:
    """`folder` is empty, and this run's alone."""
    for number, layer in enumerate(model.layers):
        values = (value for p in layer.parameters for value in (*p.state.values(), *p.copies))
        stores = {piece.store for value in values for tensor in value for piece in tensor.pieces}
        paths = sorted({store.path for store in stores if isinstance(store, InFile | InText)})
        sources = {path: fingerprints[path] for path in paths}
        _write(folder / _layer_name(number), _LayerRecord(FORMAT_VERSION, sources, layer))
    rest: Any = replace(model, layers=(), config=None)
    lora_settings = None
    if isinstance(model, Adapter):
        lora_settings = model.settings
        rest = replace(rest, settings={})
    configs = json.dumps([model.config, lora_settings])
    _write(
        folder / INDEX,
        _IndexRecord(FORMAT_VERSION, fingerprints, len(model.layers), configs, rest, job),
    )


def read_records(folder: Path) -> tuple[Model, Job]:
    """Refuses records whose source has changed since, or that are of several sources."""
    index, layers = _read(folder / INDEX, _Index), []
    for path in (folder / _layer_name(number) for number in range(index.layers)):
        record = _read(path, _LayerRecord)
        if not record.sources.items() <= index.sources.items():
            raise InputError(f"{path}: it is of another source than {INDEX}")
        layers.append(record.layer)
    refuse_changes(index.sources)
    return _read_index(folder / INDEX, index, tuple(layers))


def _read_index(path: Path, index: _Index, layers: tuple[Layer, ...]) -> tuple[Model, Job]:
    """Reads the model and the job in the shapes of the index's format, and migrates them."""
    config, lora_settings = json.loads(index.configs)
    if index.format_version == 1:
        checkpoint = _read(path, _IndexRecord1).checkpoint
        return format_1.migrate_checkpoint(checkpoint, layers, config, lora_settings)
    model: Model
    if index.format_version == 2:
        old_record = _read(path, _IndexRecord2)
        model = format_2.migrate_model(old_record.model, lora_settings)
        job = format_2.migrate_job(old_record.job, isinstance(model, Adapter))
    else:
        record = _read(path, _IndexRecord)
        model = record.model
        job = record.job
        if isinstance(model, Adapter):
            model = replace(model, settings=lora_settings)
    return replace(model, layers=layers, config=config), job


def holds_only_records_of(folder: Path, fingerprints: Fingerprints) -> bool:
    try:
        are_records = all(_RECORD_NAME.fullmatch(path.name) for path in folder.iterdir())
        return are_records and _read(folder / INDEX, _Header).sources.keys() == fingerprints.keys()
    except (InputError, OSError):
        return False
