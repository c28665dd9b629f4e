"""Reward models and classifiers on their way to and from transformers."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from pp_adaptor import InputError, adapt, verify
from tests import decoders
from tests.layouts.trainer_files import (
    assert_same_arrays,
    convert,
    edit_json,
    indexed_tensors,
    published_tensors,
    read_json,
)
from tests.rig import flex

SEQUENCES = "LlamaForSequenceClassification"
TOKENS = "LlamaForTokenClassification"


def published(labels=3, has_bias=False):
    weights = decoders.published()
    del weights["lm_head.weight"]
    weights["score.weight"] = decoders.noise(labels, decoders.HIDDEN)
    if has_bias:
        weights["score.bias"] = decoders.noise(labels)
    return weights


def in_paddlenlp(weights):
    return {
        key.replace("model.", "llama."): array if "embed_tokens" in key else array.T
        for key, array in weights.items()
    }


def save_job(folder, weights, **settings):
    return decoders.save_folder(folder, in_paddlenlp(weights), decoders.config(**settings), "np")


def export(source, target):
    return convert(source, target, dst_layout="huggingface")


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize(
    ("class_name", "labels", "has_bias"),
    [(SEQUENCES, 1, False), (SEQUENCES, decoders.HIDDEN, False), (TOKENS, 3, True)],
)
def test_a_classifier_goes_to_a_job_and_back(class_name, labels, has_bias, is_tied, tmp_path):
    weights = published(labels, has_bias)
    config = decoders.config(
        architectures=[class_name], num_labels=labels, tie_word_embeddings=is_tied
    )
    source = decoders.save_folder(tmp_path / "source", weights, config)
    job = tmp_path / "job"
    convert(source, job, dst_layout="flex", dst_library="paddleformers", dst_mp=2)
    in_job = flex.load_whole(job / "model_state")
    np.testing.assert_array_equal(in_job["score.weight"], weights["score.weight"].T)
    assert "lm_head.weight" not in in_job
    assert read_json(job / "config.json")["architectures"] == [class_name]

    export(job, tmp_path / "back")
    assert_same_arrays(published_tensors(tmp_path / "back"), weights)
    assert read_json(tmp_path / "back/config.json").items() >= config.items()


def test_an_import_warns_of_a_bias_that_the_library_does_not_build(tmp_path):
    config = decoders.config("qwen2", architectures=["Qwen2ForTokenClassification"], num_labels=3)
    source = decoders.save_folder(tmp_path / "source", published(has_bias=True), config)
    for library, warns in [("paddleformers", True), ("paddlenlp", False)]:
        report = adapt(source, tmp_path / library, dst_layout="unified", dst_library=library)
        assert any("without score.bias" in notice for notice in report.notices) == warns


def test_no_pipe_class_is_made_up_for_a_classifier(tmp_path):
    source = save_job(tmp_path / "job", published(), architectures=[SEQUENCES], num_labels=3)
    report = convert(source, tmp_path / "out", dst_layout="trainer", dst_pp=2)
    assert read_json(tmp_path / "out/config.json")["architectures"] == [SEQUENCES]
    assert any("no Pipe class for a classifier" in notice for notice in report.notices)

    job_file = tmp_path / "job.yaml"
    job_file.write_text("pipeline_parallel_degree: 2\n")
    with pytest.raises(InputError, match="no pipeline model of a classifier"):
        adapt(source, tmp_path / "for_job", job=job_file, gpus=2)


def test_a_classifier_moves_between_libraries(tmp_path):
    source = save_job(tmp_path / "job", published(), architectures=[TOKENS], num_labels=3)
    convert(source, tmp_path / "out", dst_layout="flex", dst_library="paddleformers")
    assert read_json(tmp_path / "out/config.json")["architectures"] == [TOKENS]


@pytest.mark.parametrize(("has_bias", "class_name"), [(False, SEQUENCES), (True, TOKENS)])
def test_the_config_of_the_language_model_is_completed(has_bias, class_name, tmp_path):
    source = save_job(tmp_path / "job", published(3, has_bias), architectures=["LlamaForCausalLM"])
    report = export(source, tmp_path / "out")
    config = read_json(tmp_path / "out/config.json")
    assert config["architectures"] == [class_name]
    assert len(config["id2label"]) == 3
    assert ("labels whole sequences" in str(report)) != has_bias


def test_the_score_head_of_a_reward_example_becomes_score(tmp_path):
    weights = {key.replace("score", "score_head"): array for key, array in published(1).items()}
    source = save_job(tmp_path / "job", weights, architectures=["LlamaModelForScore"])
    export(source, tmp_path / "out")
    assert_same_arrays(published_tensors(tmp_path / "out"), published(1))
    assert read_json(tmp_path / "out/config.json")["architectures"] == [SEQUENCES]


def test_a_weight_that_paddleformers_has_exported_unturned_stays_so(tmp_path):
    weights = published()
    weights["score.weight"] = weights["score.weight"].T
    config = decoders.config(architectures=[SEQUENCES], num_labels=3)
    source = decoders.save_folder(tmp_path / "source", weights, config)
    convert(source, tmp_path / "out", dst_layout="unified")
    imported = indexed_tensors(tmp_path / "out")
    np.testing.assert_array_equal(imported["score.weight"], weights["score.weight"])


@pytest.mark.parametrize(
    ("more_weights", "settings", "cause"),
    [
        ({}, {"num_labels": 2}, "num_labels gives 2 labels, but score.weight has 3"),
        ({}, {"id2label": {"0": "good"}}, "id2label gives 1 labels"),
        ({"score.bias": decoders.noise(3)}, {}, "no place for score.bias"),
        ({"score.weight": decoders.noise(3, 5)}, {}, "the hidden size is 20"),
        ({"lm_head.weight": decoders.noise(28, 20)}, {}, "no place for lm_head.weight"),
        ({}, {"model_type": "ernie4_5"}, "transformers has no class"),
    ],
)
def test_what_transformers_would_get_wrong_is_refused(more_weights, settings, cause, tmp_path):
    weights = published() | more_weights
    source = save_job(tmp_path / "job", weights, architectures=[SEQUENCES], **settings)
    with pytest.raises(InputError, match=cause):
        adapt(source, tmp_path / "out", dst_layout="huggingface")


@pytest.mark.parametrize(
    ("change", "difference"),
    [
        ({"architectures": ["LlamaForCausalLM"]}, "a model for TokenClassification"),
        ({"architectures": [SEQUENCES]}, "a model for TokenClassification"),
        ({"architectures": ["GPT2ForTokenClassification"]}, "is a classifier, but has"),
        ({"id2label": {"0": "good"}}, "has 1 labels"),
        ({"token_classification_bias": True}, "disagree on score.bias"),
    ],
)
def test_verify_finds_a_config_that_builds_another_head(change, difference, tmp_path):
    source = save_job(tmp_path / "job", published(), architectures=[TOKENS])
    export(source, tmp_path / "out")
    edit_json(tmp_path / "out/config.json", **change)
    assert difference in str(verify(source, tmp_path / "out").differences)


def test_verify_finds_a_square_weight_that_was_not_transposed(tmp_path):
    weights = published(decoders.HIDDEN)
    settings = {"architectures": [SEQUENCES], "num_labels": decoders.HIDDEN}
    source = save_job(tmp_path / "job", weights, **settings)
    weights["score.weight"] = weights["score.weight"].T
    target = decoders.save_folder(tmp_path / "out", weights, decoders.config(**settings))
    assert "score.weight" in str(verify(source, target).differences)


@pytest.mark.parametrize(("task", "class_name"), [("SEQ_CLS", SEQUENCES), ("TOKEN_CLS", TOKENS)])
def test_a_classifiers_adapter_keeps_its_task(task, class_name, tmp_path):
    config = decoders.config(architectures=["LlamaForCausalLM"])
    base = decoders.save_folder(tmp_path / "base", decoders.published(), config)
    tensors = {
        "model.layers.0.self_attn.o_proj.lora_A.weight": decoders.noise(2, decoders.HIDDEN),
        "model.layers.0.self_attn.o_proj.lora_B.weight": decoders.noise(decoders.HIDDEN, 2),
        "score.weight": decoders.noise(3, decoders.HIDDEN),
    }
    adapter = tmp_path / "adapter"
    adapter.mkdir()
    save_file(
        {f"base_model.model.{key}": array for key, array in tensors.items()},
        adapter / "adapter_model.safetensors",
        {"format": "pt"},
    )
    settings = dict(peft_type="LORA", r=2, lora_alpha=2, task_type=task, modules_to_save=["score"])
    (adapter / "adapter_config.json").write_text(json.dumps(settings))

    job = tmp_path / "job"
    adapt(adapter, job, dst_layout="unified", config=base)
    assert verify(adapter, job, config=base).differences == []
    assert read_json(job / "config.json")["architectures"] == [class_name]
    assert len(read_json(job / "config.json")["id2label"]) == 3
    convert(job, tmp_path / "back", dst_layout="peft")
    assert read_json(tmp_path / "back/adapter_config.json")["task_type"] == task
