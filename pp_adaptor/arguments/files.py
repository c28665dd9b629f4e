"""Reads a job's arguments from what --job names: a YAML or JSON file, or a checkpoint.

The file is only read as data. Nothing that it names is run, not even a Python file that the job
itself would run.
"""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..errors import InputError, refusing_unreadable_files
from ..families.catalog import load_libraries
from ..formats.json_file import read_json
from ..formats.manifest import MANIFEST
from ..formats.yaml_file import read_plain_yaml
from ..model.arguments import JobArguments
from ..paths import AnyPath, expand_location, expand_path
from ..storage.locations import Location
from ..storage.urls import Url
from .reading import interpret_arguments
from .saved import SAVED_ARGUMENTS, read_saved_arguments
from .spellings import list_readings_of_file, list_spellings

_STANDS_ALONE_KEY = "_inherited_"
"""A section in which this key is false replaces the base file's section, and does not add to it."""
_MOST_BASE_FILES = 16
_MOST_SECTION_DEPTH = 4
"""No key that is read lies deeper, so deeper sections need not be merged."""


def read_arguments(path: AnyPath, preferred_library: str = "") -> JobArguments:
    """Returns the arguments in a job's file, or those that a checkpoint was saved with.

    If the file would suit several libraries, it is read as a job of `preferred_library` would.
    """
    file = expand_location(path)
    with refusing_unreadable_files():
        if file.is_dir():
            return _read_own_arguments(file / SAVED_ARGUMENTS)
        if file.suffix.lower() == ".bin":
            return _read_own_arguments(file)
        contents = _read_with_base_files(file, depth=0)
    readings = list_readings_of_file(str(file), contents)

    # A library that extends another, as PaddleFleet does, starts its jobs through the other
    # library, so that library is preferred too.
    preferred_libraries = {preferred_library}
    if preferred_library in load_libraries():
        preferred_libraries.add(load_libraries()[preferred_library].extends)
    readings.sort(key=lambda reading: reading.library not in preferred_libraries)
    libraries = tuple(dict.fromkeys(reading.library for reading in readings))
    best_reading = readings[0]
    return interpret_arguments(best_reading.table, libraries)


def _read_own_arguments(file: Location) -> JobArguments:
    """Reads a checkpoint's training_args.bin, unless that is a copy from before a conversion."""
    folder = file.parent
    remedy = "Pass the job's YAML or JSON file as --job, or this checkpoint as --like."
    if (folder / MANIFEST).exists():
        raise InputError(
            f"{folder}: it was converted, so no job has saved its arguments in it\n{remedy}"
        )
    if not file.exists():
        raise InputError(f"{folder}: it has no {file.name}\n{remedy}")
    return read_saved_arguments(file)


def _read_with_base_files(file: Location, depth: int) -> Mapping[Any, Any]:
    """Returns the file's contents, merged over those of any base file that it inherits from."""
    contents = _read_mapping(file)
    base_keys = {spelling.base_file_key for _, spelling in list_spellings()} - {""}
    for key in base_keys.intersection(contents):
        if depth == _MOST_BASE_FILES:
            raise InputError(f"{file}: its {key} leads back to itself")
        base_file = _locate_base_file(file, expand_path(str(contents[key])))
        if not base_file.is_file():
            raise InputError(f"{file}: its {key} is {base_file}, and there is no such file")
        return _merge_sections(_read_with_base_files(base_file, depth + 1), contents, depth=0)
    return contents


def _locate_base_file(file: Location, base_path: Path) -> Location:
    if not isinstance(file, Url):
        return file.parent / base_path
    if base_path.is_absolute():
        raise InputError(f"{file}: its base is {base_path}, which is not in that bucket")
    return expand_location(str(file.parent / base_path))  # This resolves any `..`.


def _read_mapping(file: Location) -> Mapping[Any, Any]:
    if file.suffix.lower() == ".json":
        return read_json(file)
    if file.suffix.lower() in (".py", ".sh"):
        raise InputError(
            f"{file}: it is a program, and pp-adapt runs none to learn a job's arguments\n"
            "Pass the job's YAML or JSON file, or a checkpoint that the job has saved."
        )
    contents = read_plain_yaml(file)
    if not isinstance(contents, dict):
        raise InputError(f"{file}: it is not the file of a job, which has keys with their values")
    return contents


def _merge_sections(
    base: Mapping[Any, Any], section: Mapping[Any, Any], depth: int
) -> Mapping[Any, Any]:
    if section.get(_STANDS_ALONE_KEY) is False or depth == _MOST_SECTION_DEPTH:
        return section
    merged = dict(base)
    for key, value in section.items():
        if isinstance(value, dict) and isinstance(base.get(key), dict):
            value = _merge_sections(base[key], value, depth + 1)
        merged[key] = value
    return merged
