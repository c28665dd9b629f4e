"""--rules, and the same operations on NumPy arrays."""

import numpy as np
import pytest

import pp_adaptor
from pp_adaptor import InputError, arrays
from tests.editing import arrays as load
from tests.editing import rank
from tests.rig.native import contents
from tests.support import SAMPLES

GPT = SAMPLES / "gpt_pp4"
TRAINER = SAMPLES / "trainer"
QKV = ["q_proj", "k_proj", "v_proj"]
FUSE = """
rules:
  - {fuse: [q_proj, k_proj, v_proj], to: qkv_proj, layout: B}
  - {fuse: [gate_proj, up_proj], to: gate_up_fused_proj, layout: C}
"""
UNFUSE = """
rules:
  - {unfuse: qkv_proj, into: [q_proj, k_proj, v_proj], layout: B}
  - {unfuse: gate_up_fused_proj, into: [gate_proj, up_proj], layout: C}
"""


@pytest.fixture
def rules(tmp_path):
    def write(text):
        if isinstance(text, str):
            text = text.encode()
        (tmp_path / "rules.yaml").write_bytes(text)
        return tmp_path / "rules.yaml"

    return write


def noise(*shape):
    return np.random.default_rng(sum(shape)).random(shape, "float32")


@pytest.mark.parametrize(
    ("source", "text", "tp", "native"),
    [("llama_single", FUSE, 2, "llama_tp2"), ("llama_tp2", UNFUSE, 1, "llama_single")],
)
def test_keys_names_and_state_follow_a_fusion(source, text, tp, native, rules, tmp_path):
    pp_adaptor.adapt(TRAINER / source, tmp_path / "t", rules=rules(text), dst_mp=tp)
    for path in (TRAINER / native).glob("[mo]*.pd*"):
        assert contents(tmp_path / "t" / path.name).keys() == contents(path).keys()
    assert pp_adaptor.verify(TRAINER / source, tmp_path / "t").differences == []


def test_a_dropped_sublayer_frees_its_name_number(rules, tmp_path):
    path = rules("rules:\n  - drop: norm1\n  - {rename: linear1, to: mlp.fc1}\n  - drop: absent")
    report = pp_adaptor.adapt(GPT, tmp_path / "t", rules=path, dst_pp=2)
    before = load(rank(GPT, pp=1) / "model_state.pdopt")
    after = load(rank(tmp_path / "t", pp=0) / "model_state.pdopt")
    assert np.array_equal(after["layer_norm_1.w_0_moment1_0"], before["layer_norm_1.w_0_moment1_0"])
    assert "layer_norm_2.w_0_moment1_0" not in after
    assert "_layers.2.mlp.fc1.bias" in load(rank(tmp_path / "t") / "model.pdparams")
    assert "rule 1 drops 1.norm1.weight" in report.losses[0]
    assert "rule 3 (drop absent) is unused" in report.notices[0]
    assert "unmatched" in report.notices[1]
    assert pp_adaptor.verify(GPT, tmp_path / "t").differences == []


def test_names_that_run_on_through_the_stages_close_up_across_them(rules, tmp_path):
    pp_adaptor.adapt(GPT, tmp_path / "one", dst_pp=1)
    pp_adaptor.adapt(tmp_path / "one", tmp_path / "run_on", dst_pp=2, names="keep")
    pp_adaptor.adapt(tmp_path / "run_on", tmp_path / "t", rules=rules("rules: [{drop: norm1}]"))
    norms = pp_adaptor.peek(tmp_path / "t", filter="norm2.weight").tensors
    assert [tensor.name for tensor in norms] == [f"layer_norm_{n}.w_0" for n in range(4)]


def test_optimizer_state_is_transposed_with_its_weight(rules, tmp_path):
    pp_adaptor.adapt(GPT, tmp_path / "t", rules=rules("rules: [{transpose: linear1}]"))
    before = load(rank(GPT) / "model_state.pdopt")
    after = load(rank(tmp_path / "t") / "model_state.pdopt")
    assert np.array_equal(after["linear_2.w_0_moment2_0"], before["linear_2.w_0_moment2_0"].T)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("rules:\n  - drop: a\n  - renam: a", "line 3: unknown key renam\nDid you mean rename"),
        ("rules:\n  - drop: a\n  - rename: a", "line 3: .*rename takes to"),
        ("rules:\n\t- drop: a", "line 2: .*\n.*tab"),
        ("rules:\n  - {take: a, part: two, of: 2}", r"line 2: part: .*\(two\)"),
        ("rules:\n  - {drop: a, drop: b}", "line 2: drop is given twice"),
        ("rules:\n  - {rename: linear1, to: linear2}", "one key to several tensors"),
        ("rules:\n  - {unfuse: qkv_proj, into: [q, k, v], layout: A}", "number of heads"),
        (
            "rules:\n  - {fuse: [linear1, absent], to: both, layout: C}",
            "there is no 1.absent.weight",
        ),
        ("", "the file is empty"),
    ],
)
def test_a_bad_rule_is_named(text, cause, rules, tmp_path):
    with pytest.raises(InputError, match=cause):
        pp_adaptor.adapt(GPT, tmp_path / "t", rules=rules(text))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_rules_file_as_people_save_it(encoding, rules):
    text = "Rules:\r\n  - {take: a, part: '1', of: \"3\", axis: 0}\r\n  - merge-last-axes: b\r\n"
    state = {"a": noise(6, 2), "b.weight": noise(2, 3, 4), "b.bias": noise(12)}
    changed = arrays.apply_rules(state, rules(text.encode(encoding)))
    np.testing.assert_equal(
        changed, state | {"a": state["a"][2:4], "b.weight": state["b.weight"].reshape(2, 12)}
    )


def fuse_in_numpy(layout, q, k, v, groups):
    if layout in "DE":
        return np.concatenate([q, k, v], -1)
    by_group = [part.reshape(*part.shape[:-1], groups, -1) for part in (q, k, v)]
    return np.concatenate(by_group, -1).reshape(*q.shape[:-1], -1)


@pytest.mark.parametrize(("layout", "kv"), [("A", 6), ("B", 2), ("D", 6), ("E", 2)])
def test_fuse_and_unfuse(layout, kv):
    heads = dict(num_heads=6, num_kv_heads=kv)
    state = {}
    for name, width in zip(QKV, (18, 3 * kv, 3 * kv)):
        state |= {
            f"x.{name}.weight": noise(5, width) + len(state),
            f"x.{name}.bias": noise(width) + len(state),
        }
    fused = arrays.fuse(state, QKV, "qkv_proj", layout, **heads)
    for leaf in ("weight", "bias"):
        expected = fuse_in_numpy(layout, *(state[f"x.{name}.{leaf}"] for name in QKV), kv)
        assert np.array_equal(fused[f"x.qkv_proj.{leaf}"], expected)
    np.testing.assert_equal(arrays.unfuse(fused, "qkv_proj", QKV, layout, **heads), state)


def test_split_for_rank_and_merge_ranks():
    block = "llama.layers.0."
    state = {
        block + "mlp.gate_up_fused_proj.weight": noise(4, 12),
        block + "mlp.gate_up_fused_proj.lora_A": noise(4, 2),
        block + "mlp.gate_up_fused_proj.lora_B": noise(2, 12),
        block + "mlp.down_proj.weight": np.arange(24, dtype="uint16").reshape(6, 4),
        block + "input_layernorm.weight": noise(4),
    }
    ranks = [arrays.split_for_rank(state, n, 3) for n in range(3)]
    weight, lora_a, lora_b, down, norm = state.values()
    expected = [weight[:, [2, 3, 8, 9]], lora_a, lora_b[:, [2, 3, 8, 9]], down[2:4], norm]
    np.testing.assert_equal(ranks[1], dict(zip(state, expected)))
    assert ranks[1][block + "mlp.down_proj.weight"].dtype == np.uint16
    np.testing.assert_equal(arrays.merge_ranks(ranks), state)


def test_map_names_matches_whole_components():
    state = {f"llama.layers.{n}.w": noise(n) for n in (1, 11)}
    mapped = arrays.map_names(state, {"layers.1": "layers.0", "llama.layers.*": "model.h.*"})
    assert list(mapped) == ["model.h.0.w", "model.h.11.w"]
