"""What released versions wrote must open, whole, in every later one. Never make these again."""

import os
import shutil

import pytest

import pp_adaptor
from pp_adaptor import InputError
from pp_adaptor.extract.records import read_records
from pp_adaptor.model.comparing import md5
from tests.editing import arrays, flip_bit, rank
from tests.support import ROOT

FROZEN = ROOT / "tests" / "frozen" / "format_1"
TARGET = FROZEN / "target"


def test_the_target_matches_its_manifest_and_its_source(tmp_path):
    assert pp_adaptor.verify(TARGET).differences == []
    assert pp_adaptor.verify(FROZEN / "source", TARGET).differences == []
    damaged = shutil.copytree(TARGET, tmp_path / "damaged")
    path = rank(damaged, mp=1) / "model.pdparams"
    flip_bit(path, arrays(path)["_layers.1.linear1.weight"])
    assert "CRC-32" in pp_adaptor.verify(damaged).differences[0]


def test_the_manifests_facts_reach_the_next_conversion(tmp_path):
    with pytest.raises(InputError, match="does not divide the 2 attention heads"):
        pp_adaptor.adapt(TARGET, tmp_path / "t", dst_mp=4)
    report = pp_adaptor.adapt(TARGET, tmp_path / "t", dst_pp=2, dst_mp=1)
    assert not any("--shared_at" in line for line in report.assumptions)
    assert pp_adaptor.verify(FROZEN / "source", tmp_path / "t").differences == []


def test_the_per_layer_files_still_point_at_their_tensors(tmp_path, monkeypatch):
    """Their paths were made relative and their times zero, so that they survive a clone."""
    shutil.copytree(FROZEN, tmp_path, copy_function=shutil.copy, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="changed"):
        read_records(tmp_path / "layers")
    for path in tmp_path.glob("source/*/*"):
        os.utime(path, ns=(0, 0))
    recorded = dict(read_records(tmp_path / "layers")[0].parameters())
    for tensor in pp_adaptor.peek(
        rank(FROZEN / "source", pp=1) / "model.pdparams", md5=True
    ).tensors:
        assert md5(recorded[tensor.key.removeprefix("_layers.")].first) == tensor.md5
