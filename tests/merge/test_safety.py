"""Nothing is lost: real processes, real signals, and targets that are there already."""

import errno
import json
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import zlib
from pathlib import Path

import psutil
import pytest

from pp_adaptor import InputError, WriteError, adapt, verify
from pp_adaptor.formats.manifest import MANIFEST
from tests.support import SAMPLES, names_in, run, snapshot

MEGABYTE = 1 << 20

# The command line, with a worker that waits at a gate after some tasks. It says "held" once
# those are in the journal, so a test can act at a known point of a run.
GATED = """
import itertools, os, signal, sys
from pp_adaptor.cli import main
from pp_adaptor.merge import journal, pool

tasks, gate = int(sys.argv.pop(1)), int(sys.argv.pop(1))
execute_order, record = pool.execute_order, journal.Journal.record_receipts
started, recorded = itertools.count(), itertools.count(1)

def gated(order):
    if next(started) == tasks:
        os.read(gate, 1)
    return execute_order(order)

def announced(self, receipts):
    record(self, receipts)
    if tasks in [next(recorded) for _ in receipts]:
        print("held", flush=True)

pool.execute_order, journal.Journal.record_receipts = gated, announced
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts without it.
main()
"""


class HeldRun:
    def __init__(self, source, target, *flags, tasks=4):
        gate, self._gate = os.pipe()
        arguments = [tasks, gate, "adapt", "--src_path", source, "--dst_path", target]
        arguments += ["--dst_pp", 2, "--workers", 1, *flags]
        self.process = subprocess.Popen(
            [sys.executable, "-c", GATED, *map(str, arguments)],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            pass_fds=[gate],
            start_new_session=True,
        )
        os.close(gate)
        assert self.process.stdout.readline() == "held\n", self.process.stderr.read()

    def signal_all(self, number):
        """Signals the run and its workers, as a terminal or a job scheduler does."""
        os.killpg(self.process.pid, number)

    def release(self):
        os.write(self._gate, b"!")

    def end(self):
        """Returns the status and the messages, once the run and its workers have all ended."""
        try:
            _, messages = self.process.communicate(timeout=120)
        finally:
            os.close(self._gate)
        assert "Traceback" not in messages, messages
        return self.process.returncode, messages

    def kill(self):
        self.signal_all(signal.SIGKILL)
        self.end()


def padded_sample(folder, megabytes=10):
    """Copies a sample, and adds two large side files, which make a task of each megabyte."""
    source = shutil.copytree(SAMPLES / "gpt_pp4", folder / "source")
    for name in ("a.bin", "b.bin"):
        (source / name).write_bytes(random.Random(name).randbytes(megabytes // 2 * MEGABYTE))
    return source


def payload(folder):
    """Returns a snapshot without the manifest, which also holds the source's path and times."""
    return {name: md5 for name, md5 in snapshot(folder).items() if not name.endswith(MANIFEST)}


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    folder = tmp_path_factory.mktemp("expected")
    adapt(padded_sample(folder), folder / "target", dst_pp=2, workers=1)
    assert verify(folder / "source", folder / "target")
    return payload(folder / "target")


@pytest.fixture
def source(tmp_path):
    return padded_sample(tmp_path)


@pytest.fixture
def target(tmp_path):
    return tmp_path / "target"


@pytest.fixture
def finish(source, target, expected):
    """Runs the conversion to its end, and checks that it leaves just the right target."""
    before = snapshot(source)

    def finish(**flags):
        report = adapt(source, target, dst_pp=2, **flags)
        assert payload(target) == expected
        assert snapshot(source) == before
        assert names_in(target.parent) == ["source", "target"]
        return report

    return finish


def assert_checksums(target):
    records = json.loads((target / MANIFEST).read_text())["files"]
    checksums = {
        name: f"{zlib.crc32((target / name).read_bytes()):08x}" for name in payload(target)
    }
    assert {name: record["crc32"] for name, record in records.items()} == checksums


@pytest.mark.parametrize("workers", [2, 7])
def test_the_output_does_not_depend_on_the_workers(finish, workers):
    finish(workers=workers)


def test_a_run_killed_at_four_fifths_leaves_a_fifth_to_write(source, target, finish):
    HeldRun(source, target, "--checksum", tasks=8).kill()
    assert not target.exists()
    report = finish(checksum=True, workers=3)
    assert 0.15 < report.bytes_written / report.bytes < 0.25
    assert_checksums(target)


@pytest.mark.slow
def test_a_worker_of_a_killed_run_holds_no_lock_and_ends_within_its_task(source, target, finish):
    held_run = HeldRun(source, target)
    held_run.process.kill()
    held_run.process.wait()
    finish()
    held_run.end()
    assert finish().status == "unchanged"


@pytest.mark.slow
@pytest.mark.parametrize("change", ["source", "options", "checksum", "staged file"])
def test_nothing_is_resumed_after_a_change(source, target, finish, change):
    if change == "source":
        original = (source / "a.bin").read_bytes()
        (source / "a.bin").write_bytes(original[::-1])
    flags = ["--dst_vp", 2] if change == "options" else []
    HeldRun(source, target, *flags).kill()
    if change == "source":
        (source / "a.bin").write_bytes(original)
    if change == "staged file":
        next(target.parent.glob(".*/*/target/a.bin")).unlink()
    report = finish(checksum=change == "checksum")
    assert report.bytes_written == report.bytes


@pytest.mark.slow
@pytest.mark.parametrize("whole_group", [True, False], ids=["group", "parent"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_a_run_whose_worker_is_stuck(source, target, finish, number, whole_group):
    held_run = HeldRun(source, target)
    if whole_group:
        held_run.signal_all(number)
    else:
        held_run.process.send_signal(number)
    status, messages = held_run.end()
    assert status == 128 + number
    assert "interrupted" in messages
    assert not target.exists()
    report = finish()
    assert report.bytes_written < report.bytes


def test_a_killed_worker_ends_the_run(source, target, finish):
    held_run = HeldRun(source, target)
    [worker] = psutil.Process(held_run.process.pid).children()
    worker.kill()
    status, messages = held_run.end()
    assert status == 1
    assert f"worker {worker.pid} was killed by SIGKILL" in messages
    assert not target.exists()
    finish()


def test_two_runs_cannot_write_one_target(source, target, finish):
    held_run = HeldRun(source, target)
    with pytest.raises(InputError, match="another run is writing"):
        adapt(source, target, dst_pp=1, overwrite=True)
    held_run.release()
    assert held_run.end()[0] == 0
    assert finish().status == "unchanged"


CHANGES = {
    "rewritten": lambda path: path.write_bytes(path.read_bytes()[::-1]),
    "truncated": lambda path: path.write_bytes(b""),
    "deleted": Path.unlink,
}


@pytest.mark.slow
@pytest.mark.parametrize("change", CHANGES)
def test_a_source_that_changes_during_the_run(source, target, change):
    held_run = HeldRun(source, target)
    CHANGES[change](source / "b.bin")
    held_run.release()
    status, messages = held_run.end()
    assert status == 2
    cause = "deleted or moved during the" if change == "deleted" else "b.bin changed during the"
    assert cause in messages
    assert names_in(target.parent) == ["source"]


def make_failing_call(number):
    def fail(*_):
        raise OSError(number, os.strerror(number))

    return fail


def test_a_disk_that_fills_up(source, target, finish, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", make_failing_call(errno.ENOSPC))
        with pytest.raises(WriteError, match=r"the disk is full.*\nFree some space"):
            adapt(source, target, dst_pp=2)
    assert not target.exists()
    finish()


def test_a_disk_that_is_too_full_to_start(source, target, monkeypatch):
    usage = shutil.disk_usage(source)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(WriteError, match=r"needs 10\.\d MB, and 1 kB is free"):
        adapt(source, target / "in" / "new folders", dst_pp=2)
    assert names_in(target.parent) == ["source"]


def test_a_limit_on_the_size_of_files(source, target):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (MEGABYTE, MEGABYTE))

    done = run("adapt", "--src_path", source, "--dst_path", target, "--dst_pp", 2, preexec_fn=limit)
    assert done.returncode == 1
    assert "File too large" in done.stderr
    assert "a.bin" in done.stderr
    assert names_in(target.parent) == ["source"]


def test_an_empty_target_is_filled(target, finish):
    target.mkdir()
    assert finish().status == "written"


def test_the_same_conversion_is_left_as_it_is(target, finish):
    finish()
    inode = target.stat().st_ino
    report = finish()
    assert (report.status, report.bytes_written) == ("unchanged", 0)
    assert target.stat().st_ino == inode


@pytest.mark.parametrize("other", ["conversion", "damaged"])
def test_any_other_target_needs_overwrite(source, target, finish, other):
    pp = 4 if other == "conversion" else 2
    adapt(source, target, dst_pp=pp)
    if other == "damaged":
        os.truncate(target / "mp_00_sharding_00_pp_00/model.pdparams", 5)
    before = snapshot(target.parent)
    for dry_run in (True, False):
        with pytest.raises(InputError, match="pass --overwrite"):
            adapt(source, target, dst_pp=2, dry_run=dry_run)
    assert snapshot(target.parent) == before
    finish(overwrite=True)


def test_overwrite_keeps_the_old_until_the_new_is_whole(source, target, finish):
    adapt(source, target, dst_pp=4)
    old = snapshot(target)
    HeldRun(source, target, "--overwrite").kill()
    assert snapshot(target) == old
    finish(overwrite=True)


@pytest.mark.parametrize(
    ("path", "how"),
    [
        ("source", "is"),
        ("link", "is"),
        ("source/mp_00_sharding_00_pp_00/..", "is"),
        ("source/new/deeper", "lies inside"),
        ("link/new", "lies inside"),
        ("source/model.pdparams", "lies inside"),
        ("other_disk/rank/new", "lies inside"),
        ("other_disk", "holds"),
        (".", "holds"),
    ],
)
def test_a_target_may_not_overlap_the_source(tmp_path, sample, path, how):
    source = sample("gpt_pp4").rename(tmp_path / "source")
    (tmp_path / "link").symlink_to(source)
    (tmp_path / "other_disk").mkdir()
    rank = source / "mp_00_sharding_00_pp_03"
    rank.symlink_to(rank.rename(tmp_path / "other_disk" / "rank"))
    before = snapshot(tmp_path)
    with pytest.raises(InputError, match=f" {how} the source"):
        adapt(source, tmp_path / path, overwrite=True)
    assert snapshot(tmp_path) == before


def test_the_root_folder_is_no_target():
    with pytest.raises(InputError, match="holds the source"):
        adapt(SAMPLES / "gpt_pp4", "/", dry_run=True)


def test_a_file_target_takes_only_its_own_names(tmp_path):
    source = SAMPLES / "gpt_pp4"
    file = tmp_path / "x.pdparams"
    (tmp_path / "neighbour").write_text("mine")
    (tmp_path / "x.pdopt").write_text("mine")
    with pytest.raises(InputError, match=r"x\.pdopt exists"):
        adapt(source, file)
    adapt(source, file, overwrite=True)
    assert verify(source, file)
    assert adapt(source, file).status == "unchanged"
    adapt(source, file, overwrite=True, weights_only=True, dtype="float16")
    # An optimizer left from the old target would be taken for the new one's.
    assert names_in(tmp_path) == [
        "neighbour",
        "x.pdopt.old1",
        "x.pdparams",
        f"x.pdparams.{MANIFEST}",
    ]
    with pytest.raises(InputError, match="is the source"):
        adapt(file, file, overwrite=True)


def test_checksums_catch_a_flipped_bit(target, finish):
    finish(checksum=True)
    assert_checksums(target)
    assert verify(target)
    victim = target / "mp_00_sharding_00_pp_01" / "model_state.pdopt"
    data = bytearray(victim.read_bytes())
    data[data.index(b"\x8e") + 20] ^= 1
    victim.write_bytes(data)
    done = run("verify", target)
    assert done.returncode == 1
    assert f"{victim}: its CRC-32" in done.stdout + done.stderr


def test_a_temp_dir_is_left_as_it_was_found(source, target, finish):
    finish(temp_dir=target.parent / "new" / "temp")


@pytest.mark.parametrize("temp_dir", [None, "temp"])
def test_the_per_layer_files_can_be_kept(source, target, expected, temp_dir):
    folder = target.parent / (temp_dir or "")
    temp_folder = folder if temp_dir else None
    adapt(source, target, dst_pp=2, keep_temp=True, temp_dir=temp_folder)
    record = json.loads((folder / "target.layers" / "layer_00001.json").read_text())
    assert {Path(path).parent.parent for path in record["sources"]} == {source}
    assert payload(target) == expected


@pytest.mark.parametrize("inside", ["source", "target"])
def test_a_temp_dir_lies_in_neither_checkpoint(source, target, inside):
    with pytest.raises(InputError, match="--temp_dir"):
        adapt(source, target, dst_pp=2, temp_dir=target.parent / inside / "temp")
    assert names_in(target.parent) == ["source"]
