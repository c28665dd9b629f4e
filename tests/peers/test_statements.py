"""Families against PaddleFormers' mapping statements, and the tool that drafts a file from them."""

import json
from functools import cache

import numpy as np
import pytest

from pp_adaptor import adapt, verify
from pp_adaptor.families.catalog import load_family, load_shipped_families
from tests import decoders
from tests.layouts.trainer_files import assert_same_arrays, published_tensors, read_json
from tests.peers.conftest import start_peer
from tests.peers.statement_configs import config_of
from tests.peers.statement_releases import RELEASE_FORMS
from tests.rig import flex
from tests.support import ROOT

BUILDS = [
    ("qwen3_vl", "paddleformers", 2),
    ("qwen3_vl", "paddlefleet", 2),
    ("qwen3_vl_moe", "paddleformers", 2),
    ("qwen3_vl_moe", "paddlefleet", 2),
    ("qwen3_5", "paddlefleet", 1),
    ("qwen3_5_moe", "paddlefleet", 2),
    ("glm4v_moe", "paddleformers", 2),
    ("glm_ocr", "paddleformers", 2),
    ("ernie4_5_moe_vl", "paddleformers", 2),
    ("minimax_m2", "paddlefleet", 2),
    ("deepseek_v4", "paddlefleet", 1),
]
RUNNABLE = ["qwen3_vl", "qwen3_vl_moe", "glm4v_moe", "glm_ocr"]
PYTHONS = [ROOT / ".venv-paddleformers", ROOT / ".venv-transformers"]


@pytest.fixture(scope="module")
def statements(tmp_path_factory):
    with start_peer("paddleformers", "statement_job.py", tmp_path_factory) as ask:
        yield lambda *arguments: ask(arguments)


@pytest.fixture(scope="module")
def saved(transformers, tmp_path_factory):
    """Returns a function that gives a random model as transformers saves it."""

    @cache
    def save(model):
        folder = tmp_path_factory.mktemp("saved") / "model"
        transformers("make", json.dumps(config_of(model)), folder)
        return folder

    return save


@pytest.fixture(scope="module")
def released(saved, statements, tmp_path_factory):
    """Returns a function that gives the same model in the form in which its makers publish it."""

    @cache
    def release(model):
        if model == "ernie4_5_moe_vl":  # It is published with code of its own.
            folder = tmp_path_factory.mktemp("released") / "model"
            statements("publish", config_of(model), folder)
            return folder
        if model not in RELEASE_FORMS:
            return saved(model)
        tensors = published_tensors(saved(model))
        config = read_json(saved(model) / "config.json")
        tensors = RELEASE_FORMS[model](tensors, config)
        return decoders.save_folder(tmp_path_factory.mktemp("released") / "model", tensors, config)

    return release


def import_model(source, target, library, tp, **flags):
    adapt(source, target, dst_layout="flex", dst_library=library, dst_mp=tp, **flags)
    return target


def test_every_model_with_statements_has_a_family(statements):
    importable = set()
    for family in load_shipped_families():
        if family.file.huggingface:
            importable.update(family.file.model_types)
    models = statements("models")
    assert "llama" in models
    assert sorted(set(models) - importable) == [], "Draft each with tools/draft_family.py."


@pytest.mark.parametrize(("model", "library", "tp"), BUILDS)
def test_tensors_are_as_the_statements_make_them(
    model, library, tp, released, statements, tmp_path
):
    ours = import_model(released(model), tmp_path / "ours", library, tp)
    assert verify(released(model), ours).differences == []
    theirs = tmp_path / "theirs"
    statements("load", library, tp, released(model), ours, theirs)
    flex.assert_same_tensors(ours / "model_state", theirs / "model_state")
    assert flex.cuts_of(ours) == flex.cuts_of(theirs)

    adapt(theirs, tmp_path / "back", dst_layout="huggingface", config=ours)
    assert_same_arrays(published_tensors(tmp_path / "back"), published_tensors(released(model)))
    assert verify(theirs, tmp_path / "back", config=ours).differences == []


@pytest.mark.parametrize("model", ["qwen3_vl_moe", "qwen3_5_moe", "minimax_m2", "deepseek_v4"])
def test_what_transformers_saves_keeps_its_logits_there_and_back(
    model, saved, transformers, tmp_path
):
    job = import_model(
        saved(model), tmp_path / "job", "paddlefleet", tp=1, dst_ep=2, dst_sharding=2
    )
    assert verify(saved(model), job).differences == []
    adapt(job, tmp_path / "back", dst_layout="huggingface")
    transformers("logits", saved(model), tmp_path / "expected.npy")
    transformers("logits", tmp_path / "back", tmp_path / "found.npy")
    np.testing.assert_array_equal(
        np.load(tmp_path / "found.npy"), np.load(tmp_path / "expected.npy")
    )


def test_deepseek_v4s_block_for_a_further_token_is_not_counted_by_pp(released, tmp_path):
    job = import_model(released("deepseek_v4"), tmp_path / "job", "paddlefleet", tp=1, dst_pp=3)
    assert verify(released("deepseek_v4"), job).differences == []


@pytest.mark.parametrize("model", RUNNABLE)
def test_paddleformers_computes_what_transformers_does(
    model, saved, statements, transformers, tmp_path
):
    job = import_model(saved(model), tmp_path / "job", "paddleformers", tp=2)
    statements("logits", 2, job, tmp_path / "found.npy")
    transformers("logits", saved(model), tmp_path / "expected.npy")
    found, expected = (np.load(tmp_path / f"{name}.npy") for name in ("found", "expected"))
    np.testing.assert_allclose(found, expected, rtol=0, atol=2e-4)


def test_verify_runs_the_class_that_needs_no_paddlefleet(released, tmp_path):
    """Each run imports both libraries anew, so only the model that is hardest to find is run."""
    model = "qwen3_vl_moe"
    job = import_model(released(model), tmp_path / "job", "paddleformers", tp=2)
    report = verify(released(model), job, run=True, python=PYTHONS)
    assert report.differences == []
    assert report.run.difference < report.run.tolerance <= 2e-4
    assert report.run.target_code.startswith(f"{model} in PaddleFormers")


@pytest.mark.parametrize(
    ("model", "library"),
    [
        ("llama", "paddleformers"),
        ("qwen3_moe", "paddleformers"),
        ("qwen3_moe", "paddlefleet"),
        ("qwen3_vl", "paddleformers"),
        ("glm4v_moe", "paddleformers"),
        ("minimax_m2", "paddlefleet"),
    ],
)
def test_a_draft_converts_as_the_shipped_family_does(
    model, library, published, saved, statements, tmp_path
):
    source = published(model) if model in ("llama", "qwen3_moe") else saved(model)
    draft = tmp_path / "draft.yaml"
    draft.write_text(statements("draft", model, source))
    by_draft = import_model(source, tmp_path / "by_draft", library, tp=2, family=draft)
    shipped = import_model(source, tmp_path / "shipped", library, tp=2)
    flex.assert_same_tensors(by_draft / "model_state", shipped / "model_state")
    assert flex.cuts_of(by_draft) == flex.cuts_of(shipped)


@pytest.mark.parametrize(
    ("model", "patterns"),
    [
        ("qwen3_5_moe", ["linear_attn.in_proj", "linear_attn.conv1d", "visual.blocks.*.attn.qkv"]),
        ("deepseek_v4", ["hc_attn_scale", "hc_ffn_scale"]),
    ],
)
def test_a_draft_points_out_what_is_rearranged(model, patterns, released, statements, tmp_path):
    draft = tmp_path / "draft.yaml"
    draft.write_text(statements("draft", model, released(model)))
    assert list(load_family(draft).file.libraries) == ["paddlefleet"]
    lines = [line for line in draft.read_text().splitlines() if "CHECK: it is rearranged" in line]
    for pattern in patterns:
        assert any(f"match: {pattern}," in line for line in lines), pattern
