"""Checks that the job which --job describes can resume from a target.

It looks only at the target's files and at the job's arguments, and not at the conversion's plan.
A *per-rank* layout has files for each rank, so it must fit every degree. A flex target loads at
any degrees, but its fused weights are ordered for one tensor degree. A unified target has whole
tensors, and fits any degrees.
"""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Iterator

from msgspec.structs import replace

from ..conventions.config import replace_text_setting
from ..evidence.family import list_libraries_with_keys, map_libraries_to_roots
from ..extract import Extraction
from ..families.catalog import load_libraries
from ..model.arguments import JobArguments
from ..model.files import TrainerFiles
from ..model.model import Adapter
from ..model.sharding import DEFAULT_BUCKET_MB, ShardingV2
from .findings import Findings
from .trainer_cuts import predict_trainer_stages


def check_against_arguments(
    target: Extraction, arguments: JobArguments, findings: Findings
) -> None:
    """Records whatever would keep a job with these arguments from resuming from the target."""
    if target.job.layout != arguments.layout:
        mismatches = [f"has the {target.job.layout} layout, and the job loads {arguments.layout}"]
    else:
        mismatches = [
            *_compare_degrees(target, arguments, findings),
            *_compare_library(target, arguments),
            *_compare_dtype(target, arguments),
        ]
    if not mismatches and target.job.files.is_per_rank:
        mismatches = [
            *_compare_sharding(target, arguments),
            *_compare_file_names(target, arguments),
            *_compare_sequence_parallel(target, arguments),
            *_compare_stages(target, arguments, findings),
        ]
    for mismatch in mismatches:
        findings.differ(f"the target does not suit {arguments.origin}: it {mismatch}")
    if arguments.unsupported or (arguments.unwritten_rank_files and target.job.files.is_per_rank):
        cause = arguments.unsupported or arguments.unwritten_rank_files
        findings.leave_unchecked(f"what a job with {cause} loads")


def _compare_degrees(
    target: Extraction, arguments: JobArguments, findings: Findings
) -> Iterator[str]:
    job = target.job
    names = []
    if job.files.is_per_rank:
        names = ["mp", "pp"]
        if arguments.degrees.pp > 1:
            names.append("vp")
        if target.model.has_optimizer and arguments.open_degree == "sharding":
            findings.leave_unchecked("the sharding degree, which the job leaves to --gpus")
        elif target.model.has_optimizer:
            names.append("sharding")
    elif job.layout == "flex" or isinstance(target.model, Adapter):
        names = ["mp"]
    for name in names:
        degree = getattr(job.degrees, name)
        job_degree = getattr(arguments.degrees, name)
        if degree != job_degree:
            yield f"has {name}={degree}, and the job has {arguments.get_key(name)}={job_degree}"


def _compare_library(target: Extraction, arguments: JobArguments) -> Iterator[str]:
    """Yields a mismatch if the target has the keys of another library than the job's."""
    model = target.model
    key_libraries = list_libraries_with_keys(model.full_keys(), model)
    libraries = load_libraries()
    for name in key_libraries:
        if arguments.library in (name, libraries[name].extends):
            return
    if key_libraries and arguments.library in map_libraries_to_roots(model):
        yield (
            f"has the keys of {libraries[key_libraries[0]].title}, and the job is one of "
            f"{libraries[arguments.library].title}"
        )


def _compare_dtype(target: Extraction, arguments: JobArguments) -> Iterator[str]:
    sizes_by_dtype: Counter[str] = Counter()
    for _, parameter in target.model.parameters():
        sizes_by_dtype[parameter.main_tensor.dtype] += parameter.main_tensor.size
    commonest_dtype, _ = sizes_by_dtype.most_common(1)[0]
    if arguments.dtype not in (None, commonest_dtype):
        yield f"has {commonest_dtype} weights, and the job has {arguments.dtype} ones"


def _compare_sharding(target: Extraction, arguments: JobArguments) -> Iterator[str]:
    """Yields a mismatch if the optimizer state is sharded differently than the job shards it."""
    if not target.model.has_optimizer or target.job.sharding.value == 1:
        return
    plan = target.job.sharding_plan
    possible_plans = [plan.value, *plan.alternatives]
    if all(possible.kind != arguments.sharding_kind for possible in possible_plans):
        job_kind = arguments.sharding_kind or "none"
        yield f"is sharded as {plan.value.kind}, and the job's kind of sharding is {job_kind}"
    elif arguments.sharding_kind == "v2":
        job_plan = ShardingV2(arguments.bucket_mb or DEFAULT_BUCKET_MB)
        for stage in target.storage.stage_states:
            if misplaced_state := stage.find_misplaced_state(target.job.sharding.value, job_plan):
                yield f"is sliced for other buckets: {misplaced_state}"
                return


def _compare_file_names(target: Extraction, arguments: JobArguments) -> Iterator[str]:
    """Yields a mismatch if a Trainer's ranks would look for files of other names."""
    files = target.job.files
    if not isinstance(files, TrainerFiles):
        return
    if files.has_moe_suffix != arguments.deals_experts_over_dp:
        state = "on" if arguments.deals_experts_over_dp else "off"
        yield f"has files that a job with use_expert_parallel {state} does not look for"
    knows_dp = arguments.open_degree != "dp"
    is_ep_dp = files.has_moe_suffix and arguments.degrees.ep == 1
    if is_ep_dp and knows_dp and target.job.ep.value != arguments.degrees.dp:
        yield (
            f"has experts for {target.job.ep.value} data-parallel ranks, and the job has "
            f"{arguments.degrees.dp}"
        )
    is_sharded = target.job.sharding.value > 1
    if is_sharded and files.is_sharded_model != arguments.spreads_weights:
        state = "on" if arguments.spreads_weights else "off"
        yield f"has files that a job with load_sharded_model {state} does not look for"


def _compare_sequence_parallel(target: Extraction, arguments: JobArguments) -> Iterator[str]:
    """Yields a mismatch if the job would look for its optimizer state under other tensor names."""
    if not target.model.has_optimizer or arguments.degrees.mp == 1:
        return
    # Paddle names a tensor after its layer's class, such as ColumnSequenceParallelLinear.
    names = [parameter.name for _, parameter in target.model.parameters()]
    has_such_names = any("sequence_parallel" in name for name in names)
    if has_such_names != arguments.has_sequence_parallel:
        state = "on" if arguments.has_sequence_parallel else "off"
        yield f"has tensor names that a job with sequence_parallel {state} does not look for"


def _compare_stages(
    target: Extraction, arguments: JobArguments, findings: Findings
) -> Iterator[str]:
    """Yields a mismatch if the job's settings put a layer on another stage than the target does."""
    degrees = arguments.degrees
    if degrees.pp == 1 or target.job.layout != "trainer":
        return
    config = target.model.config or {}
    for key, value in arguments.pipe_settings.items():
        config = replace_text_setting(config, key, value)
    as_job_builds_it = dataclasses.replace(target, model=replace(target.model, config=config))
    library = target.job.library.value
    if load_libraries()[library].extends != arguments.library:
        library = arguments.library
    stages = predict_trainer_stages(as_job_builds_it, library, degrees.pp, degrees.vp)
    if stages is None:
        findings.leave_unchecked("where the job cuts its pipeline")
        return
    for layer in target.model.layers:
        job_stage = stages.get(layer.index, layer.stage)
        if layer.parameters and job_stage != layer.stage:
            key = layer.prefix + layer.parameters[0].key
            yield f"has {key} on stage {layer.stage}, and the job builds it on stage {job_stage}"
            return
