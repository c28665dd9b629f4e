"""What released versions wrote must open, whole, in every later one. Never make these again."""

import json
import os
import shutil

import pytest

import pp_adaptor
from pp_adaptor import InputError
from pp_adaptor.extract import extract
from pp_adaptor.extract.records import read_records, write_records
from pp_adaptor.hints import Hints
from pp_adaptor.model.comparing import compute_md5
from pp_adaptor.model.model import FullModel
from pp_adaptor.model.notes import Notes
from tests.editing import arrays, flip_bit, rank
from tests.support import ROOT

FROZEN = ROOT / "tests" / "frozen"
FLEET_CASES = ["format_1", "format_2"]
ALL_CASES = [*FLEET_CASES, "format_2/flex"]


def copy_with_zero_times(case, folder):
    """Copies a case, and gives its source the times that the frozen records expect.

    The records have relative paths and times of zero, so that they survive a clone.
    """
    shutil.copytree(FROZEN / case, folder, dirs_exist_ok=True)
    for path in (folder / "source").rglob("*"):
        os.utime(path, ns=(0, 0))


@pytest.mark.parametrize("case", ALL_CASES)
def test_the_target_matches_its_manifest_and_its_source(case):
    source = FROZEN / case / "source"
    target = FROZEN / case / "target"
    assert pp_adaptor.verify(target).differences == []
    assert pp_adaptor.verify(source, target).differences == []


@pytest.mark.parametrize("case", FLEET_CASES)
def test_the_manifests_checksums_still_find_damage(case, tmp_path):
    damaged = shutil.copytree(FROZEN / case / "target", tmp_path / "damaged")
    path = rank(damaged, mp=1) / "model.pdparams"
    flip_bit(path, arrays(path)["_layers.1.linear1.weight"])
    assert "CRC-32" in pp_adaptor.verify(damaged).differences[0]


def test_the_manifests_facts_reach_the_next_conversion(tmp_path):
    target = FROZEN / "format_1" / "target"
    with pytest.raises(InputError, match="does not divide the 2 attention heads"):
        pp_adaptor.adapt(target, tmp_path / "t", dst_mp=4)
    report = pp_adaptor.adapt(target, tmp_path / "t", dst_pp=2, dst_mp=1)
    assert not any("--shared_at" in line for line in report.assumptions)
    assert pp_adaptor.verify(FROZEN / "format_1" / "source", tmp_path / "t").differences == []


@pytest.mark.parametrize("case", ALL_CASES)
def test_per_layer_files_are_refused_once_their_source_has_changed(case, tmp_path, monkeypatch):
    copy_with_zero_times(case, tmp_path)
    monkeypatch.chdir(tmp_path)
    next(tmp_path.glob("source/*/*")).touch()
    with pytest.raises(InputError, match="changed"):
        read_records(tmp_path / "layers")


@pytest.mark.parametrize("case", FLEET_CASES)
def test_the_per_layer_files_still_point_at_their_tensors(case, tmp_path, monkeypatch):
    copy_with_zero_times(case, tmp_path)
    monkeypatch.chdir(tmp_path)
    model, job = read_records(tmp_path / "layers")
    recorded = dict(model.parameters())
    weights_file = rank(FROZEN / case / "source", pp=1) / "model.pdparams"
    for tensor in pp_adaptor.peek(weights_file, md5=True).tensors:
        assert compute_md5(recorded[tensor.key.removeprefix("_layers.")].main_tensor) == tensor.md5
    assert job.degrees.pp == 2
    assert model.step == 2


def test_the_per_layer_files_of_a_flex_source_keep_each_ranks_part(tmp_path, monkeypatch):
    copy_with_zero_times("format_2/flex", tmp_path)
    monkeypatch.chdir(tmp_path)
    model, job = read_records(tmp_path / "layers")
    key = "model.layers.1.mlp.down_proj.weight"
    parts = dict(model.parameters())[key].state["weight"]
    for mp_rank, part in enumerate(parts):
        rank_file = tmp_path / "source" / "model_state" / f"{mp_rank}_0.distcp"
        [saved] = pp_adaptor.peek(rank_file, filter=key, md5=True).tensors
        assert compute_md5(part) == saved.md5
    assert len(parts) == job.degrees.mp == 2
    assert job.library.value == "paddleformers"


@pytest.mark.parametrize("case", ALL_CASES)
def test_migrated_records_say_what_reading_their_source_says_today(case, tmp_path, monkeypatch):
    copy_with_zero_times(case, tmp_path)
    monkeypatch.chdir(tmp_path)
    model, job = read_records(tmp_path / "layers")
    fresh = extract(tmp_path / "source", Hints(), Notes())

    assert type(model) is FullModel
    assert list(model.full_keys()) == list(fresh.model.full_keys())
    assert model.optimizer == fresh.model.optimizer
    assert model.lr_scheduler is not None
    assert model.has_tied_head == fresh.model.has_tied_head
    assert model.family.value == fresh.model.family.value
    assert job.files == fresh.job.files
    assert job.degrees == fresh.job.degrees
    assert job.parallelism.rank_count == fresh.job.parallelism.rank_count
    assert job.library.value == fresh.job.library.value
    assert job.runs_trainer == fresh.job.runs_trainer
    assert job.key_style == fresh.job.key_style
    assert job.sharding_plan.value == fresh.job.sharding_plan.value
    for name in ("entry_count", "blocks", "shared_uses", "cuts", "is_dualpipe"):
        assert getattr(job.pipeline, name).value == getattr(fresh.job.pipeline, name).value


@pytest.mark.parametrize("case", ALL_CASES)
def test_migrated_records_can_be_written_in_todays_format(case, tmp_path, monkeypatch):
    copy_with_zero_times(case, tmp_path)
    monkeypatch.chdir(tmp_path)
    model, job = read_records(tmp_path / "layers")
    sources = json.loads((tmp_path / "layers" / "checkpoint.json").read_text())["sources"]
    (tmp_path / "new").mkdir()
    write_records(tmp_path / "new", model, job, sources)
    assert json.loads((tmp_path / "new" / "checkpoint.json").read_text())["format_version"] == 3
    assert read_records(tmp_path / "new") == (model, job)


def test_the_lora_settings_of_format_2_make_an_adapter(tmp_path, monkeypatch):
    copy_with_zero_times("format_2", tmp_path)
    monkeypatch.chdir(tmp_path)
    index = tmp_path / "layers" / "checkpoint.json"
    configs = json.dumps([None, {"r": 4}])
    index.write_text(json.dumps(json.loads(index.read_text()) | {"configs": configs}))
    model, _ = read_records(tmp_path / "layers")
    assert model.settings == {"r": 4}
