"""`watch` converts each checkpoint once, when it has been saved whole."""

import json
import os
import shutil
import signal
import subprocess
from contextlib import contextmanager

import pytest

import pp_adaptor
from pp_adaptor.api.listener import Listener
from pp_adaptor.api.options import AdaptOptions
from pp_adaptor.jobs.watch import Pace, Watcher
from tests.editing import rank
from tests.support import COMMAND, SAMPLES, names_in, run, snapshot

GPT = SAMPLES / "gpt_pp4"


@contextmanager
def watching(folder, *flags, settle=0.2):
    """Yields a function that waits for the next record that is not of a passing state."""
    options = ["--dst_pp", 2, "--json", "--settle", settle, "--interval", 0.05, *flags]
    command = [*COMMAND, "watch", *map(str, [folder, *options])]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        signal.alarm(120)  # fails the run if a record never comes
        try:
            yield lambda: json.loads(process.stdout.readline())
        finally:
            signal.alarm(0)
            process.terminate()
        assert process.stdout.read() == ""
        assert process.wait() == 0


def arrive(source, path):
    """Makes a folder appear at once."""
    hidden = path.with_name(".arriving")
    shutil.copytree(source, hidden)
    hidden.rename(path)


@pytest.mark.slow
def test_watch_converts_each_once_and_picks_up_after_a_restart(tmp_path):
    with watching(tmp_path) as next_record:
        arrive(GPT, tmp_path / "step_2")
        assert next_record()["target"] == str(tmp_path / "step_2_pp2")
    before = snapshot(tmp_path)
    (tmp_path / "run_b").mkdir()
    arrive(GPT, tmp_path / "run_b" / "step_10")
    with watching(tmp_path) as next_record:
        assert sorted(next_record()["status"] for _ in range(2)) == ["unchanged", "written"]
    assert before.items() <= snapshot(tmp_path).items()
    assert pp_adaptor.verify(GPT, tmp_path / "run_b/step_10_pp2").ok


def cut_short(source):
    path = rank(source, pp=3) / "model_state.pdopt"
    os.truncate(path, 5000)


def weights_first(source):
    for path in source.glob("*/*.pdopt"):
        path.unlink()


def first_stages_only(source):
    for stage in (2, 3):
        shutil.rmtree(rank(source, pp=stage))


@pytest.mark.slow
@pytest.mark.parametrize("unfinish", [cut_short, weights_first, first_stages_only])
def test_watch_leaves_a_stalled_save_alone(unfinish, sample, tmp_path):
    partial = sample("gpt_pp4")
    unfinish(partial)
    saves = tmp_path / "saves"
    saves.mkdir()
    arrive(partial, saves / "step_2")
    with watching(saves, "--dst_path", tmp_path / "out") as next_record:
        assert next_record()["status"] == "waiting"
        assert not (tmp_path / "out").exists()
        shutil.copytree(GPT, saves / "step_2", dirs_exist_ok=True)
        status = "waiting"
        while status == "waiting":
            status = next_record()["status"]
        assert status == "written"
    assert pp_adaptor.verify(GPT, tmp_path / "out/step_2").ok


def test_watch_doubts_a_checkpoint_with_fewer_ranks_than_its_neighbours(sample, tmp_path):
    whole = sample("llama_mp2_pp2")
    partial = shutil.copytree(whole, tmp_path / "llama_next_step")
    for stage in (0, 1):
        shutil.rmtree(rank(partial, mp=1, pp=stage))
    done = run("watch", tmp_path, "--dst_pp", 4, "--once", "--json", "--settle", 0)
    assert [json.loads(line)["status"] for line in done.stdout.splitlines()] == [
        "written",
        "waiting",
    ]


def watch_once(folder, **flags):
    return list(Watcher(folder, AdaptOptions(**flags), Pace(0, 0, once=True), Listener()).run())


def statuses(folder, **flags):
    return [record.status for record in watch_once(folder, **flags)]


@pytest.mark.parametrize(
    ("name", "late"),
    [
        ("gpt_pp4", "mp_00_sharding_00_pp_02/meta_state.pdopt"),
        ("trainer/llama_tp2", "trainer_state.json"),
        ("trainer/llama_tp2", "saved_signal_1"),
        ("trainer/llama_tp2", "scheduler.pdparams"),
        ("trainer/llama_unified", "trainer_state.json"),
        ("flex/formers_ernie_tp2", "trainer_state.bin"),
        ("flex/formers_ernie_tp2", "master_weight"),
        ("flex/formers_ernie_tp2", "saved_signal_0"),
        ("flex/formers_ernie_tp2", "scheduler.pdparams"),
    ],
)
def test_a_save_is_taken_only_when_its_own_signs_are_there(tmp_path, name, late):
    save = shutil.copytree(SAMPLES / name, tmp_path / "saves/checkpoint-1")
    (save / late).rename(tmp_path / "late")
    assert statuses(save.parent) == ["waiting"]
    (tmp_path / "late").rename(save / late)
    assert statuses(save.parent) == ["written"]


def test_with_once_a_damaged_checkpoint_is_exit_1(gpt, tmp_path):
    cut_short(gpt)
    done = run("watch", tmp_path, "--once", "--settle", 0)
    assert done.returncode == 1
    assert "truncated" in done.stderr


def test_a_latest_link_is_not_converted_again(gpt, tmp_path):
    gpt.rename(tmp_path / "step_100")
    (tmp_path / "latest").symlink_to("step_100")
    (record,) = watch_once(tmp_path, dst_pp=2, dst_path=tmp_path / "out")
    assert record.target == str(tmp_path / "out/step_100")


@pytest.mark.parametrize("output", [None, "out"])
def test_its_own_outputs_are_known_after_a_rename(tmp_path, output):
    shutil.copytree(GPT, tmp_path / "a/step_1")
    dst_path = tmp_path / "a" / output if output else None
    assert statuses(tmp_path / "a", dst_pp=2, dst_path=dst_path)
    folder = (tmp_path / "a").rename(tmp_path / "b")
    dst_path = folder / output if output else None
    assert statuses(folder, dst_pp=2, dst_path=dst_path) == ["unchanged"]
    shutil.rmtree(folder / "step_1")
    assert statuses(folder, dst_pp=2) == []


def test_one_watcher_may_take_what_another_has_written(tmp_path):
    shutil.copytree(GPT, tmp_path / "a/step_1")
    watch_once(tmp_path / "a", dst_pp=2, dst_path=tmp_path / "b")
    assert statuses(tmp_path / "b", dst_mp=2) == ["written"]
    assert names_in(tmp_path / "b") == ["step_1", "step_1_mp2"]


def test_it_names_the_work_that_an_earlier_run_left(tmp_path):
    (tmp_path / ".step_1_pp2.pp-adapt").mkdir()
    assert ".step_1_pp2.pp-adapt holds an unfinished" in run("watch", tmp_path, "--once").stderr


def test_it_gives_no_advice_about_flags_that_it_lacks(gpt, tmp_path):
    (tmp_path / "s_pp2").write_text("mine")
    shutil.rmtree(rank(shutil.copytree(gpt, tmp_path / "t"), pp=1))
    errors = [record.error for record in watch_once(tmp_path, dst_pp=2)]
    assert "exists" in errors[0]
    assert "missing" in errors[1]
    assert "--" not in "".join(errors)


def test_once_says_if_it_finds_nothing(tmp_path):
    assert "there is no checkpoint in" in run("watch", tmp_path, "--dst_pp", 2, "--once").stderr


def test_once_does_not_pass_off_sigterm_as_success(gpt):
    command = [*COMMAND, "watch", gpt.parent, "--dst_pp", "2", "--once", "--settle", "60"]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
        process.stderr.readline()
        process.terminate()
        process.communicate()
    assert process.returncode == 143
