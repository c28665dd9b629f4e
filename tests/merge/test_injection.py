"""A failure, or SIGKILL, at each step that a small conversion takes on the disk."""

import errno
import itertools
import multiprocessing
import os
import pickle
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

import pp_adaptor.api.adapt  # noqa: F401 (so that no forked run has to import it)
from pp_adaptor import AdaptError, adapt
from pp_adaptor.formats.paddle_file import NAME_TABLE
from tests.support import SAMPLES, snapshot

pytestmark = pytest.mark.slow

FORK = multiprocessing.get_context("fork")
WRITES = ["pwrite", "write", "ftruncate", "fsync", "rename"]
TIDYING = ["mkdir", "rmdir", "unlink"]
REFUSED = 3


def fail():
    raise OSError(errno.EIO, os.strerror(errno.EIO))


def kill():
    os.killpg(0, signal.SIGKILL)  # The run leads a process group of its own.


class Fault:
    """Strikes at the n-th step, counted over a run, its threads and its workers."""

    def __init__(self, strike, step):
        self.strike = strike
        self.step = step
        self.count = FORK.Value("i")

    @property
    def has_struck(self):
        return self.count.get_obj().value >= self.step

    def run(self, convert):
        process = FORK.Process(target=self._in_child, args=[convert])
        process.start()
        process.join()
        return process.exitcode

    def _in_child(self, convert):
        os.setsid()
        names = list(WRITES)
        if self.strike is kill:
            names += TIDYING
        for name in names:
            if hasattr(os, name):
                setattr(os, name, self._watched(getattr(os, name)))
        Path.write_bytes = self._watched(Path.write_bytes)
        try:
            convert()
        except AdaptError as error:
            assert os.strerror(errno.EIO) in str(error)
            sys.exit(REFUSED)

    def _watched(self, call):
        def watched(*arguments, **keywords):
            with self.count.get_lock():
                self.count.value += 1
                if self.count.value == self.step:
                    self.strike()
            return call(*arguments, **keywords)

        return watched


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Returns a save of only two tensors and their optimizer, since every write is tried."""
    folder = tmp_path_factory.mktemp("source")
    weights = {f"_layers.{n}.weight": f"linear_{n}.w_0" for n in range(2)}
    value = np.arange(100, dtype="f4")
    files = {
        "model.pdparams": dict.fromkeys(weights, value) | {NAME_TABLE: weights},
        "model_state.pdopt": {f"{name}_velocity_0": -value for name in weights.values()},
        "meta_state.pdopt": {"epoch": 0, "step": 1, "cuda_rng_state": -1},
    }
    for name, saved in files.items():
        (folder / name).write_bytes(pickle.dumps(saved, 4))
    return folder


def snapshot_visible(folder, name):
    """Returns a snapshot of the target with its companions, or None where it is absent."""
    if not (folder / name).exists():
        return None
    return {path: md5 for path, md5 in snapshot(folder).items() if not path.startswith(".")}


def list_hidden_names(folder):
    return [name for name in os.listdir(folder) if name.startswith(".")]


def restore_old_target(source, target):
    """Starts a run after a kill between two renames. It first puts the old target back."""
    with pytest.raises(AdaptError, match="pass --overwrite"):
        adapt(source, target, workers=1)


@pytest.mark.parametrize("strike", [fail, kill])
@pytest.mark.parametrize("overwrite", [False, True], ids=["new", "overwrite"])
@pytest.mark.parametrize("name", ["target", "target.pdparams"])
def test_a_fault_at_any_step_loses_nothing(tmp_path, source, name, overwrite, strike):
    before = snapshot(source)
    start = tmp_path / "start"
    out = tmp_path / "out"

    def convert(folder=out):
        adapt(source, folder / name, workers=1, overwrite=overwrite)

    convert(tmp_path / "whole")
    new = snapshot(tmp_path / "whole")
    start.mkdir()
    if overwrite:
        adapt(source, start / name, dtype="float16")
    old = snapshot_visible(start, name)

    expected_status = REFUSED if strike is fail else -signal.SIGKILL
    seen = []
    for step in itertools.count(1):
        shutil.copytree(start, out)
        fault = Fault(strike, step)
        status = fault.run(convert)
        state = snapshot_visible(out, name)
        seen.append(state)
        if not fault.has_struck:
            assert (status, state) == (0, new)
            break
        assert status == expected_status, step
        if strike is kill and overwrite and state is None:
            restore_old_target(source, out / name)
            state = snapshot_visible(out, name)
        assert state in (old, new), step
        convert()
        assert snapshot(out) == new, step
        assert list_hidden_names(out) == [], step
        shutil.rmtree(out)

    assert old in seen
    assert new in seen[:-1]
    assert snapshot(source) == before


def test_every_file_and_folder_is_flushed_before_the_target_appears(tmp_path, monkeypatch):
    target = tmp_path / "target"
    events = []
    fsync = os.fsync
    rename = os.rename

    def fsync_and_note_inode(descriptor):
        fsync(descriptor)
        events.append(os.fstat(descriptor).st_ino)

    def rename_and_note_path(old, new):
        rename(old, new)
        events.append(new)

    monkeypatch.setattr(os, "fsync", fsync_and_note_inode)
    monkeypatch.setattr(os, "rename", rename_and_note_path)
    adapt(SAMPLES / "gpt_pp4", target, dst_pp=2)
    appeared = events.index(target)
    assert {path.stat().st_ino for path in [target, *target.rglob("*")]} <= set(events[:appeared])
    assert tmp_path.stat().st_ino in events[appeared:]
