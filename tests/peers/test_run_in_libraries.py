"""verify --run builds a side with PaddleFormers' or PaddleNLP's own class, given no --model.

Each family is run once, in a form that no other case has.
"""

import shutil
import subprocess

import pytest

from pp_adaptor import adapt, verify
from tests.layouts.trainer_files import edit_json
from tests.peers.test_trainer_resumes import describe_job
from tests.support import ROOT, SAMPLES

PADDLEFORMERS = ROOT / ".venv-paddleformers"
PADDLENLP = ROOT / ".venv-paddlenlp"
PYTHONS = [PADDLEFORMERS, PADDLENLP, ROOT / ".venv-transformers"]
QWEN3 = SAMPLES / "formers" / "qwen3"
PADDLENLP_LLAMA = SAMPLES / "trainer" / "llama_tp2"

FORMERS_IMPORTS = [
    ("llama tied biased", "trainer", dict(dst_mp=2, dst_pp=2)),
    ("qwen2 tied", "flex", dict(dst_mp=2)),
    ("qwen2_moe", "flex", dict(dst_mp=2)),
    ("qwen3_moe stacked", "flex", dict(dst_mp=2)),
    ("qwen3_next", "flex", dict(dst_mp=2)),
    ("glm4_moe", "flex", dict(dst_mp=2, dst_ep=2)),
    ("deepseek_v3", "flex", dict(dst_mp=2)),
    ("gpt_oss", "flex", dict(dst_mp=2)),
    ("gemma3_text", "trainer", dict(dst_mp=2)),
    ("phi3", "flex", dict(dst_mp=2)),
    ("ernie4_5", "single", {}),
    ("ernie4_5_moe", "flex", dict(dst_mp=2)),
    ("qwen2_5_vl", "flex", dict(dst_mp=2)),
    ("paddleocr_vl", "unified", {}),
]
PADDLENLP_EXPORTS = ["gpt --fused", "qwen2 --fused --tied", "qwen2_moe --fused", "mixtral"]


def run_both(source, target, **flags):
    return verify(source, target, run=True, python=PYTHONS, **flags)


def assert_agree(report):
    assert report.differences == []
    assert report.run.difference < report.run.tolerance <= 2e-4


def write_family(folder, text):
    path = folder / "family.yaml"
    path.write_text(f"name: mistaken\n{text}")
    return path


@pytest.mark.parametrize(("model", "layout", "degrees"), FORMERS_IMPORTS)
def test_an_import_into_paddleformers(model, layout, degrees, published, tmp_path):
    job = tmp_path / "job"
    adapt(published(model), job, dst_layout=layout, dst_library="paddleformers", **degrees)
    report = run_both(published(model), job)
    assert_agree(report)
    assert report.run.target_code.startswith(f"{model.split()[0]} in PaddleFormers")


@pytest.mark.parametrize("variant", PADDLENLP_EXPORTS)
def test_an_export_from_paddlenlp_at_tp_2(variant, library, tmp_path):
    family, *options = variant.split()
    library(family, "make", family, tmp_path / "whole", *options)
    adapt(tmp_path / "whole", tmp_path / "job", dst_layout="trainer", dst_mp=2)
    adapt(tmp_path / "whole", tmp_path / "export", dst_layout="huggingface")
    report = run_both(tmp_path / "job", tmp_path / "export")
    assert_agree(report)
    assert report.run.source_code == f"{family} in PaddleNLP at mp=2"


def test_paddlenlps_deepseek_v2_in_the_fleet_layout(library, tmp_path):
    library("deepseek_v2", "make", "deepseek_v2", tmp_path / "whole")
    adapt(tmp_path / "whole", tmp_path / "job", dst_layout="fleet", dst_mp=2)
    assert_agree(run_both(tmp_path / "whole", tmp_path / "job"))


def test_paddlenlps_deepseek_v3_is_exported_with_the_epsilon_that_it_ran_with(published, tmp_path):
    job = tmp_path / "job"
    flags = dict(dst_layout="trainer", dst_library="paddlenlp", dst_mp=2)
    imported = adapt(published("deepseek_v3"), job, **flags)
    assert any("rms_norm_eps" in notice for notice in imported.notices)
    edit_json(job / "config.json", rms_norm_eps=1e-2)
    adapt(job, tmp_path / "export", dst_layout="huggingface")
    assert_agree(run_both(job, tmp_path / "export"))


def test_a_wrong_fused_order_is_named(published, tmp_path):
    rule = "{match: mlp.up_gate_proj, split: column}"  # This splits it as if it were not fused.
    family = write_family(tmp_path, f"extends: qwen3\ntensors: [{rule}]")
    adapt(QWEN3 / "tp1", tmp_path / "job", dst_mp=2, family=family)
    assert verify(QWEN3 / "tp1", tmp_path / "job", family=family).ok

    report = run_both(QWEN3 / "tp1", tmp_path / "job", family=family)

    assert not report.ok
    assert report.run.first_sublayer == "model.layers.0.mlp.down_proj"


def test_a_missed_transpose_of_a_square_weight_is_named(published, tmp_path):
    job = tmp_path / "job"
    adapt(published("qwen3 square"), job, dst_layout="flex", dst_library="paddleformers")
    build = "{saves_transposed: [down_proj]}"  # The library transposes o_proj too.
    family = write_family(tmp_path, f"extends: qwen3\nlibraries: {{paddleformers: {build}}}")
    adapt(job, tmp_path / "unified", dst_layout="unified", family=family)
    assert verify(job, tmp_path / "unified", family=family).ok

    report = run_both(job, tmp_path / "unified", family=family)

    assert not report.ok
    assert report.run.first_sublayer == "model.layers.0.self_attn.o_proj"


def test_a_rope_setting_that_the_library_ignores_shows(published, tmp_path):
    source = shutil.copytree(published("llama"), tmp_path / "source")
    job = tmp_path / "job"
    adapt(source, job, dst_layout="trainer", dst_library="paddlenlp")
    for folder in (source, job):
        rope = {"rope_type": "linear", "factor": 4.0, "rope_theta": 5000.0}
        edit_json(folder / "config.json", rope_parameters=rope)
    assert run_both(source, job).run.first_sublayer.startswith("llama.layers.0.self_attn")


def test_a_side_without_a_config_borrows_that_of_its_own_library(tmp_path):
    source = shutil.copytree(QWEN3 / "tp2", tmp_path / "source")
    (source / "config.json").unlink()
    report = run_both(source, QWEN3 / "tp1")
    assert_agree(report)
    assert any("both models had the same" in line for line in report.unchecked)


@pytest.mark.parametrize(
    ("model", "layout"),
    [("tied", "pp2"), ("bf16", "sharding2 unified masters_only"), ("moe", "ep2")],
)
def test_a_trainers_own_save(model, layout, trainer, tmp_path):
    trainer(describe_job(model, layout) | {"save": tmp_path / "saved"})
    flags = dict(dst_layout="trainer", dst_mp=2, dst_pp=1, dst_ep=1, dst_sharding=1)
    adapt(tmp_path / "saved", tmp_path / "job", **flags)
    assert_agree(run_both(tmp_path / "saved", tmp_path / "job"))


def test_model_builds_only_the_target_if_the_source_is_of_another_library(tmp_path):
    source = tmp_path / "source"
    job = tmp_path / "job"
    adapt(PADDLENLP_LLAMA, source, dst_layout="flex", dst_library="paddleformers", dst_mp=2)
    adapt(source, job, dst_layout="trainer", dst_library="paddlenlp", dst_mp=1)
    script = tmp_path / "job.py"
    script.write_text(
        "from paddlenlp.transformers import LlamaConfig, LlamaForCausalLM\n"
        "def model():\n"
        f"    return LlamaForCausalLM(LlamaConfig.from_pretrained({str(job)!r}))\n"
    )
    # verify also builds --model in its own environment, which must therefore have the library.
    options = dict(run=True, model=f"{script}:model", python=str(PADDLEFORMERS))
    program = f"import pp_adaptor; print(pp_adaptor.verify('{source}', '{job}', **{options}))"
    command = [PADDLENLP / "bin" / "python", "-c", program]

    report = subprocess.check_output(command, cwd=ROOT, text=True)

    assert "ok=True" in report
    assert "source_code='llama in PaddleFormers at mp=2', target_code='--model'" in report


def test_a_lora_at_tp_2_merged_into_a_hugging_face_folder(tmp_path):
    base = SAMPLES / "qwen3"
    adapt(base, tmp_path / "merged", merge_lora=SAMPLES / "lora" / "paddleformers")
    report = run_both(base, tmp_path / "merged", merge_lora=SAMPLES / "lora" / "paddleformers")
    assert_agree(report)
    assert report.run.source_code == "qwen3 in PaddleFormers at mp=2"
    assert any("the LoRA's base" in line for line in report.unchecked)


def test_a_lora_jobs_save_against_its_merge_and_its_export(published, formers, tmp_path):
    job = tmp_path / "job"
    adapt(published("qwen3_moe"), job, dst_layout="flex", dst_library="paddleformers", dst_mp=2)
    settings = dict(r=3, lora_alpha=5, target_modules=[".*(qkv|o|up_gate|down)_proj"])
    formers("adapt", 2, job, settings, tmp_path / "adapter")
    saved = tmp_path / "adapter" / "training"

    adapt(saved, tmp_path / "merged", merge_lora=saved, lora_alpha=5, config=job, dst_mp=1)
    assert_agree(run_both(saved, tmp_path / "merged", config=job))

    adapt(saved, tmp_path / "alone", dst_layout="unified", config=job, dst_mp=2)
    assert_agree(run_both(saved, tmp_path / "alone", config=job))


def test_a_fused_lora_of_paddlenlp_on_an_unfused_base(library, tmp_path):
    adapter = tmp_path / "adapter"
    library("llama", "make", "llama", tmp_path / "fused", "--fused")
    library("llama", "adapt", tmp_path / "fused", adapter)
    adapt(tmp_path / "fused", tmp_path / "base", dst_layout="huggingface")
    adapt(tmp_path / "base", tmp_path / "merged", merge_lora=adapter)
    assert_agree(run_both(tmp_path / "base", tmp_path / "merged", merge_lora=adapter))
