"""This module plans the job for which a flex target is written.

*Flex* is Paddle's distributed checkpoint format: tensor shards, plus metadata that locates them.
The *request* is what the command-line options ask for. The *pattern* is the job that supplies the
defaults: the source's, or the one that --like names. `capacity` lists what the layout supports.
A job's world size is dp × sharding × pp × mp. Expert parallelism (ep) adds no ranks of its own.

A job's setting is a fact: a `.value` with how it is known (given by a flag, proved or assumed). A
doubt is the message that reports an assumption. The library is the code that runs the job, such as
PaddleFormers, and a family is our description of an architecture.
"""

from __future__ import annotations

from math import gcd

from msgspec.structs import replace

from ...errors import InputError
from ...families.catalog import load_job_family, load_libraries
from ...model.facts import Doubt, Fact, assumed, proved
from ...model.files import FlexFiles
from ...model.job import Job
from ...model.model import Model
from ...model.notes import Notes
from ...model.request import Request
from ...model.sharding import Stage3
from ..common.capacity import Capacity
from .dialect import TRAINER_FOLDERS, choose_state_keys

_STATE_BY_KEY = Doubt(
    "the job finds optimizer state by key, so it is no ShardingStage3 or fully_shard job",
    "If it is one, pass --dst_sharding_kind stage3.",
)
_STATE_BY_NAME = Doubt(
    'the job loads its state dicts as "model" and "opt"',
    "If not, pass a checkpoint of that job as --like.",
)


def plan_flex_job(
    capacity: Capacity, model: Model, pattern: Job, request: Request, notes: Notes
) -> Job:
    """Returns the job that the request asks for, and refuses degrees that no job can have."""
    job = _make_expert_numbers_global(capacity.plan_job(model, pattern, request, notes))
    world_size = _find_requested_world_size(pattern, request)
    if world_size:
        job = _fill_world_size(job, world_size, request)
    capacity.check_rank_count(job, job.degrees.world_size, request)
    _refuse_impossible_degrees(job)
    job = job.replace_parallelism(mp=_doubt_default_mp(pattern, job, request))

    if _needs_trainer_folders(model, pattern, job, request):
        files = replace(job.get_layout_files(FlexFiles), folders=TRAINER_FOLDERS)
        job = replace(job, files=files)
    job = choose_state_keys(job)
    # From flex to flex the tensors keep their keys and are only resharded, so nothing is assumed.
    if pattern.layout != job.layout:
        _note_assumptions(model, job, request, notes)
    return job


def _make_expert_numbers_global(job: Job) -> Job:
    """Returns the job without rank-local expert numbers, and refuses a flag that asks for them."""
    if job.experts.value != "local":
        return job
    if job.experts.is_given:
        raise InputError(
            "a flex key names one tensor for all ranks, so expert numbers cannot be local\n"
            "Choose --dst_experts global or replicated."
        )
    return replace(job, experts=assumed("global"))


def _find_requested_world_size(pattern: Job, request: Request) -> int | None:
    """Returns the number of ranks that a flag gives, or that the --like checkpoint has."""
    if request.dst_world_size:
        return request.dst_world_size
    if request.like and pattern.parallelism.rank_count:
        return pattern.parallelism.rank_count.value
    return None


def _fill_world_size(job: Job, world_size: int, request: Request) -> Job:
    """Increases a degree that the user did not pass, so that the job has `world_size` ranks.

    That degree is sharding for a stage 3 job, unless the user passed it. Otherwise it is dp.
    """
    degrees = job.degrees
    factor, remainder = divmod(world_size, degrees.world_size)
    if remainder == 0:
        if isinstance(job.sharding_plan.value, Stage3) and "sharding" not in request.degrees:
            return job.replace_parallelism(sharding=proved(degrees.sharding * factor))
        if "dp" not in request.degrees or factor == 1:
            return job.replace_parallelism(dp=proved(degrees.dp * factor))
    raise InputError(
        f"the world size is {world_size}, but dp × sharding × pp × mp is "
        f"{degrees.dp} × {degrees.sharding} × {degrees.pp} × {degrees.mp} = {degrees.world_size}\n"
        "Leave out --dst_world_size, or change the degrees."
    )


def _refuse_impossible_degrees(job: Job) -> None:
    degrees = job.degrees
    stage_rank_count = degrees.world_size // degrees.pp
    if stage_rank_count % degrees.ep:
        raise InputError(
            f"ep={degrees.ep} does not divide the number of ranks in a stage, which is "
            f"{stage_rank_count}\n"
            f"ep adds no ranks of its own, so pass {_suggest_more_ranks(job)}."
        )
    if isinstance(job.sharding_plan.value, Stage3) and degrees.pp > 1:
        raise InputError(
            "a job with stage 3 sharding has no pipeline\nPass --dst_sharding_kind v1 or v2."
        )


def _suggest_more_ranks(job: Job) -> str:
    """Returns a flag that gives a stage the fewest ranks that ep divides."""
    degrees = job.degrees
    trainer_has_ep_argument = load_libraries()[job.library.value].has_expert_degree
    if not trainer_has_ep_argument:
        dp = degrees.ep // gcd(degrees.ep, degrees.sharding * degrees.mp)
        return f"--dst_dp {dp}"
    # A Trainer that takes an ep argument requires dp=1, so sharding must supply the ranks.
    sharding = degrees.ep // gcd(degrees.ep, degrees.mp)
    if degrees.dp == 1:
        return f"--dst_sharding {sharding}"
    return f"--dst_sharding {sharding} and no other number of ranks"


def _doubt_default_mp(pattern: Job, job: Job, request: Request) -> Fact[int]:
    """Returns the job's mp, with a doubt if it is 1 only by default and the source's was more."""
    source_mp = pattern.mp.value
    # The user chose mp by --dst_mp, by --like, or by asking for one rank, which forces mp=1.
    is_mp_chosen = job.mp.is_given or request.like or request.dst_world_size == 1
    if is_mp_chosen or source_mp == 1:
        return job.mp
    return assumed(
        job.mp.value,
        f"the target job has mp=1, though the source has mp={source_mp}",
        "Fused weights are ordered for one tensor degree, and load wrongly at another. "
        f"Pass --dst_mp {source_mp} to keep the source's, or --dst_mp 1.",
    )


def _needs_trainer_folders(model: Model, pattern: Job, job: Job, request: Request) -> bool:
    """Returns whether the target must be split into the subfolders that a Trainer loads.

    Those hold the weights, the optimizer state and the master weights, as in `model_state/`.
    """
    does_trainer_load_flex = load_libraries()[job.library.value].layout == job.layout
    has_folders_already = bool(job.get_layout_files(FlexFiles).folders)
    if not does_trainer_load_flex or has_folders_already:
        return False
    family = load_job_family(model, job)
    if request.dst_library:  # The user named the library, so its Trainer is the one to load this.
        return True
    # A flex source without the folders keeps its form, as does a source of uncertain library.
    if pattern.layout == job.layout or not pattern.is_library_settled:
        return False
    # For some families, release 0.1.0 wrote weights without optimizer state as one folder. A later
    # release must write the same target.
    stays_one_folder = (
        family is not None and family.build.imports_as_in_0_1_0 and not model.has_optimizer
    )
    return not stays_one_folder


def _note_assumptions(model: Model, job: Job, request: Request, notes: Notes) -> None:
    """Reports what is assumed about the target job when the pattern is not a flex job."""
    notes.assume(model.caveat)  # This is the doubt, if any, that reading the source left.
    if not model.has_optimizer or request.drops_optimizer:
        return
    # A --like checkpoint shows how the job keys its optimizer state, and a Trainer's way is known.
    is_trainer_job = bool(job.get_layout_files(FlexFiles).folders)  # Only a Trainer has subfolders.
    if request.like or is_trainer_job:
        return
    if job.files.finds_state_by_name:  # That is by tensor name, such as `linear_6.w_0`.
        notes.assume(_STATE_BY_NAME)
    else:
        notes.assume(_STATE_BY_KEY)
