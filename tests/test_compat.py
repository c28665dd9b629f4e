"""pp_adaptor.compat behaves as the module of Paddle's that it stands in for."""

import inspect
import subprocess
import sys
from operator import attrgetter

import pytest
from paddle.distributed.fleet.utils import pp_parallel_adaptor as paddles

import pp_adaptor
from pp_adaptor import compat
from tests.support import SAMPLES

GPT = SAMPLES / "gpt_pp4"


@pytest.mark.parametrize(
    "name",
    [
        "ParallelConfig",
        "ParallelConfig.pipe_parallel_group",
        "PipeLineModelAdaptor",
        "PipeLineModelAdaptor.apply",
        "PipeLineModelAdaptor.peek_model",
        "PipeLineModelAdaptor.peek_partial_model",
        "parse_args",
        "adaptor_from_args",
        "main",
    ],
)
def test_the_same_arguments(name):
    def arguments(module):
        parameters = inspect.signature(attrgetter(name)(module)).parameters.values()
        return [(parameter.name, parameter.default) for parameter in parameters]

    assert arguments(compat) == arguments(paddles)


@pytest.mark.parametrize(
    "flags", [[], ["--src_pp", "4", "--src_mp", "1", "--method", "peek_model"]]
)
def test_the_same_flags_and_defaults(flags, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["adaptor", *flags])
    assert vars(compat.parse_args()) == vars(paddles.parse_args())


def test_the_same_peek(capsys):
    def printed(module):
        config = module.ParallelConfig(1, 4)
        module.PipeLineModelAdaptor(config, config, 4).peek_model(str(GPT))
        return capsys.readouterr().out

    assert printed(compat) == printed(paddles)


def test_a_wrong_source_vp_only_warns(tmp_path):
    adaptor = compat.PipeLineModelAdaptor(
        compat.ParallelConfig(1, 4, 2), compat.ParallelConfig(1, 2), 0
    )
    with pytest.warns(UserWarning, match="keys show 1"):
        adaptor.apply(str(GPT), str(tmp_path / "t"))
    assert pp_adaptor.verify(GPT, tmp_path / "t").ok


@pytest.mark.slow
def test_as_a_script(tmp_path):
    def run(*flags):
        command = [sys.executable, "-m", "pp_adaptor.compat", "--src_mp", "1", *map(str, flags)]
        return subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)

    assert run("--src_path", GPT).returncode == 2
    assert run("--src_path", GPT, "--src_pp", 4, "--dst_pp", 2).returncode == 0
    assert pp_adaptor.peek(tmp_path / "test_adapt").degrees["vp"] == 2
    assert "\t_layers.0.1.linear1.weight -> linear_2.w_0" in run("--method", "peek_model").stdout
