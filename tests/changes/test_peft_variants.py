"""What a merge of PEFT's variants refuses, and that verify finds a wrong one.

tests/peers compares the merges themselves with PEFT's.
"""

import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from pp_adaptor import InputError, adapt, verify
from pp_adaptor.changes import dora, lora_extraction, lora_merge, lora_vocabulary
from pp_adaptor.model import values
from tests import decoders
from tests.decoders import noise
from tests.layouts.trainer_files import convert, edit_json, indexed_tensors, read_json

VOCABULARY, HIDDEN, WIDTH, EXPERT_COUNT, RANK = 20, 8, 6, 3, 2
TABLE = "model.embed_tokens.weight"
QUERY = "model.layers.0.self_attn.q_proj"
EXPERTS = "model.layers.0.mlp.experts"


def make_factors(module, outputs, inputs, rank=RANK):
    return {
        f"{module}.lora_A.weight": noise(rank, inputs, seed=1),
        f"{module}.lora_B.weight": noise(outputs, rank, seed=2),
    }


LORA = make_factors(QUERY, HIDDEN, HIDDEN)
GATE_UP = make_factors(f"{EXPERTS}.base_layer", 2 * WIDTH, HIDDEN, EXPERT_COUNT * RANK)
DOWN = make_factors(EXPERTS, HIDDEN, WIDTH, EXPERT_COUNT * RANK)
STACKS = {"target_parameters": ["down_proj", "gate_up_proj"]}
DORA = LORA | {f"{QUERY}.lora_magnitude_vector": noise(HIDDEN, seed=3)}
ROWS = LORA | {"model.embed_tokens.token_adapter.trainable_tokens_delta": noise(2, HIDDEN, seed=4)}
GROWN = LORA | {TABLE: noise(24, HIDDEN, seed=5), "lm_head.weight": noise(24, HIDDEN, seed=6)}


def save_pair(folder, tensors, settings, dtype="float32", more_shapes=None):
    """Saves a base of no known family and an adapter, and returns their folders."""
    shapes = {TABLE: (VOCABULARY, HIDDEN), "lm_head.weight": (VOCABULARY, HIDDEN)}
    shapes[f"{QUERY}.weight"] = (HIDDEN, HIDDEN)
    for number in range(EXPERT_COUNT):
        shapes[f"{EXPERTS}.{number}.gate_proj.weight"] = (WIDTH, HIDDEN)
        shapes[f"{EXPERTS}.{number}.up_proj.weight"] = (WIDTH, HIDDEN)
        shapes[f"{EXPERTS}.{number}.down_proj.weight"] = (HIDDEN, WIDTH)
    shapes |= more_shapes or {}
    weights = {key: noise(*shape, seed=7).astype(dtype) for key, shape in shapes.items()}
    config = dict(model_type="unknown", vocab_size=VOCABULARY, tie_word_embeddings=False)
    base = decoders.save_folder(folder / "base", weights, config)

    adapter = folder / "adapter"
    adapter.mkdir()
    saved = {f"base_model.model.{key}": tensor for key, tensor in tensors.items()}
    save_file(saved, adapter / "adapter_model.safetensors", {"format": "pt"})
    settings = dict(peft_type="LORA", r=RANK, lora_alpha=3) | settings
    (adapter / "adapter_config.json").write_text(json.dumps(settings))
    return base, adapter


@pytest.mark.parametrize(
    ("tensors", "settings", "cause"),
    [
        (DOWN, STACKS, "1 pair.* target_parameters fit"),
        (GATE_UP | DOWN, STACKS | {"r": 4}, "rank 6 in all"),
        (GATE_UP | DOWN, STACKS | {"r": 3}, "experts do not make up"),
        (GATE_UP | DOWN, STACKS | {"r": 1}, "which the source lacks"),
        (DOWN, {"target_parameters": ["other"]}, "nor experts there"),
        (DORA, {}, "use_dora and its lora_magnitude_vector disagree"),
        (DORA | {f"{QUERY}.lora_magnitude_vector": noise(3)}, {"use_dora": True}, "magnitude of"),
        (ROWS, {"trainable_token_indices": [1, 1]}, "list each of them once"),
        (ROWS, {"trainable_token_indices": [1, 2, 3]}, "for 3 rows"),
        (ROWS, {"trainable_token_indices": [1, 20]}, "trained row 20"),
        (LORA | {TABLE: GROWN[TABLE]}, {}, "lacks lm_head.weight at that size"),
        (LORA | make_factors(f"language_model.{QUERY}", HIDDEN, HIDDEN), {}, "both fit"),
        (make_factors("vision_model.layers.0.self_attn.q_proj", 8, 8), {}, "the source lacks"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(tensors, settings, cause, tmp_path):
    base, adapter = save_pair(tmp_path, tensors, settings)
    with pytest.raises(InputError, match=cause):
        adapt(base, tmp_path / "out", merge_lora=adapter, workers=1)


def test_a_key_that_fits_two_weights_is_refused(tmp_path):
    tensors = make_factors("model.language_model.layers.0.self_attn.q_proj", HIDDEN, HIDDEN)
    twin = {f"language_model.{QUERY}.weight": (HIDDEN, HIDDEN)}
    base, adapter = save_pair(tmp_path, tensors, {}, more_shapes=twin)
    with pytest.raises(InputError, match="alike"):
        adapt(base, tmp_path / "out", merge_lora=adapter, workers=1)


@pytest.mark.parametrize("dtype", ["float32", ml_dtypes.bfloat16])
def test_a_dora_has_its_lengths_when_read_in_small_blocks(dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(dora, "_BLOCK_ELEMENTS", 5)
    monkeypatch.setattr(values, "SPAN_BYTES", 64)
    base, adapter = save_pair(tmp_path, DORA, {"use_dora": True}, dtype)
    convert(base, tmp_path / "out", merge_lora=adapter, dtype="float32")
    lengths = np.linalg.norm(indexed_tensors(tmp_path / "out")[f"{QUERY}.weight"], axis=1)
    np.testing.assert_allclose(lengths, abs(DORA[f"{QUERY}.lora_magnitude_vector"]), rtol=1e-6)


@pytest.mark.parametrize("size", [None, 24])
def test_the_config_gets_the_adapters_vocabulary(size, tmp_path):
    base, adapter = save_pair(tmp_path, GROWN, {})
    convert(base, tmp_path / "out", merge_lora=adapter, dst_vocab_size=size)
    assert read_json(tmp_path / "out/config.json")["vocab_size"] == 24
    edit_json(tmp_path / "out/config.json", vocab_size=VOCABULARY)
    assert any("vocab_size" in text for text in verify(base, tmp_path / "out").differences)


def take_rows_of_b_in_blocks(separate):
    def separate_wrongly(stack, a, b, rank):
        return separate(stack, a, b, rank)[0], b.reshape((EXPERT_COUNT, rank, b.shape[1]))

    return separate_wrongly


@pytest.mark.parametrize(
    ("tensors", "settings", "owner", "name", "bug"),
    [
        (GATE_UP | DOWN, STACKS, lora_extraction, "separate_experts", take_rows_of_b_in_blocks),
        (
            DORA,
            {"use_dora": True},
            dora,
            "_sum_squares_of_columns",
            lambda right: lambda *arguments: 1.0001 * right(*arguments),
        ),
        (DORA, {"use_dora": True}, lora_merge, "scale_to_magnitude", lambda _: lambda s, *_: s),
        (
            ROWS,
            {"trainable_token_indices": [7, 2]},
            lora_vocabulary,
            "_replace_rows",
            lambda right: lambda key, table, rows: right(key, table, rows._replace(indices=[2, 7])),
        ),
    ],
    ids=["experts mixed up", "lengths slightly off", "no magnitude", "rows swapped"],
)
def test_verify_has_its_own_arithmetic(tensors, settings, owner, name, bug, tmp_path, monkeypatch):
    base, adapter = save_pair(tmp_path, tensors, settings, ml_dtypes.bfloat16)
    convert(base, tmp_path / "right", merge_lora=adapter)
    monkeypatch.setattr(owner, name, bug(getattr(owner, name)))
    adapt(base, tmp_path / "wrong", merge_lora=adapter, dtype="float32", workers=1)
    assert verify(base, tmp_path / "wrong").differences
