"""A LoRA job between a flex save, which holds its base, and the Trainer's adapter files."""

import json
import shutil

import numpy as np
import pytest

from pp_adaptor import InputError, adapt, verify
from pp_adaptor.api import conversion
from tests import decoders
from tests.layouts.trainer_files import convert, indexed_tensors, saved_tensors
from tests.rig import flex
from tests.support import ROOT

RANK = 4
NORM = "model.norm.weight"
SLOTS = ("moment1_0", "moment2_0")


def make_factors(weights):
    factors = {}
    for seed, (key, weight) in enumerate(weights.items()):
        if key.endswith(("qkv_proj.weight", "up_gate_proj.weight")):
            module = key.removesuffix(".weight")
            factors[f"{module}.lora_A"] = decoders.noise(len(weight), RANK, seed=seed)
            factors[f"{module}.lora_B"] = decoders.noise(RANK, weight.shape[1], seed=seed)
    return factors


BASE = decoders.fused(decoders.published(), decoders.by_kv_group)
TRAINED = make_factors(BASE) | {NORM: BASE[NORM]}


@pytest.fixture(scope="module")
def saved_job(tmp_path_factory):
    """Returns a flex save without a lora_config.json, of a job that trains its last norm too."""
    folder = tmp_path_factory.mktemp("lora") / "checkpoint"
    flex.save_whole(folder / "model_state", BASE | TRAINED)
    state = {f"{key}.{slot}": np.abs(array) for key, array in TRAINED.items() for slot in SLOTS}
    flex.save_whole(folder / "optimizer_state", state)
    (folder / "config.json").write_text(json.dumps(decoders.config("ernie4_5")))
    return folder


@pytest.fixture
def job(saved_job, tmp_path):
    return shutil.copytree(saved_job, tmp_path / "job")


def adapter_files(folder):
    if (folder / "lora_model_state.pdparams").exists():
        return saved_tensors(folder / "lora_model_state.pdparams")[0]
    return indexed_tensors(folder, "peft_model")


@pytest.mark.parametrize("layout", ["trainer", "unified"])
class TestFromFlex:
    @pytest.mark.parametrize("weights_only", [False, True])
    def test_the_adapters_files_hold_what_was_trained(self, layout, weights_only, job, tmp_path):
        report = convert(job, tmp_path / "out", dst_layout=layout, weights_only=weights_only)
        tensors = adapter_files(tmp_path / "out")
        assert tensors.keys() == TRAINED.keys()
        for key, array in TRAINED.items():
            np.testing.assert_array_equal(tensors[key], array)
        assert any("frozen weights are left out" in text for text in report.losses)
        assert not (tmp_path / "out" / "lora_config.json").exists()

    def test_without_optimizer_state_the_base_is_assumed_frozen(self, layout, job, tmp_path):
        shutil.rmtree(job / "optimizer_state")
        with pytest.raises(InputError, match="trained only the LoRA"):
            adapt(job, tmp_path / "out", dst_layout=layout, strict=True)
        convert(job, tmp_path / "out", dst_layout=layout)
        assert adapter_files(tmp_path / "out").keys() == TRAINED.keys() - {NORM}

    def test_the_base_stays_if_an_unknown_part_of_it_was_trained(self, layout, job, tmp_path):
        shutil.rmtree(job / "optimizer_state")
        (job / "lora_config.json").write_text(json.dumps({"trainable_modules": ["norm"]}))
        convert(job, tmp_path / "out", dst_layout=layout)
        assert adapter_files(tmp_path / "out").keys() == (BASE | TRAINED).keys()

    def test_verify_rejects_the_files_of_a_whole_model(self, layout, job, tmp_path, monkeypatch):
        monkeypatch.setattr(conversion, "mark_lora_job", lambda model, *_: model)
        adapt(job, tmp_path / "out", dst_layout=layout)
        (difference,) = verify(job, tmp_path / "out").differences
        assert "would go on with a new adapter" in difference

    def test_verify_wants_every_trained_weight(self, layout, job, tmp_path):
        bare = tmp_path / "bare"
        shutil.copytree(job, bare)
        shutil.rmtree(bare / "optimizer_state")
        adapt(bare, tmp_path / "out", dst_layout=layout)
        (difference,) = verify(job, tmp_path / "out", weights_only=True).differences
        assert f"lacks {NORM}" in difference

    def test_an_adapter_alone_cannot_go_back(self, layout, job, tmp_path, monkeypatch):
        adapter = tmp_path / "adapter"
        back = tmp_path / "back"
        adapt(job, adapter, dst_layout=layout)
        with pytest.raises(InputError, match="a LoRA without its base"):
            adapt(adapter, back, dst_layout="flex")
        monkeypatch.setattr(conversion, "check_lora_target", lambda *_: None)
        adapt(adapter, back, dst_layout="flex")
        (difference,) = verify(adapter, back).differences
        assert "a LoRA without its base" in difference

    def test_an_adapter_serves_as_the_example(self, layout, job, tmp_path):
        adapt(job, tmp_path / "example", dst_layout=layout)
        convert(job, tmp_path / "out", like=tmp_path / "example")
        assert adapter_files(tmp_path / "out").keys() == TRAINED.keys()


def test_trained_weights_are_named_as_in_a_job_that_builds_its_base(job, tmp_path):
    adapt(job, tmp_path / "out", dst_layout="trainer")
    names = saved_tensors(tmp_path / "out" / "lora_model_state.pdparams")[1]
    assert names[NORM] == "create_parameter_4.w_0"  # Each of the two blocks has two norms.


def test_a_split_adapter_without_a_config_keeps_its_order(job, tmp_path):
    convert(job, tmp_path / "tp2", dst_layout="unified", dst_mp=2)
    convert(tmp_path / "tp2", tmp_path / "tp1", dst_mp=1, strict=True)
    for key, array in adapter_files(tmp_path / "tp1").items():
        np.testing.assert_array_equal(array, TRAINED[key])


def test_one_file_keeps_the_base_and_says_who_can_load_it(job, tmp_path):
    report = convert(job, tmp_path / "out", dst_layout="single")
    assert saved_tensors(tmp_path / "out" / "model_state.pdparams")[0].keys() >= BASE.keys()
    assert any("would start a new one" in text for text in report.notices)


@pytest.mark.parametrize("has_config", [False, True])
@pytest.mark.parametrize("how", ["merged", "dropped"])
def test_a_job_that_loses_its_lora_is_a_whole_model(how, has_config, job, tmp_path):
    if has_config:
        (job / "lora_config.json").write_text(json.dumps({"r": RANK, "lora_alpha": 0}))
    split = tmp_path / "split"
    convert(job, split, dst_mp=2)
    rules = tmp_path / "rules.yaml"
    rules.write_text("rules: [{drop: lora_A}, {drop: lora_B}]")
    flags = {"merge_lora": split, "lora_alpha": 0} if how == "merged" else {"rules": rules}
    convert(split, tmp_path / "out", dst_layout="unified", **flags)
    convert(tmp_path / "out", tmp_path / "plain", dst_layout="single")
    tensors = saved_tensors(tmp_path / "plain" / "model_state.pdparams")[0]
    assert tensors.keys() == BASE.keys()
    for key, array in BASE.items():
        np.testing.assert_array_equal(tensors[key], array)


def test_paddlenlp_needs_the_config_for_its_tensor_names(tmp_path):
    adapt(ROOT / "tests/trainer_saves/llama-lora-tp2", tmp_path / "unified", dst_layout="unified")
    (tmp_path / "unified" / "lora_config.json").unlink()
    with pytest.raises(InputError, match="order of its target_modules"):
        adapt(tmp_path / "unified", tmp_path / "out", dst_layout="trainer")
