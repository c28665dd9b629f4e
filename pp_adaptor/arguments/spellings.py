"""Tells which libraries' jobs could take a file of arguments, by how it spells its keys.

A *spelling* is one library's way to write its arguments, as its YAML file describes it. The keys of
the degrees decide most: a library refuses the keys of another. Where several libraries spell their
degrees alike, other keys that only one of them has, its *marks*, tell them apart.
"""

from __future__ import annotations

import difflib
import re
from collections.abc import Collection, Mapping
from functools import cache
from typing import Any, NamedTuple

from ..errors import InputError, Problems, list_alternatives
from ..families.argument_schema import DEGREE_SETTINGS, Spelling
from ..families.catalog import DEFAULT_TRAINER_LIBRARY, load_libraries
from ..families.composing import overlay_fields
from .table import Argument, ArgumentTable, normalise_key

_DEGREE_LIKE_KEY = re.compile(
    r"""
      .*parallel.*_(size|degree)
    | (tp|mp|pp|dp|ep|cp|sep|vp|vpp|virtual_pp|sharding|tensor|pipeline|expert)_(size|degree)
    | (tp|mp|pp|dp|ep|vp|vpp)
    | (tensor|pipeline|expert)(_model)?_parallel(ism)?
    """,
    re.VERBOSE,
)
_SIMILARITY_OF_A_TYPO = 0.9


class Reading(NamedTuple):
    """A reading is a file's arguments as the jobs of one library would understand them."""

    library: str
    table: ArgumentTable


@cache
def list_spellings() -> list[tuple[str, Spelling]]:
    """Returns each spelling with its library's name. The default library's comes first."""
    libraries = load_libraries()
    spellings = []
    for name in sorted(libraries, key=lambda name: name != DEFAULT_TRAINER_LIBRARY):
        if libraries[name].extends:  # Its jobs use the spelling of the library that it extends.
            continue
        for spelling in libraries[name].spellings:
            if spelling.extends:
                spelling = overlay_fields(libraries[spelling.extends].spellings[0], spelling)
            spellings.append((name, spelling))
    return spellings


def get_spelling(library: str) -> Spelling:
    """Returns the spelling of a library's present release."""
    return next(spelling for name, spelling in list_spellings() if name == library)


def list_readings_of_file(origin: str, contents: Mapping[Any, Any]) -> list[Reading]:
    """Returns the readings that fit a file which a user has typed, or refuses it."""
    readings = _list_all_readings(origin, contents)
    _refuse_file_of_no_job(readings)
    _refuse_unknown_degrees(readings)
    readings = _keep_readings_of_all_degrees(readings)
    marked_readings = [reading for reading in readings if _has_mark(reading.table)]
    return marked_readings or [reading for reading in readings if _has_known_key(reading.table)]


def choose_reading_of_save(
    origin: str, contents: Mapping[Any, Any], packages: Collection[str]
) -> Reading:
    """Returns the reading of a training_args.bin, which names classes of these Python packages.

    A Trainer saves every argument, and may have added old names beside the new. So the reading
    that knows most of the degrees is taken.
    """
    readings = [
        reading for reading in _list_all_readings(origin, contents) if _list_degrees(reading.table)
    ]
    if not readings:
        raise InputError(f"{origin}: it has no degrees under any name that pp-adapt knows")

    def rate_reading(reading: Reading) -> tuple[int, bool]:
        is_of_named_package = not set(packages).isdisjoint(reading.table.spelling.packages)
        return len(_list_degrees(reading.table)), is_of_named_package

    return max(readings, key=rate_reading)


def _list_all_readings(origin: str, contents: Mapping[Any, Any]) -> list[Reading]:
    return [
        Reading(library, ArgumentTable(origin, contents, spelling))
        for library, spelling in list_spellings()
    ]


def _list_degrees(table: ArgumentTable) -> list[Argument]:
    """Returns the file's arguments that are degrees in the table's spelling."""
    arguments = []
    for setting in DEGREE_SETTINGS:
        arguments += table.list_arguments_of_setting(setting)
    return arguments


def _has_mark(table: ArgumentTable) -> bool:
    return any(table.find_argument(key) for key in table.spelling.marks)


def _has_known_key(table: ArgumentTable) -> bool:
    return any(table.list_arguments_of_setting(setting) for setting in table.spelling.keys)


def _refuse_file_of_no_job(readings: list[Reading]) -> None:
    table = readings[0].table
    # A saved config may have degrees in it, so it would otherwise pass for a job's file.
    is_model_config = table.find_argument("model_type") or table.find_argument("architectures")
    has_job_paths = any(
        reading.table.list_arguments_of_setting(setting)
        for reading in readings
        for setting in ("model_path", "output")
    )
    if is_model_config and not has_job_paths:
        raise InputError(
            f"{table.origin}: it is a model's config, and not a job's arguments\n"
            "Pass it as --config, and the job's YAML or JSON file as --job."
        )
    if any(_has_known_key(reading.table) for reading in readings):
        return
    _refuse_unknown_degrees(readings)  # A misspelled degree is the more likely cause.
    titles = dict.fromkeys(load_libraries()[reading.library].title for reading in readings)
    tp_keys = dict.fromkeys(reading.table.spelling.keys["mp"][0] for reading in readings)
    raise InputError(
        f"{table.origin}: it is not the file of a job of {list_alternatives(titles)}\n"
        f"It has none of their keys, such as {list_alternatives(tp_keys)}."
    )


def _refuse_unknown_degrees(readings: list[Reading]) -> None:
    """Refuses an unknown key that looks like a degree, since the degree would silently stay 1."""
    degree_keys: set[str] = set()
    harmless_keys: set[str] = set()
    sections = {""}
    for _, table in readings:
        for setting in DEGREE_SETTINGS:
            degree_keys.update(table.spelling.keys.get(setting, []))
        known_arguments = _list_degrees(table)
        known_arguments += filter(None, map(table.find_argument, table.spelling.other_keys))
        harmless_keys.update(argument.key for argument in known_arguments)
        sections.update(table.spelling.sections)
    sections.update(key.rpartition(".")[0] for key in degree_keys)

    table = readings[0].table
    problems = Problems()
    for section in sorted(sections):
        for argument in table.list_section(section):
            if argument.key not in harmless_keys and _looks_like_degree(argument, degree_keys):
                problems.add(_describe_unknown_degree(table.origin, argument.key, degree_keys))
    problems.raise_any()


def _looks_like_degree(argument: Argument, degree_keys: Collection[str]) -> bool:
    is_number = isinstance(argument.value, int | str) and str(argument.value).isdecimal()
    if not is_number:  # Switches such as use_expert_parallel have similar names.
        return False
    name = normalise_key(argument.key.rpartition(".")[2])
    if _DEGREE_LIKE_KEY.fullmatch(name):
        return True
    known_names = [key.rpartition(".")[2] for key in degree_keys]
    return bool(difflib.get_close_matches(name, known_names, cutoff=_SIMILARITY_OF_A_TYPO))


def _describe_unknown_degree(origin: str, key: str, degree_keys: Collection[str]) -> str:
    closest_keys = difflib.get_close_matches(key, sorted(degree_keys), n=1)
    remedy = "The manual's page on job files lists the keys of each library."
    if closest_keys:
        remedy = f"Did you mean {closest_keys[0]}?"
    return f"{origin}: {key} looks like a degree, but no library has that key\n{remedy}"


def _keep_readings_of_all_degrees(readings: list[Reading]) -> list[Reading]:
    """Returns the readings that know every degree in the file, and refuses mixed spellings."""
    keys_of_readings = [
        {argument.key for argument in _list_degrees(reading.table)} for reading in readings
    ]
    all_keys = set().union(*keys_of_readings)
    fitting = [reading for reading, keys in zip(readings, keys_of_readings) if keys == all_keys]
    if fitting:
        return fitting
    commonest_keys = max(keys_of_readings, key=len)
    raise InputError(
        f"{readings[0].table.origin}: no library takes {min(all_keys - commonest_keys)} together "
        f"with {', '.join(sorted(commonest_keys))}\n"
        "Spell all the degrees as the job's library does."
    )
