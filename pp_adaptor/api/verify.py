"""Runs `verify`, which compares two checkpoints or checks one on its own.

This module reads the checkpoints and whatever else the options name. The checks themselves are in
`verification/`. *Hints* are the flags that describe a checkpoint. A *plan* lists the *steps* that
the conversion took, such as merging a LoRA. A *family* is a description of an architecture. Each
`Notes()` here collects a reader's remarks, which verify does not report. `model.family` is a Fact:
its `.value` is the family's name, and `.is_assumed` says that it is a guess.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from ..arguments.rules import settle_world_size
from ..changes.adapters import has_lora
from ..changes.rules import read_rules
from ..errors import InputError, Mismatch, StorageFailure, refusing_unreadable_files
from ..extract import Extraction, extract
from ..families.catalog import load_family
from ..formats.manifest import MANIFEST
from ..hints import Hints
from ..layouts import find_layout, serving
from ..layouts.common.source import Source
from ..layouts.huggingface import HuggingFaceLayout
from ..model.notes import Notes
from ..model.steps import MergeLora, Step, find_step
from ..paths import AnyPath, expand_path
from ..verification.alone import ExampleJob, check_alone
from ..verification.findings import Findings
from ..verification.integrity import check_manifest, open_with_paddle
from ..verification.job_arguments import check_against_arguments
from ..verification.pair import compare_checkpoints
from ..verification.ranks import check_complete, compare_ranks
from ..verification.step_list import StepFlags, choose_steps
from .adapters import find_recorded_adapter_path, read_adapter
from .examples import build_example_of_target, read_like_example
from .job_arguments import GPUS_WITHOUT_JOB, add_hints_of_job, load_job_arguments
from .job_options import check_job_can_start
from .listener import Listener
from .options import VerifyOptions, copy_hints
from .reports import RunSummary, TensorDifference, VerifyReport
from .run_folders import choose_saves_to_verify
from .verify_average import read_earlier_sources, settle_average
from .verify_run import compare_by_running
from .verify_splits import settle_splits


def run_verify(options: VerifyOptions, listener: Listener) -> VerifyReport:
    findings = Findings(options.tolerance)
    run_summary = None
    with refusing_unreadable_files(), _refusing_failed_requests():
        _check_run_options(options)
        if options.job:
            options = add_hints_of_job(options, options.job)
        elif options.gpus:
            raise InputError(GPUS_WITHOUT_JOB)
        notes = Notes()
        options = choose_saves_to_verify(options, notes)
        for choice in notes.choices:
            findings.accept(choice)
        if options.dst is None:
            _verify_alone(options, findings)
        elif rank_folders := serving.find_rank_folders(Source(options.dst, Hints(), Notes())):
            # The target is the output of `split`, whose source is always a Hugging Face folder.
            source = extract(options.src, copy_hints(options), Notes(), layout=HuggingFaceLayout())
            compare_ranks(source, rank_folders, findings)
        else:
            run_summary = _verify_pair(options, options.dst, findings, listener)
    return _make_report(findings, run_summary)


@contextmanager
def _refusing_failed_requests() -> Iterator[None]:
    """Gives such a failure the exit status of an unreadable file, and not that of a difference."""
    try:
        yield
    except StorageFailure as failure:
        raise InputError(*failure.problems) from None


def _check_run_options(options: VerifyOptions) -> None:
    if options.python and not options.run:
        raise InputError("--python is for --run\nPass --run too, or leave it out.")
    if options.base and not options.run:
        raise InputError("--base is for --run\nPass --run too, or leave it out.")
    if not options.run:
        return
    if options.dst is None:
        raise InputError("--run compares two checkpoints\nPass the source and the target.")
    if serving.find_rank_folders(Source(options.dst, Hints(), Notes())):
        raise InputError("--run has no code that runs weights which were split for serving")


def _make_report(findings: Findings, run_summary: RunSummary | None) -> VerifyReport:
    """Builds the report. `differences` fail the check, while `accepted` ones are only notes."""
    tensor_differences = []
    for message in findings.sort_worst_first(findings.deviations):
        deviation = findings.deviations[message]
        differing_fraction = deviation.differing_fraction
        difference = TensorDifference(
            deviation.tensor, deviation.absolute, deviation.relative, differing_fraction
        )
        tensor_differences.append(difference)
    return VerifyReport(
        ok=not findings.differences,
        differences=findings.sort_worst_first(findings.differences),
        notes=findings.sort_worst_first(findings.accepted),
        sizes=tensor_differences,
        is_exact=findings.is_exact,
        assumptions=findings.assumptions,
        unchecked=list(findings.unchecked),
        run=run_summary,
        tensors=findings.tensors,
        bytes=findings.bytes,
    )


def _verify_alone(options: VerifyOptions, findings: Findings) -> None:
    source = Source(options.src, copy_hints(options), Notes())
    rank_folders = serving.find_rank_folders(source)
    if rank_folders:  # Weights that were cut for serving have one folder for each rank.
        # With no source to compare with, only the folders' manifests can give the world size.
        check_complete(rank_folders, least_world_size=0, findings=findings)
        folders = list(rank_folders.values())
    else:
        if MANIFEST not in source.top_names:
            # This raises if the folder is no checkpoint at all, which is bad usage. In the loop
            # below, the same error would be reported as damage to a checkpoint. That is right only
            # if there is a manifest, which shows that pp-adapt wrote the folder.
            find_layout(source)
        folders = [source]

    checkpoints = []
    for folder in folders:
        with findings.counting_as_difference(InputError):
            check_manifest(folder, findings)
            checkpoint = extract(
                folder.roots,  # These are its paths.
                folder.hints,
                Notes(),
                wants_duplicates=True,  # Keeps every saved copy of a tensor, to compare them.
                has_live_model=bool(options.model),  # --model builds the job's own model.
            )
            check_alone(checkpoint, _load_example(options, checkpoint, findings), findings)
            checkpoints.append(checkpoint)
    for checkpoint in checkpoints:  # A bad file of arguments is bad usage, and no difference.
        _check_against_job_option(options, checkpoint, findings)
    if options.paddle and not findings.differences:
        open_with_paddle(source, findings)


def _verify_pair(
    options: VerifyOptions, target_path: AnyPath, findings: Findings, listener: Listener
) -> RunSummary | None:
    """Compares the two checkpoints, and returns the result of --run if that was asked for."""
    has_live_model = bool(options.model)
    source = extract(
        options.src,
        copy_hints(options),
        Notes(),
        wants_duplicates=True,
        needs_optimizer=not options.weights_only,
        has_live_model=has_live_model,
    )
    # Only these hints apply to the target too. The others, such as --src_pp, describe the source.
    target_hints = Hints(family=options.family, names=options.names, name_steps=options.name_steps)
    with findings.counting_as_difference(Mismatch):
        target = extract(
            target_path, target_hints, Notes(), wants_duplicates=True, has_live_model=has_live_model
        )
        source = _borrow_family(source, target)
        example = _load_example(options, target, findings)
        plan = choose_steps(source, target, _read_step_flags(options))
        source, target, split_notes = settle_splits(source, target, plan, options, listener)
        plan = settle_average(plan, source, target, options, findings)
        adapter = _load_merged_adapter(source, target, plan, options)
        compare_checkpoints(
            source,
            target,
            plan,
            findings,
            example=example,
            adapter=adapter,
            averaged=list(read_earlier_sources(plan, source, target, options)),
            compares_configs=not options.weights_only,
        )
        if options.model and example is None:  # One line has said that no names are checked.
            findings.drop_unchecked("the tensor names")
        findings.assumptions = list(dict.fromkeys(findings.assumptions + split_notes.assumptions))
        _check_against_job_option(options, target, findings)
        if options.paddle:
            open_with_paddle(target.storage, findings)
        if options.run:
            return compare_by_running(source, target, adapter, plan, options, findings, listener)
    return None


def _check_against_job_option(
    options: VerifyOptions, target: Extraction, findings: Findings
) -> None:
    """Checks that the job which --job names, if any, can resume from the target."""
    if not options.job:
        return
    arguments = load_job_arguments(options.job, target, Notes())
    if options.gpus:
        arguments = settle_world_size(arguments, options.gpus)
        check_job_can_start(arguments, Notes())
    check_against_arguments(target, arguments, findings)


def _borrow_family(source: Extraction, target: Extraction) -> Extraction:
    """Returns the source with the target's family, where the source's family is only a guess.

    The two families must have the same signature, which is the key patterns that they are
    recognised by. The source's keys then cannot have told the two apart.
    """
    source_family = source.model.family
    target_family = target.model.family
    if not source_family.is_assumed or target_family.is_assumed:
        return source
    if not source_family.value or not target_family.value:
        return source
    source_signature = load_family(source_family.value).file.signature
    target_signature = load_family(target_family.value).file.signature
    if source_signature != target_signature:
        return source
    return dataclasses.replace(source, model=replace(source.model, family=target_family))


def _read_step_flags(options: VerifyOptions) -> StepFlags:
    rules = read_rules(expand_path(options.rules)) if options.rules else None
    merge_lora = str(options.merge_lora) if options.merge_lora else None
    return StepFlags(rules, merge_lora, options.lora_alpha, options.weights_only)


def _load_merged_adapter(
    source: Extraction, target: Extraction, plan: list[Step], options: VerifyOptions
) -> Extraction | None:
    """Reads the LoRA adapter that the plan merges, unless it merges none or the source holds it."""
    merge = find_step(plan, MergeLora)
    if merge is None or has_lora(source.model):
        return None
    checkpoint_roots = [*source.storage.roots, *target.storage.roots]
    path = options.merge_lora or find_recorded_adapter_path(merge.adapter, checkpoint_roots)
    if path is None:
        raise InputError(
            f"{target.storage} has an adapter merged in, which lay at {merge.adapter}\n"
            "Pass that adapter as --merge_lora."
        )
    return read_adapter(path, source, Notes())


def _load_example(
    options: VerifyOptions, target: Extraction, findings: Findings
) -> ExampleJob | None:
    """Returns the example to check against, if --like or --model gives one.

    An example is the target job's own model. Its tensors' values do not matter.
    """
    # This raises if both options are given, and returns None without --like.
    example = read_like_example(options.like, options.model, Hints(family=options.family))
    if options.model:
        try:
            example = build_example_of_target(options.model, target)
        except InputError as error:
            # Only a run can use the other interpreters, which may be all that have its library.
            if not options.python:
                raise
            cause = error.problems[0].splitlines()[0]
            findings.leave_unchecked(
                f"the job's stages and tensor names, since here {cause}\n"
                "--python serves only --run. To check these too, install Paddle and what the "
                "function imports in pp-adapt's own environment."
            )
    if example is None:
        return None
    return example.model, example.job
