"""Through any degrees and back, all the state that training uses keeps its bits."""

import tempfile
from pathlib import Path

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import pp_adaptor
from tests.rig.native import contents
from tests.support import SAMPLES

HOME = {
    "gpt_pp4": dict(dst_pp=4, dst_mp=1, dst_sharding=1),
    "gpt_bf16_pp2_sharding2": dict(dst_pp=2, dst_mp=1, dst_sharding=2),
    "llama_mp2_pp2": dict(dst_pp=2, dst_mp=2, dst_sharding=1),
}


@st.composite
def targets(draw):
    layout = draw(
        st.sampled_from(["fleet", "fleet", "fleet", "flex", "trainer", "unified", "single"])
    )
    if layout in ("unified", "single"):
        return dict(dst_layout=layout)
    pp, vp, method = draw(
        st.sampled_from(
            [
                (1, 1, None),
                (2, 1, None),
                (2, 2, None),
                (4, 1, None),
                (3, 1, "uniform"),
                (3, 1, "balanced"),
            ]
        )
    )
    return dict(
        dst_layout=layout,
        dst_pp=pp,
        dst_vp=vp,
        segment_method=method,
        dst_mp=draw(st.sampled_from([1, 2, 4])),
        dst_sharding=draw(st.integers(1, 3)),
        dst_sharding_kind=draw(st.sampled_from(["v1", "v2"])),
    )


def used_state(root):
    """Without the last stage's position table, which no step reads."""
    state = {}
    for path in root.glob("*/model*"):
        is_last_stage = not path.parent.name.endswith("pp_00")
        for row, value in contents(path).items():
            if not (is_last_stage and len(row) > 1 and row[1].startswith("embedding_1.")):
                state[path.parent.name, path.name, row] = value
    return state


@pytest.mark.parametrize("name", HOME)
@settings(derandomize=True, deadline=None, max_examples=20, phases=[Phase.generate])
@given(st.lists(targets(), min_size=1, max_size=3))
def test_a_round_trip_keeps_every_bit(name, route):
    home = HOME[name] | dict(
        dst_layout="fleet", dst_vp=1, dst_sharding_kind="v1", segment_method="layer"
    )
    with tempfile.TemporaryDirectory() as scratch:
        here = SAMPLES / name
        for number, flags in enumerate([*route, home]):
            there = Path(scratch, str(number))
            pp_adaptor.adapt(here, there, workers=1, **flags)
            assert pp_adaptor.verify(here, there).differences == []
            here = there
        assert used_state(here) == used_state(SAMPLES / name)
