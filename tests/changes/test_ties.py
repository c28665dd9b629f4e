"""The word table and the output layer: one tensor or two, and which way the output layer lies."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from pp_adaptor import InputError, adapt, verify
from pp_adaptor.changes import lora_merge, peft
from pp_adaptor.families import spelling
from pp_adaptor.segment import plan
from tests import decoders
from tests.changes.test_lora import ALPHA, RANK, TENSORS, factors, save_adapter
from tests.decoders import HIDDEN, VOCABULARY
from tests.layouts.trainer_files import edit_json, published_tensors, read_json, saved_tensors
from tests.support import ROOT

TABLE = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
TIE = "tie_word_embeddings"
NEW_TABLE = decoders.noise(VOCABULARY, HIDDEN, seed=98)
NEW_HEAD = decoders.noise(VOCABULARY, HIDDEN, seed=99)
WEIGHTS = {key: array for key, array in decoders.published().items() if key != HEAD}
PAIRS = factors(WEIGHTS, ["q_proj"])


def convert(source, target, **flags):
    """verify must agree, whether it is given the config again or reads only the manifest."""
    adapt(source, target, workers=1, **flags)
    assert verify(source, target).differences == []
    if "config" in flags:
        assert verify(source, target, config=flags["config"]).differences == []
    return target


def save_trained(folder, trained, pairs=PAIRS, **settings):
    """A PEFT adapter with modules_to_save."""
    save_adapter(folder, pairs, **settings)
    whole = {f"base_model.model.{key}": array for key, array in trained.items()}
    save_file(load_file(folder / TENSORS) | whole, folder / TENSORS, {"format": "pt"})
    return folder


def assert_untied(folder, table, head, table_key=TABLE):
    tensors = published_tensors(folder)
    assert read_json(folder / "config.json")[TIE] is False
    np.testing.assert_array_equal(tensors[table_key], table)
    np.testing.assert_array_equal(tensors[HEAD], head)


@pytest.fixture
def base(tmp_path):
    return decoders.save_folder(tmp_path / "base", WEIGHTS, decoders.config(**{TIE: True}))


@pytest.fixture
def untied_config(tmp_path):
    (tmp_path / "untied.json").write_text(json.dumps(decoders.config()))
    return tmp_path / "untied.json"


PADDLES_FORMS = [
    {"dst_layout": "trainer", "dst_mp": 2},
    {"dst_layout": "trainer", "dst_pp": 2},
    {"dst_layout": "unified"},
    {"dst_layout": "flex", "dst_mp": 2, "dst_library": "paddleformers"},
]


class TestAConfigThatSaysUntied:
    def test_between_hugging_face_folders(self, base, untied_config, tmp_path):
        out = convert(base, tmp_path / "out", config=untied_config, strict=True)
        assert_untied(out, WEIGHTS[TABLE], WEIGHTS[TABLE])

    @pytest.mark.parametrize("form", PADDLES_FORMS)
    def test_on_import(self, form, base, untied_config, tmp_path):
        job = convert(base, tmp_path / "job", config=untied_config, **form)
        out = convert(job, tmp_path / "out", dst_layout="huggingface")
        assert_untied(out, WEIGHTS[TABLE], WEIGHTS[TABLE])

    @pytest.mark.parametrize("form", [*PADDLES_FORMS, {"dst_layout": "fleet", "dst_pp": 2}])
    def test_on_export(self, form, base, untied_config, tmp_path):
        adapt(base, tmp_path / "job", **form)
        out = tmp_path / "out"
        adapt(tmp_path / "job", out, dst_layout="huggingface", config=untied_config)
        assert verify(tmp_path / "job", out, config=untied_config).differences == []
        assert_untied(out, WEIGHTS[TABLE], WEIGHTS[TABLE])

    def test_a_jobs_head_is_transposed_with_its_state(self, tmp_path):
        source = ROOT / "tests/trainer_saves/llama-tied-tp2"
        config = tmp_path / "config.json"
        config.write_text(json.dumps(read_json(source / "config.json") | {TIE: False}))
        out = convert(source, tmp_path / "out", config=config, dst_mp=1)
        weights, names = saved_tensors(out / "model_state.pdparams")
        state, _ = saved_tensors(out / "optimizer.pdopt")
        table = "llama.embed_tokens.weight"
        assert names[HEAD] == "llama_lm_head_0.w_0"
        np.testing.assert_array_equal(weights[HEAD], weights[table].T)
        head_moment = state[f"{names[HEAD]}_moment1_0"]
        table_moment = state[f"{names[table]}_moment1_0"]
        np.testing.assert_array_equal(head_moment, table_moment.T)

    @pytest.mark.parametrize("model_type", ["llama", "other"])
    def test_a_head_that_the_source_has_is_kept(self, model_type, tmp_path):
        config = decoders.config(model_type)
        base = decoders.save_folder(tmp_path / "base", WEIGHTS | {HEAD: NEW_HEAD}, config)
        job = tmp_path / "job"
        adapt(base, job, dst_layout="unified", family="llama")
        for source in (base, job):
            right = tmp_path / f"{source.name}.json"
            right.write_text((source / "config.json").read_text())
            edit_json(source / "config.json", **{TIE: True})
            out = tmp_path / f"{source.name}_out"
            adapt(source, out, dst_layout="huggingface", config=right)
            assert_untied(out, WEIGHTS[TABLE], NEW_HEAD)

    def test_a_classifier_gets_no_head(self, base, untied_config, tmp_path):
        edit_json(untied_config, architectures=["LlamaForSequenceClassification"])
        adapt(base, tmp_path / "out", config=untied_config)
        assert HEAD not in published_tensors(tmp_path / "out")

    def test_verify_wants_the_head(self, base, untied_config, tmp_path, monkeypatch):
        monkeypatch.setattr(plan, "needs_untying", lambda *_: False)
        adapt(base, tmp_path / "out", config=untied_config)
        assert not verify(base, tmp_path / "out").ok
        (difference,) = verify(base, tmp_path / "out", config=untied_config).differences
        assert f"lacks {HEAD}" in difference


class TestMergingIntoATiedModel:
    @pytest.mark.parametrize("form", [None, *PADDLES_FORMS])
    @pytest.mark.parametrize(
        "trained", [{TABLE: NEW_TABLE, HEAD: NEW_HEAD}, {TABLE: NEW_TABLE}, {HEAD: NEW_HEAD}]
    )
    def test_two_values_untie_it(self, trained, form, base, tmp_path):
        adapter = save_trained(tmp_path / "adapter", trained)
        if form:
            base = convert(base, tmp_path / "job", **form)
        merged = convert(base, tmp_path / "merged", merge_lora=adapter)
        out = convert(merged, tmp_path / "out", dst_layout="huggingface")
        assert_untied(out, trained.get(TABLE, WEIGHTS[TABLE]), trained.get(HEAD, WEIGHTS[TABLE]))

    def test_a_lora_on_the_head_leaves_the_table_alone(self, base, tmp_path):
        pairs = factors({HEAD: WEIGHTS[TABLE]}, ["lm_head"])
        out = convert(base, tmp_path / "out", merge_lora=save_adapter(tmp_path / "adapter", pairs))
        a, b = pairs["lm_head"]
        assert_untied(out, WEIGHTS[TABLE], WEIGHTS[TABLE] + np.float32(ALPHA / RANK) * (b @ a))

    @pytest.mark.parametrize(
        ("trained", "settings"),
        [
            ({TABLE: NEW_TABLE, HEAD: NEW_TABLE}, {}),
            ({TABLE: NEW_TABLE}, {"ensure_weight_tying": True}),
        ],
    )
    def test_one_value_keeps_it_tied(self, trained, settings, base, tmp_path):
        adapter = save_trained(tmp_path / "adapter", trained, **settings)
        tensors = published_tensors(convert(base, tmp_path / "out", merge_lora=adapter))
        assert HEAD not in tensors
        np.testing.assert_array_equal(tensors[TABLE], NEW_TABLE)

    def test_a_pipelines_shared_layer_is_refused(self, base, tmp_path):
        adapter = save_trained(tmp_path / "adapter", {TABLE: NEW_TABLE})
        adapt(base, tmp_path / "job", dst_layout="fleet", dst_pp=2, dst_keys="pipeline")
        with pytest.raises(InputError, match="--dst_keys model first"):
            adapt(tmp_path / "job", tmp_path / "out", merge_lora=adapter)


class TestAModelOfNoFamily:
    def save(self, folder, root="transformer", **settings):
        table = f"{root}.word_embeddings.weight"
        weights = {
            table: WEIGHTS[TABLE],
            f"{root}.positions.weight": decoders.noise(2 * VOCABULARY, HIDDEN),
            f"{root}.h.0.dense.weight": decoders.noise(VOCABULARY, HIDDEN),
        }
        config = {"model_type": "other", "vocab_size": VOCABULARY} | settings
        base = decoders.save_folder(folder / "base", weights, config)
        adapter = save_trained(folder / "adapter", {table: NEW_TABLE}, factors(weights, ["dense"]))
        return base, adapter, table

    @pytest.mark.parametrize("settings", [{TIE: True}, {}])
    def test_its_table_is_found_by_shape(self, settings, tmp_path):
        base, adapter, table = self.save(tmp_path, **settings)
        with pytest.raises(InputError, match="is called lm_head"):
            adapt(base, tmp_path / "out", merge_lora=adapter, strict=True)
        out = convert(base, tmp_path / "out", merge_lora=adapter)
        assert_untied(out, NEW_TABLE, WEIGHTS[TABLE], table)

    @pytest.mark.parametrize("settings", [{"root": "biogpt"}, {"is_encoder_decoder": True}])
    def test_it_is_refused_where_a_head_cannot_be_guessed(self, settings, tmp_path):
        base, adapter, _ = self.save(tmp_path, **settings)
        with pytest.raises(InputError, match="must become two"):
            adapt(base, tmp_path / "out", merge_lora=adapter)

    def test_a_classifier_takes_its_new_table(self, tmp_path):
        base, adapter, table = self.save(tmp_path, "bert", architectures=["BertModel"])
        tensors = published_tensors(convert(base, tmp_path / "out", merge_lora=adapter))
        assert HEAD not in tensors
        np.testing.assert_array_equal(tensors[table], NEW_TABLE)

    def test_verify_rejects_a_head_that_has_changed_with_the_table(self, tmp_path, monkeypatch):
        base, adapter, _ = self.save(tmp_path, **{TIE: True})
        monkeypatch.setattr(lora_merge, "_untie_base", lambda model, *_: model)
        adapt(base, tmp_path / "out", merge_lora=adapter)
        assert any(f"lacks {HEAD}" in text for text in verify(base, tmp_path / "out").differences)


class TestAnAdapterOfATiedPaddleModel:
    """PaddleNLP holds an untied head as [hidden, vocabulary], and a tied one as the table."""

    def save(self, folder, keys):
        folder.mkdir()
        tensors = dict.fromkeys(keys, NEW_TABLE)
        for module, (a, b) in PAIRS.items():
            module = module.replace("model.", "llama.")
            tensors |= {f"{module}.lora_A": a.T.copy(), f"{module}.lora_B": b.T.copy()}
        save_file(tensors, folder / "peft_model.safetensors", {"format": "np"})
        index = {"weight_map": dict.fromkeys(tensors, "peft_model.safetensors")}
        (folder / "peft_model.safetensors.index.json").write_text(json.dumps(index))
        (folder / "lora_config.json").write_text(json.dumps({"r": RANK, "lora_alpha": ALPHA}))
        config = decoders.config(paddlenlp_version="3.0.0", **{TIE: True})
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    @pytest.mark.parametrize(
        "keys", [["llama.embed_tokens.weight", HEAD], ["llama.embed_tokens.weight"], [HEAD]]
    )
    def test_both_uses_get_the_trained_table(self, keys, base, tmp_path):
        adapter = self.save(tmp_path / "adapter", keys)
        exported = load_file(convert(adapter, tmp_path / "peft", dst_layout="peft") / TENSORS)
        for key in (TABLE, HEAD):
            np.testing.assert_array_equal(exported[f"base_model.model.{key}"], NEW_TABLE)
        merged = published_tensors(convert(base, tmp_path / "merged", merge_lora=adapter))
        assert HEAD not in merged
        np.testing.assert_array_equal(merged[TABLE], NEW_TABLE)

    def test_verify_rejects_a_transposed_head(self, tmp_path, monkeypatch):
        adapter = self.save(tmp_path / "adapter", ["llama.embed_tokens.weight", HEAD])
        with monkeypatch.context() as patch:
            patch.setattr(spelling.Spelling, "_is_paddle_head_transposed", lambda *_: False)
            adapt(adapter, tmp_path / "peft", dst_layout="peft")
        assert not verify(adapter, tmp_path / "peft").ok

    def test_one_value_from_peft_lies_as_the_table(self, base, tmp_path):
        adapter = save_trained(tmp_path / "adapter", {TABLE: NEW_TABLE, HEAD: NEW_TABLE})
        adapt(adapter, tmp_path / "out", dst_layout="trainer", config=base)
        assert verify(adapter, tmp_path / "out", config=base).differences == []
        tensors, _ = saved_tensors(tmp_path / "out" / "lora_model_state.pdparams")
        np.testing.assert_array_equal(tensors[HEAD], NEW_TABLE)

    @pytest.mark.parametrize("trained", [{TABLE: NEW_TABLE, HEAD: NEW_HEAD}, {TABLE: NEW_TABLE}])
    def test_two_values_from_peft_are_refused(self, trained, base, tmp_path, monkeypatch):
        adapter = save_trained(tmp_path / "adapter", trained)
        out = tmp_path / "out"
        with pytest.raises(InputError, match="the config makes them one tensor"):
            adapt(adapter, out, dst_layout="trainer", config=base)
        monkeypatch.setattr(peft, "_fit_to_tied_model", lambda adapter, _: adapter)
        adapt(adapter, out, dst_layout="trainer", config=base)
        assert not verify(adapter, out, config=base).ok


OWN_FAMILY = """
name: own
extends: llama
tensors:
  - {match: output, split: column, vocabulary: true}
pipeline:
  - {model: llama.embed_tokens, entry: embed_tokens}
  - {model: llama.layers, blocks: true}
  - {model: llama.norm}
  - {model: output, entry: output}
tied: {table: llama.embed_tokens.weight, head: output.weight}
huggingface:
  model_type: llama
  architecture: LlamaForCausalLM
  keys: {llama: model, output: lm_head}
  transposed: [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]
"""


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_family_may_call_its_head_otherwise(is_tied, tmp_path):
    family = tmp_path / "own.yaml"
    family.write_text(OWN_FAMILY)
    weights = WEIGHTS if is_tied else WEIGHTS | {HEAD: NEW_HEAD}
    base = decoders.save_folder(tmp_path / "base", weights, decoders.config(**{TIE: is_tied}))
    job = tmp_path / "job"
    out = tmp_path / "out"
    adapt(base, job, dst_layout="trainer", family=family)
    adapt(job, out, dst_layout="huggingface", family=family)
    assert verify(base, job, family=family).differences == []
    assert verify(job, out, family=family).differences == []
    head = saved_tensors(job / "model_state.pdparams")[0]["output.weight"]
    expected_head = WEIGHTS[TABLE] if is_tied else NEW_HEAD.T
    np.testing.assert_array_equal(head, expected_head)
    assert published_tensors(out).keys() == weights.keys()


@pytest.mark.parametrize("form", PADDLES_FORMS)
class TestATiedFolderThatStoresItsHead:
    """Published models such as the small Qwen3 store the table twice."""

    def save(self, folder, head):
        return decoders.save_folder(folder, {HEAD: head} | WEIGHTS, decoders.config(**{TIE: True}))

    def test_an_equal_head_is_the_table(self, form, tmp_path):
        source = self.save(tmp_path / "source", WEIGHTS[TABLE])
        assert verify(source, convert(source, tmp_path / "out", **form)).assumptions == []

    def test_another_head_is_dropped_as_an_assumption(self, form, tmp_path):
        source = self.save(tmp_path / "source", NEW_HEAD)
        out = convert(source, tmp_path / "out", **form)
        [assumption] = verify(source, out).assumptions
        assert f"{HEAD} is dropped" in assumption
        back = convert(out, tmp_path / "back", dst_layout="huggingface", strict=True)
        np.testing.assert_array_equal(published_tensors(back)[TABLE], WEIGHTS[TABLE])

    def test_an_untied_config_keeps_another_head(self, form, untied_config, tmp_path):
        source = self.save(tmp_path / "source", NEW_HEAD)
        out = tmp_path / "out"
        adapt(source, out, workers=1, config=untied_config, strict=True, **form)
        assert verify(source, out, config=untied_config).differences == []
        back = convert(out, tmp_path / "back", dst_layout="huggingface")
        assert_untied(back, WEIGHTS[TABLE], NEW_HEAD)


@pytest.mark.parametrize(
    ("class_name", "warns"), [("LlamaForCausalLM", True), ("LlamaModel", False)]
)
def test_import_of_a_model_without_a_head_or_a_tie(class_name, warns, tmp_path):
    config = decoders.config(architectures=[class_name])
    del config[TIE]
    source = decoders.save_folder(tmp_path / "source", WEIGHTS, config)
    report = adapt(source, tmp_path / "out", workers=1, dst_layout="unified")
    assert any("has no output layer" in notice for notice in report.notices) == warns
    assert verify(source, tmp_path / "out").differences == []


def test_import_of_a_tied_model_misses_no_head(base, tmp_path):
    report = adapt(base, tmp_path / "out", workers=1, dst_layout="unified")
    assert not any("output layer" in notice for notice in report.notices)
