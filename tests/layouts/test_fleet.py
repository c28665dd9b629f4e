"""Side files, the manifest, and the other things that a fleet conversion does besides tensors."""

import json
import shutil

import pytest

import pp_adaptor
from pp_adaptor import InputError
from tests.editing import arrays, rank
from tests.support import SAMPLES, snapshot

GPT = SAMPLES / "gpt_pp4"


def tensor_files(folder):
    return {name: digest for name, digest in snapshot(folder).items() if name.startswith("mp_")}


def test_unknown_side_files_are_copied_and_stale_ones_named(sample, tmp_path):
    source = sample("gpt_pp4")
    for name in (
        "notes/read me.txt",
        ".DS_Store",
        "auto_infer/rank_0",
        f"{rank(source, pp=3).name}/loader",
    ):
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(name)
    (source / "empty").touch()
    target = tmp_path / "t"
    report = pp_adaptor.adapt(source, target, dst_pp=2)
    assert (target / "notes/read me.txt").read_text() == "notes/read me.txt"
    assert (target / "empty").read_bytes() == b""
    assert (rank(target, pp=1) / "loader").exists()
    assert not (target / "auto_infer").exists()
    assert "auto_infer" in " ".join(report.notices)
    pp_adaptor.adapt(GPT, tmp_path / "clean", dst_pp=2)
    assert tensor_files(tmp_path / "clean").items() <= tensor_files(target).items()


def test_the_manifest_describes_the_target(tmp_path):
    target = tmp_path / "t"
    report = pp_adaptor.adapt(GPT, target, dst_pp=2)
    manifest = json.loads((target / "pp-adapt.json").read_text())
    assert manifest["format_version"] == 2
    assert manifest["source"]["paths"] == [str(GPT.resolve())]
    assert (manifest["source"]["degrees"]["pp"], manifest["degrees"]["pp"]) == (4, 2)
    assert manifest["cuts"] == [0, 3, 7]
    assert manifest["assumptions"] == report.assumptions
    sizes = {name: (target / name).stat().st_size for name in tensor_files(target)}
    assert {name: file["size"] for name, file in manifest["files"].items()} == sizes


def test_a_manifest_of_a_later_format_is_refused(tmp_path):
    target = tmp_path / "t"
    pp_adaptor.adapt(GPT, target, dst_pp=2)
    (target / "pp-adapt.json").write_text('{"format_version": 99}')
    with pytest.raises(InputError, match="Upgrade"):
        pp_adaptor.peek(target)


def test_reset_rng_keeps_the_step(tmp_path):
    pp_adaptor.adapt(GPT, tmp_path / "t", dst_pp=2, reset_rng=True)
    for stage in (0, 1):
        meta = arrays(rank(tmp_path / "t", pp=stage) / "meta_state.pdopt")
        assert meta == {"epoch": 0, "step": 2, "cuda_rng_state": -1}


def test_no_optimizer_on_any_rank_is_weights_only(sample, tmp_path):
    source = sample("gpt_pp4")
    for path in source.glob("*/model_state.pdopt"):
        path.unlink()
    pp_adaptor.adapt(source, tmp_path / "t", dst_pp=2)
    pp_adaptor.adapt(GPT, tmp_path / "asked", dst_pp=2, weights_only=True)
    assert not list(tmp_path.glob("*/*/model_state.pdopt"))
    assert tensor_files(tmp_path / "t") == tensor_files(tmp_path / "asked")


def test_weights_are_rescued_from_beside_a_damaged_optimizer(sample, tmp_path):
    source = sample("gpt_pp4")
    (rank(source, pp=1) / "model_state.pdopt").write_bytes(b"")
    report = pp_adaptor.adapt(source, tmp_path / "t", dst_pp=2, weights_only=True)
    pp_adaptor.adapt(GPT, tmp_path / "sound", dst_pp=2, weights_only=True)
    assert "the file is empty" in report.losses[0]
    assert tensor_files(tmp_path / "t") == tensor_files(tmp_path / "sound")


def test_a_folders_only_optimizer_file_goes_with_its_weights(tmp_path):
    folder = tmp_path / "one"
    pp_adaptor.adapt(GPT, folder, dst_layout="single")
    (folder / "model_state.pdopt").rename(folder / "adam.pdopt")
    assert pp_adaptor.peek(folder).slots == pp_adaptor.peek(GPT).slots


def test_one_process_files_without_a_rank_folder(tmp_path):
    flat = tmp_path / "flat"
    pp_adaptor.adapt(GPT, flat, dst_pp=1, no_rank_folder=True)
    assert (flat / "model.pdparams").exists()
    pp_adaptor.adapt(flat, tmp_path / "t", dst_pp=2)
    assert (rank(tmp_path / "t", pp=1) / "meta_state.pdopt").exists()
    assert pp_adaptor.verify(flat, tmp_path / "t").ok


def test_one_stage_can_have_the_unpipelined_models_keys(tmp_path):
    pp_adaptor.adapt(GPT, tmp_path / "t", dst_pp=1, dst_mp=2, dst_keys="model")
    assert "_layers.gpt.decoder.layers.3.linear1.weight" in arrays(
        rank(tmp_path / "t") / "model.pdparams"
    )
    pp_adaptor.adapt(tmp_path / "t", tmp_path / "unwrapped", dst_mp=1)
    assert "gpt.decoder.norm.bias" in arrays(rank(tmp_path / "unwrapped") / "model.pdparams")
    pp_adaptor.adapt(tmp_path / "t", tmp_path / "back", dst_pp=4, dst_mp=1)
    for stage in range(4):
        converted = arrays(rank(tmp_path / "back", pp=stage) / "model.pdparams")
        original = arrays(rank(GPT, pp=stage) / "model.pdparams")
        assert list(converted) == list(original)


def test_the_manifest_remembers_that_the_job_builds_the_plain_model(tmp_path):
    untold = pp_adaptor.adapt(GPT, tmp_path / "untold", dst_layout="single").target
    with pytest.raises(InputError, match="unpipelined model\nIf so, pass --dst_keys model"):
        pp_adaptor.adapt(untold, tmp_path / "refused", dst_layout="fleet", strict=True)

    source = tmp_path / "told"
    pp_adaptor.adapt(untold, source, dst_layout="fleet", dst_keys="model")
    for sharding in (2, 1):
        report = pp_adaptor.adapt(source, tmp_path / f"sharding{sharding}", dst_sharding=sharding)
        assert "unpipelined" not in " ".join(report.assumptions)
        source = report.target


def test_rank_folders_from_several_disks(tmp_path):
    disks = [tmp_path / "node0", tmp_path / "node1"]
    for stage in range(4):
        shutil.copytree(rank(GPT, pp=stage), rank(disks[stage // 2], pp=stage))
        (disks[stage // 2] / "notes.txt").write_text("the same on both")
    pp_adaptor.adapt(disks, tmp_path / "t", dst_pp=2)
    pp_adaptor.adapt(GPT, tmp_path / "whole", dst_pp=2)
    assert tensor_files(tmp_path / "t") == tensor_files(tmp_path / "whole")
    shutil.copytree(rank(GPT, pp=0), rank(disks[0], pp=2))
    with pytest.raises(InputError, match="differ"):
        pp_adaptor.adapt(disks, tmp_path / "mixed", dst_pp=2)


def test_a_dry_run_gives_the_plan_and_writes_nothing(tmp_path):
    plan = pp_adaptor.adapt(GPT, tmp_path / "t", dst_pp=2, dry_run=True)
    assert list(tmp_path.iterdir()) == []
    assert [stage.entries for stage in plan.stages] == [[0, 1, 2], [3, 4, 5, 6]]
    pp_adaptor.adapt(GPT, tmp_path / "t", dst_pp=2)
    assert plan.bytes == sum(path.stat().st_size for path in tmp_path.glob("t/*/*"))
