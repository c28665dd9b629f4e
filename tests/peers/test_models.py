"""The shipped families against the libraries that define their models."""

from pathlib import Path

import numpy as np
import paddle
import pytest
from safetensors.numpy import load_file

from pp_adaptor import adapt, verify
from tests.layouts.trainer_files import assert_same_arrays, indexed_tensors, saved_tensors

MAPPED = [
    "gpt",
    "gpt --fused",
    "llama",
    "llama --fused",
    "llama --fused --tied",
    "llama --set num_key_value_heads=2",
    "qwen2",
    "qwen2 --fused --tied",
    "qwen2_moe",
    "mixtral",
    "deepseek_v2",
    "deepseek_v2 --set q_lora_rank=null",
]
EXPORTABLE = [
    "gpt",
    "gpt --fused",
    "llama --fused",
    "llama --tied",
    'llama --set rope_scaling_type="linear" --set rope_scaling_factor=3.0',
    "qwen2 --fused --tied",
    "qwen2",
    "qwen2_moe --fused --set norm_topk_prob=true",
    "mixtral",
    "ernie4_5 --tied",
    "ernie4_5 --set use_bias=true --set mlp_bias=true",
    "ernie4_5_moe",
]
# Logits are about 4. A wrong gelu, the mildest fault seen, moves them by 7e-4.
CLOSE = {"rtol": 0, "atol": 1e-4}


@pytest.mark.parametrize("variant", MAPPED)
def test_splits_equal_the_librarys(variant, library, tmp_path):
    family, *options = variant.split()
    library(family, "splits", family, tmp_path / "splits.npz", "--degree", "4", *options)
    arrays = np.load(tmp_path / "splits.npz")

    def select_arrays(name):
        return {k.partition("/")[2]: arrays[k] for k in arrays if k.startswith(f"{name}/")}

    paddle.save(select_arrays("whole"), str(tmp_path / "whole.pdparams"))
    flags = {"config": tmp_path / "splits.json", "dst_layout": "trainer", "dst_mp": 4}
    adapt(tmp_path / "whole.pdparams", tmp_path / "out", **flags)
    for rank in range(4):
        arrays_of_rank, _ = saved_tensors(tmp_path / "out" / f"model_state.tp0{rank}.pdparams")
        assert_same_arrays(arrays_of_rank, select_arrays(rank))


@pytest.mark.parametrize("variant", EXPORTABLE)
def test_logits_agree_there_and_back(variant, library, transformers, tmp_path):
    family, *options = variant.split()
    original = tmp_path / "original"
    exported = tmp_path / "exported"
    resaved = tmp_path / "resaved"
    imported = tmp_path / "imported"
    library(family, "make", family, original, *options)
    expected = np.load(f"{original}.npy")
    logits = tmp_path / "logits.npy"

    adapt(original, exported, dst_layout="huggingface", max_shard_size="200kB")
    assert verify(original, exported).differences == []
    transformers("logits", exported, logits)
    np.testing.assert_allclose(np.load(logits), expected, **CLOSE)

    transformers("resave", exported, resaved)
    adapt(resaved, imported, dst_layout="trainer")
    assert verify(resaved, imported).differences == []
    library(family, "logits", imported, logits)
    np.testing.assert_allclose(np.load(logits), expected, **CLOSE)


def test_a_public_model_comes_back_bit_for_bit(transformers, tmp_path):
    public = Path(transformers("download", "HuggingFaceTB/SmolLM2-135M-Instruct"))
    job = tmp_path / "job"
    back = tmp_path / "back"
    adapt(public, job, dst_layout="trainer", dst_mp=3, dst_pp=2)
    assert len(list(job.glob("model_state.tp0[012]_pp0[01].pdparams"))) == 6
    adapt(job, back, dst_layout="huggingface")
    assert_same_arrays(indexed_tensors(back), load_file(public / "model.safetensors"))
    assert (back / "tokenizer.json").read_bytes() == (public / "tokenizer.json").read_bytes()
    for folder, name in ((public, "public.npy"), (back, "back.npy")):
        transformers("logits", folder, tmp_path / name)
    np.testing.assert_array_equal(np.load(tmp_path / "back.npy"), np.load(tmp_path / "public.npy"))


@pytest.mark.parametrize(
    "settings",
    [
        "fuse_attn_ffn=true moe_k=3",
        "num_key_value_heads=2 head_dim=16 rope_reorder=false",
        "fuse_attn_ffn=true num_key_value_heads=2 tie_word_embeddings=true moe_use_aux_free=true "
        "moe_num_shared_experts=2 moe_layer_interval=1 moe_layer_start_index=1",
    ],
)
def test_ernies_pretraining_model_keeps_its_logits(settings, library, transformers, tmp_path):
    options = [f"--set={setting}" for setting in settings.split()]
    library("ernie_pretrain", "pretrain", tmp_path / "job", *options)
    adapt(tmp_path / "job", tmp_path / "out", dst_layout="huggingface")
    assert verify(tmp_path / "job", tmp_path / "out").differences == []
    transformers("logits", tmp_path / "out", tmp_path / "out.npy")
    expected = np.load(tmp_path / "job.npy")
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), expected, **CLOSE)
