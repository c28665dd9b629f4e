"""--weights_only takes sound weights from beside optimizer state that is damaged in any way."""

import pickle
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

from pp_adaptor import InputError, adapt, verify
from tests.layouts.test_flex_files import Part, W, save
from tests.layouts.trainer_files import convert
from tests.support import SAMPLES

pytestmark = pytest.mark.filterwarnings("ignore:The input state dict is empty")

HALF = np.full((5, 7), 0x3F80, "uint16")
KEYED = "fc.weight.moment1_0"
NAMED = "opt.linear_0.w_0_moment1_0"
MASTER = "fc.weight.w_0"
TOP = np.s_[:2,]
BOTTOM = np.s_[2:,]
# Each fault is the state of two ranks, of which the first also has the weight.
FAULTS = {
    "a gap": [{KEYED: Part(W, TOP)}, {}],
    "another shape": [{KEYED: Part(W.T)}, {}],
    "two shapes": [{KEYED: Part(W)}, {KEYED: Part(W.T)}],
    "two types": [{KEYED: Part(W, TOP)}, {KEYED: Part(HALF, BOTTOM)}],
    "replicas that differ": [{KEYED: Part(W)}, {KEYED: Part(W + 1)}],
    "a gap in a slot of ASGD": [{"fc.weight.d_0": Part(W, TOP)}, {}],
    "a gap in a master weight": [{KEYED: Part(W), MASTER: Part(W, TOP)}, {}],
    "master weights that differ": [{KEYED: Part(W), MASTER: Part(W)}, {MASTER: Part(W + 1)}],
    "a fused buffer": [{"generated_tensor_7_moment1_0": Part(W.ravel())}, {}],
    "a slot of no weight": [{NAMED: Part(W)}, {}],
}


def save_with_weight(folder, states, weight=W):
    ranks = [{"fc.weight": Part(weight)} | states[0], *states[1:]]
    return save(folder, ranks, list_replicas=True)


def assert_gives_weight(source, tmp_path):
    target = tmp_path / "out.safetensors"
    with pytest.raises(InputError):
        adapt(source, tmp_path / "whole", dst_layout="single")
    adapt(source, target, weights_only=True, workers=1)
    np.testing.assert_equal(load_file(target), {"fc.weight": W})
    assert verify(source, target, weights_only=True).differences == []


@pytest.mark.parametrize("states", FAULTS.values(), ids=FAULTS)
def test_flex_state_in_the_files_of_the_weights(states, tmp_path):
    assert_gives_weight(save_with_weight(tmp_path / "source", states), tmp_path)


@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_text("")])
def test_a_lost_flex_file_that_had_only_state(damage, tmp_path):
    source = save_with_weight(tmp_path / "source", [{}, {KEYED: Part(W), MASTER: Part(W)}])
    damage(source / "1_0.distcp")
    assert_gives_weight(source, tmp_path)


def test_state_by_tensor_name_still_shows_the_group_of_the_weights(tmp_path):
    parts = {"model.fc.weight": Part(W, name="linear_0.w_0"), NAMED: Part(W, TOP)}
    assert_gives_weight(save(tmp_path / "source", [parts]), tmp_path)


@pytest.mark.parametrize(
    ("ranks", "flags", "cause"),
    [
        ([{"fc.weight": Part(W)}, {"fc.weight": Part(W + 1)}], {}, "disagree"),
        ([{"fc.weight": Part(W, TOP), KEYED: Part(W, TOP)}], {}, "fc.weight has a gap"),
        ([{"fc.bias": Part(W), KEYED: Part(W), MASTER: Part(W, TOP)}], {}, "has a gap"),
        ([{KEYED: Part(W), MASTER: Part(W)}, {MASTER: Part(W + 1)}], {}, "disagree"),
        (
            [{"fc.weight": Part(HALF), MASTER: Part(W)}, {MASTER: Part(W + 1)}],
            {"dtype": "float32"},
            "disagree",
        ),
    ],
)
def test_damage_to_what_the_weights_come_from_is_refused(ranks, flags, cause, tmp_path):
    source = save(tmp_path / "source", ranks, list_replicas=True)
    with pytest.raises(InputError, match=cause):
        adapt(source, tmp_path / "out", weights_only=True, **flags)


def test_damaged_moving_averages(sample, tmp_path):
    name = "flex/formers_ernie_tp2"
    source = sample(name)
    shutil.copytree(source / "master_weight", source / "ema_state")
    (source / "ema_state/1_0.distcp").write_bytes(b"damaged")
    adapt(source, tmp_path / "out", weights_only=True, workers=1)
    assert verify(SAMPLES / name, tmp_path / "out", weights_only=True).differences == []


def test_stages_that_disagree_on_the_moments_of_a_tied_table(sample, tmp_path):
    source = sample("gpt_pp4")
    convert(source, tmp_path / "expected", dst_pp=1, weights_only=True)
    (path,) = source.glob("*pp_03/model_state.pdopt")
    state = pickle.loads(path.read_bytes())
    for key in [key for key in state if key.endswith("moment1_0")]:
        state[key] = 2 * state[key]
    path.write_bytes(pickle.dumps(state, 4))

    with pytest.raises(InputError, match="which stages share"):
        adapt(source, tmp_path / "out", dst_pp=1)
    convert(source, tmp_path / "out", dst_pp=1, weights_only=True)
    assert verify(tmp_path / "expected", tmp_path / "out").differences == []
