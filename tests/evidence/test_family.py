"""Whatever the files show outranks what the keys look like."""

import json

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import pp_adaptor
from pp_adaptor import InputError
from tests.editing import arrays, edit_saved, rank, set_values
from tests.support import SAMPLES

GPT = SAMPLES / "gpt_pp4"
TRAINER = SAMPLES / "trainer/llama_single"


def write_config(folder, **values):
    path = folder / "other.json"
    path.write_text(json.dumps(json.loads((TRAINER / "config.json").read_text()) | values))
    return path


def test_a_fused_order_from_the_keys_alone_is_an_assumption(tmp_path):
    (assumption,) = pp_adaptor.adapt(GPT, tmp_path / "t", dst_mp=2, weights_only=True).assumptions
    assert assumption.startswith("each qkv_proj holds q, k and v head by head")
    with_family = pp_adaptor.adapt(GPT, tmp_path / "u", dst_mp=2, weights_only=True, family="gpt")
    assert with_family.assumptions == []


def test_a_manifest_does_not_turn_a_resemblance_into_a_fact(tmp_path):
    pp_adaptor.adapt(GPT, tmp_path / "t", dst_pp=2, weights_only=True)
    with pytest.raises(InputError, match="--family gpt"):
        pp_adaptor.adapt(tmp_path / "t", tmp_path / "u", dst_mp=2, strict=True)


def test_an_unknown_model_type_is_not_exported_as_another(tmp_path):
    config = write_config(tmp_path, model_type="mistral")
    with pytest.raises(InputError, match="model type mistral"):
        pp_adaptor.adapt(TRAINER, tmp_path / "t", dst_layout="huggingface", config=config)
    report = pp_adaptor.adapt(TRAINER, tmp_path / "t", dst_mp=2, config=config)
    assert any("though its config says mistral" in text for text in report.assumptions)


def test_a_model_type_counts_only_where_the_keys_agree(tmp_path):
    config = tmp_path / "config.json"
    config.write_text('{"model_type": "llama"}')
    assert pp_adaptor.peek(GPT, config=config).family == "gpt"


def test_equal_copies_overrule_a_split(sample, tmp_path):
    source = sample("llama_mp2_pp2")
    key = "_layers.1.self_attn.q_proj.weight"
    with edit_saved(rank(source, mp=1) / "model.pdparams") as state:
        set_values(state, key, arrays(rank(source) / "model.pdparams")[key])
    with pytest.raises(InputError, match=r"every mp rank holds the same 1\.self_attn\.q_proj"):
        pp_adaptor.adapt(source, tmp_path / "t", dst_mp=1)


def test_a_pytorch_file_is_repacked_but_not_split_on_paddles_axes(tmp_path):
    pp_adaptor.adapt(TRAINER, tmp_path / "hf", dst_layout="huggingface")
    tensors = load_file(next((tmp_path / "hf").glob("*.safetensors")))
    lone = tmp_path / "w.safetensors"
    save_file(tensors, lone, {"format": "pt"})
    with pytest.raises(InputError, match="Hugging Face model"):
        pp_adaptor.adapt(lone, tmp_path / "t", dst_layout="fleet", dst_mp=2)
    copy = tmp_path / "out/w.safetensors"
    pp_adaptor.adapt(lone, copy)
    assert safe_open(copy, "np").metadata()["format"] == "pt"
    assert all(np.array_equal(value, tensors[key]) for key, value in load_file(copy).items())
    assert pp_adaptor.verify(lone, copy).differences == []


@pytest.mark.parametrize("version_key", ["paddlenlp_version", "transformers_version"])
def test_the_checkpoint_shows_the_library_whoever_saved_the_config(version_key, tmp_path):
    rope = {"rope_type": "linear", "rope_theta": 5e5, "factor": 8.0}
    config = write_config(tmp_path, rope_parameters=rope)
    config.write_text(config.read_text().replace("paddlenlp_version", version_key))
    report = pp_adaptor.adapt(TRAINER, tmp_path / "own", dst_layout="huggingface", config=config)
    assert json.loads((tmp_path / "own/config.json").read_text())["rope_theta"] == 10000
    assert any("PaddleNLP ignores rope_parameters" in notice for notice in report.notices)
