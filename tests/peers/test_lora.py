"""A merged or exported LoRA gives the logits that it gave in the library that made it."""

import json

import numpy as np
import pytest

from pp_adaptor import adapt, verify

CLOSE = {"rtol": 0, "atol": 2e-4}
EVERY_LINEAR = [".*(qkv|q|v|o|up_gate|gate_up|gate|up|down)_proj"]
# Each case is a model, the tensor degree and the LoRA's settings.
FORMERS_CASES = [
    ("qwen3", 1, {}),
    ("qwen3", 2, {"rslora": True}),
    ("qwen3 square", 2, {}),
    ("qwen3 tied biased", 2, {"trainable_modules": [".*qkv_proj.bias", ".*input_layernorm.*"]}),
    ("qwen3 tied", 1, {"trainable_modules": [".*embed_tokens.*"]}),
    ("llama", 2, {}),
    ("phi3", 2, {}),
    ("qwen3_moe", 2, {}),
    ("deepseek_v3", 1, {"target_modules": [".*(q_b|kv_b|o)_proj"]}),
    ("qwen2_5_vl", 1, {"target_modules": [".*language_model.*(qkv|up_gate)_proj"]}),
]
PEFT_CASES = [
    ("qwen3", {"target_modules": ["q_proj", "v_proj", "up_proj", "o_proj"]}),
    ("qwen3 square", {"target_modules": "all-linear", "use_rslora": True}),
    ("llama", {"target_modules": ["k_proj"], "layers_to_transform": [1]}),
    ("phi3", {"target_modules": "all-linear"}),
    ("qwen2", {"target_modules": ["q_proj", "k_proj", "v_proj"], "bias": "lora_only"}),
]
# Paddle's libraries have no such adapters, so these can only be merged.
ONLY_MERGED = [
    ("qwen3 square", {"target_modules": ["embed_tokens", "lm_head"]}),
    ("qwen3", {"target_modules": ["q_proj"], "modules_to_save": ["lm_head", "model.norm"]}),
    ("qwen3", {"target_modules": "all-linear", "alpha_pattern": {"1.mlp.up_proj": 3}}),
    ("llama", {"target_modules": ["q_proj", "v_proj"], "rank_pattern": {"v_proj": 2}}),
    ("qwen2_5_vl", {"target_modules": ["q_proj", "gate_proj"]}),
    ("qwen3 tied", {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "lm_head"]}),
    ("qwen3 tied", {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"]}),
    ("qwen3 tied", {"target_modules": ["embed_tokens", "lm_head"]}),
]


@pytest.fixture
def converted(tmp_path):
    def convert(source, **flags):
        target = tmp_path / f"converted{len(list(tmp_path.iterdir()))}"
        adapt(source, target, **flags)
        verify_flags = {name: flags[name] for name in ("config", "merge_lora") if name in flags}
        assert verify(source, target, **verify_flags).differences == []
        return target

    return convert


@pytest.fixture
def assert_gives(tmp_path):
    """Asks a library for logits, and compares them with those of the adapter's own."""

    def check(peer, *request):
        peer(*request, tmp_path / "actual.npy")
        expected = np.load(tmp_path / "adapter.npy")
        np.testing.assert_allclose(np.load(tmp_path / "actual.npy"), expected, **CLOSE)

    return check


@pytest.mark.parametrize(("model", "tp", "settings"), FORMERS_CASES)
def test_an_adapter_of_paddleformers(
    model, tp, settings, published, formers, transformers, converted, assert_gives, tmp_path
):
    base = published(model)
    adapter = tmp_path / "adapter"
    job = converted(base, dst_layout="flex", dst_library="paddleformers", dst_mp=tp)
    formers(
        "adapt", tp, job, dict(r=3, lora_alpha=5, target_modules=EVERY_LINEAR) | settings, adapter
    )

    for saved in (adapter / "export", adapter / "ranks"):
        assert_gives(transformers, "logits", converted(base, merge_lora=saved))
    assert_gives(formers, "logits", 1, converted(job, merge_lora=adapter / "export", dst_mp=1))
    exported = converted(adapter / "export", dst_layout="peft")
    assert_gives(transformers, "adapted_logits", base, exported)

    both = adapter / "training"
    alpha = 5 * 3**0.5 if settings.get("rslora") else 5
    flags = dict(merge_lora=both, lora_alpha=alpha, config=job, dst_layout="huggingface")
    assert_gives(transformers, "logits", converted(both, **flags))


@pytest.mark.parametrize(("model", "settings"), PEFT_CASES + ONLY_MERGED)
def test_an_adapter_of_peft(
    model, settings, published, formers, transformers, converted, assert_gives, tmp_path
):
    base = published(model)
    adapter = tmp_path / "adapter"
    transformers("adapt", base, json.dumps(dict(r=3, lora_alpha=5) | settings), adapter)
    job = converted(base, dst_layout="flex", dst_library="paddleformers", dst_mp=2)

    assert_gives(transformers, "logits", converted(base, merge_lora=adapter))
    assert_gives(formers, "logits", 2, converted(job, merge_lora=adapter, dst_mp=2))
    if (model, settings) in PEFT_CASES:
        flags = dict(dst_layout="unified", dst_library="paddleformers", config=base)
        assert_gives(formers, "adapted_logits", 1, converted(job), converted(adapter, **flags))


@pytest.mark.parametrize("variant", ["llama --fused", "llama", "gpt", "gpt --fused"])
def test_an_adapter_of_paddlenlp(variant, library, transformers, converted, assert_gives, tmp_path):
    family, *flags = variant.split()
    base = tmp_path / "base"
    adapter = tmp_path / "adapter"
    library(family, "make", family, base, *flags)
    library(family, "adapt", base, adapter)

    merged = converted(base, merge_lora=adapter)
    assert_gives(library, family, "logits", merged)
    published = converted(base, dst_layout="huggingface")
    assert_gives(transformers, "logits", converted(published, merge_lora=adapter))
    exported = converted(adapter, dst_layout="peft")
    assert_gives(transformers, "adapted_logits", published, exported)
    assert_gives(library, family, "logits", converted(base, merge_lora=exported))

    again = converted(published, dst_layout="trainer")
    back = converted(exported, dst_layout="trainer", config=published)
    assert_gives(library, family, "adapted_logits", again, back)
    for_the_first_base = converted(exported, dst_layout="trainer", config=base)
    assert_gives(library, family, "adapted_logits", base, for_the_first_base)
