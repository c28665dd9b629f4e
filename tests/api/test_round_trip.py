"""Through any degrees and back, all the state that training uses keeps its bits."""

import random

import pytest

import pp_adaptor
from tests.rig.native import contents
from tests.support import SAMPLES

pytestmark = pytest.mark.slow

HOME = {
    "gpt_pp4": dict(dst_pp=4, dst_mp=1, dst_sharding=1),
    "gpt_bf16_pp2_sharding2": dict(dst_pp=2, dst_mp=1, dst_sharding=2),
    "llama_mp2_pp2": dict(dst_pp=2, dst_mp=2, dst_sharding=1),
}


LAYOUTS = ["fleet", "fleet", "fleet", "flex", "trainer", "unified", "single"]
# Each pipeline is a pp, a vp and a segment method.
PIPELINES = [
    (1, 1, None),
    (2, 1, None),
    (2, 2, None),
    (4, 1, None),
    (3, 1, "uniform"),
    (3, 1, "balanced"),
]


def draw_target(chance):
    layout = chance.choice(LAYOUTS)
    if layout in ("unified", "single"):
        return dict(dst_layout=layout)
    pp, vp, method = chance.choice(PIPELINES)
    return dict(
        dst_layout=layout,
        dst_pp=pp,
        dst_vp=vp,
        segment_method=method,
        dst_mp=chance.choice([1, 2, 4]),
        dst_sharding=chance.randint(1, 3),
        dst_sharding_kind=chance.choice(["v1", "v2"]),
    )


def read_used_state(root):
    """Returns all the state but the last stage's position table, which no step reads."""
    state = {}
    for path in root.glob("*/model*"):
        is_last_stage = not path.parent.name.endswith("pp_00")
        for place, value in contents(path).items():
            if not (is_last_stage and place.tensor_name.startswith("embedding_1.")):
                state[path.parent.name, path.name, place] = value
    return state


def assert_round_trip(name, route, scratch):
    home = dict(dst_layout="fleet", dst_vp=1, dst_sharding_kind="v1", segment_method="layer")
    here = SAMPLES / name
    for number, flags in enumerate([*route, HOME[name] | home]):
        there = scratch / str(number)
        pp_adaptor.adapt(here, there, workers=1, **flags)
        assert pp_adaptor.verify(here, there).differences == [], route
        here = there
    assert read_used_state(here) == read_used_state(SAMPLES / name), route


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("name", HOME)
def test_a_round_trip_keeps_every_bit(name, seed, tmp_path):
    chance = random.Random(f"{name} {seed}")
    assert_round_trip(name, [draw_target(chance) for _ in range(chance.randint(1, 3))], tmp_path)


def test_a_head_stays_tied_through_flex_with_no_config(tmp_path):
    assert_round_trip(
        "gpt_pp4", [dict(dst_layout="unified"), dict(dst_layout="flex", dst_pp=2)], tmp_path
    )
