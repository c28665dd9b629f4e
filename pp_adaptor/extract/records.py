"""The per-layer files: small JSON records that point into the source, and copy none of it."""

from __future__ import annotations

import json
from pathlib import Path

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


def write_records(folder: Path, checkpoint: Checkpoint, fingerprints: Fingerprints) -> None:
    remove_records(folder)
    folder.mkdir(parents=True, exist_ok=True)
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
    """Refuses records whose source has changed since."""
    try:
        index = msgspec.json.decode((folder / INDEX).read_bytes(), type=_IndexRecord)
        decoder = msgspec.json.Decoder(_LayerRecord)
        files = (folder / _layer_name(number) for number in range(index.layers))
        layers = tuple(decoder.decode(path.read_bytes()).layer for path in files)
    except msgspec.DecodeError as error:
        raise InputError(f"{folder}: the per-layer files are damaged: {error}") from None
    refuse_changes(index.sources)
    config, lora = json.loads(index.configs)
    return replace(index.checkpoint, layers=layers, config=config, lora=lora)


def remove_records(folder: Path) -> None:
    """Removes only what write_records makes: the folder may be a user's."""
    for path in [*folder.glob("layer_[0-9][0-9][0-9][0-9][0-9]*.json"), folder / INDEX]:
        path.unlink(missing_ok=True)
    if folder.is_dir() and not any(folder.iterdir()):
        folder.rmdir()
