"""PaddleNLP's Trainer goes on from a converted checkpoint as the job that never stopped does."""

from functools import cache

import numpy as np
import pytest

from pp_adaptor import adapt, verify
from tests.layouts.trainer_files import outline

MODELS = {
    "llama": {},
    "deep": {"layers": 4},
    "odd": {"layers": 3},
    "tied": {"tied": True},
    "bf16": {"bf16": True},
    "lora": {"lora": True},
    "qwen2": {"model": "qwen2", "fuse_qkv": False, "fuse_ffn": False},
    "gpt": {"model": "gpt"},
    "mixtral": {"model": "mixtral"},
    "moe": {"model": "qwen2_moe", "experts": 12, "layers": 2},
    "bf16_moe": {"model": "qwen2_moe", "bf16": True},
}
WORDS = {
    "one": {},
    "v2": {"split_param": True},
    "sp": {"sequence_parallel": True},
    "unified": {"form": "unified"},
    "sharded_model": {"form": "sharded_model"},
    "masters_only": {"unified_config": "skip_save_model_weight"},
    "unmerged": {"form": "unified", "unified_config": "ignore_merge_optimizer"},
    "mini": {"advised": '{"optim": "adamw_mini"}'},
}

# Each case is a key of MODELS, the job that saves and the job that resumes.
# The target's files equal those that its job saves, in keys, names, shapes and owners.
LIKE_NATIVE = [
    ("llama", "tp2", "pp2"),
    ("llama", "pp2", "tp2 sharding2"),
    ("llama", "tp2 sp", "pp2"),
    ("llama", "tp2 unified", "pp2"),
    ("llama", "pp2", "sharding2 sharded_model"),
    ("deep", "tp2", "pp2 vp2"),
    ("odd", "one", "pp2"),
    ("tied", "tp2", "pp2 sharding2"),
    ("tied", "pp2", "tp2"),
    ("bf16", "tp2", "sharding2 v2"),
    ("bf16", "sharding2 v2 sharded_model", "tp2"),
    ("bf16", "sharding2 unified masters_only", "tp2"),
    ("lora", "tp2", "pp2"),
    ("lora", "pp2", "tp2"),
    ("qwen2", "pp2", "tp2"),
    ("gpt", "tp2", "pp2"),
    ("gpt", "pp2", "tp2"),
    ("mixtral", "one", "tp2"),
    ("moe", "one", "ep2"),
    ("moe", "ep2", "one"),
    ("bf16_moe", "ep2 sharding2 sharded_model", "ep2"),
]
# Here the target holds more than a native save, so that it loads in more jobs or loses nothing.
RESUMABLE = [
    ("llama", "pp2", "tp2 unified"),
    ("llama", "tp2", "one unified"),
    ("tied", "pp2", "tp2 unified"),
    ("gpt", "tp2", "pp2 unified"),
    ("bf16", "sharding2 v2", "tp2 unified"),
    ("bf16", "tp2", "sharding2 sharded_model"),
    ("bf16", "tp2", "sharding2 v2 sharded_model"),
    ("lora", "tp2", "sharding2"),
    ("lora", "pp2", "tp2 unified"),
    ("gpt", "tp2 unified", "one"),
    ("gpt", "tp2 unmerged", "one"),
    ("bf16", "tp2 sharding2 v2 unmerged", "one"),
    ("llama", "pp2 mini", "sharding2 mini"),
]


def describe_job(model, layout):
    """Returns a job's options. Each word of `layout` is in WORDS, or is a degree such as tp2."""
    job = dict(MODELS[model])
    for word in layout.split():
        if word in WORDS:
            job |= WORDS[word]
        else:
            job[word[:-1]] = int(word[-1])
    return job


def choose_flags(job):
    """Returns the options of `adapt` that make a checkpoint for this job."""
    degrees = {name: job.get(name, 1) for name in ("tp", "pp", "vp", "sharding", "ep")}
    degrees["mp"] = degrees.pop("tp")
    if job.get("form") == "unified":
        mp = degrees["mp"] if job.get("lora") else None
        return {"dst_layout": "unified", "dst_mp": mp}
    sharding_kind = "v2" if job.get("split_param") else "v1"
    return {f"dst_{name}": degree for name, degree in degrees.items()} | {
        "dst_layout": "trainer",
        "dst_sharding_kind": sharding_kind,
        "save_sharded_model": job.get("form") == "sharded_model",
    }


@pytest.fixture(scope="module")
def native(trainer, tmp_path_factory):
    @cache
    def saved(model, layout):
        folder = tmp_path_factory.mktemp(model) / "checkpoint"
        return folder, trainer(describe_job(model, layout) | {"save": folder})

    return saved


@pytest.mark.parametrize(("model", "source", "target"), LIKE_NATIVE + RESUMABLE)
def test_the_trainer_resumes(model, source, target, native, trainer, tmp_path):
    saved, losses = native(model, source)
    job = describe_job(model, target)
    adapt(saved, tmp_path / "out", **choose_flags(job))
    assert verify(saved, tmp_path / "out").differences == []
    resumed = trainer(job | {"resume": tmp_path / "out"})
    # One zeroed moment of one norm moves the last loss by 3e-3.
    tolerance = 1e-3 if "bf16" in model else 2e-5
    np.testing.assert_allclose(resumed, losses, rtol=0, atol=tolerance)
    if (model, source, target) in LIKE_NATIVE:
        save_of_target_job, _ = native(model, target)
        assert outline(tmp_path / "out") == outline(save_of_target_job)
        # That job's own arguments ask for the same files as the flags do.
        adapt(saved, tmp_path / "by_job", job=save_of_target_job)
        assert outline(tmp_path / "by_job") == outline(save_of_target_job)
        assert verify(saved, tmp_path / "by_job", job=save_of_target_job).differences == []


@pytest.mark.parametrize(("source", "target"), [("pp2", "tp2 sp"), ("tp2 sp", "tp2")])
def test_a_job_turns_sequence_parallelism_on_or_off(source, target, native, trainer, tmp_path):
    saved, losses = native("llama", source)
    save_of_target_job, _ = native("llama", target)
    adapt(saved, tmp_path / "out", job=save_of_target_job, strict=True)
    assert outline(tmp_path / "out") == outline(save_of_target_job)
    assert verify(saved, tmp_path / "out", job=save_of_target_job).differences == []
    resumed = trainer(describe_job("llama", target) | {"resume": tmp_path / "out"})
    np.testing.assert_allclose(resumed, losses, rtol=0, atol=2e-5)


@pytest.mark.parametrize("model", ["llama", "tied", "qwen2", "moe"])
def test_a_job_moves_to_paddleformers_and_back(model, native, trainer, tmp_path):
    saved, losses = native(model, "one")
    layout = "one" if model == "moe" else "tp2"
    job = describe_job(model, layout)
    there = tmp_path / "there"
    back = tmp_path / "back"
    adapt(saved, there, dst_library="paddleformers", dst_layout="flex", dst_mp=2)
    adapt(there, back, dst_library="paddlenlp", **choose_flags(job))
    assert verify(saved, there).differences == verify(there, back).differences == []
    resumed = trainer(job | {"resume": back, "fuse_qkv": False, "fuse_ffn": False})
    np.testing.assert_allclose(resumed, losses, rtol=0, atol=2e-5)
