"""The manifest, which is the record that a target carries of how it was made.

It is a JSON file beside the target's own files. verify checks the target against it, and the next
conversion takes from it what the files cannot show. The fields' names are part of its format.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import msgspec
import orjson
from msgspec import Struct
from zlib_ng import zlib_ng

from ..errors import InputError
from ..model.job import Method
from ..model.request import Request
from ..model.splitting import KeyedSplit
from ..model.steps import Step
from ..storage.locations import Location, open_for_reading
from .file_kinds import is_log_or_note
from .json_file import read_json
from .manifest_changes import Changes, derive_steps

MANIFEST = "pp-adapt.json"
UNFINISHED_MARK = "pp-adapt.unfinished"
"""A target that cannot be renamed into place, as in a bucket, has this file until it is whole."""
FORMAT_VERSION = 2
_CHECKSUM_BUFFER_BYTES = 4 << 20


class FileRecord(Struct, frozen=True, omit_defaults=True):
    size: int
    crc32: str | None = None


class Memory(Struct, frozen=True, omit_defaults=True):
    """The memory holds, for the next conversion, what the target's files cannot show."""

    hints: dict[str, str | int] = {}
    """`hints` has values for the flags of these names."""
    step: int | None = None
    epoch: int | None = None
    method: Method | None = None
    """`method` says how the pipeline was cut into stages."""
    assumed: list[str] = []
    """`assumed` names those of the hints, or the method, that were guesses."""
    float8: dict[str, str] = {}
    """`float8` has the type of each weight that a pickle can only hold as int8, by its key."""
    follows_family: bool | None = None
    """`follows_family` says if the model was known to be built as its family says.

    Format 1 does not record it.
    """
    splits: list[KeyedSplit] = []
    """`splits` says how mp splits the tensors, as far as the job's own model has shown that."""
    builds_plain_model: bool = False
    """This is set if the user has said that the job of one stage builds no PipelineLayer."""


class Manifest(Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    conversion: str = ""
    """`conversion` is a digest of the source's files and of where each of their bytes goes."""
    source: dict[str, Any]
    """`source` has the source's `paths`, `layout` and `degrees`."""
    request: Request | None = None
    """Format 1 has no request."""
    layout: str
    degrees: dict[str, int]
    cuts: tuple[int, ...] = ()
    """`cuts` has the first pipeline entry of each stage or chunk, and then the count of entries."""
    assumptions: list[str] = []
    losses: list[str] = []
    steps: list[Step] | None = None
    """Format 1 has no steps, and nor has an early format 2. `list_steps` serves for all."""
    changes: Changes = Changes()
    facts: Memory = Memory()
    files: dict[str, FileRecord] = {}
    source_files: dict[str, int] | None = None
    """`source_files` has the size of each file of the source. Format 1 does not record it."""
    source_splits: list[KeyedSplit] = []
    """`source_splits` is like `facts.splits`, but for the source's keys and its degree."""

    def list_steps(self) -> list[Step]:
        """Returns the conversion's steps, or those that an older manifest's summary stands for."""
        if self.steps is not None:
            return list(self.steps)
        return derive_steps(self.changes, self.source.get("layout"), self.layout, self.degrees)

    def list_source_paths(self) -> list[str]:
        """Returns the text of the source's paths. It must never be opened as a path."""
        paths = self.source.get("paths")
        return [str(path) for path in paths] if isinstance(paths, list) else []

    def encode_json(self) -> bytes:
        options = orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE
        record = msgspec.to_builtins(self)
        if not self.source_splits:
            del record["source_splits"]
        return orjson.dumps(record, option=options)

    def find_faults(self, paths: Mapping[str, Location]) -> dict[str, str]:
        """Says, by name, which files are missing or have another size. A log may change freely."""
        faults = {}
        for name, record in self.files.items():
            if is_log_or_note(name):
                continue
            if name not in paths:
                faults[name] = "the file is missing"
                continue
            size = paths[name].stat().st_size
            if size != record.size:
                faults[name] = f"the file has {size} bytes, but {record.size} were written"
        return faults


def compute_crc32(path: Location) -> str:
    """Returns a file's CRC-32 as eight hexadecimal digits."""
    checksum = 0
    buffer = memoryview(bytearray(_CHECKSUM_BUFFER_BYTES))
    with open_for_reading(path) as file:
        while count := file.readinto(buffer):
            checksum = zlib_ng.crc32(buffer[:count], checksum)
    return f"{checksum:08x}"


def read_manifest(path: Location) -> Manifest:
    record = read_json(path)
    version = record.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(f"{path}: format {version} is newer than this pp-adapt\nUpgrade pp-adapt.")
    try:
        return msgspec.convert(record, Manifest)
    except msgspec.ValidationError as error:
        raise InputError(f"{path}: not a manifest: {error}") from None
