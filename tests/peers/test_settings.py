"""Sets each config key off its default, and compares the logits of the libraries that read it.

A conversion must either keep the logits and give no warning, or change them and name the key.
"""

import json
import shutil
from functools import cache
from typing import NamedTuple

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from pp_adaptor import adapt, verify
from tests.advice import warnings_of
from tests.layouts.trainer_files import read_json
from tests.peers.conftest import ignored_by_transformers
from tests.peers.formers_configs import NO_HEAD_DIM, SIZES, config_of

TOLERANCE = 2e-4
LAYOUTS = {"paddleformers": "flex", "paddlenlp": "trainer"}
ABSENT = object()
FULL = "full_attention"
SLIDING = "sliding_attention"
ORIGINAL = "original_max_position_embeddings"
ONLY_IN_PADDLENLP = {
    "mixtral": SIZES | NO_HEAD_DIM | dict(num_local_experts=4, num_experts_per_tok=2),
    "gpt2": dict(
        vocab_size=96,
        hidden_size=96,
        n_embd=96,
        n_layer=2,
        n_head=4,
        n_positions=64,
        tie_word_embeddings=True,
    ),
}

LINEAR = dict(rope_type="linear", factor=4.0)
DYNAMIC = dict(rope_scaling=dict(rope_type="dynamic", factor=4.0), max_position_embeddings=8)
LLAMA3 = dict(factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **{ORIGINAL: 16})
YARN = {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 16}  # The configs have 64 positions.
LONGER_YARN = YARN | {ORIGINAL: 64}  # as Qwen's instructions for long texts have it
LONGROPE = dict(rope_type="longrope", short_factor=[1.0, 1.5, 2.0, 2.5], long_factor=[3.0] * 4)
NESTED = dict(rope_parameters=LINEAR | dict(rope_theta=300.0))
WINDOW = dict(use_sliding_window=True, sliding_window=4, max_window_layers=1)
NO_WINDOW = WINDOW | dict(use_sliding_window=False)
NUMBERS = dict(rms_norm_eps=1e-2, rope_theta=300.0)
COMMON = NUMBERS | dict(hidden_act="gelu")
SCALED = COMMON | dict(rope_scaling=LINEAR)
ROUTING = dict(num_experts_per_tok=3, norm_topk_prob=False)
GROUPS = ROUTING | dict(n_group=3, topk_group=2, routed_scaling_factor=3.0)
NO_DEFAULTS = dict(rms_norm_eps=ABSENT, rope_theta=ABSENT)
MROPE = dict(mrope_section=[1, 1, 2])


class Case(NamedTuple):
    """A case has config settings, and the key that each direction must warn of, if any."""

    model_type: str
    name: str
    settings: dict
    import_warns_of: str = ""
    export_warns_of: str = ""


FORMERS_CASES = [
    Case("llama", "shared", SCALED | dict(pretraining_tp=2, sliding_window=4)),
    Case("llama", "dynamic", DYNAMIC),
    Case("llama", "llama3", dict(rope_scaling=LLAMA3 | dict(type="llama3"))),
    Case("llama", "yarn", dict(rope_scaling=YARN | dict(beta_fast=8.0, attention_factor=1.5))),
    Case("llama", "longrope", dict(rope_scaling=LONGROPE | {"factor": 2.0, ORIGINAL: 8})),
    Case("llama", "nested", NESTED),
    Case("llama", "two_keys", dict(rope_scaling_type="linear", rope_scaling_factor=4.0)),
    Case("llama", "two_spellings", NESTED | dict(rope_scaling=YARN), "rope_scaling"),
    Case("llama", "fuse_swiglu", COMMON | dict(fuse_swiglu=True), "hidden_act"),
    Case("qwen2", "shared", SCALED | WINDOW),
    Case("qwen2", "longer_yarn", dict(rope_scaling=LONGER_YARN)),
    Case("qwen3", "shared", SCALED | WINDOW | dict(layer_types=[SLIDING, FULL])),
    Case("qwen3", "longer_yarn", dict(rope_scaling=LONGER_YARN)),
    Case("qwen2_moe", "shared", SCALED | ROUTING | NO_WINDOW),
    Case("qwen2_moe", "window", WINDOW, "sliding_window"),
    Case("qwen2_moe", "listed", WINDOW | dict(layer_types=[FULL, SLIDING]), "sliding_window"),
    Case("qwen3_moe", "shared", SCALED | GROUPS | NO_WINDOW),
    Case("qwen3_moe", "window", WINDOW),
    Case("qwen3_moe", "listed", WINDOW | dict(layer_types=[FULL, SLIDING])),
    Case("qwen3_next", "shared", NUMBERS | ROUTING | dict(partial_rotary_factor=0.5)),
    Case("qwen3_next", "activation", COMMON, "hidden_act", "hidden_act"),
    Case("qwen3_next", "unread", dict(routed_scaling_factor=3.0, scoring_func="sigmoid")),
    Case("glm4_moe", "shared", SCALED | GROUPS | dict(partial_rotary_factor=0.25)),
    Case("glm4_moe", "unread", dict(scoring_func="softmax", topk_method="greedy") | WINDOW),
    Case(
        "glm4_moe",
        "nested",
        dict(rope_parameters=LINEAR | dict(rope_theta=300.0, partial_rotary_factor=1.0)),
    ),
    Case("deepseek_v3", "shared", GROUPS | dict(rope_theta=300.0, hidden_act="gelu")),
    Case("deepseek_v3", "unread", dict(scoring_func="softmax", topk_method="greedy")),
    Case("deepseek_v3", "defaults", dict(routed_scaling_factor=ABSENT, norm_topk_prob=ABSENT)),
    Case("deepseek_v3", "eps", dict(rms_norm_eps=1e-2), "rms_norm_eps", "rms_norm_eps"),
    Case("deepseek_v3", "interleave", dict(rope_interleave=False), "rope_interleave"),
    Case(
        "deepseek_v3", "mscale", dict(max_position_embeddings=256), export_warns_of="rope_scaling"
    ),
    Case(
        "gpt_oss", "shared", NUMBERS | dict(sliding_window=4, rope_scaling=YARN | dict(factor=2.0))
    ),
    Case("gpt_oss", "no_scaling", dict(rope_scaling=None)),
    Case("gpt_oss", "default_scaling", {}),
    Case("gpt_oss", "limit", dict(swiglu_limit=0.5), "swiglu_limit"),
    Case("gpt_oss", "alpha", dict(swiglu_alpha=1.0), "swiglu_alpha"),
    Case(
        "gemma3_text",
        "shared",
        dict(
            rms_norm_eps=1e-2,
            hidden_activation="silu",
            sliding_window=4,
            query_pre_attn_scalar=5,
            final_logit_softcapping=2.0,
            attn_logit_softcapping=0.5,
        ),
    ),
    Case("gemma3_text", "local", dict(rope_local_base_freq=30.0), "rope_local_base_freq"),
    Case("gemma3_text", "scaled", dict(rope_scaling=LINEAR), "rope_scaling", "rope_scaling"),
    Case(
        "gemma3_text",
        "both_ways",
        dict(use_bidirectional_attention=True),
        "use_bidirectional",
        "use_bidirectional",
    ),
    Case("phi3", "shared", COMMON | dict(sliding_window=4, partial_rotary_factor=0.5)),
    Case("phi3", "longrope", {"rope_scaling": LONGROPE, ORIGINAL: 8}),
    Case("phi3", "factor", {"rope_scaling": LONGROPE | dict(factor=2.0), ORIGINAL: 16}),
    Case(
        "phi3",
        "listed",
        dict(sliding_window=4, layer_types=[FULL, SLIDING]),
        export_warns_of="sliding_window",
    ),
    Case("ernie4_5", "shared", SCALED),
    Case("ernie4_5", "nested", NESTED),
    Case("ernie4_5", "defaults", NO_DEFAULTS),
    Case("ernie4_5_moe", "shared", SCALED | dict(moe_k=3)),
    Case("ernie4_5_moe", "sigmoid", dict(scoring_func="sigmoid"), "scoring_func", "scoring_func"),
    Case("qwen2_5_vl", "shared", COMMON | WINDOW),
    Case("qwen2_5_vl", "longer_yarn", dict(rope_scaling=LONGER_YARN | MROPE)),
    Case("paddleocr_vl", "shared", COMMON | dict(rope_scaling=LINEAR | MROPE)),
    Case("paddleocr_vl", "defaults", NO_DEFAULTS),
]
PADDLENLP_CASES = [
    Case(
        "llama",
        "shared",
        NUMBERS | dict(hidden_act="swish", rope_scaling=LINEAR | dict(factor=1.0)),
    ),
    Case("llama", "activation", dict(hidden_act="gelu"), "hidden_act"),
    Case("llama", "linear", dict(rope_scaling=LINEAR)),
    Case("llama", "two_keys", dict(rope_scaling_type="linear", rope_scaling_factor=4.0)),
    Case("llama", "llama3", dict(rope_scaling=LLAMA3 | dict(rope_type="llama3"))),
    Case("llama", "llama3_as_type", dict(rope_scaling=LLAMA3 | dict(type="llama3"))),
    Case("llama", "yarn", dict(rope_scaling=YARN), "rope_scaling"),
    Case("llama", "nested", NESTED),
    Case("qwen2", "shared", COMMON | WINDOW | dict(max_window_layers=2)),
    Case("qwen2", "window", WINDOW | dict(layer_types=[FULL, SLIDING]), "sliding_window"),
    Case("qwen2", "linear", dict(rope_scaling=LINEAR), "rope_scaling"),
    Case("qwen2", "two_keys", dict(rope_scaling_type="ntk", rope_scaling_factor=4.0)),
    Case("qwen2_moe", "shared", COMMON | ROUTING | NO_WINDOW),
    Case("qwen2_moe", "normalised", dict(norm_topk_prob=True), "norm_topk_prob"),
    Case("qwen2_moe", "window", ROUTING | WINDOW, "sliding_window"),
    Case("qwen2_moe", "yarn", ROUTING | dict(rope_scaling=YARN), "rope_scaling"),
    Case("qwen2_moe", "defaults", ROUTING | NO_DEFAULTS),
    Case("mixtral", "shared", COMMON | dict(num_experts_per_tok=3, sliding_window=64)),
    Case("mixtral", "window", dict(sliding_window=4), "sliding_window"),
    Case("mixtral", "linear", dict(rope_scaling=LINEAR), "rope_scaling"),
    Case("gpt2", "shared", dict(activation_function="gelu_pytorch_tanh")),
    Case("gpt2", "activation", dict(activation_function="relu"), "activation_function"),
    Case("gpt2", "eps", dict(layer_norm_epsilon=1e-2), "layer_norm_epsilon"),
    Case("gpt2", "unscaled", dict(scale_attn_weights=False), "scale_attn_weights"),
    Case("gpt2", "by_layer", dict(scale_attn_by_inverse_layer_idx=True), "inverse_layer_idx"),
]
CASES = [
    pytest.param(name, case, id=f"{name}-{case.model_type}-{case.name}")
    for name, cases in (("paddleformers", FORMERS_CASES), ("paddlenlp", PADDLENLP_CASES))
    for case in cases
]
# Each move is the old library, the new one, the case, and the key that must be warned of, if any.
MOVES = [
    ("paddlenlp", "paddleformers", Case("llama", "ignored", SCALED), ""),
    ("paddlenlp", "paddleformers", Case("qwen2_moe", "ignored", WINDOW | NESTED), ""),
    (
        "paddlenlp",
        "paddleformers",
        Case("llama", "two_keys", dict(rope_scaling_type="linear", rope_scaling_factor=4.0)),
        "",
    ),
    ("paddleformers", "paddlenlp", Case("llama", "linear", NESTED), ""),
    ("paddleformers", "paddlenlp", Case("llama", "activation", COMMON), "hidden_act"),
    ("paddleformers", "paddlenlp", Case("qwen2", "window", WINDOW), "sliding_window"),
    ("paddleformers", "paddlenlp", Case("qwen2_moe", "unread", ROUTING | WINDOW), ""),
    ("paddleformers", "paddlenlp", Case("qwen2_moe", "normalised", {}), "norm_topk_prob"),
]


def tiny_config(model_type):
    """Returns a config whose heads divide the hidden size, as PaddleNLP needs."""
    config = ONLY_IN_PADDLENLP.get(model_type) or config_of(model_type)
    if model_type in ("qwen2", "qwen2_moe"):
        config = config | NO_HEAD_DIM
    config = {key: value for key, value in config.items() if key != "head_dim" or value}
    return config | {"model_type": model_type}


@pytest.fixture(scope="module")
def models(transformers, tmp_path_factory):
    """Gives a tiny model in a library's form. Its config is flat, as the published ones are."""

    @cache
    def make(model_type, library):
        folder = tmp_path_factory.mktemp("settings") / "model"
        if library != "transformers":
            source = make(model_type, "transformers")
            adapt(source, folder, dst_layout=LAYOUTS[library], dst_library=library, workers=1)
            (folder / "pp-adapt.json").unlink()  # A job's own checkpoint has no manifest.
            return folder
        config = tiny_config(model_type)
        transformers("make", json.dumps(config), folder)
        config["architectures"] = read_json(folder / "config.json")["architectures"]
        (folder / "config.json").write_text(json.dumps(config))
        weights = folder / "model.safetensors"
        tensors = load_file(weights)
        save_file(tensors | ignored_by_transformers(config, tensors), weights, {"format": "pt"})
        return folder

    return make


def change_config(folder, settings):
    config = read_json(folder / "config.json") | settings
    config = {key: value for key, value in config.items() if value is not ABSENT}
    (folder / "config.json").write_text(json.dumps(config))


@pytest.fixture
def check_conversion(models, transformers, formers, library, tmp_path):
    def compute_logits(folder, builder):
        out = tmp_path / "logits.npy"
        if builder == "transformers":
            transformers("logits", folder, out)
        elif builder == "paddleformers":
            formers("logits", 1, folder, out)
        else:
            library("llama", "logits", folder, out)
        return np.load(out)

    def check(case, old_library, new_library, warns_of):
        source = shutil.copytree(models(case.model_type, old_library), tmp_path / "source")
        change_config(source, case.settings)
        flags = dict(dst_layout="huggingface")
        if new_library != "transformers":
            flags = dict(dst_layout=LAYOUTS[new_library], dst_library=new_library)
        target = tmp_path / "target"
        report = adapt(source, target, workers=1, **flags)

        warnings = warnings_of(report)
        error = np.abs(
            compute_logits(source, old_library) - compute_logits(target, new_library)
        ).max()
        if warns_of:
            assert error > TOLERANCE, "the warning would be a false alarm"
            assert any(warns_of in warning for warning in warnings)
        else:
            assert error < TOLERANCE
            assert warnings == []
            assert verify(source, target).differences == []

    return check


@pytest.mark.parametrize(("builder", "case"), CASES)
def test_an_import_keeps_the_logits_or_names_the_key(builder, case, check_conversion):
    check_conversion(case, "transformers", builder, case.import_warns_of)


@pytest.mark.parametrize(("builder", "case"), CASES)
def test_an_export_keeps_the_logits_or_names_the_key(builder, case, check_conversion):
    check_conversion(case, builder, "transformers", case.export_warns_of)


@pytest.mark.parametrize(
    ("old_library", "new_library", "case", "warns_of"),
    MOVES,
    ids=[f"{old}-{case.model_type}-{case.name}" for old, _, case, _ in MOVES],
)
def test_a_move_keeps_the_logits_or_names_the_key(
    old_library, new_library, case, warns_of, check_conversion
):
    check_conversion(case, old_library, new_library, warns_of)
