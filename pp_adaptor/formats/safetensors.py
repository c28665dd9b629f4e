"""Safetensors: an 8-byte length, a JSON header of that length, then the tensors end to end."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import orjson

from ..errors import InputError
from ..model.dtypes import DTYPES, FLOAT4_PAIR, FROM_SAFETENSORS, ITEM_SIZE
from ..model.tensor import InFile, Tensor
from .foreign import what_else
from .output import OutputFile
from .pickle_objects import is_shape

MAX_HEADER_BYTES = 100_000_000
METADATA = "__metadata__"


@dataclass(frozen=True)
class Safetensors:
    tensors: dict[str, Tensor]
    metadata: dict[str, Any]


class _Entry(NamedTuple):
    start: int
    stop: int
    key: str
    dtype: str
    shape: tuple[int, ...]


def is_safetensors(path: Path) -> bool:
    with path.open("rb") as file:
        head = file.read(9)
    return path.suffix.lower() == ".safetensors" or head[4:] == b"\0\0\0\0{"


def read_safetensors(path: Path) -> Safetensors:
    """Accounts for every byte of the file before any is used."""
    try:
        header, data_start, size = _read_header(path)
        metadata = header.pop(METADATA, None) or {}
        if not isinstance(metadata, dict):
            raise ValueError(f"{METADATA} is not an object")
        entries = [_entry(key, entry) for key, entry in header.items()]
        _check_tiling(entries, size - data_start)
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None
    store = InFile(str(path))
    tensors = {
        entry.key: Tensor.stored(store, data_start + entry.start, entry.dtype, entry.shape)
        for entry in entries
    }
    return Safetensors(tensors, metadata)


def _check_tiling(entries: list[_Entry], data_size: int) -> None:
    end, previous = 0, "the header"
    for start, stop, key, _, _ in sorted(entries):
        if start != end:
            fault = "overlaps" if start < end else "leaves a gap after"
            raise ValueError(f"{key}, at offset {start}, {fault} {previous}")
        if stop > data_size:
            raise ValueError(
                f"{key} runs past the end, to byte {stop} of {data_size} after the header: "
                "the file is truncated"
            )
        end, previous = stop, key
    if end != data_size:
        raise ValueError(f"its last {data_size - end} bytes belong to no tensor")


def _read_header(path: Path) -> tuple[dict[str, Any], int, int]:
    with path.open("rb") as file:
        if other := what_else(file.peek(64)):
            raise ValueError(other)
        size = os.fstat(file.fileno()).st_size
        length = int.from_bytes(file.read(8), "little")
        if length > MAX_HEADER_BYTES:
            raise ValueError(f"its header is oversized: {length} bytes, over {MAX_HEADER_BYTES}")
        if 8 + length > size:
            raise ValueError(f"the file is truncated: its header alone needs {8 + length} bytes")
        try:
            header = json.loads(file.read(length).decode(), object_pairs_hook=_unique_keys)
        except (json.JSONDecodeError, UnicodeError, RecursionError) as error:
            raise ValueError(f"its header is not JSON ({error})") from None
    if not isinstance(header, dict):
        raise ValueError("its header is not a JSON object")
    return header, 8 + length, size


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if key in table:
            raise ValueError(f"its header lists {key} twice")
        table[key.encode().decode()] = value  # JSON can spell half a surrogate pair
    return table


def _entry(key: str, entry: Any) -> _Entry:
    match entry:
        case {"dtype": str(tag), "shape": list(shape), "data_offsets": [int(first), int(last)]}:
            if tag not in FROM_SAFETENSORS:
                raise ValueError(f"{key} has the unknown dtype {tag}")
            dtype = FROM_SAFETENSORS[tag]
            if dtype == FLOAT4_PAIR and is_shape(tuple(shape)):
                if not shape or shape[-1] % 2:
                    raise ValueError(f"{key} is {tag}{shape}, whose rows do not fill whole bytes")
                shape = [*shape[:-1], shape[-1] // 2]
            if not is_shape(tuple(shape)) or prod(shape) * ITEM_SIZE[dtype] != last - first:
                raise ValueError(f"{key} takes {last - first} bytes, which is not {tag}{shape}")
            return _Entry(int(first), int(last), key, dtype, tuple(shape))
    raise ValueError(f"{key} lacks a dtype, a shape or two offsets")


def safetensors_file(
    path: str, tensors: Mapping[str, Tensor], framework: str, bfloat16_tag: str = "BF16"
) -> OutputFile:
    header: dict[str, Any] = {METADATA: {"format": framework}}
    # Wide types first, so that every tensor is aligned for readers that map the file.
    ordered = sorted(tensors.items(), key=lambda item: -ITEM_SIZE[item[1].dtype])
    end = 0
    for key, tensor in ordered:
        tag = bfloat16_tag if tensor.dtype == "bfloat16" else DTYPES[tensor.dtype].safetensors
        if not tag:
            raise InputError(f"{key}: safetensors cannot hold {tensor.dtype}")
        start, end = end, end + tensor.nbytes
        shape = (
            (*tensor.shape[:-1], 2 * tensor.shape[-1])
            if tensor.dtype == FLOAT4_PAIR
            else tensor.shape
        )
        header[key] = {"dtype": tag, "shape": shape, "data_offsets": (start, end)}
    text = orjson.dumps(header)
    text += b" " * (-len(text) % 8)
    head = len(text).to_bytes(8, "little") + text
    return OutputFile(path, [head, *(tensor for _, tensor in ordered)])
