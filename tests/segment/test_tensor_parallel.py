"""Tensor degrees, the vocabulary, replicas and casts, against plain NumPy."""

import json

import numpy as np
import paddle
import pytest
from paddle.amp.auto_cast import need_keep_fp32
from safetensors.numpy import load_file

import pp_adaptor
from pp_adaptor import InputError
from tests.editing import arrays, edit_saved, rank, set_values
from tests.rig.job import Job
from tests.rig.native import native
from tests.support import SAMPLES

GPT = SAMPLES / "gpt_pp4"
BF16 = SAMPLES / "gpt_bf16_pp2_sharding2"
LLAMA = SAMPLES / "llama_mp2_pp2"
WEIGHTS = "model.pdparams"
OPTIMIZER = "model_state.pdopt"
TABLE = "_layers.shared_layers.embed.word_embeddings.weight"
NORM = "_layers.1.input_layernorm.weight"


def test_one_file_has_the_unpipelined_models_keys_and_whole_tensors(tmp_path):
    pp_adaptor.adapt(LLAMA, tmp_path / "t", dst_layout="single")
    whole = arrays(tmp_path / "t/model_state.pdparams")
    parts = [arrays(rank(LLAMA, mp=n, pp=1) / WEIGHTS) for n in (0, 1)]
    gates, ups = zip(*(np.split(p["_layers.3.mlp.gate_up_fused_proj.weight"], 2, 1) for p in parts))
    assert np.array_equal(
        whole["llama.layers.2.mlp.gate_up_fused_proj.weight"], np.hstack([*gates, *ups])
    )
    rows = np.vstack([p["_layers.4.self_attn.o_proj.weight"] for p in parts])
    assert np.array_equal(whole["llama.layers.3.self_attn.o_proj.weight"], rows)
    assert list(whole)[-2:] == ["llama.norm.weight", "lm_head.weight"]
    assert "linear_23.w_0_moment1_0" in arrays(tmp_path / "t/model_state.pdopt")


def test_safetensors_holds_the_same_weights_and_says_what_is_lost(tmp_path):
    pp_adaptor.adapt(GPT, tmp_path / "a.pdparams")
    report = pp_adaptor.adapt(GPT, tmp_path / "b.safetensors")
    np.testing.assert_equal(
        load_file(tmp_path / "b.safetensors"), dict(arrays(tmp_path / "a.pdparams"))
    )
    assert "optimizer state is left out" in report.losses[0]
    assert pp_adaptor.verify(GPT, tmp_path / "b.safetensors").ok


@pytest.mark.parametrize(
    ("size", "said"), [(64, "rows 48 to 63 are zero"), (40, "rows 40 to 47 are dropped")]
)
def test_the_vocabulary_is_padded_or_trimmed_with_its_state(size, said, tmp_path):
    target = tmp_path / "t"
    report = pp_adaptor.adapt(GPT, target, dst_mp=2, dst_vocab_size=size)
    assert said in " ".join(report.notices + report.losses)
    for name, key in ((WEIGHTS, TABLE), (OPTIMIZER, "embedding_0.w_0_moment1_0")):
        before = arrays(rank(GPT, pp=3) / name)[key]
        after = np.vstack([arrays(rank(target, mp=n, pp=3) / name)[key] for n in (0, 1)])
        assert np.array_equal(after, np.pad(before, ((0, 16), (0, 0)))[:size])
    verdict = pp_adaptor.verify(GPT, target)
    assert verdict.ok
    assert "vocabulary" in " ".join(verdict.notes)


def test_like_gives_the_vocabulary_size(tmp_path):
    pp_adaptor.adapt(LLAMA, tmp_path / "like", dst_mp=4, dst_vocab_size=64)
    pp_adaptor.adapt(LLAMA, tmp_path / "t", like=tmp_path / "like")
    assert arrays(rank(tmp_path / "t", pp=1) / WEIGHTS)["_layers.6.lm_head.weight"].shape == (8, 16)


def test_a_padding_rule_prints_the_flag_to_pass(tmp_path):
    pp_adaptor.adapt(GPT, tmp_path / "padded", dst_vocab_size=384)
    report = pp_adaptor.adapt(tmp_path / "padded", tmp_path / "t", dst_mp=2, dry_run=True)
    assert "--dst_vocab_size 512" in " ".join(report.notices)


def add_drift(source, by):
    """Shifts the second mp rank's copy of a norm, and returns the values that it had."""
    with edit_saved(rank(source, mp=1) / WEIGHTS) as state:
        first = state[NORM].numpy()
        set_values(state, NORM, first + np.float32(by))
    return first


def test_a_small_drift_takes_the_first_copy_with_a_notice(sample, tmp_path):
    source = sample("llama_mp2_pp2")
    first = add_drift(source, 0.005)
    report = pp_adaptor.adapt(source, tmp_path / "t", dst_mp=1)
    assert np.array_equal(arrays(rank(tmp_path / "t") / WEIGHTS)[NORM], first)
    assert "1.input_layernorm.weight" in report.losses[0]
    assert pp_adaptor.verify(source, tmp_path / "t").ok


@pytest.mark.parametrize(("choice", "shift"), [("first", 0), ("mean", 0.25)])
def test_a_large_drift_is_refused_unless_told(choice, shift, sample, tmp_path):
    source = sample("llama_mp2_pp2")
    first = add_drift(source, 0.5)
    with pytest.raises(
        InputError, match=r"1.input_layernorm.weight: its copies differ by up to 0.5"
    ):
        pp_adaptor.adapt(source, tmp_path / "t", dst_mp=1)
    pp_adaptor.adapt(source, tmp_path / "t", dst_mp=1, replicas=choice)
    np.testing.assert_allclose(
        arrays(rank(tmp_path / "t") / WEIGHTS)[NORM], first + shift, rtol=1e-6
    )
    assert pp_adaptor.verify(source, tmp_path / "t").ok


def test_each_rank_keeps_its_own_copy_while_mp_stays(sample, tmp_path):
    source = sample("llama_mp2_pp2")
    first = add_drift(source, 0.5)
    pp_adaptor.adapt(source, tmp_path / "t", dst_pp=1)
    assert np.array_equal(
        arrays(rank(tmp_path / "t", mp=1) / WEIGHTS)[NORM], first + np.float32(0.5)
    )


def test_heads_come_from_a_config_or_are_not_checked(tmp_path):
    plan = dict(dst_mp=4, dry_run=True)
    assert "must divide the attention heads" in " ".join(
        pp_adaptor.adapt(LLAMA, tmp_path / "t", **plan).notices
    )
    config = tmp_path / "config.json"
    config.write_text(json.dumps({"num_attention_heads": 6}), "utf-8-sig")
    with pytest.raises(InputError, match="does not divide the 6 attention heads"):
        pp_adaptor.adapt(LLAMA, tmp_path / "t", config=config, **plan)
    with pytest.raises(InputError, match="the 2 key and value heads"):
        pp_adaptor.adapt(LLAMA, tmp_path / "t", num_heads=8, num_kv_heads=2, **plan)


def test_an_uncovered_tensor_is_refused_with_a_family_file_that_works(tmp_path):
    source, _ = native(Job("odd", layers=4))
    with pytest.raises(InputError, match=r"\*.first.weight") as caught:
        pp_adaptor.adapt(source, tmp_path / "t", dst_mp=2)
    draft = str(caught.value).partition("my_model.yaml:\n")[2]
    family = tmp_path / "my_model.yaml"
    family.write_text(draft)
    with pytest.raises(InputError, match=r"line \d+: CHOOSE is none of"):
        pp_adaptor.adapt(source, tmp_path / "t", dst_mp=2, family=family)
    family.write_text(draft.replace("CHOOSE", "replicated"))
    pp_adaptor.adapt(source, tmp_path / "t", dst_mp=2, family=family)
    assert pp_adaptor.verify(source, tmp_path / "t", family=family).ok


def test_a_quantised_weight_is_not_split_by_its_sublayers_rule(tmp_path):
    state = {
        "0.linear1.weight": np.ones((4, 4), "int8"),
        "0.linear2.weight": np.ones((4, 4), "float32"),
    }
    paddle.save({k: paddle.to_tensor(v) for k, v in state.items()}, str(tmp_path / "q.pdparams"))
    with pytest.raises(InputError, match=r"linear1.weight  int8"):
        pp_adaptor.adapt(tmp_path / "q.pdparams", tmp_path / "t", dst_layout="fleet", dst_mp=2)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_cast_starts_from_the_master_weights(dtype, tmp_path):
    pp_adaptor.adapt(BF16, tmp_path / "whole", dst_sharding=1)
    master = arrays(rank(tmp_path / "whole") / OPTIMIZER)["master_weights"]["embedding_0.w_0"]
    pp_adaptor.adapt(BF16, tmp_path / "t", dtype=dtype, weights_only=True)
    assert np.array_equal(arrays(rank(tmp_path / "t") / WEIGHTS)[TABLE], master.astype(dtype))
    assert pp_adaptor.verify(BF16, tmp_path / "t").ok


def test_a_cast_with_the_optimizer_keeps_the_exact_weights_as_masters(tmp_path):
    report = pp_adaptor.adapt(GPT, tmp_path / "t", dtype="bfloat16")
    exact = arrays(rank(GPT) / WEIGHTS)[TABLE]
    state = arrays(rank(tmp_path / "t") / OPTIMIZER)
    assert np.array_equal(state["master_weights"]["embedding_0.w_0"], exact)
    assert "embedding_0.w_0_fp32_master_0_moment1_0" in state
    assert np.array_equal(
        arrays(rank(tmp_path / "t") / WEIGHTS)[TABLE],
        paddle.to_tensor(exact).astype("bfloat16").numpy(),
    )
    assert "rounded to bfloat16" in report.losses[0]


def test_training_in_float16_keeps_the_norms_that_paddle_keeps(tmp_path):
    pp_adaptor.adapt(GPT, tmp_path / "t", dtype="float16")
    weights = arrays(rank(tmp_path / "t") / WEIGHTS)
    with paddle.utils.unique_name.guard():  # The rig's forked ranks inherit the name counters.
        layers = {"linear1": paddle.nn.Linear(2, 2), "norm1": paddle.nn.LayerNorm(2)}
    for key, layer in layers.items():
        expected = "float32" if need_keep_fp32(layer, "float16") else "float16"
        assert weights[f"_layers.1.{key}.weight"].dtype == expected


def test_a_draft_names_a_bare_layer_by_its_entry(tmp_path):
    shapes = {"0.weight": [4], "1.weight": [4, 6], "1.bias": [6]}
    paddle.save({key: paddle.rand(s) for key, s in shapes.items()}, str(tmp_path / "m.pdparams"))
    flags = dict(dst_layout="fleet", dst_mp=2)
    with pytest.raises(InputError) as caught:
        pp_adaptor.adapt(tmp_path / "m.pdparams", tmp_path / "t", **flags)
    draft = str(caught.value).partition("my_model.yaml:\n")[2]
    family = tmp_path / "my_model.yaml"
    family.write_text(draft.replace("CHOOSE", "column"))
    pp_adaptor.adapt(tmp_path / "m.pdparams", tmp_path / "t", family=family, **flags)
    parts = arrays(rank(tmp_path / "t") / WEIGHTS).values()
    assert [part.shape for part in parts] == [(4,), (4, 3), (3,)]


@pytest.mark.slow
@pytest.mark.parametrize(("cast_all", "router"), [(False, "float32"), (True, "bfloat16")])
def test_routers_stay_in_float32_unless_asked(cast_all, router, tmp_path):
    source, _ = native(Job("moe", mp=2, layers=4))
    pp_adaptor.adapt(
        source, tmp_path / "m.pdparams", dtype="bfloat16", cast_all=cast_all, weights_only=True
    )
    dtypes = {
        t.key: t.dtype for t in pp_adaptor.peek(tmp_path / "m.pdparams", tensors=True).tensors
    }
    assert dtypes["llama.layers.3.mlp.gate.weight"] == router
    assert dtypes["llama.layers.3.mlp.experts.0.down_proj.weight"] == "bfloat16"
