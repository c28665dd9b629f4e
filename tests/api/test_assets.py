"""Where a target's tokenizer, chat template and generation config come from."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

from pp_adaptor import InputError, adapt, verify
from tests.support import SAMPLES, names_in, snapshot

FLEX = SAMPLES / "formers/qwen3/tp2"


def put_tokenizer(folder, owner, *, tokens=("a", "b"), template=True):
    """Writes a tokenizer whose every file says whose it is."""
    vocabulary = {token: number for number, token in enumerate(tokens)}
    (folder / "tokenizer.json").write_text(
        json.dumps({"of": owner, "model": {"vocab": vocabulary}})
    )
    (folder / "tokenizer_config.json").write_text(json.dumps({"of": owner}))
    if template:
        (folder / "chat_template.jinja").write_text(owner)


def export(source, target, **flags):
    """Exports the source, and returns the notices as one text."""
    return "\n".join(adapt(source, target, dst_layout="huggingface", **flags).notices)


@pytest.fixture
def base(sample):
    folder = sample("qwen3")
    put_tokenizer(folder, "base")
    (folder / "generation_config.json").write_text('{"of": "base"}')
    return folder


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.mark.parametrize("name", ["", "config.json"])
def test_an_export_takes_what_it_lacks_from_the_config_folder(base, out, name):
    (base / "README.md").write_text("about the base")
    before = snapshot(base)
    assert "tokenizer" not in export(FLEX, out, config=base / name)
    assets = ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]
    for asset in [*assets, "generation_config.json"]:
        assert snapshot(out)[asset] == before[asset]
    assert "README.md" not in names_in(out)
    assert snapshot(base) == before
    assert verify(FLEX, out, config=base).differences == []


def test_an_export_without_a_tokenizer_says_so(out):
    assert "the export has no tokenizer" in export(FLEX, out, config=SAMPLES / "qwen3")


def test_a_complete_export_is_quiet(base, out):
    assert export(base, out) == ""


def test_the_files_of_two_tokenizers_are_not_mixed(base, sample, out):
    source = sample("formers/qwen3/tp2")
    (source / "tokenizer.model").write_text("pieces")
    notes = export(source, out, config=base)
    assert [name for name in names_in(out) if "token" in name] == ["tokenizer.model"]
    assert "chat_template.jinja" not in names_in(out)
    assert "chat_template.jinja (two tokenizers' files are never mixed)" in notes
    assert "generation_config.json" in names_in(out)


def test_a_template_is_taken_from_beside_the_same_vocabulary(base, sample, out):
    source = sample("formers/qwen3/tp2")
    put_tokenizer(source, "source", template=False)
    export(source, out, config=base)
    assert "source" in (out / "tokenizer.json").read_text()
    assert (out / "chat_template.jinja").read_text() == "base"


def test_settings_without_a_vocabulary_give_way_to_a_whole_tokenizer(base, sample, out):
    source = sample("formers/qwen3/tp2")
    (source / "special_tokens_map.json").write_text("{}")
    assert "special_tokens_map.json (they have no vocabulary" in export(source, out, config=base)
    assert "special_tokens_map.json" not in names_in(out)
    assert verify(source, out, config=base).differences == []


@pytest.mark.parametrize("layout", ["huggingface", "unified"])
def test_a_merge_prefers_the_adapters_tokenizer(base, sample, out, layout):
    adapter = sample("lora/peft")
    put_tokenizer(adapter, "adapter")
    (base / "merges.txt").write_text("a b")
    report = adapt(base, out, merge_lora=adapter, dst_layout=layout)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        assert "adapter" in (out / name).read_text()
    assert "merges.txt" not in names_in(out)
    assert "base" in (out / "generation_config.json").read_text()
    assert "takes those of the adapter" in " ".join(report.notices)
    assert verify(base, out, merge_lora=adapter).differences == []


def test_the_bases_template_file_does_not_hide_one_in_the_adapters_config(base, sample, out):
    adapter = sample("lora/peft")
    put_tokenizer(adapter, "adapter", template=False)
    (adapter / "tokenizer_config.json").write_text('{"chat_template": "adapter"}')
    adapt(base, out, merge_lora=adapter)
    assert "chat_template.jinja" not in names_in(out)


def test_the_adapters_vocabulary_may_take_the_name_of_the_bases(base, sample, out):
    adapter = sample("lora/peft")
    (adapter / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    (adapter / "sentencepiece.bpe.model").write_text("adapter")
    (base / "tokenizer.model").write_text("base")
    adapt(base, out, merge_lora=adapter)
    assert (out / "tokenizer.model").read_text() == "adapter"
    assert verify(base, out, merge_lora=adapter).differences == []


def test_a_borrowed_file_is_part_of_the_conversion(base, out):
    flags = {"dst_layout": "huggingface", "config": base}
    adapt(FLEX, out, **flags)
    assert adapt(FLEX, out, **flags).status == "unchanged"
    (base / "chat_template.jinja").write_text("BASE")
    with pytest.raises(InputError, match="other than this whole conversion"):
        adapt(FLEX, out, **flags)
    assert "is deleted once" in adapt(FLEX, out, overwrite=True, **flags).notices[-1]
    assert (out / "chat_template.jinja").read_text() == "BASE"


def test_the_folder_of_a_borrowed_file_is_no_target(base):
    before = snapshot(base)
    with pytest.raises(InputError, match="holds the source"):
        export(FLEX, base, config=base / "config.json", overwrite=True)
    assert snapshot(base) == before


def test_a_flex_target_keeps_the_config_that_it_was_given(base, out, tmp_path):
    report = adapt(FLEX, out, dst_mp=1, config=base)
    assert "only an export takes them" in " ".join(report.notices)
    assert verify(FLEX, out, config=base).differences == []
    export(out, tmp_path / "later")
    export(FLEX, tmp_path / "at_once", config=SAMPLES / "qwen3")
    later = snapshot(tmp_path / "later")
    at_once = snapshot(tmp_path / "at_once")
    del later["pp-adapt.json"], at_once["pp-adapt.json"]
    assert later == at_once


@pytest.mark.parametrize(
    ("name", "text", "note"),
    [
        ("tokenizer.json", "version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        ("tokenizer_config.json", "{", "holds no settings"),
        ("chat_template.json", '{"query": "{{query}}"}', "PaddleNLP's own form"),
    ],
)
def test_a_tokenizer_that_will_not_work_is_named(base, out, name, text, note):
    (base / name).write_text(text)
    assert note in export(base, out)


@pytest.mark.parametrize(
    ("class_name", "vocabulary"),
    [
        ("GPTTokenizer", "vocab.json"),
        ("LlamaTokenizer", "sentencepiece.bpe.model"),
        ("Llama3Tokenizer", "tokenizer.model"),
    ],
)
def test_verify_accepts_a_translated_tokenizer(sample, out, class_name, vocabulary):
    source = sample("trainer/llama_single")
    (source / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": class_name}))
    (source / vocabulary).write_text("YQ== 0\n")
    export(source, out)
    kept_files = snapshot(source).items() & snapshot(out).items()
    assert vocabulary in dict(kept_files)
    assert {"tokenizer_config.json", "tokenizer.model"} - dict(kept_files).keys()
    assert verify(source, out).differences == []


def test_a_lone_source_names_what_stays_in_its_folder(base, out):
    adapt(SAMPLES / "qwen3", base / "model.safetensors")
    notes = export(base / "model.safetensors", out)
    assert "left behind in the folder of model.safetensors: chat_template.jinja" in notes


def test_a_lone_source_names_the_optimizer_file_that_it_does_not_take(out):
    weights = SAMPLES / "trainer/llama_single/model_state.pdparams"
    assert "optimizer.pdopt" in " ".join(adapt(weights, out).notices)
    report = adapt(weights, out, weights_only=True, overwrite=True)
    assert "optimizer.pdopt" not in " ".join(report.notices)


def test_a_lone_file_among_other_checkpoints_is_quiet(tmp_path, out):
    adapt(SAMPLES / "gpt_pp4", tmp_path / "a.pdparams")
    for suffix in (".pdparams", ".pdopt"):
        shutil.copy(tmp_path / f"a{suffix}", tmp_path / f"b{suffix}")
    assert "left behind" not in " ".join(adapt(tmp_path / "a.pdparams", out).notices)


def test_a_lone_adapter_names_the_tokenizer_beside_it(base, sample, out):
    adapter = sample("lora/peft")
    put_tokenizer(adapter, "adapter")
    notes = export(base, out, merge_lora=adapter / "adapter_model.safetensors")
    assert "left behind in the folder of adapter_model.safetensors" in notes


def test_a_target_of_one_file_names_what_it_cannot_hold(base, sample, tmp_path):
    adapter = sample("lora/peft")
    put_tokenizer(adapter, "adapter")
    notes = "\n".join(adapt(base, tmp_path / "m.safetensors", merge_lora=adapter).notices)
    assert "as the target is one file: config.json, chat_template.jinja" in notes
    assert "left behind in the adapter: chat_template.jinja" in notes


@pytest.mark.parametrize(
    ("key", "dtype", "is_noted"),
    [("fc.quant_weight", "int8", True), ("fc.qweight", "int32", True), ("fc.mask", "uint8", False)],
)
def test_dtype_names_the_quantised_weights_that_it_leaves(tmp_path, out, key, dtype, is_noted):
    tensors = {key: np.ones((4, 4), dtype), "norm.weight": np.ones(4, "float32")}
    save_file(tensors, tmp_path / "m.safetensors", {"format": "np"})
    notes = " ".join(adapt(tmp_path / "m.safetensors", out, dtype="float16").notices)
    assert (f"quantised weights as {dtype}" in notes) == is_noted
