"""A config must describe the weights, and verify compares only the settings that matter."""

import json

import pytest

from pp_adaptor import InputError, adapt, verify
from tests import decoders
from tests.layouts.trainer_files import edit_json


@pytest.fixture
def public(tmp_path):
    return decoders.save_folder(tmp_path / "public", decoders.published(), decoders.config())


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (dict(hidden_size=32), "hidden_size is 32, but the weights have 20"),
        (dict(intermediate_size=48), "intermediate_size is 48, but the weights have 24"),
        (dict(head_dim=16), "their size is 64, but the weights have 32"),
        (dict(model_type="qwen3"), "has self_attn.q_norm, but this one has not"),
    ],
)
def test_the_config_of_another_model_is_refused(changes, cause, public, tmp_path):
    adapt(public, tmp_path / "job", dst_layout="flex", dst_library="paddleformers")
    (tmp_path / "job/pp-adapt.json").unlink()
    other = tmp_path / "other.json"
    other.write_text(json.dumps(decoders.config(**changes)))
    with pytest.raises(InputError, match=cause):
        adapt(tmp_path / "job", tmp_path / "out", dst_layout="huggingface", config=other)


def test_verify_compares_only_settings_that_change_results(public, tmp_path):
    adapt(public, tmp_path / "copy", max_shard_size="4kB")
    edit_json(public / "config.json", fd_fallback=False)
    assert verify(public, tmp_path / "copy").ok
    edit_json(public / "config.json", rope_theta=5)
    assert not verify(public, tmp_path / "copy").ok
    assert verify(public, tmp_path / "copy", weights_only=True).ok
