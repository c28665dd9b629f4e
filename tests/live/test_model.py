"""--model: the job's own code removes the guesses."""

import shutil
from dataclasses import replace

import pytest

import pp_adaptor
from pp_adaptor import InputError
from tests.own_cases import CASES, each_case, function_for
from tests.rig.job import Job
from tests.rig.native import assert_like_native, assert_resumes, native
from tests.support import SAMPLES, names_in, run

GPT = SAMPLES / "gpt_pp4"
SCRIPT = """
import paddle
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import LayerDesc, PipelineLayer

def pipeline(entries):
    return PipelineLayer(entries, topology=fleet.get_hybrid_communicate_group().topology())

def another():
    return pipeline([LayerDesc(nn.Linear, 2, 2) for _ in range(4)])

def unpiped():
    return nn.Linear(2, 2)

def nothing():
    pass

def broken():
    return 1 / 0

def huge():
    return pipeline([LayerDesc(nn.Linear, 1 << 20, 1 << 20) for _ in range(4)])
"""


@each_case("encoder and decoder")
def test_nothing_is_assumed(case, tmp_path):
    source = native(case.source)[0]
    function = function_for(case.target, tmp_path)
    flags = case.degrees | case.family
    pp_adaptor.adapt(source, tmp_path / "t", model=function, strict=True, **flags)
    assert_resumes(case.source, case.target, tmp_path / "t")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "changes"),
    [
        (Job(layers=4), dict(mp=2, vp=2, sharding=2)),
        (Job(sharding=2, layers=4, dtype="bfloat16"), dict(pp=4)),
        (Job("spare", layers=2), dict(sharding=2)),
    ],
)
def test_the_target_is_what_the_job_itself_saves(source, changes, tmp_path):
    target = replace(source, **changes)
    function = function_for(target, tmp_path)
    path = native(source)[0]
    degrees = {f"dst_{name}": n for name, n in changes.items() if name != "vp"}
    pp_adaptor.adapt(path, tmp_path / "t", model=function, **degrees)
    assert_like_native(source, target, tmp_path / "t")
    report = pp_adaptor.verify(path, tmp_path / "t", model=function)
    assert (report.differences, report.unchecked) == ([], [])


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["uniform or by layer", "weightless norms", "frozen front sharded", "ready-made"]
)
def test_verify_finds_a_wrong_guess_by_the_model_and_by_like(name, tmp_path):
    case = CASES[name]
    source = native(case.source)[0]
    pp_adaptor.adapt(source, tmp_path / "t", **case.degrees)
    assert pp_adaptor.verify(source, tmp_path / "t").assumptions
    assert not pp_adaptor.verify(source, tmp_path / "t", model=function_for(case.target, tmp_path))
    assert not pp_adaptor.verify(source, tmp_path / "t", like=native(case.target)[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "cause"),
    [
        ("another", "the job's model has no place for"),
        ("unpiped", "no PipelineLayer, but the target has pp=2"),
        ("nothing", "found NoneType"),
        ("broken", r"(?s)ZeroDivisionError.*job\.py, line 20"),
        ("absent", "has no function absent"),
        ("huge", "the job's model has no place for"),  # Its 16 TB were never allocated.
    ],
)
def test_a_wrong_function_is_named(function, cause, tmp_path):
    (tmp_path / "job.py").write_text(SCRIPT)
    with pytest.raises(InputError, match=cause):
        pp_adaptor.adapt(GPT, tmp_path / "t", dst_pp=2, model=f"{tmp_path}/job.py:{function}")
    assert names_in(tmp_path) == ["job.py"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (dict(model="job.py"), "expected FILE.py:FUNCTION"),
        (dict(model="absent.py:build"), "there is no file"),
        (dict(model="a.py:build", like=GPT), "Pass one of them"),
    ],
)
def test_bad_usage_is_refused_before_any_code_runs(flags, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        pp_adaptor.adapt(GPT, tmp_path / "t", **flags)


@pytest.mark.slow
def test_a_flag_must_agree_with_the_model(tmp_path):
    case = CASES["resnet"]
    flags = dict(dst_pp=2, model=function_for(case.target, tmp_path))
    for flag in (dict(dst_vp=2), dict(segment_method="0,2"), dict(dst_keys="model")):
        with pytest.raises(InputError, match=f"--{next(iter(flag))} .* the job's model"):
            pp_adaptor.adapt(native(case.source)[0], tmp_path / "t", **flags, **flag)


@pytest.mark.slow
def test_a_job_file_and_a_module_name_it_too(tmp_path):
    case = CASES["empty block"]
    shutil.copytree(native(case.source)[0], tmp_path / "s")
    function_for(case.target, tmp_path)
    (tmp_path / "jobs.yaml").write_text(
        "jobs: [{src_path: s, dst_path: a, dst_pp: 3, model: 'my_job.py:model'}]"
    )
    assert run("batch", tmp_path / "jobs.yaml", "--strict").returncode == 0
    flags = ["--src_path", "s", "--dst_path", "b", "--dst_pp", 3, "--model", "my_job:model"]
    assert run("adapt", *flags, cwd=tmp_path).returncode == 0
    for name in "ab":
        assert_resumes(case.source, case.target, tmp_path / name)


@pytest.mark.slow
def test_another_optimizer_is_refused_and_found(tmp_path):
    source = Job(layers=4)
    function = function_for(replace(source, optimizer="momentum"), tmp_path)
    with pytest.raises(InputError, match="the job's optimizer keeps velocity_0"):
        pp_adaptor.adapt(native(source)[0], tmp_path / "t", model=function)
    assert "lacks velocity_0" in pp_adaptor.verify(native(source)[0], model=function).differences[0]
