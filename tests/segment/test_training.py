"""Training goes on with the same losses, from files that equal the target job's own."""

from dataclasses import replace

import pytest

import pp_adaptor
from tests.rig.job import Job
from tests.rig.native import assert_like_native, assert_resumes, native
from tests.rig.training import assert_exact

BF16 = dict(dtype="bfloat16")
SMALL = dict(layers=4)
# The kinds of sharding round sums of bfloat16 gradients differently, so leave them none to sum.
ONE_ROUNDING = dict(pp=1, layers=2, micro_batches=1, **BF16)

# Each case is the job that saves, and what differs in the job that resumes.
STAGES = {
    "gpt-pp4-pp2": (Job(pp=4), dict(pp=2)),
    "gpt-pp2-pp4": (Job(), dict(pp=4)),
    "gpt-pp4-pp1": (Job(pp=4), dict(pp=1)),
    "gpt-pp1-pp4": (Job(pp=1), dict(pp=4)),
    "gpt-vp2-vp1": (Job(vp=2), dict(vp=1)),
    "gpt-vp1-vp2": (Job(), dict(pp=4, vp=2)),
    "gpt-bf16-vp4-vp2": (Job(vp=4, **BF16), dict(pp=4, vp=2)),
    "gpt-uniform": (Job(pp=4), dict(pp=3, segment="uniform")),
    "gpt-boundaries": (Job(), dict(pp=3, segment="0,2,7")),
    "gpt-boundaries-layer": (Job(pp=3, segment="0,2,7"), dict(pp=2, segment="layer")),
    "gpt-momentum-constant-lr": (Job(optimizer="momentum", schedule="none", **SMALL), dict(pp=4)),
    "gpt-mp2": (Job(mp=2, **SMALL), dict(pp=4)),
    "gpt-owners-move": (Job(sharding=2, **SMALL, **BF16), dict(pp=4)),
    "bare-sgd-deep": (Job("bare", layers=24, vp=2, optimizer="sgd"), dict(vp=1)),
    "ernie": (Job("ernie", pp=4, **SMALL), dict(pp=2)),
    "moe-vp2": (Job("moe"), dict(pp=4, vp=2)),
    "gaps-vp2-uniform": (Job("gaps", vp=2), dict(pp=3, vp=1, segment="uniform")),
    "prebuilt": (Job("prebuilt", pp=4, **SMALL), dict(pp=2)),
    "odd": (Job("odd", **SMALL, **BF16), dict(pp=4)),
    "hidden-number": (Job("hidden_number", **SMALL), dict(pp=1)),
    "sequential": (Job("sequential", **SMALL), dict(vp=2)),
    "sequential-vp2": (Job("sequential", vp=2, **SMALL), dict(pp=4, vp=1)),
    "copied": (Job("copied", pp=4, **SMALL), dict(pp=2)),
    "author-named": (Job("author_named", **SMALL), dict(pp=4)),
    "ready-made-head": (Job("ready_made_head", **SMALL), dict(pp=4)),
    "conv-sharded": (Job("conv", sharding=2, **SMALL), dict(pp=1, sharding=3)),
}
DEGREES = {
    "sharding2-1": (Job(sharding=2, **SMALL, **BF16), dict(sharding=1)),
    "sharding1-3": (Job(**SMALL), dict(sharding=3)),
    "frozen-sharding1-3": (Job("odd", **SMALL), dict(sharding=3)),
    "unsorted": (Job(sharding=2, sort_parameters=False, **SMALL), dict(pp=1, sharding=3)),
    "unsorted-bf16-one-stage": (
        Job("llama", sharding=2, sort_parameters=False, **ONE_ROUNDING),
        dict(sharding=4),
    ),
    "mp2-mp1": (Job(mp=2, **SMALL), dict(mp=1)),
    "mp1-mp2-sharding2": (Job(**SMALL), dict(mp=2, sharding=2)),
    "llama-mp2-mp4": (Job("llama", mp=2, layers=2), dict(mp=4, pp=1)),
    "moe-mp2-mp1": (Job("moe", mp=2, **SMALL), dict(mp=1, pp=4)),
    "all-at-once": (Job(mp=2, sharding=2, **SMALL), dict(mp=1, sharding=3, vp=2)),
    "v1-v2": (Job(sharding=2, **SMALL), dict(sharding=3, sharding_kind="v2")),
    "v2-v1-bf16": (
        Job("llama", sharding=2, sharding_kind="v2", **ONE_ROUNDING),
        dict(sharding_kind="v1"),
    ),
    "v1-v2-bf16": (Job("llama", sharding=2, **ONE_ROUNDING), dict(sharding_kind="v2")),
    "v2-mp2": (Job("llama", pp=1, sharding=2, sharding_kind="v2", layers=2), dict(mp=2)),
    "v2-buckets": (
        Job("plain", hidden=160, layers=2, pp=1, sharding=2, sharding_kind="v2", bucket_mb=1),
        dict(sharding=3),
    ),
    "stage2": (Job("odd", pp=1, sharding=2, sharding_kind="stage2", **SMALL), dict(sharding=3)),
    "stage2-bf16-v1": (
        Job("llama", sharding=2, sharding_kind="stage2", **ONE_ROUNDING),
        dict(sharding_kind="v1"),
    ),
    "v1-stage2-bf16": (
        Job("llama", sharding=2, **ONE_ROUNDING),
        dict(sharding_kind="stage2"),
    ),
    "stage3-v1": (
        Job("llama", pp=1, sharding=2, sharding_kind="stage3", segment_size=100, layers=2),
        dict(pp=2, sharding_kind="v1"),
    ),
    "stage3-bf16-v1": (
        Job("llama", sharding=2, sharding_kind="stage3", segment_size=100, **ONE_ROUNDING),
        dict(sharding_kind="v1"),
    ),
}


CASES = STAGES | DEGREES
QUICK = {"gpt-pp4-pp2", "gpt-vp2-vp1", "odd", "sharding2-1", "mp2-mp1"}


def mark_unless_quick(case):
    marks = () if case in QUICK else pytest.mark.slow
    return pytest.param(case, marks=marks)


@pytest.mark.parametrize("case", [mark_unless_quick(case) for case in CASES])
def test_training_resumes_exactly(case, tmp_path):
    source, changes = CASES[case]
    assert_exact(source, changes, tmp_path / "target")


@pytest.mark.slow
def test_balanced_prints_boundaries_that_the_job_can_use(tmp_path):
    source = Job(pp=4)
    report = pp_adaptor.adapt(
        native(source)[0], tmp_path / "t", dst_pp=3, segment_method="balanced"
    )
    assert f"seg_method={report.cuts[:-1]}" in " ".join(report.advice)
    target = replace(source, pp=3, segment=",".join(map(str, report.cuts[:-1])))
    assert_resumes(source, target, tmp_path / "t")
    assert_like_native(source, target, tmp_path / "t")


@pytest.mark.slow
def test_unchanged_degrees_keep_the_sources_cuts(tmp_path):
    source = Job(pp=3, segment="0,2,7")
    report = pp_adaptor.adapt(native(source)[0], tmp_path / "t", dst_sharding=2)
    assert report.cuts[:-1] == [0, 2, 7]


@pytest.mark.parametrize("model", ["gpt", mark_unless_quick("llama"), mark_unless_quick("gaps")])
def test_one_file_starts_a_job_at_other_degrees(model, tmp_path):
    source = Job(model, mp=2, **SMALL)
    target = replace(source, pp=4, mp=1)
    pp_adaptor.adapt(native(source)[0], tmp_path / "one.pdparams")
    pp_adaptor.adapt(tmp_path / "one.pdparams", tmp_path / "t", dst_layout="fleet", dst_pp=4)
    assert_resumes(source, target, tmp_path / "t")
    assert pp_adaptor.verify(native(source)[0], tmp_path / "one.pdparams").differences == []
    assert pp_adaptor.verify(tmp_path / "one.pdparams", tmp_path / "t").differences == []
