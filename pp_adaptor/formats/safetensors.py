"""This module indexes and lays out safetensors files.

Such a file is a length in eight bytes, a JSON header of that length, and then the tensors' bytes
end to end. The header gives each key a dtype, a shape, and two offsets that count from the header's
end. The helpers here raise ValueError for a bad file, and `read_safetensors` adds the file's name.
"""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import orjson
from msgspec import Struct

from ..errors import InputError
from ..model.boxes import Shape, share_shape
from ..model.dtypes import DTYPES, FLOAT4_PAIR, FROM_SAFETENSORS, ITEM_SIZE
from ..model.tensor import InFile, Tensor
from ..storage.locations import Location, measure_open_file, open_for_reading
from .foreign import HEAD_BYTES, describe_foreign_file
from .output import OutputFile
from .pickle_objects import is_shape

MAX_HEADER_BYTES = 100_000_000
METADATA = "__metadata__"
"""This is the one key of a header that names no tensor."""

_LENGTH_BYTES = 8
_DATA_ALIGNMENT = 8
# The format has no magic number. But the upper half of the length is zero, and JSON follows it.
_SIGNATURE_OFFSET = 4
_SIGNATURE = b"\0\0\0\0{"


@dataclass(frozen=True)
class Safetensors:
    """This is what one file holds: lazy tensors by key, and the header's free-form metadata."""

    tensors: dict[str, Tensor]
    metadata: dict[str, Any]


class _SafetensorsHeader(NamedTuple):
    """This is a file's parsed JSON, with the offset and the size of all that follows it."""

    contents: dict[str, Any]
    data_start: int
    data_size: int


class _HeaderEntry(Struct, frozen=True, order=True, gc=False):
    """An entry describes one tensor. The offsets come first, so that entries sort by position."""

    start: int
    stop: int
    key: str
    dtype: str
    shape: Shape


def is_safetensors(path: Location) -> bool:
    """Tells whether a file is named like safetensors, or starts like it."""
    with open_for_reading(path) as file:
        head = file.read(_SIGNATURE_OFFSET + len(_SIGNATURE))
    has_signature = head[_SIGNATURE_OFFSET:] == _SIGNATURE
    return has_signature or path.suffix.lower() == ".safetensors"


def read_safetensors(path: Location) -> Safetensors:
    """Indexes a file, and refuses it unless its header accounts for every byte."""
    try:
        header = _read_header(path)
        metadata = header.contents.pop(METADATA, None) or {}
        if not isinstance(metadata, dict):
            raise ValueError(f"{METADATA} is not an object")
        entries = [_parse_entry(key, fields) for key, fields in header.contents.items()]
        _check_entries_fill_data(entries, header.data_size)
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None
    store = InFile(str(path))
    tensors = {}
    for entry in entries:
        offset = header.data_start + entry.start
        tensors[entry.key] = Tensor.from_store(store, offset, entry.dtype, entry.shape)
    return Safetensors(tensors, metadata)


def _read_header(path: Location) -> _SafetensorsHeader:
    with open_for_reading(path) as file:
        file_size = measure_open_file(file)
        message = describe_foreign_file(file.peek(HEAD_BYTES))
        if message:
            raise ValueError(message)
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        if length > MAX_HEADER_BYTES:
            raise ValueError(f"its header is oversized: {length} bytes, over {MAX_HEADER_BYTES}")
        data_start = _LENGTH_BYTES + length
        if data_start > file_size:
            raise ValueError(f"the file is truncated: its header alone needs {data_start} bytes")
        try:
            text = file.read(length).decode()
            contents = json.loads(text, object_pairs_hook=_build_json_object)
        except (json.JSONDecodeError, UnicodeError, RecursionError) as error:
            raise ValueError(f"its header is not JSON ({error})") from None
    if not isinstance(contents, dict):
        raise ValueError("its header is not a JSON object")
    return _SafetensorsHeader(contents, data_start, file_size - data_start)


def _build_json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Returns the pairs as a dict, and refuses a repeated key, which would hide a tensor."""
    table = dict(pairs)
    if len(table) < len(pairs):
        [(key, _count)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"its header lists {key} twice")
    # JSON can spell half of a surrogate pair, for which encoding raises UnicodeError.
    "".join(table).encode()
    return table


def _parse_entry(key: str, fields: Any) -> _HeaderEntry:
    """Returns a tensor's entry, and checks that its offsets agree with its dtype and shape."""
    try:
        tag = fields["dtype"]
        lengths = fields["shape"]
        start, stop = fields["data_offsets"]
        has_offsets = isinstance(start, int) and isinstance(stop, int)
        is_complete = has_offsets and isinstance(tag, str) and isinstance(lengths, list)
    except (LookupError, TypeError, ValueError):
        is_complete = False
    if not is_complete:
        raise ValueError(f"{key} lacks a dtype, a shape or two offsets")
    if tag not in FROM_SAFETENSORS:
        raise ValueError(f"{key} has the unknown dtype {tag}")
    dtype = FROM_SAFETENSORS[tag]
    shape = tuple(lengths)
    if dtype == FLOAT4_PAIR and is_shape(shape):
        shape = _pair_float4_values(key, tag, shape)
    size = stop - start
    if not is_shape(shape) or prod(shape) * ITEM_SIZE[dtype] != size:
        raise ValueError(f"{key} takes {size} bytes, which is not {tag}{list(shape)}")
    # JSON's true and false pass for integers, and int() makes real ones of them.
    return _HeaderEntry(int(start), int(stop), key, dtype, share_shape(shape))


def _pair_float4_values(key: str, tag: str, shape: Shape) -> Shape:
    """Turns a header's shape, which counts 4-bit values, into one that counts bytes of two."""
    if not shape or shape[-1] % 2:
        raise ValueError(f"{key} is {tag}{list(shape)}, whose rows do not fill whole bytes")
    return (*shape[:-1], shape[-1] // 2)


def _check_entries_fill_data(entries: list[_HeaderEntry], data_size: int) -> None:
    """Refuses tensors that overlap, leave a gap, or do not end just where the file does."""
    previous_stop = 0
    previous_name = "the header"
    for entry in sorted(entries):
        if entry.start != previous_stop:
            fault = "overlaps" if entry.start < previous_stop else "leaves a gap after"
            raise ValueError(f"{entry.key}, at offset {entry.start}, {fault} {previous_name}")
        if entry.stop > data_size:
            raise ValueError(
                f"{entry.key} runs past the end, to byte {entry.stop} of {data_size} "
                "after the header: the file is truncated"
            )
        previous_stop = entry.stop
        previous_name = entry.key
    if previous_stop != data_size:
        raise ValueError(f"its last {data_size - previous_stop} bytes belong to no tensor")


def lay_out_safetensors_file(
    path: str, tensors: Mapping[str, Tensor], framework: str, bfloat16_tag: str = "BF16"
) -> OutputFile:
    """Returns the file to be written at `path` in the target.

    `framework`, such as "pt" or "np", goes into the metadata, where loaders check it.
    `bfloat16_tag` is for loaders that read through NumPy, and need bfloat16 to be tagged U16.
    """
    # Wide types come first, so that every tensor is aligned for readers that map the file.
    keys = sorted(tensors, key=lambda key: ITEM_SIZE[tensors[key].dtype], reverse=True)
    header: dict[str, Any] = {METADATA: {"format": framework}}
    start = 0
    for key in keys:
        tensor = tensors[key]
        stop = start + tensor.nbytes
        header[key] = {
            "dtype": _choose_dtype_tag(key, tensor.dtype, bfloat16_tag),
            "shape": _compute_header_shape(tensor),
            "data_offsets": (start, stop),
        }
        start = stop
    ordered_tensors = [tensors[key] for key in keys]
    return OutputFile(path, [_encode_header(header), *ordered_tensors])


def _choose_dtype_tag(key: str, dtype: str, bfloat16_tag: str) -> str:
    tag = bfloat16_tag if dtype == "bfloat16" else DTYPES[dtype].safetensors
    if not tag:
        raise InputError(f"{key}: safetensors cannot hold {dtype}")
    return tag


def _compute_header_shape(tensor: Tensor) -> Shape:
    """Returns the shape as a header has it, which for 4-bit floats counts values and not bytes."""
    if tensor.dtype == FLOAT4_PAIR:
        return (*tensor.shape[:-1], 2 * tensor.shape[-1])
    return tensor.shape


def _encode_header(header: dict[str, Any]) -> bytes:
    """Returns the length and the JSON, which is padded with spaces so that the data is aligned."""
    text = orjson.dumps(header)
    padding = -len(text) % _DATA_ALIGNMENT
    padded_text = text.ljust(len(text) + padding)
    return len(padded_text).to_bytes(_LENGTH_BYTES, "little") + padded_text
