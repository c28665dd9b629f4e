"""Bad input is exit 2, names the file and the cause, and changes nothing."""

import os
import pickle
import shutil

import numpy as np
import pytest

import pp_adaptor
from pp_adaptor import InputError
from tests.editing import edit_saved, rank, set_values
from tests.rig.job import Job
from tests.rig.native import native
from tests.support import SAMPLES, run, snapshot

WEIGHTS = "model.pdparams"
OPTIMIZER = "model_state.pdopt"
META = "meta_state.pdopt"


class Hostile:
    def __init__(self, witness):
        self.witness = witness

    def __reduce__(self):
        return os.mkdir, (str(self.witness),)


def truncate(path):
    path.write_bytes(path.read_bytes()[:-900])


def without_slot(path):
    with edit_saved(path) as state:
        del state["linear_3.w_0_moment2_0"]


def foreign_slot(path):
    with edit_saved(path) as state:
        state["linear_9.w_0_moment1_0"] = state["linear_3.w_0_moment1_0"]


def wrong_shape(path):
    with edit_saved(path) as state:
        set_values(state, "linear_0.w_0_moment1_0", np.zeros((3, 3), "float32"))


def later_scheduler(path):
    with edit_saved(path) as state:
        state["LR_Scheduler"]["last_epoch"] += 1


def later_step(path):
    with edit_saved(path) as state:
        state["step"] += 1


def no_state(path):
    with edit_saved(path) as state:
        for key in [key for key in state if key != "LR_Scheduler"]:
            del state[key]


def lfs_pointer(path):
    path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")


def hostile(path):
    path.write_bytes(pickle.dumps({"w": Hostile(path.parent / "witness")}, 4))


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        (WEIGHTS, truncate, "truncated"),
        (OPTIMIZER, truncate, "truncated"),
        (WEIGHTS, lambda path: path.write_bytes(b""), "empty"),
        (WEIGHTS, lfs_pointer, "Git LFS"),
        (WEIGHTS, hostile, "posix.mkdir"),
        (META, hostile, "posix.mkdir"),
        (WEIGHTS, os.remove, "missing"),
        (OPTIMIZER, os.remove, "missing"),
        (META, os.remove, "missing"),
        (OPTIMIZER, without_slot, "moment2_0"),
        (OPTIMIZER, foreign_slot, "linear_9.w_0_moment1_0"),
        (OPTIMIZER, wrong_shape, "float32[3, 3]"),
        (OPTIMIZER, later_scheduler, "LR_Scheduler"),
        (OPTIMIZER, no_state, "no state"),
        (META, later_step, "step"),
    ],
)
def test_a_damaged_file_is_named(name, damage, cause, sample, tmp_path):
    source = sample("gpt_pp4")
    path = rank(source, pp=2) / name
    damage(path)
    before = snapshot(tmp_path)
    done = run("adapt", "--src_path", source, "--dst_pp", 2)
    assert done.returncode == 2
    assert str(path) in done.stderr
    assert cause in done.stderr
    assert snapshot(tmp_path) == before
    assert sorted(tmp_path.iterdir()) == [source]
    assert not (path.parent / "witness").exists()


def test_all_problems_are_reported_at_once(sample, tmp_path):
    source = sample("gpt_pp4")
    truncate(rank(source, pp=0) / WEIGHTS)
    shutil.rmtree(rank(source, pp=1))
    os.remove(rank(source, pp=2) / OPTIMIZER)
    wrong_shape(rank(source, pp=3) / OPTIMIZER)
    with pytest.raises(InputError) as caught:
        pp_adaptor.adapt(source, tmp_path / "t", dst_pp=2, src_mp=2)
    for part in (
        "pp_00/model.pdparams",
        "pp_01 is missing",
        "pp_02/model_state",
        "[3, 3]",
        "--src_mp",
    ):
        assert part in str(caught.value)


def test_a_missing_last_stage_is_noticed(sample, tmp_path):
    source = sample("gpt_pp4")
    shutil.rmtree(rank(source, pp=3))
    with pytest.raises(InputError, match="pp_03 seems to be missing"):
        pp_adaptor.adapt(source, tmp_path / "t", dst_pp=1)


def test_missing_last_sharding_ranks_are_not_taken_for_frozen_parameters(sample, tmp_path):
    source = sample("gpt_bf16_pp2_sharding2")
    for stage in (0, 1):
        shutil.rmtree(rank(source, sharding=1, pp=stage))
    with pytest.raises(InputError, match="first 1 of 2 sharding ranks"):
        pp_adaptor.adapt(source, tmp_path / "t", dst_pp=1)


def test_missing_last_mp_ranks_are_noticed_by_the_manifest(tmp_path):
    pp_adaptor.adapt(SAMPLES / "gpt_pp4", tmp_path / "mp2", dst_pp=1, dst_mp=2)
    shutil.rmtree(rank(tmp_path / "mp2", mp=1))
    with pytest.raises(InputError, match="written with mp=2"):
        pp_adaptor.adapt(tmp_path / "mp2", tmp_path / "t", dst_pp=2)


def test_a_missing_master_weight_is_refused(sample, tmp_path):
    source = sample("gpt_bf16_pp2_sharding2")
    with edit_saved(rank(source) / OPTIMIZER) as state:
        name, _ = state["master_weights"].popitem()
    with pytest.raises(InputError, match=f"master weight is missing or misnamed for {name}"):
        pp_adaptor.adapt(source, tmp_path / "t", dst_pp=1)


def test_swapped_stages_are_refused(sample, tmp_path):
    source = sample("gpt_pp4")
    rank(source, pp=1).rename(source / "aside")
    rank(source, pp=2).rename(rank(source, pp=1))
    (source / "aside").rename(rank(source, pp=2))
    with pytest.raises(InputError, match="swapped"):
        pp_adaptor.adapt(source, tmp_path / "t", dst_pp=2)


def test_state_keyed_by_fused_buffers_is_refused_by_name(tmp_path):
    job = Job("plain", layers=2, pp=1, sharding=2, fusion="tensor_fusion")
    with pytest.raises(InputError, match=r"fused buffers.*\n.*tensor_fusion"):
        pp_adaptor.adapt(native(job)[0], tmp_path / "t", dst_sharding=1)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (dict(src_pp=2), "--src_pp is 2, but"),
        (dict(sharding=2), "--sharding is 2, but"),
        (dict(dst_pp=3), "4 transformer layers cannot be divided over pp=3.*\n.*1, 2 or 4"),
        (dict(dst_pp=0), "from 1 up"),
        (dict(dst_pp=1, dst_vp=2), "needs a pipeline"),
        (dict(dst_pp=2, dst_vp=2, segment_method="uniform"), "only cut by layer"),
        (dict(dst_pp=2, segment_method="0,2,4,6"), "needs 2 or 3"),
        (dict(dst_pp=2, segment_method="1,3"), "start at 0"),
        (dict(dst_pp=2, segment_method="evenly"), "unknown"),
        (dict(dst_pp=8, segment_method="uniform"), "7 entries cannot fill"),
        (dict(dst_ep=2), "has no ep degree"),
        (dict(dst_mp=2, dst_layout="single"), "has no mp degree\n.*loop of your own.*take fleet"),
        (dict(dst_mp=3), "does not divide"),
        (dict(dst_mp=4, num_heads=2), "does not divide the 2 attention heads"),
        (dict(dst_sharding=2, dst_sharding_kind="stage3"), "not written as stage3"),
        (dict(dst_sharding=2, dst_sharding_kind="stage2"), "no pipeline"),
        (dict(dst_layout="zip"), "must be fleet"),
        (dict(family="nonesuch"), "neither a family nor a file"),
        (dict(rules="nonesuch.yaml"), "nonesuch.yaml: No such file"),
    ],
)
def test_an_impossible_request_is_refused(flags, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        pp_adaptor.adapt(SAMPLES / "gpt_pp4", tmp_path / "deep" / "t", **flags)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("nonesuch", "no such file"),
        (".", "no checkpoint here"),
        ("gpt_pp4/mp_00_sharding_00_pp_01", "one rank's folder"),
    ],
)
def test_a_path_that_is_no_checkpoint(path, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        pp_adaptor.adapt(SAMPLES / path, tmp_path / "t", dst_pp=2)
