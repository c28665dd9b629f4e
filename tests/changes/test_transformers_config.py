"""An export's config says what the source's said, and follows what a conversion changes."""

import json

import pytest

from pp_adaptor import InputError, adapt, verify
from tests import decoders
from tests.layouts.trainer_files import convert, edit_json, read_json

SCALED = {"rope_type": "linear", "factor": 8.0}


@pytest.fixture
def exported(sample, tmp_path):
    def export(settings, **flags):
        source = sample("formers/qwen3/tp2")
        edit_json(source / "config.json", **settings)
        convert(source, tmp_path / "out", dst_layout="huggingface", **flags)
        return read_json(tmp_path / "out/config.json")

    return export


def test_unknown_keys_stay_and_the_librarys_own_go(exported):
    config = exported({"my_setting": [1, 2], "tensor_model_parallel_size": 2})
    assert config["my_setting"] == [1, 2]
    assert not config.keys() & {"tensor_model_parallel_size", "fuse_rms_norm"}


def test_the_nested_rope_settings_outrank_the_flat_ones(exported):
    config = exported({"rope_parameters": SCALED | {"rope_theta": 5e5}, "rope_theta": 1e4})
    assert (config["rope_theta"], config["rope_scaling"]) == (5e5, SCALED)
    assert config["rope_parameters"] == SCALED | {"rope_theta": 5e5}


def test_verify_notices_a_lost_rope_setting(exported, tmp_path):
    exported({"rope_parameters": SCALED | {"rope_theta": 5e5}})
    edit_json(tmp_path / "out/config.json", rope_parameters=SCALED | {"rope_theta": 1e4})
    (tmp_path / "out/pp-adapt.json").unlink()
    (difference,) = verify(tmp_path / "formers_qwen3_tp2", tmp_path / "out").differences
    assert "rope_theta" in difference


def test_it_follows_the_vocabulary_and_the_layers(exported, tmp_path):
    rules = [{"drop": "layers.0"}, {"rename": "layers.1", "to": "layers.0"}]
    (tmp_path / "rules.yaml").write_text(json.dumps({"rules": rules}))
    kinds = {"layer_types": ["sliding_attention", "full_attention"]}
    config = exported(kinds, dst_vocab_size=100, rules=tmp_path / "rules.yaml")
    assert (config["vocab_size"], config["num_hidden_layers"]) == (100, 1)
    assert config["layer_types"] == ["full_attention"]


def test_an_unknown_architecture_is_cast_without_a_family_and_is_not_imported(tmp_path):
    settings = decoders.config("no_such_model", torch_dtype="float32", window=4)
    source = decoders.save_folder(tmp_path / "in", decoders.published(), settings)
    convert(source, tmp_path / "out", dtype="bfloat16", max_shard_size="4kB")
    assert read_json(tmp_path / "out/config.json") == settings | {"torch_dtype": "bfloat16"}
    with pytest.raises(InputError, match="no_such_model") as refusal:
        adapt(source, tmp_path / "job", dst_layout="flex")
    assert "llama" not in str(refusal.value)


def test_an_export_names_its_type_as_torch_dtype_alone(exported):
    config = exported({"dtype": "float32", "vision_config": {"dtype": "float16"}}, dtype="bfloat16")
    assert config["torch_dtype"] == "bfloat16"
    assert "dtype" not in config
    assert config["vision_config"] == {"torch_dtype": "bfloat16"}


@pytest.mark.parametrize(
    ("outer_keys", "nested_key", "written_key"),
    [
        (["dtype", "torch_dtype"], "dtype", "torch_dtype"),
        (["torch_dtype"], "dtype", "torch_dtype"),
        (["dtype"], "dtype", "dtype"),
    ],
)
def test_a_cast_reaches_nested_configs_and_never_writes_both_keys(
    outer_keys, nested_key, written_key, tmp_path
):
    plain = decoders.config("no_such_model")
    types = dict.fromkeys(outer_keys, "float32") | {"text_config": {nested_key: "float32"}}
    source = decoders.save_folder(tmp_path / "in", decoders.published(), plain | types)
    convert(source, tmp_path / "out", dtype="bfloat16")
    expected = {written_key: "bfloat16", "text_config": {written_key: "bfloat16"}}
    assert read_json(tmp_path / "out/config.json") == plain | expected
