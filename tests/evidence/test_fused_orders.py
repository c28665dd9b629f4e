"""A config's model type does not prove the order within a fused weight."""

import json

import paddle
import pytest

from pp_adaptor import InputError, adapt
from tests import decoders
from tests.rig import flex

WEIGHTS = decoders.fused(decoders.published(), decoders.by_kv_group)
CONFIG = decoders.config("ernie4_5")
CHANGES_THAT_READ_THE_ORDER = {
    "export": dict(dst_layout="huggingface"),
    "tensor degree": dict(dst_layout="flex", dst_mp=2),
    "library": dict(dst_layout="flex", dst_library="erniekit"),
}


def save_own_model(folder, config=CONFIG):
    """Saves one file with keys that any code could have, and a config that is passed apart."""
    tensors = {key: paddle.to_tensor(array.copy()) for key, array in WEIGHTS.items()}
    paddle.save(tensors, str(folder / "own" / "weights.pdparams"))
    (folder / "published.json").write_text(json.dumps(config))
    return dict(src_path=folder / "own" / "weights.pdparams", config=folder / "published.json")


def assumed_sublayers(report):
    return [line.split()[1] for line in report.assumptions if line.startswith("each ")]


@pytest.mark.parametrize("change", CHANGES_THAT_READ_THE_ORDER)
def test_the_order_is_assumed_where_no_library_shows(change, tmp_path):
    options = save_own_model(tmp_path) | CHANGES_THAT_READ_THE_ORDER[change]
    with pytest.raises(InputError, match="each qkv_proj holds"):
        adapt(dst_path=tmp_path / "t", strict=True, **options)
    report = adapt(dst_path=tmp_path / "t", **options)
    assert assumed_sublayers(report) == ["qkv_proj", "up_gate_proj"]


def test_a_version_key_in_a_config_that_is_passed_apart_proves_nothing(tmp_path):
    options = save_own_model(tmp_path, CONFIG | {"paddleformers_version": "1.2.0"})
    report = adapt(dst_path=tmp_path / "t", dst_layout="huggingface", **options)
    assert assumed_sublayers(report) == ["qkv_proj", "up_gate_proj"]


@pytest.mark.parametrize("word", [dict(family="ernie4_5"), dict(src_library="paddleformers")])
def test_the_users_word_settles_it_for_later_conversions_too(word, tmp_path):
    options = save_own_model(tmp_path)
    adapt(dst_path=tmp_path / "first", dst_layout="flex", dst_mp=2, strict=True, **options, **word)
    report = adapt(
        tmp_path / "first", tmp_path / "second", dst_layout="huggingface", config=options["config"]
    )
    assert report.assumptions == []


def test_an_assumed_order_is_assumed_still_after_a_conversion(tmp_path):
    options = save_own_model(tmp_path)
    assert adapt(dst_path=tmp_path / "first", dst_layout="flex", **options).assumptions == []
    report = adapt(
        tmp_path / "first", tmp_path / "second", dst_layout="huggingface", config=options["config"]
    )
    assert assumed_sublayers(report) == ["qkv_proj", "up_gate_proj"]


def test_a_trainers_save_shows_its_library(tmp_path):
    flex.save_whole(tmp_path / "s" / "model_state", WEIGHTS)
    (tmp_path / "s" / "config.json").write_text(json.dumps(CONFIG))
    assert adapt(tmp_path / "s", tmp_path / "t", dst_layout="huggingface").assumptions == []


def test_a_fusion_that_the_library_never_makes_is_the_users_own(tmp_path):
    weights = {k.replace("up_gate_proj", "gate_up_fused_proj"): a for k, a in WEIGHTS.items()}
    flex.save_whole(tmp_path / "s" / "model_state", weights)
    (tmp_path / "s" / "config.json").write_text(json.dumps(decoders.config("llama")))
    report = adapt(tmp_path / "s", tmp_path / "t", dst_layout="huggingface")
    assert assumed_sublayers(report) == ["qkv_proj", "gate_up_fused_proj"]
