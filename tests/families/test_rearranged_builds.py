"""Families whose library rearranges tensors. tests/peers has them against the library itself."""

import numpy as np
import pytest

from pp_adaptor import InputError, adapt, peek, verify
from pp_adaptor.conventions.sizes import compute_size
from pp_adaptor.families.catalog import load_family
from tests import decoders
from tests.layouts.trainer_files import (
    assert_same_arrays,
    edit_json,
    published_tensors,
    read_json,
)
from tests.rig import flex

HIDDEN = 10
LAYERS = "model.language_model.layers"
TEXT = dict(
    hidden_size=HIDDEN,
    vocab_size=12,
    num_hidden_layers=2,
    num_attention_heads=8,
    num_key_value_heads=4,
    head_dim=2,
    # The heads of keys and of values differ in width here, as in no published model.
    linear_num_key_heads=2,
    linear_key_head_dim=6,
    linear_num_value_heads=4,
    linear_value_head_dim=2,
    rope_parameters=dict(rope_type="default", rope_theta=500.0, mrope_section=[1, 0, 0]),
)
LINEAR_ATTENTION = {
    "linear_attn.in_proj_qkv.weight": (32, HIDDEN),
    "linear_attn.in_proj_z.weight": (8, HIDDEN),
    "linear_attn.in_proj_b.weight": (4, HIDDEN),
    "linear_attn.in_proj_a.weight": (4, HIDDEN),
    "linear_attn.conv1d.weight": (32, 1, 3),
    "linear_attn.A_log": (4,),
    "linear_attn.norm.weight": (2,),
    "linear_attn.out_proj.weight": (HIDDEN, 8),
}
FULL_ATTENTION = {
    "self_attn.q_proj.weight": (32, HIDDEN),
    "self_attn.k_proj.weight": (8, HIDDEN),
    "self_attn.v_proj.weight": (8, HIDDEN),
    "self_attn.o_proj.weight": (HIDDEN, 16),
}
MLP = {
    "mlp.gate_proj.weight": (12, HIDDEN),
    "mlp.up_proj.weight": (12, HIDDEN),
    "mlp.down_proj.weight": (HIDDEN, 12),
}
OTHERS = {
    "model.visual.blocks.0.attn.qkv.weight": (24, 8),
    "model.visual.blocks.0.attn.qkv.bias": (24,),
    "model.visual.blocks.0.attn.proj.weight": (8, 8),
    "model.language_model.embed_tokens.weight": (12, HIDDEN),
    "model.language_model.norm.weight": (HIDDEN,),
    "lm_head.weight": (12, HIDDEN),
    "mtp.fc.weight": (HIDDEN, 2 * HIDDEN),
    "mtp.pre_fc_norm_embedding.weight": (HIDDEN,),
}


def save_hybrid(folder, shapes=(), model_type="qwen3_5", mlp=MLP, **settings):
    """Saves a Qwen3.5 with a block of each kind, and one for multi-token prediction."""
    blocks = {
        f"{LAYERS}.0": LINEAR_ATTENTION | mlp,
        f"{LAYERS}.1": FULL_ATTENTION | mlp,
        "mtp.layers.0": FULL_ATTENTION | (MLP if mlp is MLP else {}),
    }
    all_shapes = OTHERS | dict(shapes)
    for prefix, block in blocks.items():
        all_shapes |= {f"{prefix}.{key}": shape for key, shape in block.items()}
    noise = np.random.default_rng(0)
    weights = {key: noise.normal(size=shape).astype("float32") for key, shape in all_shapes.items()}
    config = {
        "model_type": model_type,
        "tie_word_embeddings": False,
        "text_config": TEXT | settings,
        "vision_config": {"num_heads": 4},
    }
    return decoders.save_folder(folder, weights, config)


@pytest.fixture
def hybrid(tmp_path):
    return save_hybrid(tmp_path / "hybrid")


def import_job(source, target, tp, **flags):
    adapt(source, target, dst_layout="flex", dst_mp=tp, **flags)
    return target


def test_each_rank_has_its_heads_of_every_section(hybrid, tmp_path):
    job = import_job(hybrid, tmp_path / "job", tp=2)
    published = published_tensors(hybrid)
    qkv, *others = (
        published[f"{LAYERS}.0.linear_attn.in_proj_{name}.weight"] for name in ("qkv", *"zba")
    )
    sections = [*np.split(qkv, [12, 24]), *others]
    expected = np.concatenate([np.split(part, 2)[rank] for rank in (0, 1) for part in sections])
    found = flex.load_whole(job / "model_state")[f"{LAYERS}.0.self_attn.in_proj.weight"]
    np.testing.assert_array_equal(found, expected.T)
    assert verify(hybrid, job).differences == []


def test_a_change_of_tp_gives_what_an_import_at_that_tp_does(hybrid, tmp_path):
    job = import_job(hybrid, tmp_path / "job", tp=2)
    adapt(job, tmp_path / "changed", dst_mp=1)
    whole = import_job(hybrid, tmp_path / "whole", tp=1)
    flex.assert_same_tensors(tmp_path / "changed" / "model_state", whole / "model_state")
    assert verify(job, tmp_path / "changed").differences == []


def test_optimizer_state_follows_its_weights_to_another_tp(hybrid, tmp_path):
    job = import_job(hybrid, tmp_path / "job", tp=1)
    weights = flex.load_whole(job / "model_state")
    trained = tmp_path / "trained"
    flex.save_whole(trained / "model_state", weights)
    moments = {f"{key}.moment1_0": -array for key, array in weights.items()}
    flex.save_whole(trained / "optimizer_state", moments)

    adapt(trained, tmp_path / "split", dst_mp=2, config=job)

    expected = flex.load_whole(import_job(hybrid, tmp_path / "direct", tp=2) / "model_state")
    found = flex.load_whole(tmp_path / "split" / "optimizer_state")
    assert_same_arrays(found, {f"{key}.moment1_0": -array for key, array in expected.items()})
    assert verify(trained, tmp_path / "split", config=job).differences == []


def test_a_half_precision_job_gets_the_types_that_its_library_builds(hybrid, tmp_path):
    weights = published_tensors(hybrid)
    for key in weights:
        if "linear_attn.norm" not in key:
            weights[key] = weights[key].astype("float16")
    source = decoders.save_folder(tmp_path / "half", weights, read_json(hybrid / "config.json"))
    job = import_job(source, tmp_path / "job", tp=1)
    dtypes = {tensor.key: tensor.dtype for tensor in peek(job, tensors=True).tensors}
    assert dtypes[f"{LAYERS}.0.self_attn.out_norm.weight"] == "float16"
    assert dtypes[f"{LAYERS}.0.self_attn.A_log"] == "float32"
    assert verify(source, job).differences == []


def test_empty_layers_shift_the_blocks_but_not_the_towers(tmp_path):
    source = save_hybrid(tmp_path / "source")
    edit_json(source / "config.json", num_empty_layers_add_in_head=3)
    job = import_job(source, tmp_path / "job", tp=1)
    keys = flex.load_whole(job / "model_state").keys()
    assert f"{LAYERS}.5.transformer_layer.mlp.down_proj.weight" in keys
    assert "model.vision_model.layers.0.self_attn.qkv_proj.bias" in keys
    adapt(job, tmp_path / "back", dst_layout="huggingface")
    assert_same_arrays(published_tensors(tmp_path / "back"), published_tensors(source))
    assert verify(job, tmp_path / "back").differences == []


def test_the_job_gets_the_settings_that_its_tensors_need(hybrid, tmp_path):
    job = import_job(hybrid, tmp_path / "job", tp=1)
    settings = read_json(job / "config.json")["text_config"]
    assert settings["attn_output_gate"] is True
    assert settings["mtp_num_hidden_layers"] == 1
    assert settings["rope_parameters"] == TEXT["rope_parameters"]


def test_verify_fails_a_target_that_was_not_rearranged(hybrid, tmp_path):
    family = tmp_path / "family.yaml"
    family.write_text(
        "{name: mistaken, extends: qwen3_5, model_types: qwen3_5, libraries: {paddlefleet: "
        "{rearranged: [{plain: linear_attn.in_proj_z}]}}}"
    )
    job = import_job(hybrid, tmp_path / "job", tp=1, family=family)
    (job / "pp-adapt.json").unlink()
    differences = "\n".join(verify(hybrid, job).differences)
    assert "layers.1.self_attn.q" in differences
    assert "vision_model.layers.0.self_attn.qkv_proj.bias" in differences


def test_a_tp_must_divide_the_heads_of_linear_attention(hybrid, tmp_path):
    with pytest.raises(InputError, match="does not divide the 2 heads of linear_num_key_heads"):
        import_job(hybrid, tmp_path / "job", tp=4)


def test_a_change_of_tp_asks_for_the_config_that_has_the_sections(hybrid, tmp_path):
    job = import_job(hybrid, tmp_path / "job", tp=2)
    (job / "config.json").unlink()
    with pytest.raises(InputError, match=r"linear_num_key_heads\nPass --config"):
        adapt(job, tmp_path / "changed", dst_mp=1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(attn_output_gate=False), "builds other tensors than those of a qwen3_5"),
        (dict(linear_key_head_dim=14), "cannot be parted|do not fit the sizes in the config"),
        (dict(num_hidden_layers=1), "block 1 is no whole layer|one key to several tensors"),
    ],
)
def test_a_config_of_another_model_is_refused(settings, message, tmp_path):
    source = save_hybrid(tmp_path / "source", **settings)
    with pytest.raises(InputError, match=message):
        import_job(source, tmp_path / "job", tp=1)


def test_a_lora_on_a_rearranged_weight_stays_in_its_library(hybrid, tmp_path):
    job = import_job(hybrid, tmp_path / "job", tp=1)
    sublayer = f"{LAYERS}.1.self_attn.qkv_proj"
    factors = {
        f"{sublayer}.lora_A": np.ones((HIDDEN, 2), "float32"),
        f"{sublayer}.lora_B": np.ones((2, 48), "float32"),
    }
    adapter = decoders.save_folder(tmp_path / "adapter", factors, {}, "np")
    (adapter / "config.json").write_text((job / "config.json").read_text())
    (adapter / "model.safetensors.index.json").rename(adapter / "peft_model.safetensors.index.json")
    (adapter / "lora_config.json").write_text('{"r": 2, "lora_alpha": 2}')

    with pytest.raises(InputError, match="holds in an order of its own"):
        adapt(hybrid, tmp_path / "refused", merge_lora=adapter)
    with pytest.raises(InputError, match="holds in an order of its own"):
        adapt(adapter, tmp_path / "refused", dst_layout="peft")
    adapt(job, tmp_path / "merged", merge_lora=adapter)
    before, after = (flex.load_whole(path / "model_state") for path in (job, tmp_path / "merged"))
    key = f"{sublayer}.weight"
    np.testing.assert_allclose(after[key], before[key] + 2, rtol=1e-6)


@pytest.mark.parametrize("width", [3, HIDDEN // 2, HIDDEN])
def test_stacks_are_turned_although_one_may_be_square(width, tmp_path):
    experts = {
        "mlp.gate.weight": (4, HIDDEN),
        "mlp.experts.gate_up_proj": (4, 2 * width, HIDDEN),
        "mlp.experts.down_proj": (4, HIDDEN, width),
    }
    source = save_hybrid(tmp_path / "source", model_type="qwen3_5_moe", mlp=experts)
    job = import_job(source, tmp_path / "job", tp=2, dst_ep=2)
    published = published_tensors(source)
    built = flex.load_whole(job / "model_state")
    for name, stack in (("gate_up_proj", "weight1"), ("down_proj", "weight2")):
        expected = published[f"{LAYERS}.1.mlp.experts.{name}"].swapaxes(1, 2)
        np.testing.assert_array_equal(
            built[f"{LAYERS}.1.mlp.grouped_gemm_experts.{stack}"], expected
        )
    assert verify(source, job).differences == []
    adapt(job, tmp_path / "back", dst_layout="huggingface")
    assert_same_arrays(published_tensors(tmp_path / "back"), published)


def test_a_model_without_tp_is_refused_with_the_reason(tmp_path):
    weights = {"embed.weight": np.ones((12, HIDDEN), "float32")}
    config = {"model_type": "deepseek_v4", "num_hidden_layers": 1}
    source = decoders.save_folder(tmp_path / "source", weights, config)
    with pytest.raises(InputError, match="deepseek_v4 has no tp: its attention"):
        import_job(source, tmp_path / "job", tp=2)


def test_a_formula_reads_nested_settings():
    config = {"text_config": {"a": 6, "b": 2}, "vision_config": {"a": 5}}
    assert compute_size("2 * a / b + vision_config.a", config, "key") == 11
    with pytest.raises(InputError, match="is no whole number"):
        compute_size("vision_config.a / b", config, "key")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("tensors: [{match: a, split: column, widths_from: [a - b]}]", "not numbers and settings"),
        ("tensors: [{match: a, split: replicated, widths_from: [a]}]", "widths cannot go with"),
        ("libraries: {paddle: {rearranged: [{plain: [a, b]}]}}", "must be a single pattern"),
        ("libraries: {paddle: {rearranged: [{plain: a, grid: [1, 2]}]}}", "grid needs three"),
    ],
)
def test_a_malformed_field_is_refused(text, message, tmp_path):
    path = tmp_path / "family.yaml"
    path.write_text(f"name: mine\n{text}")
    with pytest.raises(InputError, match=message):
        load_family(path)


def test_a_job_with_experts_keeps_its_tp_without_a_config(tmp_path):
    experts = {
        "mlp.gate.weight": (4, HIDDEN),
        "mlp.experts.gate_up_proj": (4, 6, HIDDEN),
        "mlp.experts.down_proj": (4, HIDDEN, 3),
    }
    source = save_hybrid(tmp_path / "source", model_type="qwen3_5_moe", mlp=experts)
    job = import_job(source, tmp_path / "job", tp=2, dst_ep=2)
    (job / "config.json").unlink()
    (job / "pp-adapt.json").unlink()
    changed = tmp_path / "changed"
    adapt(job, changed, dst_mp=2, dst_sharding=2, dst_ep=4)
    flex.assert_same_tensors(changed / "model_state", job / "model_state")
    assert verify(job, changed).differences == []


def test_a_published_model_is_edited_as_in_0_2_0(hybrid, tmp_path):
    rules = tmp_path / "rules.yaml"
    rules.write_text("rules: [{drop: visual}]")
    edited = tmp_path / "edited"
    adapt(hybrid, edited, dst_layout="huggingface", rules=rules, dtype="float16")
    expected = {
        key: array.astype("float16")
        for key, array in published_tensors(hybrid).items()
        if "visual" not in key
    }
    assert_same_arrays(published_tensors(edited), expected)
    assert verify(hybrid, edited).differences == []


@pytest.mark.parametrize("use_rmsnorm", [True, False])
def test_ernie_vl_keeps_its_kind_of_norm(use_rmsnorm, tmp_path):
    weights = decoders.published() | {
        "vision_model.ln.weight": decoders.noise(4),
        "model.resampler_model.mlp.weight": decoders.noise(decoders.HIDDEN, 4),
    }
    config = decoders.config("ernie4_5_moe_vl", use_rmsnorm=use_rmsnorm, use_recompute_moe=True)
    source = decoders.save_folder(tmp_path / "source", weights, config)
    resized = tmp_path / "resized"
    adapt(source, resized, dst_layout="huggingface", dst_vocab_size=64)
    assert read_json(resized / "config.json")["use_rmsnorm"] is use_rmsnorm
    assert verify(source, resized).differences == []
    edit_json(resized / "config.json", use_rmsnorm=not use_rmsnorm)
    assert "use_rmsnorm" in str(verify(source, resized).differences)
