"""An enabled Trainer goes on from another layout's save as the job that never stopped does."""

import json

import pytest

from pp_adaptor import adapt, verify
from tests.peers.enabling import assert_continues
from tests.peers.test_formers_resumes import choose_flags

# Each case is a model, the job that saves and the job that resumes.
# PaddleFormers' Pipe classes give another loss than its plain ones, so pipelines resume pipelines.
# Under ep its loss is one of a rank's own weights, and so depends on the expert degree.
FORMERS_CASES = [
    ("qwen3", "flex tp2", "flex"),
    ("qwen3", "flex tp2", "trainer sharding2"),
    ("qwen3", "flex tp2", "unified tp4"),
    ("qwen3", "trainer sharding2 bf16", "flex tp2 sharding2 bf16"),
    ("qwen3", "trainer sharding2 bf16", "unified bf16"),
    ("qwen3", "flex tp2 sharding2 bf16", "trainer sharding4 bf16"),
    ("qwen3 tied", "unified", "flex tp2"),
    ("qwen3 tied", "trainer tp2", "unified sharding2"),
    ("qwen3 deep", "flex pp2 tp2", "trainer pp4"),
    ("qwen3 deep tied", "trainer pp4", "flex pp2 sharding2"),
    ("qwen3 deep tied", "flex pp2", "flex pp4"),
    ("llama square", "unified", "trainer tp2"),
    ("gpt_oss", "trainer tp2", "flex"),
    ("phi3", "flex tp2", "flex"),  # Only the job's config counts the heads.
    ("glm4_moe busy", "flex tp2", "trainer"),
    ("qwen3", "flex tp2 lora", "unified sharding2 lora"),
    ("qwen3", "unified lora", "flex sharding2 lora"),
    ("qwen3_moe", "trainer sharding2 ep2 bf16", "flex sharding4 ep2 bf16"),
    ("qwen3_moe", "unified sharding2 ep2 bf16", "trainer sharding2 ep2 bf16"),
]
PADDLENLP_CASES = [
    ("llama", "tp2", "pp2"),
    ("llama", "tp2", "sharding2 sharded_model"),
    ("llama", "pp2 unified", "tp2 sharding2"),
    ("deep", "sharding2 sharded_model", "pp2 vp2 unified"),
    ("tied", "pp2", "tp2 unified"),
    ("bf16", "sharding2 v2", "tp2"),
    ("bf16", "sharding2 unified masters_only", "pp2 sharding2 v2"),
    ("gpt", "tp2", "pp2"),
    ("lora", "tp2", "pp2"),
    ("moe", "one", "ep2"),
    ("moe", "ep2", "one unified"),
    ("bf16_moe", "ep2 sharding2 sharded_model", "ep2"),
]


def check_case(jobs, model, source, target):
    uninterrupted = jobs.run_uninterrupted(model, source)
    resumed = jobs.resume(model, target, uninterrupted.checkpoint)
    tolerance = 2e-3 if "bf16" in f"{model} {source}" else 5e-5
    assert_continues(resumed, uninterrupted, tolerance=tolerance)
    assert [text for text in resumed.warnings if "assumed:" not in text] == []


@pytest.mark.parametrize(("model", "source", "target"), FORMERS_CASES)
def test_paddleformers_continues(model, source, target, enabled_formers):
    check_case(enabled_formers, model, source, target)


@pytest.mark.parametrize(("model", "source", "target"), PADDLENLP_CASES)
def test_paddlenlp_continues(model, source, target, enabled_paddlenlp):
    check_case(enabled_paddlenlp, model, source, target)


@pytest.mark.parametrize(
    ("model", "source", "target"),
    [
        ("qwen3", "flex tp2", "flex pp2"),
        ("qwen3 deep", "flex pp2 tp2", "flex"),
        ("qwen3_moe", "trainer sharding2 ep2 bf16", "flex sharding4 ep4 bf16"),
        ("glm4_moe busy", "flex tp2", "flex tp2 ep2"),
    ],
)
def test_paddleformers_goes_on_as_from_a_converted_copy(
    model, source, target, enabled_formers, tmp_path
):
    """These two jobs compute other losses, so the old job's later ones cannot be the reference."""
    saved = enabled_formers.run_uninterrupted(model, source).checkpoint
    adapt(saved, tmp_path / "copy", **choose_flags(target))
    from_copy = enabled_formers.resume(model, target, tmp_path / "copy", enables=[])
    assert_continues(enabled_formers.resume(model, target, saved), from_copy)


@pytest.mark.parametrize(("layout", "stage"), [("trainer", "stage2"), ("flex", "stage3")])
def test_paddleformers_continues_at_stages_2_and_3(layout, stage, enabled_formers):
    """Four ranks accumulate nothing. Its stage 3 does not average the slices' accumulated sums."""
    uninterrupted = enabled_formers.run_uninterrupted("qwen3", "flex tp2")
    job = {"advised": {"sharding": stage}}
    resumed = enabled_formers.resume("qwen3", f"{layout} sharding4", uninterrupted.checkpoint, job)
    assert_continues(resumed, uninterrupted)


def ask_for_paddlenlp_stage(stage):
    return {"advised": json.dumps({"sharding": stage, "sharding_parallel_config": ""})}


@pytest.mark.parametrize(
    ("model", "source", "stage", "tolerance"),
    [("bf16", "sharding2 v2", "stage2", 2e-3), ("lora", "tp2", "stage3", 5e-5)],
)
def test_paddlenlp_continues_at_stages_2_and_3(model, source, stage, tolerance, enabled_paddlenlp):
    uninterrupted = enabled_paddlenlp.run_uninterrupted(model, source)
    job = ask_for_paddlenlp_stage(stage)
    resumed = enabled_paddlenlp.resume(model, "sharding2", uninterrupted.checkpoint, job)
    assert_continues(resumed, uninterrupted, tolerance=tolerance)


def test_master_weights_start_as_the_weights_that_were_loaded_alone(enabled_paddlenlp):
    """Stage 2 makes its master weights as it wraps the model, and not in the first step."""
    saved = enabled_paddlenlp.run_uninterrupted("bf16", "sharding2 v2").checkpoint
    settings = {"ignore_load_lr_and_optim": True}
    expected = enabled_paddlenlp.resume("bf16", "one", saved, settings=settings, enables=[])
    job = ask_for_paddlenlp_stage("stage2")
    started = enabled_paddlenlp.resume("bf16", "sharding2", saved, job, settings=settings)
    assert_continues(started, expected, after=0, tolerance=2e-3)


@pytest.mark.parametrize("target", ["flex", "flex tp2 sharding2"])
def test_a_vision_tower_that_has_seen_no_image_needs_no_state(target, enabled_formers):
    uninterrupted = enabled_formers.run_uninterrupted("qwen2_5_vl", "flex tp2")
    resumed = enabled_formers.resume("qwen2_5_vl", target, uninterrupted.checkpoint)
    assert_continues(resumed, uninterrupted)
    assert "the old job never trained model.visual." in resumed.warnings[-1]
    assert resumed.ranks[0]["frozen_keys"] == uninterrupted.ranks[0]["frozen_keys"]


def test_paddlenlp_continues_a_save_in_the_form_of_paddleformers(enabled_paddlenlp, tmp_path):
    uninterrupted = enabled_paddlenlp.run_uninterrupted("llama", "tp2")
    there = tmp_path / "there"
    adapt(uninterrupted.checkpoint, there, dst_library="paddleformers", dst_layout="flex")
    assert_continues(enabled_paddlenlp.resume("llama", "pp2", there), uninterrupted)


@pytest.mark.parametrize(
    ("library", "model", "source", "target"),
    [
        ("formers", "qwen3", "trainer sharding2 bf16", "flex tp2 sharding2 bf16"),
        ("formers", "qwen3 tied", "trainer tp2", "unified"),
        ("paddlenlp", "llama", "tp2", "sharding2 sharded_model"),
        ("paddlenlp", "llama", "tp2", "pp2 unified"),
    ],
)
def test_the_later_saves_need_no_pp_adapt(library, model, source, target, request):
    jobs = request.getfixturevalue(f"enabled_{library}")
    uninterrupted = jobs.run_uninterrupted(model, source)
    resumed = jobs.resume(model, target, uninterrupted.checkpoint, saved_steps=[3], last_step=3)
    later_save = resumed.folder / "checkpoint-3"

    without_enable = jobs.resume(model, target, later_save, enables=[])

    assert_continues(without_enable, uninterrupted, after=3, tolerance=2e-3)
    ordinary_save = jobs.run_uninterrupted(model, target).checkpoint
    assert list_files(later_save) == list_files(ordinary_save)


@pytest.mark.parametrize(
    ("library", "model", "words"),
    [
        ("formers", "qwen3", "flex tp2 sharding2 bf16"),
        ("formers", "qwen3", "trainer sharding2 bf16"),
        ("paddlenlp", "bf16", "sharding2 v2"),
    ],
)
def test_an_unchanged_job_later_saves_the_same_bits(library, model, words, request):
    jobs = request.getfixturevalue(f"enabled_{library}")
    uninterrupted = jobs.run_uninterrupted(model, words)
    resumed = jobs.resume(model, words, uninterrupted.checkpoint, saved_steps=[4])
    saves = [run.folder / "checkpoint-4" for run in (uninterrupted, resumed)]
    assert verify(*saves).differences == []


def list_files(folder):
    return sorted(path.relative_to(folder) for path in folder.rglob("*"))


@pytest.mark.parametrize(
    ("model", "source", "target", "kind"),
    [
        ("qwen3", "flex tp2 sharding2 bf16", "trainer sharding4 bf16", "partial"),
        ("qwen3 deep", "flex pp2 tp2", "trainer pp4", "partial"),
        ("qwen3_moe", "flex sharding4 ep2 bf16", "trainer sharding2 ep2 bf16", "partial"),
        ("qwen3 tied", "flex tp2", "flex", "whole"),
    ],
)
def test_a_partial_index_continues_alike(model, source, target, kind, enabled_formers):
    uninterrupted = enabled_formers.run_uninterrupted(model, source)
    resumed = enabled_formers.resume(
        model, target, uninterrupted.checkpoint, change="index_as_for_many_ranks"
    )
    assert_continues(resumed, uninterrupted, tolerance=2e-3 if "bf16" in source else 5e-5)
    warnings = {text for text in resumed.warnings if "assumed:" not in text}
    assert warnings == {f"pp-adapt: warning: the index is {kind}"}
