"""Sharing blocks with the source, on a real XFS image."""

import errno
import itertools
import os
import shutil
import subprocess
import zlib
from dataclasses import replace

import numpy as np
import pytest

from pp_adaptor import WriteError, adapt, verify
from pp_adaptor.formats import paddle_file
from pp_adaptor.formats.output import OutputFile
from pp_adaptor.merge.journal import Journal
from tests.merge.test_tasks import stored, write
from tests.rig.job import Job
from tests.rig.native import assert_resumes, native
from tests.support import run, snapshot

JOB = Job(layers=2, hidden=512, micro_batches=2)
FLAGS = dict(dst_pp=1, dst_sharding=2)
IMAGE_BYTES = 600 << 20


@pytest.fixture
def xfs(tmp_path):
    if os.geteuid() or not shutil.which("mkfs.xfs"):
        pytest.skip("mounting an XFS image takes root and xfsprogs")
    image = tmp_path / "image"
    folder = tmp_path / "xfs"
    folder.mkdir()
    with image.open("wb") as file:
        file.truncate(IMAGE_BYTES)
    subprocess.run(["mkfs.xfs", "-q", "-m", "reflink=1", image], check=True)
    done = subprocess.run(["mount", "-o", "loop", image, folder], capture_output=True, text=True)
    if done.returncode:
        pytest.skip(f"an XFS image cannot be mounted here: {done.stderr}")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)
    image.unlink()


@pytest.fixture
def source(xfs):
    return shutil.copytree(native(JOB)[0], xfs / "source")


def used_bytes(folder):
    os.sync()
    return shutil.disk_usage(folder).used


@pytest.mark.slow
def test_new_stages_and_sharding_take_almost_no_disk(source, xfs):
    before = snapshot(source)
    used = used_bytes(xfs)
    plan = adapt(source, xfs / "shared", dry_run=True, **FLAGS)
    assert os.listdir(xfs) == ["source"]
    report = adapt(source, xfs / "shared", checksum=True, **FLAGS)
    assert used_bytes(xfs) - used < 0.02 * report.bytes
    assert plan.bytes_shared == report.bytes_shared > 0.98 * report.bytes

    copied = adapt(source, xfs / "copied", checksum=True, copy=True, **FLAGS)
    assert copied.bytes_shared == 0
    assert used_bytes(xfs) - used > report.bytes
    assert snapshot(xfs / "shared") == snapshot(xfs / "copied")
    assert verify(xfs / "shared").ok
    assert_resumes(JOB, replace(JOB, pp=1, sharding=2), xfs / "shared")

    for path in (xfs / "shared").glob("*/*.pd*"):
        with path.open("r+b") as file:
            file.write(bytes(path.stat().st_size))
    assert snapshot(source) == before


@pytest.mark.parametrize(
    "flags", [dict(dst_mp=2), dict(dst_layout="flex"), dict(dst_sharding=3, dst_sharding_kind="v2")]
)
@pytest.mark.slow
def test_what_cannot_be_shared_is_copied(flags, source, xfs, tmp_path):
    plan = adapt(source, xfs / "out", dry_run=True, **flags)
    report = adapt(source, xfs / "out", dry_run=False, **flags)
    elsewhere = adapt(source, tmp_path / "out", **flags)
    assert plan.bytes_shared == report.bytes_shared > 0
    assert elsewhere.bytes_shared == 0
    assert snapshot(xfs / "out") == snapshot(tmp_path / "out")
    assert verify(source, xfs / "out").ok


def test_tensors_that_were_cut_between_ranks_are_shared_in_part(source, xfs):
    adapt(source, xfs / "v2", dst_sharding=2, dst_sharding_kind="v2", copy=True)
    report = adapt(xfs / "v2", xfs / "out", dst_sharding=1)
    assert report.bytes_shared > 0.9 * report.bytes
    assert verify(source, xfs / "out").ok


@pytest.mark.slow
def test_a_checkpoint_that_fills_most_of_the_disk(source, xfs):
    with (xfs / "ballast").open("wb") as file:
        os.posix_fallocate(file.fileno(), 0, shutil.disk_usage(xfs).free - (30 << 20))
    command = ["adapt", "--src_path", source, "--dst_path", xfs / "out", "--dst_pp", 1]
    assert "not enough" in run(*command, "--dry_run", "--copy").stdout
    assert "not enough" not in run(*command, "--dry_run").stdout
    with pytest.raises(WriteError, match="the disk is too full"):
        adapt(source, xfs / "out", dst_pp=1, copy=True)
    assert "is shared with the source" in run(*command).stdout
    assert "--overwrite copies it anew" in run(*command, "--copy", "--dry_run").stdout


@pytest.mark.parametrize("copy", [False, True])
def test_a_second_run_goes_on_unless_it_is_to_copy(copy, source, xfs, monkeypatch):
    record = Journal.record_receipts
    calls = itertools.count()

    def cut_short(self, receipts):
        record(self, receipts[:5])
        if next(calls) == 0:
            raise OSError(errno.EIO, "lost")

    with monkeypatch.context() as patch, pytest.raises(WriteError):
        patch.setattr(Journal, "record_receipts", cut_short)
        adapt(source, xfs / "out", checksum=True, **FLAGS)
    plan = adapt(source, xfs / "out", dry_run=True, copy=copy, **FLAGS)
    report = adapt(source, xfs / "out", checksum=True, copy=copy, **FLAGS)
    assert (report.bytes_written == report.bytes) == copy
    assert report.bytes_shared == plan.bytes_shared
    assert verify(xfs / "out").ok


def test_a_target_without_fillers_is_still_known(tmp_path, monkeypatch):
    """Version 0.1.0 wrote none."""
    with monkeypatch.context() as patch:
        patch.setattr(paddle_file, "align_large_arrays", lambda parts: parts)
        old = adapt(native(JOB)[0], tmp_path / "out", dst_pp=1)
    new = adapt(native(JOB)[0], tmp_path / "out", dst_pp=1)
    assert new.status == "unchanged"
    assert new.bytes > old.bytes


def test_a_shared_band_of_a_padded_tensor_has_its_checksum(xfs):
    array = np.random.default_rng(0).random((1024, 1024), "f4")
    files = [OutputFile("target", [stored(xfs, array).resize(0, 1500)])]
    (written,), (crc,) = write(xfs, files, checksum=True)
    assert written[: array.nbytes] == array.tobytes()
    assert crc == zlib.crc32(written)
