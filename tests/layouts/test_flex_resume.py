"""Jobs that resume from flex checkpoints, or from what flex checkpoints were converted to."""

import json
import shutil
from dataclasses import replace

import paddle
import pytest

from pp_adaptor import InputError, adapt, peek, verify
from tests.rig import flex
from tests.rig.fsdp import ShardedJob
from tests.rig.job import STEPS_BEFORE, Job
from tests.rig.native import assert_resumes, native

pytestmark = pytest.mark.slow

TIED = Job("tied", layers=4)
BF16 = replace(TIED, dtype="bfloat16")
WRAPPER = replace(TIED, layout="flex_wrapper")


def as_flex(job, **changes):
    return replace(job, layout="flex", **changes)


def with_progress(job, tmp_path):
    """Returns the job's checkpoint, with its step and its LR scheduler.

    Flex has no place for those two, so trainers save them beside it.
    """
    if job.layout == "fleet":
        return native(job)[0]
    path = shutil.copytree(native(job)[0], tmp_path / "source")
    optimizer = paddle.load(str(next(native(TIED)[0].glob("*/model_state.pdopt"))))
    paddle.save(optimizer["LR_Scheduler"], str(path / "scheduler.pdparams"))
    (path / "trainer_state.json").write_text(json.dumps({"global_step": STEPS_BEFORE}))
    return path


def convert(source, target, path, **options):
    degrees = {f"dst_{name}": getattr(target, name) for name in ("pp", "vp", "mp", "sharding")}
    layout = target.layout.partition("_")[0]
    options |= degrees | {"dst_layout": layout, "dst_sharding_kind": target.sharding_kind}
    saved = with_progress(source, path.parent)
    adapt(saved, path, **options)
    report = verify(saved, path)
    assert report.ok, report.differences


CASES = {
    "to flex, vp": (TIED, as_flex(TIED, vp=2)),
    "to flex, mp": (TIED, as_flex(TIED, mp=2)),
    "to flex, v1": (BF16, as_flex(BF16, sharding=2)),
    "to flex, v2": (BF16, as_flex(BF16, sharding=2, sharding_kind="v2")),
    "from flex, vp": (as_flex(TIED, vp=2), TIED),
    "from flex, mp": (as_flex(TIED, mp=2), TIED),
    "from flex, v1": (as_flex(BF16, sharding=2), BF16),
    "from flex, v2": (as_flex(BF16, sharding=2, sharding_kind="v2"), replace(BF16, sharding=2)),
    "from flex, to pp 4": (as_flex(TIED, vp=2), replace(TIED, pp=4)),
    "flex, vp to mp": (as_flex(TIED, vp=2), as_flex(TIED, mp=2)),
    "from the wrapper's keys": (replace(WRAPPER, vp=2), replace(TIED, pp=4)),
    "the wrapper's keys stay": (replace(WRAPPER, vp=2), replace(WRAPPER, mp=2)),
    "three folders": (
        replace(BF16, layout="flex_folders"),
        replace(BF16, layout="flex_folders", vp=2),
    ),
}


@pytest.mark.parametrize(("source", "target"), CASES.values(), ids=CASES)
def test_training_resumes(source, target, tmp_path):
    path = tmp_path / "new"
    convert(source, target, path)
    rtol = 1e-3 if source.dtype == "bfloat16" else 5e-6
    assert_resumes(source, target, path, rtol=rtol)
    if target.layout != "fleet":
        saved, _ = native(target)
        for metadata in saved.rglob("*.metadata"):
            flex.assert_same_boxes(path / metadata.parent.relative_to(saved), metadata.parent)


@pytest.mark.parametrize(
    ("source", "like"),
    [(TIED, as_flex(TIED, vp=2)), (TIED, as_flex(TIED, mp=2)), (as_flex(TIED, mp=2), TIED)],
    ids=["flex with vp", "flex with mp", "fleet"],
)
def test_like_across_layouts(source, like, tmp_path):
    saved = with_progress(source, tmp_path)
    adapt(saved, tmp_path / "new", like=native(like)[0])
    assert_resumes(source, like, tmp_path / "new")
    assert verify(saved, tmp_path / "new")
    if like.layout == "flex":
        flex.assert_same_boxes(tmp_path / "new", native(like)[0])


def test_flex_gets_the_trained_copy_of_a_shared_layer(tmp_path):
    """GPT's last stage has a position table too, which it never uses."""
    job = Job(layers=4)
    convert(job, as_flex(job), tmp_path / "new")
    assert_resumes(job, as_flex(job), tmp_path / "new")


def test_a_shared_norm_is_not_taken_for_a_block_of_the_same_name(tmp_path):
    """The shared layer has one key, but another tensor name on each stage."""
    source, _ = native(as_flex(Job("ernie", layers=4)))
    adapt(source, tmp_path / "new", dst_pp=4)
    flex.assert_same_tensors(tmp_path / "new", source)


@pytest.mark.parametrize(
    ("source", "world"),
    [
        (ShardedJob("dense", "stage3"), 4),
        (ShardedJob("dense", "stage3", world=4), 1),
        (ShardedJob("moe", "fully_shard"), 4),
        (ShardedJob("moe", "fully_shard", world=4), 2),
    ],
    ids=str,
)
def test_a_fully_sharded_job_goes_on_with_other_ranks(source, world, tmp_path):
    target = replace(source, world=world)
    path = tmp_path / "new"
    adapt(native(source)[0], path, dst_world_size=world)
    assert_resumes(source, target, path)
    flex.assert_same_boxes(path, native(target)[0])
    assert verify(native(source)[0], path)


@pytest.mark.parametrize(("model", "layout"), [("dense", "fleet"), ("moe", "single")])
def test_a_fully_sharded_job_goes_through_another_layout(model, layout, tmp_path):
    kind = "stage3" if model == "dense" else "fully_shard"
    job = ShardedJob(model, kind)
    source = native(job)[0]
    between = tmp_path / "between"
    path = tmp_path / "new"
    adapt(source, between, dst_layout=layout)
    assert peek(between).slots == peek(source).slots != []
    adapt(between, path, dst_layout="flex", dst_sharding_kind="stage3", dst_world_size=4)
    assert_resumes(job, replace(job, world=4), path)
    flex.assert_same_boxes(path, native(replace(job, world=4))[0])
    assert verify(source, between)
    assert verify(between, path)


def test_fused_buffers_are_refused_by_name(tmp_path):
    source, _ = native(ShardedJob(kind="fused"))
    with pytest.raises(InputError, match=r"(?s)fuse_params_0.*enable_tensor_fusion_and_overlap"):
        adapt(source, tmp_path / "new", dst_world_size=1)
