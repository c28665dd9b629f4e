"""A flex target has mp=1 unless it is told otherwise, which scrambles a fused weight at mp=2."""

import pytest

from pp_adaptor import InputError, adapt
from tests.support import SAMPLES

FUSED = dict(src_path=SAMPLES / "formers/qwen3/tp2", config=SAMPLES / "qwen3")


@pytest.mark.parametrize("degrees", [{}, dict(dst_sharding=2), dict(dst_world_size=4)])
def test_the_default_is_an_assumption_where_a_weight_is_fused(degrees, tmp_path):
    with pytest.raises(InputError, match="the target job has mp=1, though the source has mp=2"):
        adapt(dst_path=tmp_path / "t", strict=True, **FUSED, **degrees)
    report = adapt(dst_path=tmp_path / "t", **FUSED, **degrees)
    assert report.degrees["mp"] == 1
    assert len(report.assumptions) == 1


def test_so_it_is_from_another_layout(tmp_path):
    adapt(dst_path=tmp_path / "ranks", dst_layout="trainer", dst_mp=2, **FUSED)
    with pytest.raises(InputError, match="the target job has mp=1"):
        adapt(tmp_path / "ranks", tmp_path / "t", dst_layout="flex", strict=True)


@pytest.mark.parametrize(
    "degrees",
    [
        dict(dst_mp=1),
        dict(dst_mp=2),
        dict(dst_world_size=1),
        dict(like=SAMPLES / "formers/qwen3/tp2"),
    ],
)
def test_nothing_is_assumed_once_the_degree_is_named(degrees, tmp_path):
    assert adapt(dst_path=tmp_path / "t", **FUSED, **degrees).assumptions == []


def test_nothing_is_assumed_where_no_weight_is_fused(tmp_path):
    source = SAMPLES / "trainer/llama_tp2"
    report = adapt(source, tmp_path / "t", dst_layout="flex", dst_library="paddleformers")
    assert report.assumptions == []
