"""verify says how large each difference is."""

import json

import numpy as np
import pytest

from pp_adaptor import InputError, verify
from tests import decoders
from tests.support import run

NORM = "model.norm.weight"
HEAD = "lm_head.weight"


@pytest.fixture
def pair(tmp_path):
    def saved(**changes):
        first = decoders.published() | {NORM: np.full(decoders.HIDDEN, 4, "float32")}
        second = {key: array.copy() for key, array in first.items()}
        second[NORM][:5] = changes.get("norm", 4.5)
        second[HEAD][2, 3] += 2
        return [
            decoders.save_folder(tmp_path / "a", first, decoders.config()),
            decoders.save_folder(tmp_path / "b", second, decoders.config()),
        ]

    return saved


def test_the_worst_tensor_comes_first(pair):
    head, norm = verify(*pair()).sizes
    assert head.tensor.startswith(HEAD)
    assert head.absolute == pytest.approx(2)
    assert (norm.absolute, norm.relative, norm.share) == (0.5, 0.5 / 4.5, 5 / decoders.HIDDEN)


@pytest.mark.parametrize(("tolerance", "left"), [(0, 2), (0.49, 2), (0.5, 1), (2.001, 0)])
def test_a_tolerance_accepts_differences_up_to_itself(tolerance, left, pair):
    report = verify(*pair(), tolerance=tolerance)
    assert (len(report.differences), len(report.sizes), report.ok) == (left, 2, left == 0)


@pytest.mark.parametrize("odd", [np.nan, np.inf])
def test_no_tolerance_accepts_a_value_that_is_not_finite(odd, pair):
    done = run("verify", *pair(norm=odd), "--tolerance", "1e20", "--json")
    assert done.returncode == 1
    assert json.loads(done.stdout)["sizes"][0]["absolute"] is None


def test_the_verdict_does_not_claim_equal_bits(pair):
    done = run("verify", *pair(), "--tolerance", "3")
    assert done.returncode == 0
    assert "match within the tolerance" in done.stdout
    assert "by up to 0.5 (0.111 relative), in 5 of 20 elements (25%)" in done.stdout


@pytest.mark.parametrize("tolerance", [-1, float("nan"), float("inf")])
def test_a_tolerance_is_a_finite_number(tolerance, pair):
    with pytest.raises(InputError, match="finite number"):
        verify(*pair(), tolerance=tolerance)
