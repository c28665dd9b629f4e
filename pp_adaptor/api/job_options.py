"""Turns the arguments of the target job, which --job names, into the options of a conversion.

A flag overrules the job's file. The file leaves one degree *open*, to take the ranks that remain,
and --gpus settles it. A *per-rank* layout has files for each rank, which fit only one job. The
other layouts hold whole tensors, and so depend on few of the job's degrees.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from ..arguments import rules
from ..arguments.spellings import get_spelling
from ..errors import InputError
from ..evidence.family import map_libraries_to_roots
from ..extract import Extraction
from ..families.catalog import load_libraries
from ..layouts import LAYOUTS
from ..model.arguments import JobArguments
from ..model.dtypes import HALF
from ..model.facts import Doubt
from ..model.model import Adapter
from ..model.notes import Notes
from ..model.request import DEGREE_NAMES
from ..model.sharding import DEFAULT_BUCKET_MB
from .job_arguments import overrule_with_flags
from .job_models import refuse_missing_pipe_class
from .options import AdaptOptions
from .request import find_file_name

_PER_RANK_LAYOUTS = ("fleet", "trainer")
_LAYOUTS_FOR_TRAINING = (*_PER_RANK_LAYOUTS, "flex", "unified")

_Options = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class JobOptions(AdaptOptions):
    """These options have been completed from a job's arguments, with some that no flag gives."""

    arguments: JobArguments
    """These are the job's arguments after the flags, with their world size if that is known."""
    pipe_settings: dict[str, str | int]
    sequence_parallel: bool | None
    moe_suffix: bool | None = None
    """See `Request` for this field, `pipe_settings` and `sequence_parallel`."""


def apply_arguments(
    options: AdaptOptions, arguments: JobArguments, source: Extraction, notes: Notes
) -> JobOptions:
    """Returns the options for a target that this job resumes from, or refuses a job that cannot."""
    arguments = overrule_with_flags(arguments, options)
    layout = options.dst_layout or arguments.layout or source.job.layout
    if find_file_name(options):
        layout = "single"
    gpus = options.gpus or options.dst_world_size
    if gpus:
        arguments = rules.settle_world_size(arguments, gpus)
    settled = _settle_for_layout(arguments, layout, notes)
    check_job_can_start(settled, notes, knows_batch=arguments.open_degree is None)

    chosen: _Options = {"dst_layout": layout}
    if not options.dtype:
        chosen["dtype"] = _choose_dtype(arguments, source, notes)
    if layout in _LAYOUTS_FOR_TRAINING:
        _refuse_unsupported_files(settled, layout)
        if not options.model:  # The job's own code may have a pipeline model.
            refuse_missing_pipe_class(settled, source)
        if not options.dst_library:
            chosen["dst_library"] = _choose_library(arguments, layout, source, notes)
        chosen |= _choose_sharding(settled, layout)
        chosen |= _choose_file_options(settled, layout)

    values = {field.name: getattr(options, field.name) for field in dataclasses.fields(options)}
    values |= {name: value for name, value in chosen.items() if not values.get(name)}
    values |= _choose_degrees(settled, layout, source)
    values["arguments"] = arguments
    values["pipe_settings"] = arguments.pipe_settings
    values["sequence_parallel"] = _choose_sequence_parallel(arguments, options, source)
    return JobOptions(**values)


def _settle_for_layout(arguments: JobArguments, layout: str, notes: Notes) -> JobArguments:
    """Fills in the open degree for the fewest GPUs, or refuses if the files depend on it."""
    open_degree = arguments.open_degree
    if open_degree is None:
        return arguments
    has_files_for_each_rank = open_degree == "sharding" or arguments.deals_experts_over_dp
    if layout in _PER_RANK_LAYOUTS and has_files_for_each_rank:
        raise InputError(
            f"{arguments.origin}: it leaves {arguments.get_key(open_degree)} to the number of "
            f"GPUs, and the {layout} layout has files for each of those ranks\nPass --gpus."
        )
    gpus = rules.find_fewest_gpus(arguments)
    if layout == "flex" and open_degree == "sharding":
        notes.add_notice(
            f"{arguments.get_key('sharding')} depends on the number of GPUs. The target loads at "
            "any, and with --gpus the batch is checked too."
        )
    if gpus == 1 and get_spelling(arguments.library).has_no_rank_folder_on_one_rank:
        notes.assume(Doubt("the job runs on one GPU", "If it has more, pass --gpus."))
    return rules.settle_world_size(arguments, gpus)


def check_job_can_start(arguments: JobArguments, notes: Notes, knows_batch: bool = True) -> None:
    """Refuses a job that cannot start, and warns of faults that its command line may still fix.

    `knows_batch` is false if the number of GPUs was only assumed, so that the number of data ranks
    may be wrong.
    """
    broken_rules = rules.find_broken_degree_rules(arguments)
    doubtful_rules = list(rules.find_doubtful_rules(arguments))
    batch_settings = {"accumulation_steps", "local_batch_size", "global_batch_size"}
    is_batch_stated = not batch_settings.isdisjoint(arguments.stated_settings)
    has_fixed_batch = arguments.batch is not None and arguments.batch.fixed_global_size
    if is_batch_stated and (knows_batch or not has_fixed_batch):
        broken_rules += rules.find_broken_batch_rules(arguments)
    else:
        doubtful_rules += rules.find_broken_batch_rules(arguments)

    launch = load_libraries()[arguments.library].launch
    if arguments.degrees.ep > 1:
        for switch in launch.with_ep.keys() - arguments.switches:
            broken_rules.append(f"{rules.quote_degree(arguments, 'ep')} needs {switch}: true")
    is_v2 = arguments.degrees.sharding > 1 and arguments.sharding_kind == "v2"
    if is_v2 and "amp_master_grad" not in arguments.switches:
        doubtful_rules.append("split_param needs amp_master_grad: true")

    if broken_rules:
        raise InputError(*(f"{arguments.origin}: {rule}" for rule in broken_rules))
    for rule in doubtful_rules:
        notes.add_notice(f"warning: the job may not start: {rule}")


def _refuse_unsupported_files(arguments: JobArguments, layout: str) -> None:
    """Refuses a job that would look for other files than the ones that we write."""
    if arguments.unsupported:
        raise InputError(
            f"{arguments.origin}: pp-adapt cannot tell what a job with {arguments.unsupported} "
            "loads\nPass a checkpoint of that job as --like, and leave out --job."
        )
    if layout not in _PER_RANK_LAYOUTS:
        return
    cause = arguments.unwritten_rank_files
    if arguments.degrees.ep > 1 and arguments.get_key("ep") != "--dst_ep":
        cause = rules.quote_degree(arguments, "ep")
    if cause:
        raise InputError(
            f"{arguments.origin}: pp-adapt does not write the per-rank files of a job with "
            f"{cause}\nTurn that off, or have the job load a flex or unified checkpoint."
        )


def _choose_degrees(arguments: JobArguments, layout: str, source: Extraction) -> _Options:
    """Returns every dst_* degree option. A degree that the layout does not store is None."""
    degrees = arguments.degrees
    if layout == "trainer" and arguments.deals_experts_over_dp and degrees.ep == 1:
        degrees = replace(degrees, ep=degrees.dp)
    names = LAYOUTS[layout].capacity.degrees
    if layout == "unified" and not isinstance(source.model, Adapter):
        names = ()  # Only an adapter's unified files depend on mp.
    if degrees.pp == 1:  # The libraries ignore vp without a pipeline.
        degrees = replace(degrees, vp=1)

    options: _Options = {"dst_world_size": None}
    for name in DEGREE_NAMES:
        options[f"dst_{name}"] = getattr(degrees, name) if name in names else None
    return options


def _choose_sharding(arguments: JobArguments, layout: str) -> _Options:
    kind = arguments.sharding_kind
    if layout == "unified":
        return {}
    # A Trainer with stage 2 or 3 finds its state in a flex checkpoint just as one with V1 does.
    is_like_v1 = layout == "flex" and kind != "v2"
    if arguments.degrees.sharding == 1 or is_like_v1:
        return {"dst_sharding_kind": "v1"}
    if kind == "v2":
        return {"dst_sharding_kind": kind, "bucket_mb": arguments.bucket_mb or DEFAULT_BUCKET_MB}
    return {"dst_sharding_kind": kind}


def _choose_file_options(arguments: JobArguments, layout: str) -> _Options:
    """Returns the options that decide which files a rank opens, and which keys it expects."""
    if layout == "trainer":
        return {
            "save_sharded_model": arguments.spreads_weights,
            "moe_suffix": arguments.deals_experts_over_dp or arguments.degrees.ep > 1,
        }
    options: _Options = {}
    spelling = get_spelling(arguments.library)
    if layout == "fleet" and spelling.builds_plain_model_on_one_stage:
        options["dst_keys"] = "model" if arguments.degrees.pp == 1 else "pipeline"
    if layout == "fleet" and spelling.has_no_rank_folder_on_one_rank:
        options["no_rank_folder"] = arguments.world_size == 1
    return options


def _choose_sequence_parallel(
    arguments: JobArguments, options: AdaptOptions, source: Extraction
) -> bool | None:
    """Tells whether the job's layers are sequence parallel. None means the same as the source's."""
    if options.no_sequence_parallel or arguments.degrees.mp == 1:
        return False
    old_job = source.arguments if source.has_own_arguments else None
    if old_job and old_job.degrees.mp > 1:
        # Not every model obeys the argument, so the old job's own layers are the better guide.
        is_unchanged = old_job.has_sequence_parallel == arguments.has_sequence_parallel
        if is_unchanged:
            return None
    return arguments.has_sequence_parallel


def _choose_dtype(arguments: JobArguments, source: Extraction, notes: Notes) -> str | None:
    """Returns the dtype to cast to, or None if the job names none or the source already has it."""
    source_dtype = source.main_dtype
    if arguments.dtype is None and source_dtype in HALF:
        notes.assume(
            Doubt(
                f"the job trains in {source_dtype}, as the source did, though "
                f"{arguments.origin} says nothing of precision",
                "If not, pass --dtype.",
            )
        )
    if arguments.dtype == source_dtype:
        return None
    if arguments.dtype == "float32" and source_dtype in HALF:
        notes.add_notice(
            f"the weights go from {source_dtype} to float32: a job keeps them in half precision "
            "only with mixed precision at the level O2"
        )
    return arguments.dtype


def _choose_library(
    arguments: JobArguments, layout: str, source: Extraction, notes: Notes
) -> str | None:
    """Returns the library that builds the job's model, which need not be that of its Trainer."""
    libraries = load_libraries()
    # PaddleFleet, for one, builds models for the Trainer of the library that it extends.
    candidates = [arguments.library]
    candidates += [name for name in libraries if libraries[name].extends == arguments.library]
    source_library = source.job.library.value
    builders = [name for name in candidates if name in map_libraries_to_roots(source.model)]

    if source_library in candidates:
        return source_library
    if not builders:
        # A custom model can run under any job, so it needs no library. But a Trainer reads a flex
        # checkpoint only in its own library's folders. So for flex we name the library anyway, and
        # the resulting error tells the user what to do.
        is_own_model = layout == "fleet" or not source.model.family.value
        return None if is_own_model and layout != "flex" else arguments.library
    if len(builders) > 1:
        first_title = libraries[builders[0]].title
        notes.assume(
            Doubt(
                f"the job's model is built by {first_title} itself",
                f"If {libraries[builders[1]].title} builds it, pass --dst_library {builders[1]}.",
            )
        )
    return builders[0]
