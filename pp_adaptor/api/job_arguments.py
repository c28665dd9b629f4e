"""Loads the arguments of the target job, which --job names, for adapt and for verify.

Several libraries spell their arguments alike, and then the source's model decides among them. So
the arguments are read twice: first for the config that the source is to be read with, and then,
once the source is known, in full.
"""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from ..arguments.files import read_arguments
from ..errors import InputError
from ..evidence.family import map_libraries_to_roots, parse_library_name
from ..extract import Extraction, extract
from ..families.catalog import load_libraries
from ..hints import Hints
from ..layouts.common.side_files import CONFIG
from ..model.arguments import JobArguments
from ..model.facts import Doubt
from ..model.notes import Notes
from ..model.request import DEGREE_NAMES
from ..paths import AnyPath, expand_location, expand_path
from .options import AdaptOptions

GPUS_WITHOUT_JOB = (
    "--gpus settles a degree of the job that --job names, and there is no --job\n"
    "To find degrees for that many GPUs, run `pp-adapt plan CHECKPOINT --gpus N`."
)

_Hints = TypeVar("_Hints", bound=Hints)


def add_hints_of_job(options: _Hints, job_path: AnyPath) -> _Hints:
    """Returns the options with the job's model config and head count, unless flags give them.

    If --job is a checkpoint, nothing is added, since text from a checkpoint never becomes a path.
    """
    if options.config or expand_location(job_path).is_dir():
        return options
    arguments = read_arguments(job_path)
    return dataclasses.replace(
        options,
        config=_find_local_config(arguments),
        num_heads=options.num_heads or arguments.num_heads,
    )


def _find_local_config(arguments: JobArguments) -> Path | None:
    """Returns the config in the job's `model_name_or_path`, if that is a folder on this machine."""
    if not arguments.model_path:
        return None
    try:
        model_folder = expand_path(arguments.model_path)
    except InputError:  # It is a URL or the like, which only the job can fetch.
        return None
    # A relative path starts from the job's working folder. That is usually the current folder, or
    # the folder of the job's file.
    for start_folder in (Path(), Path(arguments.origin).parent):
        config = start_folder / model_folder / CONFIG
        if config.is_file():
            return config
    return None


def load_job_arguments(
    job_path: AnyPath, source: Extraction, notes: Notes, library_flag: str | None = None
) -> JobArguments:
    """Returns the arguments of a job that is to go on from `source`, as its library reads them."""
    if expand_location(job_path).is_dir():
        return _load_arguments_of_checkpoint(job_path, notes)
    if library_flag:
        return read_arguments(job_path, parse_library_name(library_flag))

    arguments = read_arguments(job_path, source.job.library.value)
    building_libraries = map_libraries_to_roots(source.model)
    candidates = [name for name in arguments.libraries if name in building_libraries]
    if candidates and candidates[0] != arguments.library:
        arguments = read_arguments(job_path, candidates[0])
    # A job usually goes on in the library that it was trained in.
    is_source_library = source.job.library.value == arguments.library
    if len(candidates) > 1 and not is_source_library:
        title = load_libraries()[arguments.library].title
        notes.assume(
            Doubt(
                f"{arguments.origin} is a job of {title}, though others spell their arguments so",
                f"If not, pass --dst_library {' or '.join(candidates[1:])}.",
            )
        )
    return arguments


def _load_arguments_of_checkpoint(path: AnyPath, notes: Notes) -> JobArguments:
    """Returns a checkpoint's saved arguments. If they lack vp, it is taken from the stages."""
    checkpoint_notes = Notes()
    checkpoint = extract(path, Hints(), checkpoint_notes, has_live_model=True)
    # This refuses a checkpoint that has no arguments of its own, and gives the cause.
    arguments = read_arguments(checkpoint.storage.roots[0])
    if not checkpoint.has_own_arguments:
        raise InputError(
            f"{checkpoint.storage}: {checkpoint_notes.notices[-1]}\n"
            "Pass the job's YAML or JSON file as --job, or this checkpoint as --like."
        )
    for notice in checkpoint_notes.notices:
        notes.add_notice(notice)
    if not arguments.states_vp:
        arguments = arguments.replace_degrees(vp=checkpoint.job.vp.value)
    # The saved weights show the dtype more reliably than the arguments, which the training script
    # may have overridden.
    return replace(arguments, dtype=checkpoint.main_dtype)


def overrule_with_flags(arguments: JobArguments, options: AdaptOptions) -> JobArguments:
    """Returns the arguments with what the flags change. Messages then name those flags."""
    for name in DEGREE_NAMES:
        degree = getattr(options, f"dst_{name}")
        if degree is None:
            continue
        arguments = arguments.replace_degrees(**{name: degree})
        arguments = replace(arguments, keys=arguments.keys | {name: f"--dst_{name}"})
    if arguments.open_degree == "sharding" and options.dst_sharding:
        arguments = replace(arguments, open_degree="dp")
    if arguments.open_degree == "dp" and options.dst_dp:
        arguments = replace(arguments, open_degree=None)

    if options.dst_sharding_kind:
        arguments = replace(arguments, keys=arguments.keys | {"stage": "--dst_sharding_kind"})
    kind = options.dst_sharding_kind or arguments.sharding_kind
    if kind is None and options.dst_sharding:
        kind = "v1"
    switches = arguments.switches
    if options.dst_ep:  # We assume that the user will turn on the switches that ep needs.
        switches |= load_libraries()[arguments.library].launch.with_ep.keys()
    return replace(
        arguments,
        sharding_kind=kind,
        switches=frozenset(switches),
    )
