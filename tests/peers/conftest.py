"""Each peer library runs in its own environment, as one process for the whole session."""

import json
import subprocess
from contextlib import contextmanager

import pytest

from tests.support import ROOT


@contextmanager
def _peer(environment, script, folders):
    python = ROOT / f".venv-{environment}" / "bin" / "python"
    assert python.exists(), f"make {python.parents[1]} from requirements/{environment}.txt"
    log = folders.mktemp(environment) / "stderr.txt"
    command = [python, ROOT / "tests" / "peers" / script, "--serve"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with log.open("w") as stderr, subprocess.Popen(command, stderr=stderr, **pipes) as process:

        def ask(request):
            print(json.dumps(request, default=str), file=process.stdin, flush=True)
            answer = json.loads(process.stdout.readline() or '{"error": "the peer has died"}')
            assert "error" not in answer, f"{answer['error']}\nIts output is in {log}"
            return answer["result"]

        yield ask


@pytest.fixture(scope="session")
def trainer(tmp_path_factory):
    with _peer("paddlenlp", "trainer_job.py", tmp_path_factory) as ask:
        yield ask


@pytest.fixture(scope="session")
def transformers(tmp_path_factory):
    with _peer("transformers", "transformers_model.py", tmp_path_factory) as ask:
        yield lambda *arguments: ask(arguments)


@pytest.fixture(scope="session")
def formers(tmp_path_factory):
    with _peer("paddleformers", "formers_job.py", tmp_path_factory) as ask:
        yield lambda *arguments: ask(arguments)


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    """Runs a command of paddle_model.py in the library that has this family."""
    with (
        _peer("paddlenlp", "paddle_model.py", tmp_path_factory) as paddlenlp,
        _peer("paddleformers", "paddle_model.py", tmp_path_factory) as paddleformers,
    ):

        def ask(family, *arguments):
            return (paddleformers if family.startswith("ernie") else paddlenlp)(arguments)

        yield ask
