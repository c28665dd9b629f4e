"""The record that a target carries of how it was made."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import orjson
from msgspec import Struct
from zlib_ng import zlib_ng

from ..errors import InputError
from ..model.job import Method
from ..model.request import Request
from ..model.steps import Step
from .file_kinds import is_loose
from .json_file import read_json
from .manifest_changes import Changes

MANIFEST = "pp-adapt.json"
FORMAT_VERSION = 2


class FileRecord(Struct, frozen=True, omit_defaults=True):
    size: int
    crc32: str | None = None


class Memory(Struct, frozen=True, omit_defaults=True):
    """What the files cannot show, for the next conversion."""

    hints: dict[str, str | int] = {}
    """Values for the flags of these names."""
    step: int | None = None
    epoch: int | None = None
    method: Method | None = None
    """How the pipeline was cut."""
    assumed: list[str] = []
    """Which of the hints, or the method, were guesses."""
    float8: dict[str, str] = {}
    """The types of the weights that a pickle can only hold as int8, by key."""
    follows_family: bool | None = None
    """Whether the model was known to be built as its family says. Format 1 does not say."""


class Manifest(Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    conversion: str = ""
    """A digest of the source's fingerprints and of where each of its bytes goes."""
    source: dict[str, Any]
    request: Request | None = None
    """Format 1 has none."""
    layout: str
    degrees: dict[str, int]
    cuts: tuple[int, ...] = ()
    assumptions: list[str] = []
    losses: list[str] = []
    steps: list[Step] | None = None
    """Format 1 has none."""
    changes: Changes = Changes()
    facts: Memory = Memory()
    files: dict[str, FileRecord] = {}
    source_files: dict[str, int] | None = None
    """The size of each file that the source had, whatever became of it. Format 1 has none."""

    def encoded(self) -> bytes:
        options = orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE
        return orjson.dumps(msgspec.to_builtins(self), option=options)

    def faults(self, files: Mapping[str, Path]) -> dict[str, str]:
        """The files that are not as they were written. A log may change."""
        faults = {}
        for name, record in self.files.items():
            if is_loose(name):
                continue
            if name not in files:
                faults[name] = "the file is missing"
            elif (size := files[name].stat().st_size) != record.size:
                faults[name] = f"the file has {size} bytes, but {record.size} were written"
        return faults


def crc32_of(path: Path) -> str:
    crc, buffer = 0, memoryview(bytearray(1 << 22))
    with path.open("rb", buffering=0) as file:
        while count := file.readinto(buffer):
            crc = zlib_ng.crc32(buffer[:count], crc)
    return f"{crc:08x}"


def read_manifest(path: Path) -> Manifest:
    record = read_json(path)
    version = record.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(f"{path}: format {version} is newer than this pp-adapt\nUpgrade pp-adapt.")
    try:
        return msgspec.convert(record, Manifest)
    except msgspec.ValidationError as error:
        raise InputError(f"{path}: not a manifest: {error}") from None
