"""Flex checkpoints, of paddle.distributed.save_state_dict: boxes of tensors, and their metadata."""

from __future__ import annotations

from math import gcd

from msgspec.structs import replace

from ...errors import InputError
from ...families.catalog import family_of, libraries
from ...model.facts import Doubt, Fact, assumed, proved
from ...model.files import FlexFiles
from ...model.job import Job
from ...model.model import Model
from ...model.notes import Notes
from ...model.request import Request
from ...model.sharding import Stage3
from ..common.capacity import Capacity
from ..common.layout import Layout
from ..common.trainer_files import RANK_FILES
from . import advice, reader, writer
from .dialect import FOLDERS, choose_state_keys

_STATE_BY_KEY = Doubt(
    "the job finds optimizer state by key, so it is no ShardingStage3 or fully_shard job",
    "If it is one, pass --dst_sharding_kind stage3.",
)
_STATE_BY_NAME = Doubt(
    'the job loads its state dicts as "model" and "opt"',
    "If not, pass a checkpoint of that job as --like.",
)


class Flex(Layout):
    name = "flex"
    _tensor_files = (
        r"((model_state|optimizer_state|master_weight|ema_state)/)?"
        r"(\d+_\d+\.(distcp|safetensors)|\d+\.metadata)|optimizer_state|master_weight"
    )
    _own_files = RANK_FILES
    _file_options = ("reset_rng",)
    capacity = Capacity(
        FlexFiles,
        ("pp", "vp", "mp", "sharding", "dp", "ep"),
        ("v1", "v2", "stage2", "stage3"),
        keeps_degrees=False,
    )

    recognises_source = staticmethod(reader.recognises)
    read_checkpoint = staticmethod(reader.read)
    find_awaited_file = staticmethod(reader.awaited)
    list_stored_tensors = staticmethod(reader.whole_tensors)
    lay_out_files = staticmethod(writer.write)
    compose_advice = staticmethod(advice.compose_advice)

    def plan_target_job(self, model: Model, pattern: Job, request: Request, notes: Notes) -> Job:
        job = _with_global_experts(self.capacity.job(model, pattern, request, notes))
        world = request.dst_world_size or (
            pattern.parallelism.rank_count.value
            if request.like and pattern.parallelism.rank_count
            else None
        )
        job = _filling(world, job, request) if world else job
        self.capacity.check_ranks(job, job.degrees.world_size, request)
        _check_degrees(job)
        job = job.replace_parallelism(mp=_tensor_degree(pattern, job, request))
        files = job.get_layout_files(FlexFiles)
        if _is_for_a_trainer(model, pattern, job, request):
            files = replace(files, folders=FOLDERS)
        has_folders = bool(files.folders)
        job = choose_state_keys(replace(job, files=files))
        if pattern.layout != self.name:  # Its own boxes can be rewritten without being understood.
            notes.assume(model.caveat)
            if model.has_optimizer and not (request.drops_optimizer or request.like or has_folders):
                notes.assume(_STATE_BY_NAME if job.files.finds_state_by_name else _STATE_BY_KEY)
        return job


def _tensor_degree(pattern: Job, job: Job, request: Request) -> Fact[int]:
    """The default of 1 is in doubt where the source's job had more, and nothing rules that out."""
    source_mp = pattern.mp.value
    is_settled = job.mp.is_given or request.like or request.dst_world_size == 1
    if is_settled or source_mp == 1:
        return job.mp
    return assumed(
        job.mp.value,
        f"the target job has mp=1, though the source has mp={source_mp}",
        "Fused weights are ordered for one tensor degree, and load wrongly at another. "
        f"Pass --dst_mp {source_mp} to keep the source's, or --dst_mp 1.",
    )


def _is_for_a_trainer(model: Model, pattern: Job, job: Job, request: Request) -> bool:
    """Whether a flex checkpoint of another form is to have the folders of the library's Trainer."""
    has_folders = bool(job.get_layout_files(FlexFiles).folders)
    if libraries()[job.library.value].layout != job.layout or has_folders:
        return False
    family = family_of(model, job)
    stays_flat = family is not None and family.build.old_imports and not model.has_optimizer
    is_shown = pattern.is_library_settled and pattern.layout != job.layout
    return bool(request.dst_library) or (is_shown and not stays_flat)


def _with_global_experts(job: Job) -> Job:
    if job.experts.value != "local":
        return job
    if job.experts.is_given:
        raise InputError(
            "a flex key names one tensor for all ranks, so expert numbers cannot be local\n"
            "Choose --dst_experts global or replicated."
        )
    return replace(job, experts=assumed("global"))


def _filling(world: int, job: Job, request: Request) -> Job:
    """The ranks that no degree accounts for shard a stage 3 job, and replicate any other."""
    degrees = job.degrees
    spare, odd = divmod(world, degrees.world_size)
    if (
        not odd
        and isinstance(job.sharding_plan.value, Stage3)
        and "sharding" not in request.degrees
    ):
        return job.replace_parallelism(sharding=proved(degrees.sharding * spare))
    if not odd and ("dp" not in request.degrees or spare == 1):
        return job.replace_parallelism(dp=proved(degrees.dp * spare))
    factors = (degrees.dp, degrees.sharding, degrees.pp, degrees.mp)
    raise InputError(
        f"the world size is {world}, but dp × sharding × pp × mp is "
        f"{' × '.join(map(str, factors))} = {degrees.world_size}\n"
        "Leave out --dst_world_size, or change the degrees."
    )


def _suggest_more_ranks(job: Job) -> str:
    degrees = job.degrees
    if not libraries()[job.library.value].has_expert_degree:
        return f"--dst_dp {degrees.ep // gcd(degrees.ep, degrees.sharding * degrees.mp)}"
    # A Trainer that has ep allows no dp beside it.
    flag = f"--dst_sharding {degrees.ep // gcd(degrees.ep, degrees.mp)}"
    return flag if degrees.dp == 1 else f"{flag} and no other number of ranks"


def _check_degrees(job: Job) -> None:
    degrees = job.degrees
    if (stage_ranks := degrees.world_size // degrees.pp) % degrees.ep:
        raise InputError(
            f"ep={degrees.ep} does not divide the number of ranks in a stage, which is "
            f"{stage_ranks}\n"
            f"ep adds no ranks of its own, so pass {_suggest_more_ranks(job)}."
        )
    if isinstance(job.sharding_plan.value, Stage3) and degrees.pp > 1:
        raise InputError(
            "a job with stage 3 sharding has no pipeline\nPass --dst_sharding_kind v1 or v2."
        )
