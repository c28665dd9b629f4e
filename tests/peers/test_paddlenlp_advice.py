"""PaddleNLP starts from what pp-adapt prints, and builds the stages that pp-adapt writes."""

import json

import numpy as np

from pp_adaptor import adapt
from tests.advice import trainer_arguments
from tests.layouts.trainer_files import saved_tensors


def test_the_printed_arguments_resume_a_v2_target(trainer, tmp_path):
    """The job's own arguments say V1, whose loader could not take these flat slices."""
    source = tmp_path / "source"
    target = tmp_path / "out"
    losses = trainer({"bf16": True, "save": source})
    report = adapt(source, target, dst_sharding=2, dst_sharding_kind="v2")
    advised = trainer_arguments(report)
    advised["sharding_parallel_config"] += " disable_stage1_reduce_avg"  # CPUs cannot average.
    job = {"bf16": True, "sharding": 2, "resume": target, "advised": json.dumps(advised)}
    np.testing.assert_allclose(trainer(job), losses, rtol=0, atol=1e-3)


def test_the_uniform_fallback_does_not_count_mtp_layers(trainer, tmp_path):
    source = tmp_path / "source"
    native = tmp_path / "native"
    target = tmp_path / "out"
    trainer({"deepseek_at": 1, "save": source})
    trainer({"deepseek_at": 3, "save": native})
    adapt(source, target, dst_layout="trainer", dst_pp=3)
    for stage in range(3):
        name = f"model_state.pp{stage:02d}.pdparams"
        assert saved_tensors(target / name)[0].keys() == saved_tensors(native / name)[0].keys()
