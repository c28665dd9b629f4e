"""A PEFT adapter takes the fusions that the config of Paddle's model asks for."""

import json

import pytest

from pp_adaptor import adapt, verify
from pp_adaptor.changes import peft
from tests import decoders
from tests.changes.test_lora import Case, factors, save_adapter
from tests.layouts.trainer_files import convert, read_json, saved_tensors

QKV = "fuse_attention_qkv"
FFN = "fuse_attention_ffn"


def import_adapter(adapter, config, folder):
    """Returns the adapted modules, and what verify finds."""
    path = folder / "paddle.json"
    path.write_text(json.dumps(config))
    adapt(adapter, folder / "imported", dst_layout="trainer", dst_library="paddlenlp", config=path)
    tensors, _ = saved_tensors(folder / "imported" / "lora_model_state.pdparams")
    differences = verify(adapter, folder / "imported", config=path).differences
    return {key.split(".")[-2] for key in tensors}, differences


@pytest.mark.parametrize(
    ("flags", "modules"),
    [
        ({}, {"q_proj", "v_proj", "up_proj"}),
        ({QKV: True, FFN: False}, {"qkv_proj", "up_proj"}),
        ({FFN: True}, {"q_proj", "v_proj", "gate_up_fused_proj"}),
        ({QKV: True, FFN: True}, {"qkv_proj", "gate_up_fused_proj"}),
    ],
)
def test_each_flag_fuses_its_own_layers(flags, modules, tmp_path):
    case = Case(tmp_path)
    adapted, differences = import_adapter(case.adapter, decoders.config(**flags), tmp_path)
    assert adapted == modules | {"down_proj"}
    assert differences == []
    convert(case.base, case.out, merge_lora=tmp_path / "imported")
    case.assert_merged(case.out)


@pytest.mark.parametrize(
    ("flags", "modules"),
    [
        ({QKV: True}, {"qkv_proj"}),
        ({QKV: False}, {"q_proj", "k_proj", "v_proj"}),
        ({}, {"q_proj", "k_proj", "v_proj"}),
    ],
)
def test_paddles_gpt_is_fused_only_if_its_config_says_so(flags, modules, tmp_path):
    weights = {f"transformer.h.{n}.attn.c_attn.weight": decoders.noise(48, 16) for n in range(2)}
    adapter = save_adapter(tmp_path / "adapter", factors(weights, ["c_attn"]), fan_in_fan_out=True)
    sizes = {"hidden_size": 16, "num_attention_heads": 4, "num_hidden_layers": 2}
    config = {"model_type": "gpt"} | sizes | flags
    assert import_adapter(adapter, config, tmp_path) == (modules, [])
    assert read_json(tmp_path / "imported" / "config.json").items() >= sizes.items()


def test_verify_rejects_an_adapter_for_layers_that_the_model_lacks(tmp_path, monkeypatch):
    monkeypatch.setattr(peft, "_choose_fused_layers", lambda *_: set())
    config = decoders.config(**{QKV: True})
    _, (difference,) = import_adapter(Case(tmp_path).adapter, config, tmp_path)
    assert "adapts q_proj, v_proj" in difference.replace(" and", ",")
