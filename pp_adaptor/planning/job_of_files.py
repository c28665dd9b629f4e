"""Reads what a checkpoint's tensor files and manifest show of the job that they are laid out for.

The *world size* is that job's number of GPUs. An *open* degree is one that is left unset, and takes
the GPUs that the other degrees leave.
"""

from __future__ import annotations

import re

from msgspec.structs import replace

from ..evidence.family import choose_default_library
from ..extract import Extraction
from ..extract.saved_arguments import collect_shown_degrees
from ..families.catalog import DEFAULT_TRAINER_LIBRARY, TRANSFORMERS, load_libraries
from ..layouts import LAYOUTS
from ..model.arguments import JobArguments
from ..model.files import TrainerFiles

_RANDOM_STATE_FILE = re.compile(r"rng_state_(?P<number>\d{1,6})\.pth")


def find_contradicting_degrees(arguments: JobArguments, source: Extraction) -> dict[str, int]:
    """Returns the degrees that the files show beyond doubt, and that the arguments do not have."""
    shown_degrees = collect_shown_degrees(source.model, source.job)
    shown_degrees |= _read_degrees_of_manifest(source)
    stated_degrees = arguments.degrees.as_dict()
    return {
        name: degree
        for name, degree in shown_degrees.items()
        if degree != stated_degrees[name] and name != arguments.open_degree
    }


def _read_degrees_of_manifest(source: Extraction) -> dict[str, int]:
    """Returns the degrees that a converted checkpoint was cut for, as far as it has any."""
    manifest = source.manifest
    if manifest is None or not source.model.has_optimizer:
        return {}
    names = LAYOUTS[source.job.layout].capacity.degrees
    if "pp" not in names:  # Such files load at any degrees.
        return {}
    return {name: manifest.degrees.get(name, 1) for name in ("mp", "pp", "sharding")}


def count_ranks_by_files(arguments: JobArguments, source: Extraction) -> int | None:
    """Returns the world size, if the files show it."""
    job = source.job
    if job.parallelism.rank_count:
        return job.parallelism.rank_count.value
    # PaddleFormers saves rng_state_RANK.pth for each rank, counting from 0. PaddleNLP saves one
    # rng_state_WORLD_SIZE.pth for all ranks.
    matches = filter(None, map(_RANDOM_STATE_FILE.fullmatch, source.storage.top_names))
    numbers = [int(match["number"]) for match in matches]
    if 0 in numbers:
        return max(numbers) + 1
    if numbers:
        return max(numbers)
    # Per-rank files do not show dp, since data-parallel ranks save none of their own. But a job
    # whose sharding degree is open has dp=1, so its files show all its ranks.
    if job.files.is_per_rank and source.model.has_optimizer and arguments.open_degree == "sharding":
        return job.degrees.world_size * arguments.sep
    return None


def describe_job_of_files(source: Extraction) -> JobArguments:
    """Returns as much of a job's arguments as its checkpoint's tensor files show."""
    job = source.job
    library_name = job.library.value
    if library_name == TRANSFORMERS:
        library_name = choose_default_library(source.model, trainer=True)
    library = load_libraries()[library_name]
    layout = job.layout
    if not job.files.can_hold_optimizer or not LAYOUTS[layout].capacity.degrees:
        layout = library.layout or ("trainer" if library.trainer else "fleet")

    degrees = replace(job.degrees, **_read_degrees_of_manifest(source))
    deals_experts_over_dp = job.files.is_per_rank and degrees.ep > 1
    if deals_experts_over_dp:
        degrees = replace(degrees, dp=degrees.ep, ep=1)
    # Files of whole tensors do not always show that a job sharded, and most large jobs do.
    shows_sharding = job.files.is_per_rank and layout == job.layout
    shows_sharding |= "sharding" in _read_degrees_of_manifest(source)
    may_be_sharded = degrees.sharding > 1 or not shows_sharding
    return JobArguments(
        origin=str(source.storage),
        libraries=(_choose_library_of_rules(library_name, layout),),
        degrees=degrees,
        open_degree="dp" if shows_sharding else "sharding",
        sharding_kind=job.sharding_plan.value.kind if may_be_sharded else None,
        layout=layout,
        deals_experts_over_dp=deals_experts_over_dp,
        spreads_weights=job.get_layout_files(TrainerFiles).is_sharded_model,
    )


def _choose_library_of_rules(library_name: str, layout: str) -> str:
    """Returns the library whose launch rules apply to the job. Plain Paddle has no such rules."""
    libraries = load_libraries()
    library = libraries[library_name]
    if library.spellings:
        return library.extends or library_name
    names = [name for name in libraries if libraries[name].layout == layout]
    return next((name for name in names if not libraries[name].extends), DEFAULT_TRAINER_LIBRARY)
