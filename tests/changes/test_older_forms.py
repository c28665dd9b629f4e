"""ERNIE's pre-training saves and PaddleMIX's Qwen2.5-VL, in the forms that their code holds."""

import json
import pickle

import numpy as np
import pytest

from pp_adaptor import InputError, adapt, diff, peek, verify
from tests import decoders
from tests.decoders import HIDDEN, noise
from tests.layouts.trainer_files import (
    NAMES,
    assert_same_arrays,
    convert,
    edit_json,
    published_tensors,
    read_json,
)
from tests.rig import flex

EXPERTS = 4
EXPERT_WIDTH = 6
BIAS = "model.layers.1.mlp.moe_statics.e_score_correction_bias"
ERNIE_CONFIG = decoders.config(
    "ernie",
    rope_reorder=False,
    moe_num_experts=EXPERTS,
    moe_intermediate_size=EXPERT_WIDTH,
    num_experts_per_tok=8,
    moe_use_aux_free=False,
)


def published_ernie():
    """Returns an ERNIE 4.5 whose second layer has experts, as transformers has it."""
    weights = {key: a for key, a in decoders.published().items() if "layers.1.mlp" not in key}
    weights["model.layers.1.mlp.gate.weight"] = noise(EXPERTS, HIDDEN)
    for number in range(EXPERTS):
        for seed, name in enumerate(["gate", "up", "down"]):
            weight = noise(EXPERT_WIDTH, HIDDEN, seed=10 * number + seed)
            key = f"model.layers.1.mlp.experts.{number}.{name}_proj.weight"
            weights[key] = weight.T if name == "down" else weight
    return weights


def select_tp_part(key, array, tp):
    """Returns one of two tp ranks' part of a weight that is still as transformers has it."""
    if "experts" in key or "norm" in key or "mlp.gate." in key:
        return array
    return np.split(array, 2, axis=1 if "o_proj" in key or "down_proj" in key else 0)[tp]


def hold_on_rank(expert_rank=None, tp=None, is_local=True):
    """Returns what one rank of a pre-training job holds, with half of the experts or all."""
    weights = {}
    for key, array in published_ernie().items():
        if "experts" in key and expert_rank is not None:
            number = int(key.split(".")[5])
            if number // 2 != expert_rank:
                continue
            if is_local:
                key = key.replace(f"experts.{number}", f"experts.{number % 2}")
        if tp is not None:
            array = select_tp_part(key, array, tp)
        weights[key] = array.T if "mlp.gate." in key else array
    return decoders.fused(weights, decoders.side_by_side, root="ernie")


def save_ranks(folder, weights_by_suffix, **settings):
    folder.mkdir()
    for suffix, weights in weights_by_suffix.items():
        state = {key: np.ascontiguousarray(array) for key, array in weights.items()}
        state[NAMES] = {key: f"linear_{number}.w_0" for number, key in enumerate(weights)}
        (folder / f"model_state{suffix}.pdparams").write_bytes(pickle.dumps(state, protocol=4))
    (folder / "config.json").write_text(json.dumps(ERNIE_CONFIG | settings))
    return folder


def assert_is_published_ernie(folder):
    zeros = np.zeros((1, EXPERTS), "float32")
    assert_same_arrays(published_tensors(folder), published_ernie() | {BIAS: zeros})


def test_a_pretraining_save_becomes_ernie4_5_moe(tmp_path):
    source = save_ranks(tmp_path / "job", {"": hold_on_rank()})
    convert(source, tmp_path / "out", dst_layout="huggingface")
    assert_is_published_ernie(tmp_path / "out")
    config = read_json(tmp_path / "out/config.json")
    assert config["architectures"] == ["Ernie4_5_MoeForCausalLM"]
    assert config["model_type"] == "ernie4_5_moe"
    # The job has computed with its own defaults, which are not those of transformers.
    assert (config["moe_k"], config["moe_layer_interval"], config["rope_theta"]) == (2, 2, 10000)
    assert "num_experts_per_tok" not in config


def test_a_trained_router_bias_is_kept(tmp_path):
    weights = hold_on_rank() | {BIAS.replace("model", "ernie"): noise(1, EXPERTS)}
    source = save_ranks(tmp_path / "job", {"": weights}, moe_use_aux_free=True)
    convert(source, tmp_path / "out", dst_layout="huggingface")
    np.testing.assert_array_equal(published_tensors(tmp_path / "out")[BIAS], noise(1, EXPERTS))


@pytest.mark.parametrize(
    ("suffix", "is_split", "is_local", "flags"),
    [
        (".moe0{0}", False, True, {}),
        (".tp0{0}", True, True, {"src_experts": "local"}),
        (".tp0{0}", True, False, {}),
        (".tp0{0}_moe_sharding0{0}", True, True, {}),
    ],
)
def test_the_ranks_experts_are_numbered_through(suffix, is_split, is_local, flags, tmp_path):
    ranks = {
        suffix.format(rank): hold_on_rank(rank, rank if is_split else None, is_local)
        for rank in range(2)
    }
    source = save_ranks(tmp_path / "job", ranks)
    adapt(source, tmp_path / "out", dst_layout="huggingface", workers=1, **flags)
    assert verify(source, tmp_path / "out", **flags).differences == []
    assert_is_published_ernie(tmp_path / "out")


def test_more_expert_ranks_than_the_job_recorded_are_refused(tmp_path):
    ranks = {f".tp0{rank}_moe_sharding0{rank}": hold_on_rank() for rank in range(4)}
    source = save_ranks(tmp_path / "job", ranks)
    (source / "model_meta.json").write_text(json.dumps({"parallel_config": {"ep_degree": 2}}))
    with pytest.raises(InputError, match="ep is 2, but there are files for 4"):
        adapt(source, tmp_path / "out", dst_layout="huggingface")


@pytest.mark.parametrize("flags", [{}, {"replicas": "first"}])
def test_experts_of_tp_ranks_are_never_taken_for_copies(flags, tmp_path):
    ranks = {f".tp0{rank}": hold_on_rank(rank, tp=rank) for rank in range(2)}
    source = save_ranks(tmp_path / "job", ranks)
    with pytest.raises(InputError, match="--src_experts local"):
        adapt(source, tmp_path / "out", dst_layout="huggingface", **flags)


@pytest.mark.parametrize("family", [None, "ernie4_5_moe"])
def test_a_rope_over_halves_becomes_one_over_neighbours(family, tmp_path):
    ranks = {f".tp0{rank}": hold_on_rank(rank, rank, is_local=False) for rank in range(2)}
    source = save_ranks(tmp_path / "job", ranks, rope_reorder=True)
    adapt(source, tmp_path / "out", dst_layout="huggingface", family=family)
    assert verify(source, tmp_path / "out", family=family).differences == []
    assert "rope_reorder" not in read_json(tmp_path / "out/config.json")
    exported = published_tensors(tmp_path / "out")
    for key, weight in published_ernie().items():
        if "q_proj" in key or "k_proj" in key:
            heads = weight.reshape(-1, ERNIE_CONFIG["head_dim"], HIDDEN)
            weight = np.stack(np.split(heads, 2, axis=1), axis=2).reshape(weight.shape)
        np.testing.assert_array_equal(exported[key], weight, err_msg=key)

    other_job = save_ranks(tmp_path / "other", ranks, rope_reorder=False)
    adapt(other_job, tmp_path / "unpaired", dst_layout="huggingface")
    (tmp_path / "unpaired/pp-adapt.json").unlink()
    assert "q_proj" in str(verify(source, tmp_path / "unpaired").differences)


@pytest.mark.parametrize("setting", [{"rope_3d": True}, {"scoring_func": "sigmoid"}])
def test_what_transformers_cannot_compute_is_refused(setting, tmp_path):
    source = save_ranks(tmp_path / "job", {"": hold_on_rank()}, **setting)
    with pytest.raises(InputError, match="transformers cannot compute"):
        adapt(source, tmp_path / "out", dst_layout="huggingface")


def test_an_experts_bias_is_refused_since_transformers_would_skip_it(tmp_path):
    weights = hold_on_rank() | {"ernie.layers.1.mlp.experts.0.down_proj.bias": noise(HIDDEN)}
    source = save_ranks(tmp_path / "job", {"": weights})
    with pytest.raises(InputError, match=r"no place for .*down_proj\.bias"):
        adapt(source, tmp_path / "out", dst_layout="huggingface")


def test_a_config_that_is_silent_on_its_rope_is_questioned(tmp_path):
    source = save_ranks(tmp_path / "job", {"": hold_on_rank()})
    config = {key: value for key, value in ERNIE_CONFIG.items() if key != "rope_reorder"}
    (source / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="rope_reorder=false"):
        adapt(source, tmp_path / "out", dst_layout="huggingface", strict=True)


@pytest.mark.parametrize("change", [{"moe_k": 3}, {"num_experts_per_tok": 8}])
def test_verify_finds_another_number_of_chosen_experts(change, tmp_path):
    source = save_ranks(tmp_path / "job", {"": hold_on_rank()})
    adapt(source, tmp_path / "out", dst_layout="huggingface")
    edit_json(tmp_path / "out/config.json", **change)
    assert next(iter(change)) in str(verify(source, tmp_path / "out").differences)


def published_vision_model(is_tied):
    weights = decoders.published()
    if is_tied:
        del weights["lm_head.weight"]
    weights["visual.patch_embed.proj.weight"] = noise(8, 3, 2, 2, 2)
    weights["visual.merger.ln_q.weight"] = noise(8)
    shapes = {"attn.qkv": (24, 8), "attn.proj": (8, 8), "mlp.gate_proj": (12, 8)}
    for name, shape in shapes.items():
        weights[f"visual.blocks.0.{name}.weight"] = noise(*shape)
    return weights


@pytest.mark.parametrize("is_tied", [False, True])
def test_paddlemix_goes_to_transformers_and_to_paddleformers(is_tied, tmp_path):
    weights = published_vision_model(is_tied)
    config = decoders.config("qwen2_5_vl", tie_word_embeddings=is_tied)
    published = decoders.save_folder(tmp_path / "published", weights, config)
    turned = {
        key: array.T if array.ndim == 2 and "embed_tokens" not in key else array
        for key, array in weights.items()
    }
    source = decoders.save_folder(tmp_path / "mix", turned, config, "np")
    assert peek(source).library == "paddlemix"
    assert peek(published).library == "transformers"

    convert(source, tmp_path / "exported", dst_layout="huggingface")
    assert_same_arrays(published_tensors(tmp_path / "exported"), weights)

    for_formers = {"dst_layout": "flex", "dst_library": "paddleformers", "dst_mp": 2}
    convert(source, tmp_path / "moved", **for_formers)
    convert(published, tmp_path / "imported", **for_formers)
    flex.assert_same_tensors(tmp_path / "moved/model_state", tmp_path / "imported/model_state")
    assert peek(tmp_path / "moved").library == "paddleformers"


def test_a_pretraining_save_is_compared_with_its_export_in_either_order(tmp_path):
    job = save_ranks(tmp_path / "job", {"": hold_on_rank()})
    export = tmp_path / "export"
    adapt(job, export, dst_layout="huggingface")
    for pair in [(job, export), (export, job)]:
        assert {tensor.max_difference for tensor in diff(*pair).tensors} == {0}


def test_nothing_is_imported_into_a_pretraining_job(tmp_path):
    weights = hold_on_rank() | {BIAS.replace("model", "ernie"): noise(1, EXPERTS)}
    job = save_ranks(tmp_path / "job", {"": weights}, moe_use_aux_free=True)
    export = tmp_path / "export"
    adapt(job, export, dst_layout="huggingface")
    for source, example in [(job, export), (export, job)]:
        with pytest.raises(InputError, match="nothing can be imported into it"):
            adapt(source, tmp_path / "refused", like=example)
    adapt(export, tmp_path / "imported", dst_layout="flex", family="ernie4_5_moe")

    (export / "pp-adapt.json").unlink()  # It is now like any published model.
    with pytest.raises(InputError, match="holds qkv_proj in another order"):
        adapt(export, tmp_path / "refused", like=job)
