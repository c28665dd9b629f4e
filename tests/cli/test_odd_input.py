"""Input that is odd but ordinary: pipes, other scripts' characters, and closed folders."""

import json
import os

import numpy as np
import pytest
import yaml
from safetensors.numpy import save_file

from pp_adaptor import InputError, adapt, verify
from pp_adaptor.cli import printing
from pp_adaptor.jobs.job_file import read_jobs
from tests.layouts.trainer_files import edit_json
from tests.support import ROOT, SAMPLES, names_in, run, run_in_shell

GPT = SAMPLES / "gpt_pp4"


@pytest.mark.parametrize("flag", ["config", "rules", "family", "like", "merge_lora", "jobs"])
def test_a_pipe_without_a_writer_is_refused(tmp_path, flag):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    with pytest.raises(InputError, match="pipe"):
        if flag == "jobs":
            read_jobs(pipe, {})
        else:
            adapt(GPT, tmp_path / "o", dry_run=True, **{flag: pipe})


def test_a_device_is_not_read_for_ever(tmp_path):
    with pytest.raises(InputError, match="found a device"):
        adapt(GPT, tmp_path / "o", config="/dev/zero")


def test_a_pipe_with_a_writer_is_read(tmp_path):
    line = (
        f"pp-adapt adapt --src_path {SAMPLES}/formers/qwen3/tp2 --dst_path o "
        f"--dst_layout huggingface --config <(cat {SAMPLES}/qwen3/config.json)"
    )
    assert run_in_shell(line, tmp_path).returncode == 0


@pytest.mark.parametrize(
    "name", ["模型\u3000最终", "a\u00a0b", "می\u200cخواهم", "\u200erun\U0001fae9"]
)
def test_any_scripts_characters_may_be_in_a_name(gpt, tmp_path, name):
    source = gpt.rename(tmp_path / name)
    (source / f"{name}.txt").write_text("notes")
    report = adapt(source, dst_pp=2)
    assert report.notices == []
    assert f"{name}.txt" in names_in(report.target)
    assert verify(source, report.target).ok


def test_spaces_are_printed_and_controls_are_escaped(capsys):
    printing.print_line("模型\u3000a\x1b[2J\x9b\u202e")
    assert capsys.readouterr().out == "模型\u3000a\\x1b[2J\\x9b\\u202e\n"


def test_json_holds_no_surrogate_and_no_raw_control(capsys):
    printing.print_json({"a\udc80": ["\udc80", "\x9b\u202e模"]})
    text = capsys.readouterr().out
    assert text.strip().isprintable()
    assert json.loads(text) == {"a\\udc80": ["\\udc80", "\x9b\u202e模"]}


def test_an_error_with_a_surrogate_is_still_json(sample, tmp_path):
    source = sample("qwen3")
    edit_json(source / "config.json", model_type="x\udc80")
    done = run("adapt", "--src_path", source, "--dst_layout", "flex", "--json")
    assert "x\\udc80" in json.loads(done.stdout)["error"]


def test_a_config_with_a_surrogate_is_converted(sample, tmp_path):
    source = sample("trainer/llama_tp2")
    edit_json(source / "config.json", model_type="x\udc80")
    adapt(source, tmp_path / "o", dst_mp=1)
    assert json.loads((tmp_path / "o/config.json").read_text())["model_type"] == "x\udc80"


def test_a_flag_that_is_not_utf8_is_refused(tmp_path):
    with pytest.raises(InputError, match="--frozen must be UTF-8"):
        adapt(GPT, tmp_path / "o", frozen="\udc80")


@pytest.mark.parametrize("module", ['a"b\\x', "a\nb: c", "#{模}", "a\x1b"])
def test_the_suggested_family_file_holds_the_key(tmp_path, module):
    source = tmp_path / "m.safetensors"
    save_file({f"{module}.weight": np.ones((4, 4), "float32")}, source, {"format": "np"})
    flags = {"dst_layout": "fleet", "dst_mp": 2}
    with pytest.raises(InputError) as refusal:
        adapt(source, tmp_path / "o", **flags)
    draft = str(refusal.value).partition("--family my_model.yaml:\n")[2]
    assert yaml.safe_load(draft)["tensors"][0]["match"] == module
    family = tmp_path / "my_model.yaml"
    family.write_text(draft.replace("CHOOSE", "column"))
    assert adapt(source, tmp_path / "o", family=family, **flags).status == "written"


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags", ["--dst_path closed/a/b", "--dst_path o --temp_dir closed", f"--dst_path {'x' * 250}"]
)
def test_a_dry_run_refuses_a_place_that_cannot_be_written(tmp_path, flags):
    (tmp_path / "closed").mkdir(0o555)
    command = f"pp-adapt adapt --src_path {GPT} {flags}"
    for line in (f"{command} --dry_run", command):
        done = run_in_shell(line, tmp_path)
        assert done.returncode == 2
        assert "cannot write" in done.stderr or "too long" in done.stderr


@pytest.mark.slow
def test_a_conversion_needs_no_temporary_folder(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import tempfile\ntempfile._candidate_tempdir_list = lambda: ['/nonexistent']\n"
    )
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}"}
    command = ["adapt", "--src_path", GPT, "--dst_path", tmp_path / "o", "--dst_pp", 2]
    assert run(*command, env=environment).returncode == 0
    assert "Set TMPDIR" in run(*command, "--model", "job:build", env=environment).stderr
