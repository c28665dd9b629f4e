"""verify on imports whose target library holds a tensor in a type of its own."""

import ml_dtypes

import pp_adaptor
from tests import decoders


def test_a_gate_that_only_the_targets_library_keeps_in_float32_may_be_widened(tmp_path):
    weights = decoders.published()
    for layer in range(2):
        key = f"model.layers.{layer}.mlp.shared_expert_gate.weight"
        weights[key] = decoders.noise(1, decoders.HIDDEN, seed=layer)
    weights = {key: array.astype(ml_dtypes.bfloat16) for key, array in weights.items()}
    source = decoders.save_folder(tmp_path / "source", weights, decoders.config("qwen2_moe"))
    target = tmp_path / "target"
    pp_adaptor.adapt(source, target, dst_layout="flex", dst_library="paddlefleet", workers=1)
    report = pp_adaptor.verify(source, target)
    assert report.differences == []
    assert "routers are widened to float32, which changes no value" in report.notes
