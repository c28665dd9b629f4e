"""How a fleet job names its folders and files, and when its keys stand behind `_layers.`."""

import re

from ...conventions.keys import WRAPPER
from ...model.files import FleetFiles, Wrapping
from ...model.job import Job
from ...model.model import Model
from ...model.sharding import ShardingV1, ShardingV2

WEIGHTS, OPTIMIZER, META = "model.pdparams", "model_state.pdopt", "meta_state.pdopt"
FOLDER = re.compile(r"mp_(\d{2,4})_sharding_(\d{2,4})_pp_(\d{2,4})", re.ASCII)


def rank_folder(mp: int, sharding: int, pp: int, is_flat: bool = False) -> str:
    return "" if is_flat else f"mp_{mp:02d}_sharding_{sharding:02d}_pp_{pp:02d}/"


def wrapping(model: Model, job: Job) -> Wrapping:
    """What decides whether a job's keys are wrapped. Like jobs do alike."""
    is_stage1 = job.sharding.value > 1 and isinstance(
        job.sharding_plan.value, ShardingV1 | ShardingV2
    )
    if job.pp.value > 1 or job.mp.value > 1 or is_stage1:
        return "wrapped by fleet"
    return "lone pipeline" if model.has_pipeline_keys else "lone model"


def wrapper(model: Model, job: Job) -> str:
    kind = wrapping(model, job)
    return job.get_layout_files(FleetFiles).key_prefixes.get(
        kind, "" if kind == "lone model" else WRAPPER
    )
