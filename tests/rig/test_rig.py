"""The rig is the other tests' oracle, so it must pass what is right and fail what is wrong."""

import dataclasses
import shutil

import paddle
import pytest

from tests.rig import flex
from tests.rig.fsdp import ShardedJob
from tests.rig.job import Job
from tests.rig.native import assert_like_native, assert_resumes, native
from tests.rig.strategies import Strategy

pytestmark = pytest.mark.slow

SMALL = Job(layers=2)
KINDS = ["v1", "v2", "stage2", "stage3"]


def make_sharded_job(kind, **changes):
    return Job(layers=2, pp=1, sharding=2, sharding_kind=kind, segment_size=100, **changes)


def copy_checkpoint(job, tmp_path):
    return shutil.copytree(native(job)[0], tmp_path / "ckpt")


def test_a_native_checkpoint_passes():
    path, _ = native(SMALL)
    assert_resumes(SMALL, SMALL, path)
    assert_like_native(SMALL, SMALL, path)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("kind", KINDS)
def test_each_sharding_kind_resumes(kind, dtype):
    job = make_sharded_job(kind, dtype=dtype)
    assert_resumes(job, job, native(job)[0])


@pytest.mark.parametrize("kind", KINDS)
def test_each_sharding_kind_trains_as_an_unsharded_job_does(kind):
    assert native(make_sharded_job(kind))[1] == pytest.approx(native(SMALL)[1], rel=5e-6)


@pytest.mark.parametrize("kind", KINDS)
def test_dropped_moments_are_noticed(kind, tmp_path):
    job = make_sharded_job(kind)
    path = copy_checkpoint(job, tmp_path)
    file = str(path / "mp_00_sharding_01_pp_00" / "model_state.pdopt")
    paddle.save({"LR_Scheduler": paddle.load(file)["LR_Scheduler"]}, file)
    with pytest.raises(AssertionError, match="!="):
        assert_resumes(job, job, path)
    with pytest.raises(AssertionError, match="lacks"):
        assert_like_native(job, job, path)


def test_a_flex_checkpoint_resumes():
    job = Job("tied", layers=2, sharding=2, sharding_kind="v2", dtype="bfloat16", layout="flex")
    assert_resumes(job, job, native(job)[0])


@pytest.mark.parametrize(("kind", "world"), [("stage3", 4), ("fully_shard", 1)])
def test_a_fully_sharded_job_resumes_on_another_rank_count(kind, world):
    job = ShardedJob("moe", kind)
    assert_resumes(job, dataclasses.replace(job, world=world), native(job)[0])


def test_strategies_save_the_same_tensors_in_other_boxes():
    by_tp, _ = native(Strategy("moe", tp=2))
    by_ep, _ = native(Strategy("moe", dp=2, ep=2))
    flex.assert_same_tensors(by_tp, by_ep)
    with pytest.raises(AssertionError, match="distcp"):
        flex.assert_same_boxes(by_tp, by_ep)


def test_a_hole_in_a_flex_checkpoint_is_noticed(tmp_path):
    path = copy_checkpoint(Strategy(tp=2), tmp_path)
    metadata = flex.metadata(path)
    metadata.state_dict_metadata["0.linear1.weight"].pop()
    paddle.save(metadata, str(path / "0.metadata"))
    with pytest.raises(RuntimeError, match="does not fill"):
        flex.load_whole(path)
