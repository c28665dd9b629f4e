"""Reads training_args.bin, in which a Trainer pickles its arguments with each checkpoint.

The pickle names the library's classes, but nothing is imported or called: each object is read as a
plain record of its class's name and its fields.
"""

from __future__ import annotations

from typing import Any

from msgspec.structs import replace

from ..errors import InputError
from ..formats.pickle_objects import Instance
from ..formats.pickle_reader import read_pickle
from ..model.arguments import JobArguments
from ..storage.locations import Location
from .reading import interpret_arguments
from .spellings import choose_reading_of_save

SAVED_ARGUMENTS = "training_args.bin"


def read_saved_arguments(path: Location) -> JobArguments:
    """Returns the arguments as the Trainer had completed them, so that no degree is open."""
    record = _read_record(path)
    contents = _simplify_fields(record)
    library, table = choose_reading_of_save(str(path), contents, _list_packages(record))
    arguments = interpret_arguments(table, libraries=(library,))

    open_degree = arguments.open_degree
    # A job of one rank turns its sharding off, but not every Trainer clears the stage.
    if open_degree == "sharding" and table.read_count("dp"):
        open_degree = None
    return replace(
        arguments,
        open_degree=open_degree,
        states_vp="vp" in arguments.stated_settings,
        model_path=None,  # Text from a checkpoint never becomes a path.
    )


def read_saved_fields(path: Location) -> dict[str, Any]:
    """Returns every argument in the file by its name, as a plain value."""
    return _simplify_fields(_read_record(path))


def _read_record(path: Location) -> Instance:
    record = read_pickle(path, as_records=True)
    if not isinstance(record, Instance) or not isinstance(record.state, dict):
        raise InputError(f"{path}: it does not hold a Trainer's arguments")
    return record


def _simplify_fields(record: Instance) -> dict[str, Any]:
    return {str(key): _simplify_value(value) for key, value in record.state.items()}


def _list_packages(record: Instance) -> set[str]:
    """Returns the Python packages that show which library saved the arguments.

    That is normally the package of the arguments' class. If the training script defines the class
    itself, we use the packages of its fields' values, such as the library's enums.
    """
    own_package, _, _ = record.module.partition(".")
    if own_package != "__main__":
        return {own_package}
    options = [value for value in record.state.values() if isinstance(value, Instance)]
    return {option.module.partition(".")[0] for option in options}


def _simplify_value(value: Any) -> Any:
    """Returns the value with each member of an enum, such as ShardingOption, as its text."""
    if isinstance(value, list | tuple | set):
        return [_simplify_value(item) for item in value]
    # A member is pickled as a call whose last argument is its value or its name.
    if isinstance(value, Instance) and isinstance(value.state, tuple) and value.state:
        return value.state[-1]
    return value
