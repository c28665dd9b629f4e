"""A slot that is not of its weight's shape moves as it is, unless the weight is cut anew."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

from pp_adaptor import InputError, adapt, verify
from tests.layouts.trainer_files import assert_same_arrays, contents, convert, edit_json
from tests.rig import flex
from tests.rig.job import Job
from tests.rig.native import native
from tests.rig.training import assert_exact

ASGD = Job(optimizer="asgd", layers=2)


def shrink_second_moments(folder):
    """Makes a Trainer's save into one of adamw_mini, which keeps the mean of each second moment."""
    for path in folder.glob("optimizer*.pdopt"):
        state = pickle.loads(path.read_bytes())
        for key in state:
            if key.endswith("moment2_0"):
                state[key] = np.mean(state[key]).reshape(1)
        path.write_bytes(pickle.dumps(state, 4))
    return folder


@pytest.mark.slow
def test_asgd_resumes_at_other_pipeline_and_sharding_degrees(tmp_path):
    assert_exact(ASGD, {"pp": 1, "sharding": 2}, tmp_path / "out")


def test_asgd_is_read_from_sharding_ranks(tmp_path):
    assert_exact(replace(ASGD, pp=1, sharding=2), {"sharding": 1}, tmp_path / "out")


def test_asgd_resumes_under_stage_2(tmp_path):
    changes = {"pp": 1, "sharding": 2, "sharding_kind": "stage2"}
    assert_exact(ASGD, changes, tmp_path / "out")


def test_asgd_is_refused_where_a_source_has_ranges_of_it(tmp_path):
    source, _ = native(replace(ASGD, pp=1, sharding=2, sharding_kind="v2"))
    with pytest.raises(InputError, match=r"y_0 of .* the sharding ranks' ranges are joined"):
        adapt(source, tmp_path / "out", dst_sharding=1)
    adapt(source, tmp_path / "out", dst_sharding=1, weights_only=True)
    assert verify(source, tmp_path / "out", weights_only=True).differences == []


@pytest.mark.parametrize(
    "flags",
    [
        {"dst_mp": 2},
        {"dst_sharding": 2, "dst_sharding_kind": "v2"},
        {"dst_layout": "flex", "dst_pp": 1, "dst_sharding": 2, "dst_sharding_kind": "stage3"},
    ],
)
def test_asgd_is_refused_where_its_weights_are_cut(flags, tmp_path):
    source, _ = native(ASGD)
    with pytest.raises(InputError, match=r"y_0 of .* not its weight's shape"):
        adapt(source, tmp_path / "out", **flags)
    adapt(source, tmp_path / "out", weights_only=True, **flags)
    assert verify(source, tmp_path / "out").differences == []


@pytest.mark.parametrize("layout", ["flex", "unified", "single"])
def test_one_second_moment_goes_through_any_layout(layout, sample, tmp_path):
    source = shrink_second_moments(sample("trainer/llama_pp2"))
    convert(source, tmp_path / "there", dst_layout=layout)
    convert(tmp_path / "there", tmp_path / "back", dst_layout="trainer", dst_pp=2)
    assert_same_arrays(contents(tmp_path / "back"), contents(source))


def test_each_mp_rank_keeps_its_own_second_moment(sample, tmp_path):
    source = shrink_second_moments(sample("trainer/llama_tp2"))
    convert(source, tmp_path / "there", dst_pp=2, dst_sharding=2)
    convert(tmp_path / "there", tmp_path / "back", dst_pp=1, dst_sharding=1)
    assert_same_arrays(contents(tmp_path / "back"), contents(source))


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("llama_tp2", {"dst_mp": 1}),
        ("llama_tp2", {"dst_layout": "unified"}),
        ("llama_pp2", {"dst_mp": 2}),
        ("llama_pp2", {"dst_vocab_size": 40}),
        ("llama_pp2", {"dst_library": "paddleformers", "dst_layout": "flex"}),
    ],
)
def test_one_second_moment_is_refused_where_its_weight_changes(name, flags, sample, tmp_path):
    source = shrink_second_moments(sample(f"trainer/{name}"))
    with pytest.raises(InputError, match=r"moment2_0 of .* not its weight's shape"):
        adapt(source, tmp_path / "out", **flags)
    convert(source, tmp_path / "out", weights_only=True, **flags)


def save_experts(folder, sample, library):
    """Saves a job in which each of the experts' down projections has one second moment."""
    published = sample("formers/qwen3_moe/hf")
    edit_json(published / "config.json", moe_expert_fusion=True)
    adapt(published, folder, dst_layout="flex", dst_library=library, workers=1)
    (folder / "pp-adapt.json").unlink()
    slots = {}
    for number, (key, weight) in enumerate(flex.load_whole(folder / "model_state").items()):
        if "down_proj" in key or "weight2" in key:
            slots[f"{key}.moment1_0"] = weight
            slots[f"{key}.moment2_0"] = np.full(1, number, "float32")
    flex.save_whole(folder / "optimizer_state", slots)
    return folder


def test_whole_experts_take_their_second_moments_to_other_ranks(sample, tmp_path):
    source = save_experts(tmp_path / "source", sample, "paddleformers")
    convert(source, tmp_path / "out", dst_ep=2, dst_sharding=2, dst_sharding_kind="v1")
    moved = flex.load_whole(tmp_path / "out/optimizer_state")
    for key, slot in flex.load_whole(source / "optimizer_state").items():
        np.testing.assert_array_equal(moved[key], slot)


@pytest.mark.parametrize(
    ("library", "flags"),
    [
        ("paddleformers", {"dst_library": "paddlefleet"}),
        ("paddlefleet", {"dst_library": "paddleformers"}),
        ("paddlefleet", {"dst_ep": 2, "dst_sharding": 2, "dst_sharding_kind": "v1"}),
    ],
    ids=["stacked", "unstacked", "divided"],
)
def test_one_second_moment_is_refused_where_a_stack_changes(library, flags, sample, tmp_path):
    source = save_experts(tmp_path / "source", sample, library)
    with pytest.raises(InputError, match=r"moment2_0 of .* not its weight's shape"):
        adapt(source, tmp_path / "out", **flags)
    convert(source, tmp_path / "out", weights_only=True, **flags)


def test_verify_fails_a_second_moment_that_was_kept_over_a_split(sample, tmp_path):
    source = sample("trainer/llama_pp2")
    target = tmp_path / "out"
    adapt(source, target, dst_mp=2)
    (target / "pp-adapt.json").unlink()
    for folder in (source, target):
        shrink_second_moments(folder)
    differences = verify(source, target).differences
    assert any("moment2_0 describes the weight as it was cut" in line for line in differences)
