"""A flex checkpoint may hold optimizer state alone."""

import pytest

from pp_adaptor import InputError, adapt
from tests.support import SAMPLES


@pytest.mark.parametrize("name", ["sharding_v1_optimizer", "sharding_v2_flattened"])
def test_weights_only_is_refused_where_it_would_leave_nothing(name, tmp_path):
    with pytest.raises(InputError, match="the target would be empty"):
        adapt(SAMPLES / "flex" / name, tmp_path / "out", weights_only=True, workers=1)
    assert list(tmp_path.iterdir()) == []
