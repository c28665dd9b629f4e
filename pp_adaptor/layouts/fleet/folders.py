"""The folder names, file names and key prefix of a job that uses paddle.distributed.fleet.

Each rank saves three files into a folder such as `mp_00_sharding_01_pp_02`. Where fleet has
wrapped the job's model in a layer of its own, the saved keys begin with `_layers.`.

A job's settings, such as `job.pp`, wrap a `.value` together with how it is known.
"""

import re

from ...conventions.keys import WRAPPER_PREFIX
from ...model.files import FleetFiles, Wrapping
from ...model.job import Job
from ...model.model import Model
from ...model.sharding import ShardingV1, ShardingV2

WEIGHTS_FILE = "model.pdparams"
OPTIMIZER_FILE = "model_state.pdopt"
META_FILE = "meta_state.pdopt"
"""This file holds the step, the epoch and the rank's RNG state."""

RANK_FOLDER = re.compile(r"mp_(\d{2,4})_sharding_(\d{2,4})_pp_(\d{2,4})", re.ASCII)


def name_rank_folder(mp: int, sharding: int, pp: int) -> str:
    """Returns the name of a rank's folder, with a slash at its end."""
    return f"mp_{mp:02d}_sharding_{sharding:02d}_pp_{pp:02d}/"


def classify_wrapping(model: Model, job: Job) -> Wrapping:
    """Returns how the job's model is wrapped. Jobs wrapped alike have the same key prefix."""
    # V1 and V2 are Paddle's two variants of sharding stage 1, which shards the optimizer state.
    is_stage1_plan = isinstance(job.sharding_plan.value, ShardingV1 | ShardingV2)
    has_stage1_sharding = job.sharding.value > 1 and is_stage1_plan
    if job.pp.value > 1 or job.mp.value > 1 or has_stage1_sharding:
        return "wrapped by fleet"
    # "Lone" means that fleet does not wrap the model. It may still be a PipelineLayer on one stage.
    if model.has_pipeline_keys:
        return "lone pipeline"
    return "lone model"


def choose_key_prefix(model: Model, job: Job) -> str:
    """Returns the key prefix seen in a checkpoint of the same wrapping, or else the usual one."""
    wrapping = classify_wrapping(model, job)
    usual_prefix = "" if wrapping == "lone model" else WRAPPER_PREFIX
    return job.get_layout_files(FleetFiles).key_prefixes.get(wrapping, usual_prefix)
