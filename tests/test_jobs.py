"""batch and watch."""

import json
import os
import shutil
import signal
import subprocess
from contextlib import contextmanager

import pytest

import pp_adaptor
from tests.editing import rank
from tests.support import COMMAND, SAMPLES, run, snapshot

GPT = SAMPLES / "gpt_pp4"
JOBS = f"""\
defaults:
  src_path: {GPT}
  dst_pp: 2
jobs:
  - dst_path: a
  - {{dst_path: b, dst_pp: 3}}
  - dst_path: c
    dst_pp: 3
    segment_method: [0, 2, 4]
    checksum: true
"""


def records(done):
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_a_refused_job_does_not_stop_the_rest(tmp_path):
    (jobs := tmp_path / "jobs.yaml").write_text(JOBS)
    done = run("batch", jobs, "--json")
    first, second, third = records(done)
    assert done.returncode == 1
    assert [first["status"], second["status"], third["status"]] == ["written", "refused", "written"]
    assert first["bytes"] == first["bytes_written"] > 0
    assert first["assumptions"]
    assert "cannot be divided" in second["error"]
    assert pp_adaptor.verify(GPT, tmp_path / "c").ok
    again = run("batch", jobs)
    assert "3 jobs: 2 unchanged, 1 refused" in again.stdout
    assert "job 2" in again.stdout.splitlines()[-1]


def test_a_job_file_as_people_save_it(tmp_path):
    pp_adaptor.adapt(GPT, tmp_path / "clean", dst_pp=2, dst_mp=2, reset_rng=True)
    keys = [f"Src_Path: '{GPT}'", "dst-path: 010", 'dst_pp: "2"', "dst_tp: 2", "reset_rng: Yes"]
    text = "JOBS:\r\n- dst_layout: Fleet\r\n" + "".join(f"  {key}\r\n" for key in keys)
    (jobs := tmp_path / "jobs.yaml").write_bytes(text.encode("utf-8-sig"))
    assert run("batch", jobs).returncode == 0
    assert snapshot(tmp_path / "010") == snapshot(tmp_path / "clean")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("    dst_pp: 3", "    dst_ppp: 3", "line 8: unknown key dst_ppp"),
        ("    dst_pp: 3", "    dst_pp: three", "line 8: dst_pp"),
        ("    dst_pp: 3", "    dst_pp: 0", "line 7: dst_pp must be"),
        ("    dst_pp: 3", "\tdst_pp: 3", "line 8"),
        ("    dst_pp: 3", "    workers: 3", "line 7: jobs share one pool"),
        ("dst_path: c", "dst_path: a", "line 7: the job on line 5 has the same dst_path"),
        ("jobs:", "job:", "line 4: unknown key job"),
        (f"  src_path: {GPT}", "", "line 5: the job has no src_path"),
    ],
)
def test_a_malformed_file_runs_nothing(old, new, cause, tmp_path):
    (jobs := tmp_path / "jobs.yaml").write_text(JOBS.replace(old, new))
    done = run("batch", jobs)
    assert done.returncode == 2
    assert cause in done.stderr
    assert list(tmp_path.iterdir()) == [jobs]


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
    shutil.copytree(source, hidden := path.with_name(".arriving"))
    hidden.rename(path)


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


@pytest.mark.parametrize("unfinish", [cut_short, weights_first, first_stages_only])
def test_watch_leaves_a_stalled_save_alone(unfinish, sample, tmp_path):
    unfinish(partial := sample("gpt_pp4"))
    (saves := tmp_path / "saves").mkdir()
    arrive(partial, saves / "step_2")
    with watching(saves, "--dst_path", tmp_path / "out") as next_record:
        assert next_record()["status"] == "waiting"
        assert not (tmp_path / "out").exists()
        shutil.copytree(GPT, saves / "step_2", dirs_exist_ok=True)
        while (status := next_record()["status"]) == "waiting":
            pass
        assert status == "written"
    assert pp_adaptor.verify(GPT, tmp_path / "out/step_2").ok


def test_watch_doubts_a_checkpoint_with_fewer_ranks_than_its_neighbours(sample, tmp_path):
    whole = sample("llama_mp2_pp2")
    partial = shutil.copytree(whole, tmp_path / "llama_next_step")
    for stage in (0, 1):
        shutil.rmtree(rank(partial, mp=1, pp=stage))
    done = run("watch", tmp_path, "--dst_pp", 4, "--once", "--json", "--settle", 0)
    assert [record["status"] for record in records(done)] == ["written", "waiting"]
