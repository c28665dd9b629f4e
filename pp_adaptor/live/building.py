"""The process that calls the user's function, once for each stage."""

from __future__ import annotations

import copy
import importlib
import importlib.machinery
import importlib.util
import os
import sys
import traceback
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import msgspec
import paddle

from ..errors import InputError, some
from . import stand_in
from .describing import describe, slots_of
from .description import Answer, Question, Stage


def _import(place: str) -> Any:
    sys.argv = [place]
    if not place.lower().endswith(".py"):
        return importlib.import_module(place)
    path = Path(place)
    sys.path.insert(0, str(path.parent))
    name = path.stem if path.stem not in sys.modules else "_the_job"
    loader = importlib.machinery.SourceFileLoader(name, place)
    spec = importlib.machinery.ModuleSpec(name, loader, origin=place)
    spec.has_location = True
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


def _function(text: str) -> Callable[[], Any]:
    place, _, name = text.rpartition(":")
    module = _import(place)
    function: Callable[[], Any] | None = getattr(module, name, None)
    if not callable(function):
        own = [
            k for k, v in vars(module).items() if getattr(v, "__module__", "") == module.__name__
        ]
        raise InputError(
            f"{place} has no function {name}" + f"\nIt has {some(own, 8)}." * bool(own)
        )
    return function


def _stage(function: Callable[[], Any], number: int) -> Stage:
    built = function()
    is_pair = isinstance(built, tuple | list) and len(built) == 2
    model, optimizer = built if is_pair else (built, None)
    try:
        return describe(
            model, optimizer, number, None if optimizer is None else slots_of(optimizer)
        )
    except InputError as error:
        raise InputError(
            f"{error.problems[0]}\nReturn the model, or the model and its optimizer."
        ) from None


def _stages(question: Question) -> list[Stage]:
    stand_in.become(0, question.degrees)
    if not question.is_lazy:
        stand_in.leave_weights_unset()
    with paddle.LazyGuard() if question.is_lazy else nullcontext():
        function, stages = _function(question.function), []
        # Every rank imports the module, so the layers that it builds count on each stage.
        counters, _ = paddle.utils.unique_name.switch()
        for number in range(question.degrees.pp):
            paddle.utils.unique_name.switch(copy.deepcopy(counters))
            stand_in.become(number, question.degrees)
            stages.append(_stage(function, number))
    return stages


def _failure(error: BaseException) -> str:
    """The error, and the last line of the user's own code that led to it."""
    libraries = tuple(str(Path(file).parent) for file in (paddle.__file__, __file__))
    frames = traceback.extract_tb(error.__traceback__)
    own = [
        f for f in frames if not f.filename.startswith((*libraries, "<", sys.base_prefix + "/lib"))
    ]
    place = "".join(f"\nAt {f.filename}, line {f.lineno}: {f.line}" for f in own[-1:])
    if isinstance(error, SystemExit):
        place += '\nThe file is imported, so put its own work under if __name__ == "__main__".'
    return f"it raised {type(error).__name__}: {' '.join(str(error).split())[:500]}{place}"


def main() -> None:
    question = msgspec.json.decode(sys.argv[1], type=Question)
    try:
        answer = Answer(_stages(question))
    except InputError as error:
        answer = Answer(problem=error.problems[0], is_final=True)
    except (Exception, SystemExit) as error:
        is_final = isinstance(error, ImportError | SyntaxError | NameError | SystemExit)
        answer = Answer(problem=_failure(error), is_final=is_final)
    Path(question.answer_path).write_bytes(msgspec.json.encode(answer))
    # An ordinary exit would wait for the threads and processes that the user's code has started.
    os._exit(0)


if __name__ == "__main__":
    main()
