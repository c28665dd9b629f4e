"""These fixtures give a test its own copy of a sample checkpoint."""

import shutil

import pytest

from tests.support import SAMPLES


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
