"""JSON side files. The standard library reads these, because they may hold NaN or a BOM."""

import json
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..paths import read_small_file
from .output import OutputFile


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(read_small_file(path))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise InputError(f"{path}: expected a JSON object, found {type(value).__name__}")
    return value


def json_file(path: str, value: object) -> OutputFile:
    return OutputFile(path, [json.dumps(value, indent=2).encode() + b"\n"])
