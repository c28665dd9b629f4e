"""What verify says of the files and settings that lie beside the tensors."""

import json
import shutil

import pytest

import pp_adaptor
from tests import decoders
from tests.changes.test_lora import factors, save_adapter
from tests.support import SAMPLES


@pytest.fixture
def source(sample):
    folder = sample("trainer/llama_single")
    (folder / "tokenizer.json").write_text('{"a": 1}')
    (folder / "train.log").write_text("step 1\n")
    return folder


def convert(source, name="target", **flags):
    target = source.parent / name
    pp_adaptor.adapt(source, target, workers=1, **flags)
    return target


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def rewrite_as_format_1(target):
    manifest = json.loads((target / "pp-adapt.json").read_text())
    del manifest["request"], manifest["source_files"]
    (target / "pp-adapt.json").write_text(json.dumps(manifest | {"format_version": 1}))


def test_a_copy_with_other_bytes_is_a_difference(source):
    target = convert(source, dst_pp=2)
    (target / "tokenizer.json").write_text('{"a": 2}')
    [difference] = pp_adaptor.verify(source, target).differences
    assert "tokenizer.json differs from the source's" in difference
    assert pp_adaptor.verify(source, target, weights_only=True).ok


def test_a_copy_that_was_deleted_is_a_difference(source):
    target = convert(source, dst_pp=2)
    (target / "tokenizer.json").unlink()
    [difference] = pp_adaptor.verify(source, target).differences
    assert "lacks the source's tokenizer.json" in difference


def test_a_log_may_change_or_go(source):
    target = convert(source, dst_pp=2)
    (source / "train.log").write_text("step 1\nstep 2\n")
    assert pp_adaptor.verify(source, target).differences == []
    (target / "train.log").unlink()
    assert pp_adaptor.verify(source, target).differences == []


@pytest.mark.parametrize("is_format_1", [False, True])
def test_a_source_may_move_and_gain_files(source, is_format_1):
    target = convert(source, dst_pp=2)
    if is_format_1:
        rewrite_as_format_1(target)
    moved = source.rename(source.with_name("moved"))
    (moved / "vocab.json").write_text("{}")
    report = pp_adaptor.verify(moved, target)
    assert report.differences == []
    assert any("gained" in note and "vocab.json" in note for note in report.notes)


def test_a_target_without_a_manifest_owes_no_side_files(source):
    target = convert(source, dst_pp=2)
    (target / "pp-adapt.json").unlink()
    (target / "tokenizer.json").unlink()
    assert pp_adaptor.verify(source, target).differences == []
    edit_json(target / "config.json", eos_token_id=9)
    assert pp_adaptor.verify(source, target).differences == [
        "the config's eos_token_id differs: 2 against 9"
    ]


def test_the_end_of_a_chain_owes_its_start_no_side_files(source):
    export = convert(source, "export", dst_layout="huggingface")
    back = convert(export, "back", dst_layout="trainer")
    assert not (back / "training_args.bin").exists()
    assert pp_adaptor.verify(export, back).differences == []
    differences = pp_adaptor.verify(source, back).differences
    assert [text for text in differences if "training_args.bin" in text] == []


def test_a_fleet_ranks_own_file_must_follow_it(gpt):
    (gpt / "mp_00_sharding_00_pp_00" / "loader.pkl").write_bytes(b"place")
    target = convert(gpt, dst_pp=1, no_rank_folder=True)
    assert pp_adaptor.verify(gpt, target).differences == []
    (target / "loader.pkl").write_bytes(b"other")
    assert "loader.pkl differs" in pp_adaptor.verify(gpt, target).differences[0]


def test_a_size_that_the_source_had_wrong_is_not_blamed_on_the_conversion(source):
    edit_json(source / "config.json", vocab_size=30, intermediate_size=7)
    assert pp_adaptor.verify(source, convert(source, dst_mp=2)).differences == []


def test_an_export_may_correct_the_vocabulary_size(source):
    edit_json(source / "config.json", vocab_size=30)
    target = convert(source, dst_layout="huggingface")
    assert json.loads((target / "config.json").read_text())["vocab_size"] == 32
    assert pp_adaptor.verify(source, target).differences == []


def test_a_config_from_the_flag_is_compared_only_when_it_is_passed_again(source, tmp_path):
    config = shutil.copy(source / "config.json", tmp_path / "other.json")
    edit_json(config, eos_token_id=9)
    target = convert(source, config=config)
    assert pp_adaptor.verify(source, target).differences == []
    assert pp_adaptor.verify(source, target, config=config).differences == []
    edit_json(config, eos_token_id=8)
    assert not pp_adaptor.verify(source, target, config=config).ok


def test_a_target_of_format_1_is_there_already(source):
    target = convert(source, dst_pp=2)
    rewrite_as_format_1(target)
    assert pp_adaptor.adapt(source, target, dst_pp=2).status == "unchanged"
    assert pp_adaptor.verify(source, target).differences == []


def test_the_manifest_records_the_options_and_no_path_among_them(tmp_path):
    source = SAMPLES / "trainer/llama_single"
    flags = dict(dst_pp=2, segment_method="layer", config=source / "config.json")
    pp_adaptor.adapt(source, tmp_path / "target", workers=1, **flags)
    manifest = json.loads((tmp_path / "target" / "pp-adapt.json").read_text())
    assert manifest["request"] == {"dst_pp": 2, "segment_method": "layer", "config": True}
    assert manifest["source_files"] == {path.name: path.stat().st_size for path in source.iterdir()}


HUB_FILES = [
    ".cache/huggingface/download/config.json.lock",
    ".git/HEAD",
    ".gitattributes",
    "LICENSE",
    "README.md",
    "checkpoint-5/model.safetensors",
    "consolidated.00.pth",
    "figures/loss curve.png",
    "modeling_qwen3.py",
    "onnx/model.onnx",
    "optimizer.pt",
    "original/params.json",
    "pytorch_model.bin",
    "rng_state.pth",
    "tokenizer.json",
    "trainer_state.json",
    "training_args.bin",
]


@pytest.mark.parametrize("layout", ["huggingface", "fleet", "flex", "trainer", "unified", "single"])
@pytest.mark.parametrize("name", ["qwen3", "trainer/llama_unified", "formers/qwen3/tp2"])
def test_every_file_of_a_cluttered_folder_is_accounted_for(name, layout, sample):
    source = sample(name)
    for file_name in HUB_FILES:
        path = source / file_name
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text("{}")
    target = convert(source, dst_layout=layout)
    assert pp_adaptor.verify(source, target).differences == []
    (target / "modeling_qwen3.py").unlink()
    assert "modeling_qwen3.py" in " ".join(pp_adaptor.verify(source, target).differences)


@pytest.mark.parametrize("layout", ["huggingface", "unified", "fleet"])
@pytest.mark.parametrize(
    "name", ["tokenizer.json", "chat_template.jinja", "generation_config.json"]
)
def test_a_merge_with_the_bases_file_for_the_adapters_is_a_difference(name, layout, tmp_path):
    weights = decoders.published()
    base = decoders.save_folder(tmp_path / "base", weights, decoders.config())
    adapter = tmp_path / "adapter"
    save_adapter(adapter, factors(weights, ["q_proj"]))
    (base / name).write_text('{"a": 1}')
    (adapter / name).write_text('{"a": 2}')
    target = convert(base, merge_lora=adapter, dst_layout=layout)
    assert pp_adaptor.verify(base, target, merge_lora=adapter).differences == []

    shutil.copyfile(base / name, target / name)
    [difference] = pp_adaptor.verify(base, target, merge_lora=adapter).differences
    assert f"{name} differs from the adapter's" in difference


@pytest.mark.parametrize("name", ["tokenizer.json", "generation_config.json"])
def test_an_export_must_have_the_files_of_the_config_folder(name, tmp_path):
    published = decoders.save_folder(tmp_path / "hub", decoders.published(), decoders.config())
    trained = convert(published, "trained", dst_layout="unified")
    (published / name).write_text('{"a": 1}')
    target = convert(trained, dst_layout="huggingface", config=published)
    assert pp_adaptor.verify(trained, target, config=published).differences == []

    (target / name).write_text('{"a": 2}')
    [difference] = pp_adaptor.verify(trained, target, config=published).differences
    assert f"{name} differs from the --config folder's" in difference
