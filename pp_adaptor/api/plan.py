"""The plan command, which lists the jobs that can go on from a checkpoint on a number of GPUs.

The *old job* is the one that saved the checkpoint. Its *stated* arguments are those in the file
that --job names, or else the checkpoint's own. A *plan* is a new job, which the converter has
accepted in a *trial*. The *data ranks* are the dp × sharding ranks, which read different samples.
"""

from __future__ import annotations

import dataclasses
from pathlib import Path

from msgspec.structs import replace

from ..conventions.config import flatten_text_config
from ..errors import InputError, format_bytes, format_gpus, refusing_unreadable_files
from ..extract import Extraction, extract
from ..families.catalog import load_job_family, load_libraries
from ..layouts.huggingface import parse_size
from ..model.arguments import JobArguments
from ..model.dtypes import HALF
from ..model.model import Adapter
from ..model.notes import Notes
from ..model.values import Reader
from ..paths import expand_location, expand_path
from ..planning.candidates import ModelFacts, describe_held_degrees
from ..planning.job_settings import Settings, locate_key, spell_all_settings, spell_settings
from ..planning.old_job import OldJob, find_old_job
from ..planning.search import Findings, FoundPlan, Search
from ..planning.thinning import ThinnedModel, thin_experts
from ..planning.trials import Trials
from .job_arguments import add_hints_of_job, load_job_arguments
from .job_models import find_degrees_held_by_model
from .new_job import check_new_job_path, write_new_job
from .options import PlanOptions, copy_hints
from .plan_commands import NextCommand, PlanConverter
from .reports import JobPlan, PlanReport

_REPORTED_DEGREES = ("mp", "pp", "vp", "sharding", "dp", "ep")


def run_plan_command(options: PlanOptions) -> PlanReport:
    """Finds the plans, writes the chosen one's job if that is asked for, and returns the report."""
    gpu_memory = _parse_gpu_memory(options.gpu_memory)
    job_file = _find_job_file(options)
    notes = Notes()
    with refusing_unreadable_files(), Reader() as reader:
        hints = copy_hints(add_hints_of_job(options, options.job) if options.job else options)
        source = extract(options.checkpoint, hints, notes)
        if options.write_job:
            check_new_job_path(options, source)
        stated = _load_stated_arguments(options, source, notes)
        old_job = find_old_job(stated, source, options.src_gpus, notes)
        old_job = _add_flag_of_config(old_job, source)
        old_job = _hold_degrees_for_model(old_job, source)

        thinned = thin_experts(source.model)
        converter = PlanConverter(source, hints, has_job_file=job_file is not None)
        trials = Trials(source, thinned, converter, reader)
        search = Search(old_job, _describe_model(thinned, old_job, source), trials, gpu_memory)
        findings = search.find_plans(options.gpus)
        old_trial = search.old_trial

    number = _choose_plan(options, findings)
    chosen = findings.plans[number - 1]
    next_command = NextCommand(options, hints, source, chosen, job_file)
    plans = [_summarise_plan(plan, search, stated) for plan in findings.plans]
    written_job = None
    if stated and job_file and options.write_job:
        settings = plans[number - 1].settings | _spell_resuming(stated, source, next_command)
        plans[number - 1] = dataclasses.replace(plans[number - 1], settings=settings)
        written_job = write_new_job(options, job_file, settings, chosen.arguments)

    _note_limits(findings, search, source, notes)
    _note_chosen_plan(chosen, number, old_job, notes)
    return PlanReport(
        checkpoint=[str(root) for root in source.storage.roots],
        gpus=options.gpus,
        gpu_memory=gpu_memory,
        old_gpus=old_job.world_size,
        old_degrees=_list_degrees(old_job.arguments),
        old_global_batch_size=old_job.global_batch_size,
        old_bytes=old_trial.memory.total if old_trial else None,
        plans=plans,
        chosen=number,
        command=next_command.format_line(),
        written_job=str(written_job) if written_job else None,
        why_batch_changes=findings.why_batch_changes or None,
        nearest_gpus=findings.nearest_gpus,
        assumptions=list(dict.fromkeys(notes.assumptions + chosen.trial.notes.assumptions)),
        notices=list(dict.fromkeys(notes.notices + chosen.trial.notes.notices)),
        losses=list(dict.fromkeys(notes.losses + chosen.trial.notes.losses)),
    )


def _parse_gpu_memory(text: str | None) -> int | None:
    if text is None:
        return None
    size = parse_size(text, "--gpu_memory")
    number = str(text).strip()
    if not number[-1].isalpha():
        raise InputError(f"--gpu_memory {number} has no unit\nAdd one, as in 80GB or 80GiB.")
    return size


def _find_job_file(options: PlanOptions) -> Path | None:
    """Returns the YAML or JSON file of --job, and refuses --write_job if there is none."""
    if options.job:
        path = expand_location(options.job)
        if not path.is_dir() and path.suffix.lower() != ".bin":
            return expand_path(path)  # A new file is written beside it, so it must be local.
    if options.write_job:
        raise InputError(
            "--write_job writes the old job's file with new settings, so it needs that file\n"
            "Pass the job's YAML or JSON file as --job."
        )
    return None


def _load_stated_arguments(
    options: PlanOptions, source: Extraction, notes: Notes
) -> JobArguments | None:
    if _find_job_file(options) and options.job:
        return load_job_arguments(options.job, source, notes)
    if options.job:
        saved = load_job_arguments(options.job, source, notes)
    elif source.arguments and source.has_own_arguments:
        saved = source.arguments
    else:
        return None
    if not saved.states_vp:
        saved = saved.replace_degrees(vp=source.job.vp.value)
    # The new job must load the layout that the old job saved. That may differ from the layout that
    # the old job loaded when it started.
    layout = source.job.layout if source.job.files.can_hold_optimizer else saved.layout
    return replace(
        saved,
        layout=layout,
        dtype=source.main_dtype,
        stated_settings=saved.stated_settings - {"dp"},  # The Trainer computed dp itself.
    )


def _add_flag_of_config(old_job: OldJob, source: Extraction) -> OldJob:
    """If the model's config sets a flag that requires sharding, adds it to the job's switches."""
    flag = load_libraries()[source.job.library.value].launch.flag_requiring_sharding
    if not flatten_text_config(source.model.config or {}).get(flag):
        return old_job
    arguments = replace(old_job.arguments, switches=old_job.arguments.switches | {flag})
    return dataclasses.replace(old_job, arguments=arguments)


def _hold_degrees_for_model(old_job: OldJob, source: Extraction) -> OldJob:
    """Returns the job with the model's limits added to `degrees_held_at_one`."""
    arguments = old_job.arguments
    held_degrees = find_degrees_held_by_model(arguments, source) | arguments.degrees_held_at_one
    arguments = replace(arguments, degrees_held_at_one=held_degrees)
    return dataclasses.replace(old_job, arguments=arguments)


def _describe_model(thinned: ThinnedModel, old_job: OldJob, source: Extraction) -> ModelFacts:
    dtype = old_job.arguments.dtype or source.main_dtype
    # The blocks are the pipeline's transformer layers. Without any, all layers are counted.
    layer_count = len(source.job.pipeline.blocks.value) or len(source.model.layers)
    # Without the job's arguments we cannot rule out mixed precision, so we allow for it.
    is_half_precision = dtype in HALF or not old_job.has_arguments
    family = load_job_family(source.model, source.job)
    has_heads = family is not None and any(rule.heads for rule in family.file.tensors)
    return ModelFacts(
        layer_count,
        thinned.expert_counts,
        is_half_precision,
        has_uncounted_heads=has_heads and source.model.heads is None,
    )


def _choose_plan(options: PlanOptions, findings: Findings) -> int:
    """Returns the chosen plan's number, which counts from 1."""
    number = options.choose or 1
    if number > len(findings.plans):
        raise InputError(
            f"--choose is {number}, but the last plan for {format_gpus(options.gpus)} is number "
            f"{len(findings.plans)}\nLeave out --choose to see the plans."
        )
    return number


def _spell_resuming(
    stated: JobArguments, source: Extraction, next_command: NextCommand
) -> Settings:
    """Returns the setting that makes the new job resume from the converted checkpoint.

    Without this setting, the job would load the old job's last save.
    """
    if not source.model.has_optimizer:  # A job cannot resume from weights alone.
        return {}
    return {locate_key(stated, stated.keys["resume"]): str(next_command.target_path)}


def _list_degrees(arguments: JobArguments) -> dict[str, int]:
    return {name: getattr(arguments.degrees, name) for name in _REPORTED_DEGREES}


def _spell_plan(stated: JobArguments | None, new: JobArguments) -> Settings:
    if stated:
        return spell_settings(stated, new)
    is_for_trainer = load_libraries()[new.library].trainer
    return spell_all_settings(new) if new.batch and is_for_trainer else {}


def _summarise_plan(plan: FoundPlan, search: Search, stated: JobArguments | None) -> JobPlan:
    arguments = plan.arguments
    memory = plan.trial.memory
    old_job = search.old_job
    return JobPlan(
        degrees=_list_degrees(arguments),
        global_batch_size=arguments.global_batch_size,
        micro_batch_size=arguments.batch.micro_batch_size if arguments.batch else None,
        accumulation_steps=arguments.accumulation_steps,
        keeps_global_batch=old_job.keeps_batch(arguments),
        keeps_data_order=old_job.keeps_data_order(arguments),
        has_even_stages=not plan.trial.is_cut_unevenly,
        bytes=memory.total,
        weight_bytes=memory.weights,
        master_weight_bytes=memory.master_weights,
        optimizer_bytes=memory.optimizer_state,
        fits=search.fits_in_memory(plan) if search.gpu_memory else None,
        settings=_spell_plan(stated, arguments),
        warnings=plan.trial.warnings,
    )


def _note_limits(findings: Findings, search: Search, source: Extraction, notes: Notes) -> None:
    """Tells the user what the list of plans leaves out, and what their sizes leave out."""
    if search.old_refusal:
        notes.add_notice(f"plans like the old job are missing, since {search.old_refusal}")
    for limit in describe_held_degrees(search.old_job.arguments):
        notes.add_notice(limit)
    if search.model.has_uncounted_heads:
        notes.add_notice(
            "the number of attention heads is unknown, so no plan raises mp\n"
            "Pass --config, or --num_heads and --num_kv_heads."
        )
    if findings.oversized_plans:
        count = len(findings.oversized_plans)
        subject = "1 more plan does" if count == 1 else f"{count} more plans do"
        notes.add_notice(f"{subject} not fit in {format_bytes(search.gpu_memory or 0)}")
    if not search.fits_in_memory(findings.plans[0]):
        least_bytes = min(plan.trial.memory.total for plan in findings.plans)
        notes.add_notice(
            f"warning: no plan fits in {format_bytes(search.gpu_memory or 0)}: the smallest takes "
            f"{format_bytes(least_bytes)} on its fullest rank"
        )
    if not source.model.has_optimizer:
        notes.add_notice(
            "the checkpoint has no optimizer state, so none is counted\n"
            "AdamW adds 12 bytes for each half-precision weight, which the sharding ranks divide."
        )
    if isinstance(source.model, Adapter) and not source.job.files.keeps_frozen_base:
        notes.add_notice("the checkpoint has only the adapter, so its base model is not counted")


def _note_chosen_plan(plan: FoundPlan, number: int, old_job: OldJob, notes: Notes) -> None:
    """Tells the user if the chosen plan changes the global batch size or the order of the data."""
    arguments = plan.arguments
    if old_job.keeps_batch(arguments) is False:
        notes.add_notice(
            f"warning: plan {number} changes the global batch size from "
            f"{old_job.global_batch_size} to {arguments.global_batch_size}, and so the order of "
            "the data\nA job finds its place by that size, and will skip or repeat samples."
        )
    elif old_job.keeps_data_order(arguments) is False:
        notes.add_notice(
            f"plan {number} takes the data ranks from {old_job.data_rank_count} to "
            f"{arguments.data_rank_count}, so the order of the data will change\n"
            "It stays only if the dataset is indexed, and is either not shuffled or of a length "
            "that both numbers divide."
        )
