"""Has the function that --model names called in a process of its own.

So neither the user's code nor what stands in for the other ranks can disturb the caller.
"""

from __future__ import annotations

import importlib.util
import os
import sys
import tempfile
from pathlib import Path

import msgspec

from ..errors import InputError
from ..model.job import Degrees
from ..paths import code_file
from .description import Answer, Question, Stage
from .leftovers import run_and_clean_up


def ask(function: str, degrees: Degrees) -> list[Stage]:
    place, _, name = function.rpartition(":")
    file = code_file(function)
    if not name.isidentifier() or not (file or all(map(str.isidentifier, place.split(".")))):
        raise InputError(f"--model {function}: expected FILE.py:FUNCTION or module:function")
    if file and not file.is_file():
        raise InputError(f"--model {function}: there is no file {file}")
    if importlib.util.find_spec("paddle") is None:
        raise InputError("--model needs Paddle\nInstall paddlepaddle, or pp-adapt[paddle].")
    if degrees.ep > 1:
        raise InputError(
            "--model builds one rank of a stage, which has not all experts\nPass --like."
        )
    answer = _answer(f"{file or place}:{name}", degrees, is_lazy=True)
    if answer.problem and not answer.is_final:  # An LSTM, for one, cannot be built lazily.
        answer = _answer(f"{file or place}:{name}", degrees, is_lazy=False)
    if answer.problem:
        raise InputError(f"--model {function}: {answer.problem}")
    return answer.stages


def _answer(function: str, degrees: Degrees, is_lazy: bool) -> Answer:
    environment = {k: v for k, v in os.environ.items() if not k.startswith("PADDLE_TRAINER")}
    environment |= {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": os.pathsep.join(sys.path)}
    with _make_temporary_folder() as folder, Path(folder, "log").open("w+b") as log:
        path = Path(folder, "answer.json")
        question = msgspec.json.encode(Question(function, degrees, str(path), is_lazy))
        # -B, since the user's file may lie in the source, which is never written to.
        command = [sys.executable, "-B", "-m", f"{__package__}.building", question.decode()]
        status = run_and_clean_up(command, environment, log)
        if path.exists():
            return msgspec.json.decode(path.read_bytes(), type=Answer)
        log.seek(0)
        last_words = log.read().decode(errors="replace").strip().splitlines()[-1:]
    return Answer(problem="\n".join([f"its process ended with status {status}", *last_words]))


def _make_temporary_folder() -> tempfile.TemporaryDirectory[str]:
    try:
        return tempfile.TemporaryDirectory()
    except OSError as error:
        raise InputError(
            f"--model needs a temporary folder: {error.strerror}\n"
            "Set TMPDIR to a folder that this user may write in."
        ) from None
