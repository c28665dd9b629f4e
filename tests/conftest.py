"""Makes new processes cheap for the tests, and gives a test its own copy of a sample checkpoint."""

import gc
import os
import shutil
import subprocess

import pytest

from pp_adaptor.live import leftovers
from tests.support import SAMPLES
from tests.warm.runners import ForkingSubprocess

# A forked rank that collected garbage would copy every page of its parent's objects.
os.register_at_fork(after_in_child=gc.freeze)


def pytest_collection_finish():
    gc.freeze()  # Later collections need not visit what has been imported, such as Paddle.


@pytest.fixture(scope="session", autouse=True)
def warm_start():
    """Has the processes that run a model's code forked from a warm interpreter."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(leftovers, "subprocess", ForkingSubprocess)
        yield


@pytest.fixture
def cold_start(monkeypatch):
    """Has those processes started as a user's are. A test of how they start or end needs this."""
    monkeypatch.setattr(leftovers, "subprocess", subprocess)


@pytest.fixture
def sample(tmp_path):
    """Copies a sample checkpoint, so that a test may damage it."""

    def copy(name):
        return shutil.copytree(SAMPLES / name, tmp_path / name.replace("/", "_"))

    return copy


@pytest.fixture
def gpt(tmp_path):
    """Returns a copy of the pp = 4 sample, as the folder `s` beside which a test works."""
    return shutil.copytree(SAMPLES / "gpt_pp4", tmp_path / "s")
