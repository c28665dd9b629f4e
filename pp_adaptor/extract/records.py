"""The per-layer files: small JSON records that point into the source, and copy none of it."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import TypeVar

import msgspec
import orjson
from msgspec import Struct
from msgspec.structs import replace

from ..errors import InputError
from ..model.checkpoint import Checkpoint, Layer
from ..model.fingerprints import Fingerprints, refuse_changes
from ..model.tensor import InMemory

FORMAT_VERSION = 1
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


class _IndexRecord(Struct):
    format_version: int
    sources: Fingerprints
    layers: int
    checkpoint: Checkpoint
    configs: str
    """As text, because a config may hold NaN or a very large number."""


def _layer_name(number: int) -> str:
    return f"layer_{number:05d}.json"


def _write(path: Path, record: Struct) -> None:
    path.write_bytes(orjson.dumps(msgspec.to_builtins(record)))


def _read(path: Path, kind: type[T]) -> T:
    data = path.read_bytes()
    try:
        version = msgspec.json.decode(data, type=_Header).format_version
        if version != FORMAT_VERSION:
            raise InputError(
                f"{path}: it has format {version}, and this pp-adapt reads format {FORMAT_VERSION}"
            )
        return msgspec.json.decode(data, type=kind)
    except msgspec.DecodeError as error:
        raise InputError(f"{path}: the per-layer file is damaged: {error}") from None


def write_records(folder: Path, checkpoint: Checkpoint, fingerprints: Fingerprints) -> None:
    """`folder` is empty, and this run's alone."""
    for number, layer in enumerate(checkpoint.layers):
        values = (value for p in layer.parameters for value in (*p.state.values(), *p.copies))
        stores = {piece.store for value in values for tensor in value for piece in tensor.pieces}
        paths = sorted({store.path for store in stores if not isinstance(store, InMemory)})
        sources = {path: fingerprints[path] for path in paths}
        _write(folder / _layer_name(number), _LayerRecord(FORMAT_VERSION, sources, layer))
    rest = replace(checkpoint, layers=(), config=None, lora=None)
    configs = json.dumps([checkpoint.config, checkpoint.lora])
    _write(
        folder / INDEX,
        _IndexRecord(FORMAT_VERSION, fingerprints, len(checkpoint.layers), rest, configs),
    )


def read_records(folder: Path) -> Checkpoint:
    """Refuses records whose source has changed since, or that are of several sources."""
    index, layers = _read(folder / INDEX, _IndexRecord), []
    for path in (folder / _layer_name(number) for number in range(index.layers)):
        record = _read(path, _LayerRecord)
        if not record.sources.items() <= index.sources.items():
            raise InputError(f"{path}: it is of another source than {INDEX}")
        layers.append(record.layer)
    refuse_changes(index.sources)
    config, lora = json.loads(index.configs)
    return replace(index.checkpoint, layers=tuple(layers), config=config, lora=lora)


def holds_only_records_of(folder: Path, fingerprints: Fingerprints) -> bool:
    try:
        are_records = all(_RECORD_NAME.fullmatch(path.name) for path in folder.iterdir())
        return are_records and _read(folder / INDEX, _Header).sources.keys() == fingerprints.keys()
    except (InputError, OSError):
        return False
