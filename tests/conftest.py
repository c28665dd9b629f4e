import shutil

import pytest

from tests.support import SAMPLES


@pytest.fixture
def sample(tmp_path):
    """Copies a sample checkpoint, so that a test may damage it."""

    def copy(name):
        return shutil.copytree(SAMPLES / name, tmp_path / name.replace("/", "_"))

    return copy
