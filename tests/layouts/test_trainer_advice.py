"""The advice is in the library's own words, and degrees that it cannot start get a warning."""

import pytest

from pp_adaptor import InputError, adapt
from tests import decoders
from tests.advice import model_settings, trainer_arguments, warnings_of
from tests.layouts.trainer_files import edit_json
from tests.support import ROOT, SAMPLES

LLAMA = SAMPLES / "trainer/llama_tp2"
EXPERTS = ROOT / "tests/trainer_saves/qwen2_moe-bf16"
FLEET_FLEX = dict(dst_layout="flex", dst_library="paddlefleet")


def plan(source, folder, **flags):
    return adapt(source, folder / "out", dry_run=True, **flags)


def test_paddlenlp_gets_its_own_words_for_v2(tmp_path):
    report = plan(LLAMA, tmp_path, dst_pp=2, dst_sharding=2, dst_sharding_kind="v2", bucket_mb=9)
    assert trainer_arguments(report) == dict(
        tensor_parallel_degree=2,
        pipeline_parallel_degree=2,
        sharding_parallel_degree=2,
        sharding="stage1",
        sharding_parallel_config="split_param",
        amp_master_grad=True,
        sharding_comm_buffer_size_MB=9,
    )
    assert model_settings(report) == dict(virtual_pp_degree=1)


def test_paddleformers_is_told_to_turn_v2_off(tmp_path):
    report = plan(LLAMA, tmp_path, dst_library="paddleformers", dst_sharding=2)
    assert trainer_arguments(report)["split_param"] is False


def test_weights_alone_need_the_optimizer_ignored(tmp_path):
    assert trainer_arguments(plan(LLAMA, tmp_path, weights_only=True))["ignore_load_lr_and_optim"]


@pytest.mark.parametrize(
    ("degrees", "rule"),
    [
        (dict(dst_dp=2, dst_ep=2), "needs dp=1 with ep"),
        (dict(dst_world_size=2, dst_ep=2), "needs dp=1 with ep"),
        (dict(dst_mp=2, dst_sharding=2, dst_ep=2), None),
        (dict(dst_sharding=2, dst_pp=2, dst_sharding_kind="stage2"), "no pipeline with stage2"),
    ],
)
def test_a_broken_rule_is_named(degrees, rule, tmp_path):
    warnings = warnings_of(plan(EXPERTS, tmp_path, **FLEET_FLEX, **degrees))
    if rule is None:
        assert warnings == []
    else:
        (warning,) = warnings
        assert rule in warning


def test_tp_must_divide_ep(tmp_path):
    weights = {
        f"model.layers.0.mlp.experts.{expert}.{name}_proj.weight": decoders.noise(8, 8)
        for expert in range(6)
        for name in ("gate", "up", "down")
    }
    config = decoders.config("qwen3_moe", num_hidden_layers=1, num_experts=6)
    source = decoders.save_folder(tmp_path / "model", decoders.published(1) | weights, config)
    degrees = dict(dst_mp=2, dst_sharding=3, dst_ep=3)
    (warning,) = warnings_of(plan(source, tmp_path, **FLEET_FLEX, **degrees))
    assert "needs tp to divide ep" in warning


def test_too_few_ranks_for_ep_are_made_up_by_sharding(tmp_path):
    degrees = dict(dst_mp=2, dst_ep=4)
    with pytest.raises(InputError, match=r"pass --dst_sharding 2\.$"):
        plan(EXPERTS, tmp_path, **FLEET_FLEX, **degrees)
    report = plan(EXPERTS, tmp_path, **FLEET_FLEX, **degrees, dst_sharding=2)
    assert warnings_of(report) == []
    assert trainer_arguments(report)["use_expert_parallel"]


def test_virtual_stages_need_more_than_two_stages(tmp_path):
    config = decoders.config(num_hidden_layers=4)
    source = decoders.save_folder(tmp_path / "model", decoders.published(4), config)
    report = plan(source, tmp_path, dst_layout="trainer", dst_pp=2, dst_vp=2)
    assert any("needs pp above 2" in warning for warning in warnings_of(report))


@pytest.mark.parametrize(
    ("degrees", "is_warned"), [({"dst_mp": 2}, True), ({"dst_sharding": 2}, False)]
)
def test_fused_experts_need_sharding(degrees, is_warned, tmp_path):
    config = tmp_path / "config.json"
    config.write_text((EXPERTS / "config.json").read_text())
    edit_json(config, moe_expert_fusion=True)
    report = plan(EXPERTS, tmp_path, config=config, **FLEET_FLEX, **degrees)
    assert any("needs sharding" in warning for warning in warnings_of(report)) == is_warned
