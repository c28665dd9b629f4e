"""verify --run builds each side with the job's own code, and compares what the two compute."""

import json
import sys
from dataclasses import replace

import numpy as np
import psutil
import pytest
from safetensors.numpy import save_file

from pp_adaptor import InputError, adapt, verify
from tests.own_cases import CASES, function_for
from tests.rig.job import Job
from tests.rig.native import native
from tests.support import SAMPLES, run

GPT = SAMPLES / "gpt_pp4"
GPT_JOB = Job("gpt", layers=4, hidden=8, pp=4)

pytestmark = pytest.mark.slow


def convert_and_run(source, changes, folder, **flags):
    degrees = {f"dst_{name}": degree for name, degree in changes.items()}
    saved = native(source)[0]
    adapt(saved, folder / "target", **degrees, **flags)
    function = function_for(replace(source, **changes), folder)
    family = flags.get("family")
    return verify(saved, folder / "target", run=True, model=function, family=family)


@pytest.mark.parametrize(
    ("source", "changes"),
    [
        (Job("gpt", layers=4), dict(mp=2, vp=2)),
        (Job("llama", layers=4, mp=2), dict(mp=4, pp=1)),
    ],
)
def test_a_right_target_computes_what_its_source_does(source, changes, tmp_path):
    report = convert_and_run(source, changes, tmp_path)
    assert report.differences == []
    assert report.run.difference < 1e-5
    assert f"at mp={changes['mp']}" in report.run.target_code


def test_layers_that_cannot_be_streamed_are_run_with_all_their_weights(tmp_path):
    report = convert_and_run(Job("lstm", layers=2, hidden=8, pp=1), {"pp": 2}, tmp_path)
    assert report.differences == []
    assert report.run.difference == 0


def test_a_family_that_misses_a_fused_weight_is_caught_by_running_alone(tmp_path):
    case = CASES["swiglu"]
    family = tmp_path / "unfused.yaml"
    family.write_text(case.family["family"].read_text().replace(", fused: gate_then_up", ""))
    saved = native(case.source)[0]
    adapt(saved, tmp_path / "target", family=family, **case.degrees)
    function = function_for(case.target, tmp_path)
    assert verify(saved, tmp_path / "target", family=family).ok

    flags = ["--run", "--model", function, "--family", family]
    done = run("verify", saved, tmp_path / "target", *flags)

    assert done.returncode == 1
    assert "differs: the two models compute different values, from 1." in done.stdout
    assert "the tolerance is 2e-05" in done.stdout


def test_after_a_cast_both_models_run_on_rounded_weights(tmp_path):
    adapt(GPT, tmp_path / "half", dtype="bfloat16")
    report = verify(GPT, tmp_path / "half", run=True, model=function_for(GPT_JOB, tmp_path))
    assert report.ok
    assert (report.run.rounded_dtype, report.run.difference) == ("bfloat16", 0)


def test_a_cast_from_master_weights_gets_the_tolerance_of_the_coarser_type(tmp_path):
    source = replace(GPT_JOB, pp=2, dtype="bfloat16")
    report = convert_and_run(source, {}, tmp_path, dtype="float16")
    assert report.ok
    assert 2e-4 < report.run.difference < report.run.tolerance == 0.03


def write_script(folder, body):
    """Returns a --model function whose GPT runs `body` in its forward pass, and its --inputs."""
    function = function_for(GPT_JOB, folder)
    script, _, _ = function.rpartition(":")
    with open(script, "a") as file:
        file.write(
            f"""
import os, pathlib, signal, subprocess, time
import numpy as np
from tests.rig import zoo

plain_forward = zoo.GPTBlock.forward

def forward(self, x):
    sleeper = subprocess.Popen(["sleep", "600"], start_new_session=True)
    with open(pathlib.Path(__file__).with_name("pids"), "a") as file:
        print(os.getpid(), sleeper.pid, file=file)
    {body}
    return plain_forward(self, x)

zoo.GPTBlock.forward = forward

def inputs():
    return np.random.randint(9, size=(2, zoo.SEQ))
"""
        )
    return function, f"{script}:inputs"


def list_survivors(folder):
    survivors = []
    for pid in map(int, (folder / "pids").read_text().split()):
        if psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
            survivors.append(pid)
    return survivors


def test_random_inputs_are_the_same_for_both_sides(tmp_path):
    function, inputs = write_script(tmp_path, "pass")
    flags = ["--run", "--model", function, "--inputs", inputs, "--python", sys.prefix, "--json"]
    result = json.loads(run("verify", GPT, GPT, *flags).stdout)["run"]
    assert (result["difference"], result["token_count"]) == (0, None)
    assert list_survivors(tmp_path) == []


@pytest.mark.usefixtures("cold_start")
@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("1 / 0", r"in 1, it raised ZeroDivisionError.*\nAt .*\.py, line \d+: 1 / 0"),
        ("os.kill(os.getpid(), signal.SIGSEGV)", r"ended with status -11\nIt was at .*\.py"),
        ("time.sleep(600)", r"no progress for 20 s, and was ended\nIt was at .*\.py"),
        ("x = x * float('nan')", "the source's own output is not finite"),
    ],
)
def test_a_model_that_fails_never_passes_and_leaves_nothing(body, message, tmp_path, monkeypatch):
    monkeypatch.setenv("PP_ADAPT_PATIENCE", "20")
    function, inputs = write_script(tmp_path, body)
    with pytest.raises(InputError, match=message):
        verify(GPT, GPT, run=True, model=function, inputs=inputs)
    psutil.wait_procs(map(psutil.Process, list_survivors(tmp_path)), timeout=5)
    assert list_survivors(tmp_path) == []


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([GPT, GPT, "--run"], "the source cannot be run"),
        ([GPT, "--run"], "compares two checkpoints"),
        ([GPT, GPT, "--python", sys.executable], "--python is for --run"),
        ([GPT, GPT, "--run", "--python", "/no/python"], "there is no such program"),
    ],
)
def test_a_run_that_cannot_be_made_exits_with_2(flags, message):
    done = run("verify", *flags)
    assert done.returncode == 2
    assert message in done.stderr


def test_a_library_that_only_another_python_has_is_enough(tmp_path):
    function = function_for(GPT_JOB, tmp_path)
    script = tmp_path / "my_job.py"
    script.write_text(f"import library_of_the_job\n{script.read_text()}")
    (tmp_path / "packages").mkdir()
    (tmp_path / "packages/library_of_the_job.py").touch()
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nPYTHONPATH={tmp_path}/packages exec {sys.executable} "$@"')
    python.chmod(0o755)

    target = adapt(GPT, tmp_path / "target", like=GPT).target

    done = run("verify", GPT, target, "--run", "--model", function, "--python", python)

    assert done.returncode == 0
    assert "the outputs differ by 0.0e+00" in done.stdout
    (unchecked,) = [line for line in done.stdout.splitlines() if "tensor names" in line]
    assert "library_of_the_job" in unchecked
    assert "in pp-adapt's own environment" in done.stdout
    assert "pass --model" not in done.stdout


SPLIT_HEAD = """
from paddle import nn
from paddle.distributed.fleet.meta_parallel import ColumnParallelLinear

def model():
    head = ColumnParallelLinear(8, {width}, has_bias=False, gather_output=False)
    return nn.Sequential(("embed", nn.Embedding(12, 8)), ("head", head))
"""


@pytest.mark.parametrize(("width", "status"), [(12, 0), (24, 2)])
def test_a_split_output_has_a_known_order_only_if_it_is_the_logits(width, status, tmp_path):
    random = np.random.default_rng(0)
    shapes = {"embed.weight": (12, 8), "head.weight": (8, width)}
    weights = {key: random.normal(size=shape).astype("float32") for key, shape in shapes.items()}
    source = tmp_path / "whole.safetensors"
    save_file(weights, source)
    family = tmp_path / "plain.yaml"
    rules = "[{match: embed, split: replicated}, {match: head, split: column}]"
    family.write_text(f"name: plain\ntensors: {rules}")
    adapt(source, tmp_path / "target", dst_layout="fleet", dst_mp=2, family=family)
    (tmp_path / "job.py").write_text(SPLIT_HEAD.format(width=width))

    flags = ["--run", "--model", f"{tmp_path}/job.py:model", "--family", family]
    done = run("verify", source, tmp_path / "target", *flags)

    assert done.returncode == status, done.stdout + done.stderr
    assert ("stays split over the tensor ranks" in done.stderr) == (status == 2)


GATHERING = """
import paddle
from paddle import nn
from paddle.distributed import fleet

class Model(nn.Layer):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(12, 8)

    def forward(self, tokens):
        group = fleet.get_hybrid_communicate_group().get_model_parallel_group()
        part = self.embed(tokens)
        gathered = paddle.zeros([group.nranks, *part.shape])
        group.process_group.all_gather(part, gathered).wait()
        return gathered.mean(axis=0)
"""


def test_a_gather_fills_its_output_on_a_lone_rank_too(tmp_path):
    source = tmp_path / "whole.safetensors"
    save_file({"embed.weight": np.random.default_rng(0).random((12, 8), "float32")}, source)
    family = tmp_path / "plain.yaml"
    family.write_text("name: plain\ntensors: [{match: embed, split: replicated}]")
    adapt(source, tmp_path / "target", dst_layout="fleet", dst_mp=2, family=family)
    (tmp_path / "job.py").write_text(GATHERING)

    function = f"{tmp_path}/job.py:Model"
    report = verify(source, tmp_path / "target", run=True, model=function, family=family)

    assert report.differences == []
    assert report.run.difference == 0
