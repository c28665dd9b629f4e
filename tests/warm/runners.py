"""Has pp-adapt fork the processes that run a model's code, for --model and for verify --run."""

import os
import subprocess
import sys

from tests.support import ROOT
from tests.warm.forking import ForkedProcess

_PADDLE = ("paddle", "paddle.distributed.fleet")
_MODULES_BY_PYTHON = {
    sys.executable: _PADDLE,
    f"{ROOT}/.venv-paddleformers/bin/python": (*_PADDLE, "paddleformers.transformers.model_utils"),
    f"{ROOT}/.venv-paddlenlp/bin/python": (*_PADDLE, "paddlenlp.transformers"),
    f"{ROOT}/.venv-transformers/bin/python": ("tests.warm.torch_libraries",),
}


class ForkingSubprocess:
    """This takes the place of the module `subprocess` in pp_adaptor/live/leftovers.py."""

    DEVNULL = subprocess.DEVNULL

    @staticmethod
    def Popen(command, **options):
        python, flag, *words = command
        if python not in _MODULES_BY_PYTHON:
            return subprocess.Popen(command, **options)
        assert flag == "-B"
        assert options["start_new_session"]
        with open(os.devnull, "w") as stdout:
            return ForkedProcess(
                [python, *words],
                _MODULES_BY_PYTHON[python],
                options["env"],
                stdout,
                options["stderr"],
                pass_fds=options["pass_fds"],
            )
