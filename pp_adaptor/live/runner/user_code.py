"""Imports the functions that --model and --inputs name, and explains what goes wrong in them."""

from __future__ import annotations

import importlib
import importlib.machinery
import importlib.util
import os
import sys
import traceback
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from .channel import Refusal

_MAX_ERROR_LENGTH = 500
_MOST_LISTED_NAMES = 8


def import_function(reference: str) -> Callable[[], Any]:
    """Returns the function that FILE.py:FUNCTION or module:function names."""
    file_or_module, _, function_name = reference.rpartition(":")
    sys.argv = [file_or_module]  # The user's code may parse the command line as it is imported.
    # The user's modules may be in the working directory. We add it only now, since it may also be
    # a checkpoint's folder: a library that probes for an optional package would import a file of
    # that name from it.
    sys.path.append(os.getcwd())
    if file_or_module.lower().endswith(".py"):
        module = _import_file(file_or_module)
    else:
        module = importlib.import_module(file_or_module)
    function: Callable[[], Any] | None = getattr(module, function_name, None)
    if callable(function):
        return function

    problem = f"{file_or_module} has no function {function_name}"
    defined_names = [
        name
        for name, value in vars(module).items()
        if getattr(value, "__module__", "") == module.__name__
    ]
    if defined_names:
        problem += f"\nIt has {', '.join(defined_names[:_MOST_LISTED_NAMES])}."
    raise Refusal(problem)


@cache
def _import_file(file: str) -> ModuleType:
    """Imports a Python file once. It can in turn import the files beside it."""
    path = Path(file)
    sys.path.insert(0, str(path.parent))
    module_name = path.stem
    if module_name in sys.modules:  # A file such as random.py must not replace that module.
        module_name = f"_the_job_{module_name}"
    loader = importlib.machinery.SourceFileLoader(module_name, file)
    spec = importlib.machinery.ModuleSpec(module_name, loader, origin=file)
    spec.has_location = True  # This gives the module its __file__.
    module = importlib.util.module_from_spec(spec)
    sys.modules[module_name] = module
    loader.exec_module(module)
    return module


def explain_exception(error: BaseException) -> str:
    """Returns the error, with the last line of the model's own code that led to it."""
    if isinstance(error, Refusal):
        return str(error)
    one_line_text = " ".join(str(error).split())
    first_line = f"it raised {type(error).__name__}: {one_line_text[:_MAX_ERROR_LENGTH]}"
    if sublayer := getattr(error, "sublayer", ""):  # `naming_sublayer_in_errors` sets this.
        first_line = f"in {sublayer}, {first_line}"
    lines = [first_line]
    frames = traceback.extract_tb(error.__traceback__)
    user_frames = [frame for frame in frames if is_users_file(frame.filename)]
    if user_frames:
        frame = user_frames[-1]
        lines.append(f"At {frame.filename}, line {frame.lineno}: {frame.line}")
    if remedy := getattr(error, "remedy", ""):
        lines.append(remedy)
    if isinstance(error, SystemExit):
        lines.append('The file is imported, so put its own work under if __name__ == "__main__".')
    return "\n".join(lines)


def is_users_file(filename: str) -> bool:
    """Tells whether a traceback's file belongs neither to a framework, nor to Python, nor to us."""
    is_of_framework = any(f"site-packages/{name}/" in filename for name in ("paddle", "torch"))
    is_of_python = "/lib/python3" in filename and "site-packages" not in filename
    is_ours = filename.startswith(str(Path(__file__).parent.parent))
    is_frozen = filename.startswith("<")  # Such as "<frozen importlib._bootstrap>".
    return not (is_of_framework or is_of_python or is_ours or is_frozen)
