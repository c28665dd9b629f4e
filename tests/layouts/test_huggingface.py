"""Hugging Face folders, judged by the safetensors library and by the mapping said in NumPy."""

import json
import shutil
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np
import paddle
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file

from pp_adaptor import InputError, adapt, peek, verify
from tests.layouts.trainer_files import (
    assert_same_arrays,
    convert,
    edit_json,
    flip_a_bit,
    indexed_tensors,
    read_json,
    saved_tensors,
)
from tests.support import ROOT, SAMPLES, run

TRAINER = SAMPLES / "trainer"
SAVES = ROOT / "tests" / "trainer_saves"
INDEX = "model.safetensors.index.json"


def export(source, target, **flags):
    return convert(source, target, dst_layout="huggingface", **flags)


def whole_weights(source, folder):
    """Returns the weights as one process has them. test_trainer.py checks that conversion."""
    adapt(source, folder, dst_layout="trainer", dst_mp=1, dst_pp=1, dst_ep=1, weights_only=True)
    return saved_tensors(folder / "model_state.pdparams")[0]


def unfuse(key, array):
    """Takes a fused weight apart. The samples have 4 query heads and 2 key heads, each 4 wide."""
    if "qkv_proj" in key:
        groups = array.reshape(*array.shape[:-1], 2, 4, 4)
        parts = {"q": groups[..., :2, :], "k": groups[..., 2, :], "v": groups[..., 3, :]}
        shape = (*array.shape[:-1], -1)
        return {key.replace("qkv", name): part.reshape(shape) for name, part in parts.items()}
    if "gate_up_fused" in key:
        halves = zip(("gate", "up"), np.split(array, 2, -1))
        return {key.replace("gate_up_fused", name): half for name, half in halves}
    return {key: array}


def convert_in_numpy(weights):
    """Returns Paddle's weights as transformers has them."""
    separate = {}
    for key, array in weights.items():
        separate |= unfuse(key, array)
    converted = {}
    for key, array in separate.items():
        if "embed_tokens" not in key:
            array = array.T
        if key != "lm_head.weight":
            key = "model." + key.partition(".")[2]
        converted[key] = array
    return converted


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


class PublicModel(NamedTuple):
    folder: Path
    tensors: dict


@pytest.fixture
def public(tmp_path):
    """Writes a tied bfloat16 Llama in one file, with the safetensors library."""
    layer = {
        "input_layernorm": (12,),
        "post_attention_layernorm": (12,),
        "self_attn.q_proj": (12, 12),
        "self_attn.k_proj": (6, 12),
        "self_attn.v_proj": (6, 12),
        "self_attn.o_proj": (12, 12),
        "mlp.gate_proj": (15, 12),
        "mlp.up_proj": (15, 12),
        "mlp.down_proj": (12, 15),
    }
    shapes = {f"layers.{n}.{key}": shape for n in range(12) for key, shape in layer.items()}
    shapes |= {"embed_tokens": (21, 12), "norm": (12,)}
    rng = np.random.default_rng(0)
    tensors = {
        f"model.{key}.weight": rng.normal(size=shape).astype(ml_dtypes.bfloat16)
        for key, shape in shapes.items()
    }
    config = {
        "model_type": "llama",
        "num_hidden_layers": 12,
        "num_attention_heads": 6,
        "num_key_value_heads": 3,
        "tie_word_embeddings": True,
        "rope_parameters": {"rope_type": "default", "rope_theta": 321.0},
    }
    folder = tmp_path / "public"
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    return PublicModel(folder, tensors)


class TestExport:
    @pytest.mark.parametrize(
        "source", [TRAINER / "llama_tp2", TRAINER / "llama_unified", SAVES / "qwen2_moe-ep2"]
    )
    def test_weights_are_renamed_unfused_and_transposed(self, source, tmp_path, out):
        export(source, out)
        expected = convert_in_numpy(whole_weights(source, tmp_path / "whole"))
        assert_same_arrays(indexed_tensors(out), expected)

    def test_gpt_becomes_gpt2(self, tmp_path, out):
        export(SAVES / "gpt-tp2", out)
        in_paddle = whole_weights(SAVES / "gpt-tp2", tmp_path / "whole")
        exported = indexed_tensors(out)
        by_head = in_paddle["gpt.decoder.layers.1.self_attn.qkv_proj.weight"].reshape(16, 4, 3, 4)
        by_part = by_head.swapaxes(1, 2).reshape(16, 48)
        assert np.array_equal(exported["transformer.h.1.attn.c_attn.weight"], by_part)
        unturned = in_paddle["gpt.decoder.layers.0.linear1.weight"]
        assert np.array_equal(exported["transformer.h.0.mlp.c_fc.weight"], unturned)
        config = read_json(out / "config.json")
        assert (config["n_inner"], config["n_positions"], config["n_head"]) == (24, 8, 4)

    def test_a_tied_head_stays_tied(self, out):
        export(SAVES / "llama-tied-pp2-sharding2", out)
        assert "lm_head.weight" not in indexed_tensors(out)
        assert read_json(out / "config.json")["tie_word_embeddings"] is True

    def test_bfloat16_has_its_own_tag(self, out):
        export(SAVES / "qwen2_moe-bf16", out)
        with safe_open(next(out.glob("*.safetensors")), "np") as file:
            assert file.metadata() == {"format": "pt"}
            assert file.get_slice("lm_head.weight").get_dtype() == "BF16"
            assert file.get_slice("model.layers.0.mlp.gate.weight").get_dtype() == "F32"
        assert read_json(out / "config.json")["torch_dtype"] == "bfloat16"

    @pytest.mark.parametrize(("text", "limit"), [("3kB", 3000), ("4KiB", 4096), ("2500", 2500)])
    def test_files_are_filled_up_to_max_shard_size(self, text, limit, out):
        export(TRAINER / "llama_pp2", out, max_shard_size=text)
        tensors = indexed_tensors(out)
        index = read_json(out / INDEX)
        sizes = dict.fromkeys(index["weight_map"].values(), 0)
        for key, name in index["weight_map"].items():
            sizes[name] += tensors[key].nbytes
        assert limit - max(t.nbytes for t in tensors.values()) < max(sizes.values()) <= limit
        assert index["metadata"]["total_size"] == sum(sizes.values())

    @pytest.mark.parametrize("text", ["big", "0", "5 PB", "-1GB"])
    def test_a_bad_size(self, text, out):
        with pytest.raises(InputError, match="--max_shard_size: expected a size"):
            export(TRAINER / "llama_pp2", out, max_shard_size=text)

    def test_the_tokenizer_goes_along_and_training_state_does_not(self, sample, out):
        source = sample("trainer/llama_tp2")
        (source / "tokenizer.json").write_text("{}")
        report = export(source, out)
        names = {path.name for path in out.iterdir() if "model" not in path.name}
        assert names == {"config.json", "generation_config.json", "tokenizer.json", "pp-adapt.json"}
        assert "optimizer state is left out" in report.losses[0]
        config = read_json(out / "config.json")
        assert "fuse_attention_qkv" not in config
        assert "tensor_parallel_degree" not in config

    def test_a_source_without_a_config_needs_one(self, sample, tmp_path, out):
        source = sample("trainer/llama_tp2")
        config = shutil.move(source / "config.json", tmp_path)
        with pytest.raises(InputError, match="Pass --config"):
            export(source, out)
        adapt(source, out, dst_layout="huggingface", config=config)
        assert read_json(out / "config.json")["num_key_value_heads"] == 2

    @pytest.mark.parametrize(
        ("change", "cause"),
        [
            ({"alibi": True}, "cannot compute alibi=True"),
            ({"rope_scaling_type": "ntk"}, "no rope scaling like ntk"),
            ({"num_hidden_layers": 32}, "num_hidden_layers is 32, but the source holds 2"),
        ],
    )
    def test_a_config_that_transformers_would_get_wrong(self, change, cause, sample, out):
        source = sample("trainer/llama_tp2")
        edit_json(source / "config.json", **change)
        with pytest.raises(InputError, match=cause):
            export(source, out)

    def test_a_tensor_that_transformers_would_drop(self, sample, out):
        source = sample("trainer/llama_single")
        path = str(source / "model_state.pdparams")
        paddle.save(paddle.load(path) | {"score.weight": paddle.ones([16, 1])}, path)
        with pytest.raises(InputError, match=r"has no place for score\.weight"):
            export(source, out)

    def test_a_lora(self, out):
        with pytest.raises(InputError, match="Pass --dst_layout peft"):
            export(SAVES / "llama-lora-pp2", out)

    def test_verify_finds_one_flipped_bit(self, out):
        export(TRAINER / "llama_tp2", out)
        flip_a_bit(out, "*.safetensors")
        assert not verify(TRAINER / "llama_tp2", out).ok


class TestImport:
    def test_each_rank_gets_its_part_transposed(self, public, out):
        folder, tensors = public
        convert(folder, out, dst_layout="trainer", dst_mp=3, dst_pp=2)
        weights, names = saved_tensors(out / "model_state.tp02_pp01.pdparams")
        expected = {
            "lm_head.weight": tensors["model.embed_tokens.weight"][14:],
            "llama.layers.11.self_attn.k_proj.weight": (
                tensors["model.layers.11.self_attn.k_proj.weight"][4:].T
            ),
            "llama.layers.6.mlp.down_proj.weight": (
                tensors["model.layers.6.mlp.down_proj.weight"][:, 10:].T
            ),
        }
        for key, array in expected.items():
            assert np.array_equal(weights[key], array.view("uint16")), key
        assert names["llama.layers.7.self_attn.q_proj.weight"] == "linear_7.w_0"

    @pytest.mark.parametrize(
        "flags",
        [
            {"dst_layout": "trainer", "dst_mp": 3, "dst_pp": 2},
            {"dst_layout": "fleet", "dst_mp": 3, "dst_pp": 4},
            {"dst_layout": "flex", "dst_mp": 3},
            {"dst_layout": "unified"},
            {"dst_layout": "single"},
        ],
        ids=lambda flags: flags["dst_layout"],
    )
    def test_it_comes_back_bit_for_bit(self, flags, public, tmp_path, out):
        folder, tensors = public
        convert(folder, tmp_path / "job", **flags)
        export(tmp_path / "job", out)
        assert_same_arrays(indexed_tensors(out), tensors)
        assert read_json(out / "config.json")["rope_theta"] == 321

    @pytest.mark.parametrize(
        ("change", "warning"),
        [
            ({"hidden_act": "gelu"}, "hidden_act=gelu, but PaddleNLP computes"),
            ({"rope_parameters": {"rope_type": "yarn"}}, "yarn rope scaling"),
        ],
    )
    def test_what_paddlenlp_would_ignore_is_said(self, change, warning, public, out):
        edit_json(public.folder / "config.json", **change)
        report = adapt(public.folder, out, dst_layout="trainer", dry_run=True)
        assert any(warning in line for line in report.notices)

    @pytest.mark.parametrize(
        ("change", "cause"),
        [
            ({"model_type": "falcon"}, "no family says how Paddle spells .* falcon"),
            ({"quantization_config": {"bits": 4}}, "is quantised"),
        ],
    )
    def test_an_unknown_form_can_be_seen_but_not_converted(self, change, cause, public, out):
        folder, tensors = public
        edit_json(folder / "config.json", **change)
        assert peek(folder).tensor_count == len(tensors)
        with pytest.raises(InputError, match=cause):
            adapt(folder, out, dst_layout="trainer")

    def test_weights_in_other_formats_are_not_carried_along(self, public, out):
        (public.folder / "pytorch_model.bin").write_bytes(b"stale")
        convert(public.folder, out, dst_layout="trainer")
        assert not (out / "pytorch_model.bin").exists()


class TestBadIndexes:
    @pytest.fixture
    def sharded(self, public):
        folder, tensors = public
        (folder / "model.safetensors").rename(folder / "model-1.safetensors")
        index = {"weight_map": dict.fromkeys(tensors, "model-1.safetensors")}
        (folder / INDEX).write_text(json.dumps(index))
        return folder

    @pytest.mark.parametrize(
        ("entry", "cause"),
        [
            ({"model.norm.weight": "model-2.safetensors"}, "model-2.safetensors, which is missing"),
            ({"model.norm.weight": "../outside.safetensors"}, "a path outside the folder"),
            ({"model.norm.weight": "C:\\outside.safetensors"}, "a path outside the folder"),
            ({"lm_head.weight": "model-1.safetensors"}, "which does not hold it"),
            ({"model.norm.weight": 7}, "no weight_map from keys to file names"),
        ],
    )
    def test_a_bad_entry(self, entry, cause, sharded, out):
        shutil.copy(sharded / "model-1.safetensors", sharded.parent / "outside.safetensors")
        edit_json(sharded / INDEX, weight_map=read_json(sharded / INDEX)["weight_map"] | entry)
        done = run("adapt", "--src_path", sharded, "--dst_path", out, "--dst_layout", "trainer")
        assert (done.returncode, out.exists()) == (2, False)
        assert cause in " ".join(done.stderr.split())

    def test_a_lone_file_beside_the_index(self, sharded):
        shutil.copy(sharded / "model-1.safetensors", sharded / "model.safetensors")
        with pytest.raises(InputError, match="which loaders prefer"):
            peek(sharded)

    def test_a_truncated_file(self, sharded):
        path = sharded / "model-1.safetensors"
        path.write_bytes(path.read_bytes()[:-1])
        with pytest.raises(InputError, match="runs past the end"):
            peek(sharded)
