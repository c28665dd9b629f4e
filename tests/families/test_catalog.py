"""Model families: which one a checkpoint is, which rule a key gets, and a user's own file."""

import textwrap

import numpy as np
import paddle
import pytest

from pp_adaptor import InputError, adapt, peek
from pp_adaptor.evidence.family import recognise_family
from pp_adaptor.families.catalog import list_shipped_names, load_family
from pp_adaptor.families.draft import describe_missing_rules
from pp_adaptor.model.model import WEIGHT, Parameter
from pp_adaptor.model.tensor import Tensor
from tests.layouts.trainer_files import saved_tensors
from tests.support import ROOT, SAMPLES


@pytest.fixture
def family_file(tmp_path):
    def write(text, name="mine.yaml"):
        (tmp_path / name).write_text(textwrap.dedent(text).lstrip("\n"))
        return tmp_path / name

    return write


def split_of(family, key):
    match = family.match(key)
    if match is None:
        return None
    return match.rule.split


@pytest.mark.parametrize(
    ("name", "sublayers"),
    [
        ("gpt", "self_attn.qkv_proj self_attn.out_proj linear1 linear2"),
        ("ernie", "self_attn.q_proj self_attn.out_proj linear1 token_type_embeddings"),
        ("llama", "self_attn.q_proj self_attn.o_proj mlp.down_proj"),
        ("llama", "self_attn.qkv_proj self_attn.o_proj mlp.gate mlp.experts.0.down_proj"),
        ("qwen2_moe", "self_attn.o_proj mlp.shared_expert.up_proj mlp.shared_expert_gate"),
        ("mixtral", "self_attn.o_proj block_sparse_moe.gate block_sparse_moe.experts.0.w1"),
        ("deepseek_v2", "self_attn.kv_a_proj_with_mqa self_attn.kv_b_proj self_attn.o_proj"),
        ("ernie4_5", "self_attn.qkv_proj self_attn.o_proj mlp.up_gate_proj mlp.down_proj"),
        ("mlp", "linear1 linear2"),
    ],
)
def test_keys_alone_tell_the_family(name, sublayers):
    keys = [f"_layers.3.{sublayer}.weight" for sublayer in sublayers.split()]
    assert recognise_family(keys, None).value == name


@pytest.mark.parametrize(("root", "name"), [("model", "ernie4_5"), ("ernie", "ernie_pretrain")])
def test_the_root_tells_two_fused_layouts_of_one_name_apart(root, name):
    keys = [f"{root}.layers.0.{s}.weight" for s in ("self_attn.qkv_proj", "mlp.up_gate_proj")]
    assert recognise_family(keys, None).value == name


def test_the_config_decides_among_families_with_the_same_keys():
    keys = ["model.layers.0.self_attn.o_proj.weight"]
    assert recognise_family(keys, {"model_type": "qwen2"}).value == "qwen2"
    assert recognise_family(keys, {"model_type": "llama"}).value == "llama"


def test_unknown_keys_have_no_family():
    assert recognise_family(["conv1.weight", "fc.weight"], {"model_type": "resnet"}).value == ""


@pytest.mark.parametrize(
    ("path", "name"),
    [
        (SAMPLES / "gpt_pp4", "gpt"),
        (SAMPLES / "llama_mp2_pp2", "llama"),
        (ROOT / "tests" / "trainer_saves" / "qwen2_moe-ep2", "qwen2_moe"),
    ],
)
def test_peek_names_the_family(path, name):
    assert peek(path).family == name


def test_a_name_may_be_spelled_as_papers_do():
    assert load_family("ERNIE-4.5").name == "ernie4_5"
    with pytest.raises(InputError, match=r"(?s)falcon is neither a family nor a file.*qwen2_moe"):
        load_family("falcon")


def test_the_longest_suffix_wins_whatever_the_order(family_file):
    path = family_file("""
        name: mine
        tensors:
          - {match: experts.*.proj, split: replicated}
          - {match: proj, split: column}
          - {match: experts.3.proj, split: row}
          - {match: out.proj, split: row}
    """)
    family = load_family(path)
    assert split_of(family, "any.prefix.0.proj.weight") == "column"
    assert split_of(family, "0.out.proj.bias") == "row"
    assert split_of(family, "0.experts.2.proj.weight") == "replicated"
    assert split_of(family, "0.experts.3.proj.weight") == "row"
    assert split_of(family, "0.my_proj.weight") is None
    assert split_of(family, "0.proj.weight_scale") is None


def test_layer_1_is_not_layer_11(family_file):
    family = load_family(family_file("{name: mine, tensors: [{match: layers.1.fc, split: row}]}"))
    splits = {n: split_of(family, f"layers.{n}.fc.weight") for n in (1, 11, 21, 10)}
    assert splits == {1: "row", 11: None, 21: None, 10: None}


def test_a_file_overrides_the_family_that_it_extends(family_file):
    path = family_file("{name: mine, extends: llama, tensors: [{match: lm_head, split: vocab}]}")
    assert split_of(load_family(path), "lm_head.weight") == "vocab"
    assert split_of(load_family(path), "0.self_attn.o_proj.weight") == "row"


@pytest.mark.parametrize("mp", [1, 2])
def test_what_a_family_assumes_of_mp_is_said(mp, family_file, tmp_path):
    path = family_file("{name: mine, extends: llama, assumed_with_mp: experts stay whole}")
    source = SAMPLES / "trainer" / "llama_pp2"
    report = adapt(source, tmp_path / "out", family=path, dst_mp=mp, dry_run=True)
    assert any("experts stay whole" in line for line in report.assumptions) == (mp > 1)


class TestANewModel:
    @pytest.fixture
    def weights(self, tmp_path):
        rng = np.random.default_rng(0)
        shapes = {"wide.weight": (4, 12), "wide.bias": (12,), "back.weight": (6, 4)}
        shapes |= {"back.bias": (4,), "back.lora_A": (6, 2), "back.lora_B": (2, 4)}
        weights = {f"net.0.{k}": rng.random(shape, "float32") for k, shape in shapes.items()}
        paddle.save(weights, str(tmp_path / "net.pdparams"))
        return weights

    def split(self, tmp_path, **flags):
        adapt(tmp_path / "net.pdparams", tmp_path / "out", dst_layout="trainer", dst_mp=2, **flags)
        return saved_tensors(tmp_path / "out" / "model_state.tp01.pdparams")[0]

    def test_needs_no_python(self, weights, family_file, tmp_path):
        path = family_file("""
            name: mine
            tensors:
              - {match: wide, split: column, fused: C}
              - {match: back, split: row}
        """)
        second_of_each_half = np.s_[..., [3, 4, 5, 9, 10, 11]]
        parts = {"wide.weight": second_of_each_half, "wide.bias": second_of_each_half}
        parts |= {"back.weight": np.s_[3:], "back.lora_A": np.s_[3:]}
        second_rank = self.split(tmp_path, family=path)
        for key, whole in weights.items():
            assert np.array_equal(
                second_rank[key], whole[parts.get(key.removeprefix("net.0."), ...)]
            )

    def test_the_refusal_prints_a_file_to_start_from(self, weights, family_file, tmp_path):
        with pytest.raises(InputError, match="a wrong split would be silent") as refusal:
            self.split(tmp_path)
        draft = str(refusal.value).partition("my_model.yaml:\n")[2]
        path = family_file(draft.replace("CHOOSE", "column", 1).replace("CHOOSE", "row"))
        second_rank = self.split(tmp_path, family=path)
        assert np.array_equal(second_rank["net.0.wide.weight"], weights["net.0.wide.weight"][:, 6:])


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("- {match: b, split: colum}", "colum is none of column, row, vocab, replicated"),
        ("- {match: b, splits: row}", "unknown key splits\nDid you mean split?"),
        ("- {match: b}", "split"),
        ("- {match: b, split: row, split: row}", "split is given twice"),
        ("- {match: b, split: row, float32: perhaps}", "perhaps"),
        ("- {match: b, split: row, fused: C}", "only a column or replicated tensor can be fused"),
        ("- {match: b, split: column, fused: C, parts: [x, y, z]}", "gate_then_up has two parts"),
        ("- {match: b, split: row]", "expected"),
    ],
)
def test_a_fault_in_a_file_is_named_with_its_line(line, cause, family_file):
    path = family_file(f"name: mine\ntensors:\n  - {{match: a, split: row}}\n  {line}\n")
    with pytest.raises(InputError, match=r"mine\.yaml, line 4: ") as refusal:
        load_family(path)
    assert cause in str(refusal.value)


def test_an_extension_overrides_the_rule_of_a_head_that_only_its_tensor_name_shows(family_file):
    path = family_file("""
        name: mine
        extends: llama
        tensors:
          - {match: lm_head, split: replicated}
    """)
    head = Parameter("weight", "llama_lm_head_pipe_0.w_0", {WEIGHT: (Tensor("float32", (4, 8)),)})
    match = load_family(path, "paddlenlp").match_parameter("33.weight", head)
    assert match.rule.split == "replicated"


def test_a_drafted_rule_for_one_quantised_entry_does_not_cover_every_weight():
    quantised = Parameter("weight", "", {WEIGHT: (Tensor("int8", (4, 8)),)})
    assert '{match: "5.weight",' in describe_missing_rules([("5.weight", quantised)], None)


def test_families_that_extend_each_other(family_file):
    family_file("{name: other, extends: mine.yaml}", "other.yaml")
    with pytest.raises(InputError, match="extends itself"):
        load_family(family_file("{name: mine, extends: other.yaml}"))


def test_a_librarys_key_root_survives_a_pipeline(family_file, tmp_path):
    text = "{name: mine, extends: gpt, libraries: {paddlefleetx: {}, paddle: {root: trunk}}}"
    flags = {"family": family_file(text), "weights_only": True}
    adapt(SAMPLES / "gpt_pp4", tmp_path / "a.pdparams", src_library="paddle", **flags)
    adapt(tmp_path / "a.pdparams", tmp_path / "b", dst_layout="fleet", dst_pp=2, **flags)
    adapt(tmp_path / "b", tmp_path / "c.pdparams", **flags)
    keys = [tensor.key for tensor in peek(tmp_path / "c.pdparams", tensors=True).tensors]
    assert {key.partition(".")[0] for key in keys} == {"trunk"}


@pytest.mark.parametrize("name", sorted({*list_shipped_names()} - {"decoder"}))
def test_a_shipped_family_can_be_recognised(name):
    assert load_family(name).file.signature or load_family(name).file.model_types


def test_an_order_with_an_unknown_pattern_is_refused(family_file):
    path = family_file("{name: mine, extends: llama, order_with_mp: [q_prj, self_attn.o_proj]}")
    with pytest.raises(InputError, match="in order or order_with_mp that no rule has"):
        load_family(path).make_sort_key("self_attn.o_proj.weight", mp=2)
