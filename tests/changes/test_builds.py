"""One architecture in several libraries, judged by PaddleFormers' saves and by NumPy."""

import json

import numpy as np
import pytest

from pp_adaptor import InputError, adapt, peek, verify
from tests import decoders
from tests.layouts.trainer_files import (
    assert_same_arrays,
    convert,
    edit_json,
    published_tensors,
    saved_tensors,
)
from tests.rig import flex
from tests.support import SAMPLES

FORMERS = SAMPLES / "formers"


def load_weights(checkpoint):
    return flex.load_whole(checkpoint / "model_state")


@pytest.mark.parametrize("model", ["qwen3", "qwen3_moe"])
def test_each_way_between_paddleformers_own_saves_gives_its_values(model, tmp_path):
    saves = FORMERS / model
    convert(saves / "hf", tmp_path / "tp2", dst_layout="flex", dst_mp=2)
    flex.assert_same_tensors(tmp_path / "tp2/model_state", saves / "tp2/model_state")
    assert flex.cuts_of(tmp_path / "tp2") == flex.cuts_of(saves / "tp2")

    convert(saves / "tp2", tmp_path / "hf", dst_layout="huggingface")
    expected = {key: a.astype("float32") for key, a in published_tensors(saves / "hf").items()}
    assert_same_arrays(published_tensors(tmp_path / "hf"), expected)


def test_an_import_widens_the_routers_that_the_job_trains_in_float32(tmp_path):
    half = tmp_path / "half"
    adapt(FORMERS / "qwen3_moe/hf", half, dtype="bfloat16", cast_all=True)
    convert(half, tmp_path / "out", dst_layout="flex")
    stored = flex.shapes_and_dtypes(tmp_path / "out/model_state")
    wide = {key for key, (_, dtype) in stored.items() if dtype == "float32"}
    assert wide == {f"model.layers.{n}.mlp.gate.weight" for n in (0, 1)}


@pytest.fixture
def erniekit(tmp_path):
    weights = decoders.fused(decoders.published(), decoders.side_by_side, "ernie")
    return decoders.save_folder(tmp_path / "kit", weights, decoders.config("ernie4_5"), "np")


def test_erniekits_q_k_and_v_are_exported_in_order(erniekit, tmp_path):
    assert peek(erniekit).library == "erniekit"
    convert(erniekit, tmp_path / "out", dst_layout="huggingface")
    assert_same_arrays(published_tensors(tmp_path / "out"), decoders.published())


def test_each_of_erniekits_ranks_has_its_q_then_its_k_then_its_v(erniekit, tmp_path):
    convert(erniekit, tmp_path / "out", dst_layout="trainer", dst_mp=2)
    rank_weights, _ = saved_tensors(tmp_path / "out/model_state.tp01.pdparams")
    parts = (decoders.published()[f"model.layers.1.self_attn.{n}_proj.weight"].T for n in "qkv")
    expected = decoders.side_by_side(*(np.split(part, 2, -1)[1] for part in parts))
    np.testing.assert_array_equal(
        rank_weights["ernie.layers.1.self_attn.qkv_proj.weight"], expected
    )


def test_a_model_moves_from_erniekit_to_paddleformers(erniekit, tmp_path):
    report = convert(erniekit, tmp_path / "out", dst_layout="flex", dst_library="paddleformers")
    assert (report.source_library, report.library) == ("erniekit", "paddleformers")
    expected = decoders.fused(decoders.published(), decoders.by_kv_group)
    assert_same_arrays(load_weights(tmp_path / "out"), expected)


def test_optimizer_state_moves_to_another_library_and_back(tmp_path):
    source = SAMPLES / "trainer/llama_tp2"
    there = tmp_path / "there"
    back = tmp_path / "back"
    convert(source, there, dst_layout="flex", dst_library="paddleformers")
    assert "model.norm.weight.moment1_0" in flex.shapes_and_dtypes(there / "optimizer_state")
    convert(there, back, like=source)
    for name in ("model_state.tp01.pdparams", "optimizer.tp01.pdopt"):
        assert_same_arrays(saved_tensors(back / name)[0], saved_tensors(source / name)[0])


def test_a_library_that_does_not_build_the_family_is_refused_with_those_that_do(tmp_path):
    with pytest.raises(InputError, match="--dst_library paddleformers or paddlefleet"):
        adapt(FORMERS / "qwen3/tp1", tmp_path / "out", dst_library="paddlenlp")


def test_stacked_experts_are_dealt_over_ep_and_come_apart_again(sample, tmp_path):
    source = sample("formers/qwen3_moe/hf")
    stacked = tmp_path / "one"
    on_two_ranks = tmp_path / "two"
    edit_json(source / "config.json", moe_expert_fusion=True)
    convert(source, stacked, dst_layout="flex", dst_library="paddlefleet")
    convert(stacked, on_two_ranks, dst_ep=2, dst_world_size=2)

    given = published_tensors(source)
    key = "model.layers.0.mlp.grouped_gemm_experts.weight2"
    downs = [given[f"model.layers.0.mlp.experts.{n}.down_proj.weight"].T for n in range(4)]
    np.testing.assert_array_equal(load_weights(on_two_ranks)[key], np.concatenate(downs))
    assert {box[0] for k, box in flex.cuts_of(on_two_ranks) if k == key} == {(0, 0), (32, 0)}
    assert (peek(on_two_ranks).degrees["mp"], peek(on_two_ranks).degrees["ep"]) == (1, 2)
    adapt(on_two_ranks, tmp_path / "back", dst_layout="huggingface")
    assert verify(on_two_ranks, tmp_path / "back").ok
    np.testing.assert_array_equal(
        published_tensors(tmp_path / "back")["model.layers.0.mlp.experts.3.down_proj.weight"],
        downs[3].T,
    )


def test_an_export_that_paddleformers_has_left_fused_is_mended(tmp_path):
    weights = decoders.published()
    built = decoders.fused(weights, decoders.by_kv_group)
    left = {key: array for key, array in weights.items() if "1.mlp.gate" not in key}
    del left["model.layers.1.mlp.up_proj.weight"]
    left |= {key: array for key, array in built.items() if "1.mlp.up_gate" in key}
    source = decoders.save_folder(tmp_path / "in", left, decoders.config("ernie4_5"))
    convert(source, tmp_path / "out")
    assert_same_arrays(published_tensors(tmp_path / "out"), weights)


def test_a_save_without_a_config_is_not_announced_as_a_family(sample, tmp_path):
    source = sample("formers/qwen3/tp2")
    (source / "config.json").unlink()
    report = convert(source, tmp_path / "out", dst_mp=1)
    assert (report.family, report.is_family_assumed) == ("qwen3", True)
    assert any("--config" in text for text in report.assumptions)


def test_half_of_a_tensor_that_was_saved_as_the_whole_is_refused(tmp_path):
    weights = {"model.layers.0.self_attn.sinks": decoders.noise(decoders.HEADS // 2)}
    flex.save_whole(tmp_path / "in/model_state", weights)
    (tmp_path / "in/config.json").write_text(json.dumps(decoders.config("gpt_oss")))
    with pytest.raises(InputError, match="sinks has 2 values for 4 heads"):
        adapt(tmp_path / "in", tmp_path / "out", dst_mp=2)
