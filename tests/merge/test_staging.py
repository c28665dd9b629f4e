"""Ordinary habits: logs that grow, private folders, and a low limit on open files."""

import os
import stat

import pytest

from pp_adaptor import adapt, verify
from pp_adaptor.api.adapt import run_adapt
from pp_adaptor.api.listener import Listener
from pp_adaptor.api.options import AdaptOptions
from tests.editing import rank
from tests.support import run_in_shell


@pytest.mark.parametrize(
    "name", ["nohup.out", "train_log.json", "log/workerlog.0", "mp_00_sharding_00_pp_00/a.log"]
)
def test_a_log_may_grow_during_the_run_and_after_it(gpt, tmp_path, name):
    log = gpt / name
    target = tmp_path / "o"
    log.parent.mkdir(exist_ok=True)
    log.touch()

    class Logger(Listener):
        def on_plan(self, plan):
            log.write_text("step 1\n")

    run_adapt(AdaptOptions(gpt, target, dst_pp=2, checksum=True), Logger())
    assert (target / name).read_text() == "step 1\n"
    assert verify(target)
    log.write_text("step 1\nstep 2\n")
    assert adapt(gpt, target, dst_pp=2).status == "unchanged"


@pytest.mark.slow
def test_the_runs_own_log_may_lie_in_the_checkpoint(gpt):
    assert run_in_shell("pp-adapt adapt --dst_pp 2 > convert.log 2>&1", gpt).returncode == 0


@pytest.fixture
def modes():
    """Yields a function that gives the modes of paths, with the usual umask in force."""
    umask = os.umask(0o022)
    yield lambda *paths: {stat.S_IMODE(path.stat().st_mode) for path in paths}
    os.umask(umask)


@pytest.mark.parametrize("private", [".", "mp_00_sharding_00_pp_01/model_state.pdopt"])
@pytest.mark.parametrize(("mode", "expected"), [(0o700, {0o700, 0o600}), (0o750, {0o750, 0o640})])
def test_a_private_source_stays_private(gpt, tmp_path, modes, private, mode, expected):
    (gpt / private).chmod(mode)
    target = tmp_path / "o"
    adapt(gpt, target, dst_pp=2)
    assert modes(target, *target.rglob("*")) == expected


def test_a_source_behind_a_private_folder_stays_private(gpt, tmp_path, modes):
    (tmp_path / "home").mkdir(0o700)
    adapt(gpt.rename(tmp_path / "home/s"), tmp_path / "o")
    assert modes(tmp_path / "o") == {0o700}


@pytest.mark.slow
def test_another_users_log_is_left_out(gpt, tmp_path):
    line = "touch s/nohup.out; chmod 0 s/nohup.out; pp-adapt adapt --src_path s"
    done = run_in_shell(line, tmp_path)
    assert done.returncode == 0
    assert "nohup.out is left out" in done.stderr


def test_a_file_target_stays_private(gpt, tmp_path, modes):
    gpt.chmod(0o700)
    adapt(gpt, tmp_path / "m.pdparams")
    assert modes(*tmp_path.glob("m.*")) == {0o600}


def test_a_private_target_stays_private(gpt, tmp_path, modes):
    target = tmp_path / "o"
    target.mkdir(0o700)
    for pp in (2, 1):
        adapt(gpt, target, dst_pp=pp, overwrite=True)
        assert modes(target) == {0o700}


def test_a_private_side_file_closes_only_its_own_copy(gpt, tmp_path, modes):
    for name in ("token.txt", "secrets.json"):
        (gpt / name).touch(0o600)
    target = tmp_path / "o"
    adapt(gpt, target)
    assert modes(target / "token.txt", target / "secrets.json") == {0o600}
    assert modes(rank(target) / "model.pdparams") == {0o644}


@pytest.mark.slow
def test_a_low_limit_on_open_files_only_slows_the_run(gpt, tmp_path):
    flags = "--dst_mp 2 --dst_sharding 8 --workers 16"
    done = run_in_shell(f"ulimit -n 32; pp-adapt adapt --src_path s --dst_path o {flags}", tmp_path)
    assert done.returncode == 0, done.stderr
    assert verify(gpt, tmp_path / "o")
