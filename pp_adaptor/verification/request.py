"""Checks a target against what was asked for, and against the degrees that its manifest claims."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod

from ..evidence.family import libraries_with, roots_by_library
from ..extract import Extraction
from ..families.catalog import TRANSFORMERS
from ..formats.manifest import Manifest
from ..formats.safetensors import read_safetensors
from ..layouts.huggingface import parse_size
from ..model import steps
from ..model.model import Adapter, ServingRanks
from ..model.request import Request
from ..model.sharding import Stage3
from ..model.steps import Step, find_step
from .findings import Findings

_DEGREES = ("pp", "vp", "mp", "sharding", "dp", "ep")
_LAYOUTS_WITH_RANK_FILES = ("fleet", "trainer")


def check_request(target: Extraction, findings: Findings) -> None:
    manifest = target.manifest
    if manifest is None or isinstance(target.model, ServingRanks):
        return
    for name, degree in _measure_degrees(target).items():
        claimed = _read_claim(manifest, name)
        if degree != claimed:
            findings.differ(f"the target has {name}={degree}, but its manifest says {claimed}")
    if manifest.request is None:
        return
    request = manifest.request
    ignored_options = [
        *_find_ignored_degrees(manifest, request),
        *_find_ignored_changes(target, manifest, request),
        *_find_ignored_form(target, request),
        *_find_ignored_file_style(target, request),
    ]
    for option, fact in ignored_options:
        findings.differ(f"{option} was asked for, but the target {fact}")
    if not (request.like or request.model):
        _check_nothing_else_changed(manifest, request, findings)


def _read_claim(manifest: Manifest, name: str) -> int:
    if name != "world size":
        return manifest.degrees.get(name, 1)
    factors = ["dp", "pp", "sharding", "mp"]
    if manifest.layout != "flex":  # In flex, the expert ranks are among the others.
        factors.append("ep")
    return prod(manifest.degrees.get(factor, 1) for factor in factors)


def _measure_degrees(target: Extraction) -> dict[str, int]:
    """Returns the degrees that the target's files show for certain."""
    job = target.job
    degrees = {}
    if job.files.is_per_rank:
        degrees["pp"] = job.pp.value
        degrees["ep"] = job.ep.value
        if not job.mp.doubt:
            degrees["mp"] = job.mp.value
        if target.model.has_pipeline_keys:
            degrees["vp"] = job.vp.value
        if target.model.has_optimizer or job.layout == "fleet":
            degrees["sharding"] = job.sharding.value
    elif job.parallelism.rank_count:
        degrees["world size"] = job.parallelism.rank_count.value
        # Stage 3 cuts tensors into boxes too, and a model of whole experts may have none to cut.
        if not isinstance(job.sharding_plan.value, Stage3) and job.mp.value > 1:
            degrees["mp"] = job.mp.value
    return degrees


def _find_ignored_degrees(manifest: Manifest, request: Request) -> Iterator[tuple[str, str]]:
    """Yields each option that was ignored, with what the target has instead."""
    for name in _DEGREES:
        requested = getattr(request, f"dst_{name}")
        claimed = _read_claim(manifest, name)
        if requested and requested != claimed:
            yield f"--dst_{name} {requested}", f"has {name}={claimed}"
    world_size = _read_claim(manifest, "world size")
    if request.dst_world_size and request.dst_world_size != world_size:
        yield f"--dst_world_size {request.dst_world_size}", f"is for {world_size} ranks"
    if request.dst_layout and request.dst_layout != manifest.layout:
        yield f"--dst_layout {request.dst_layout}", f"has the {manifest.layout} layout"


def _find_ignored_changes(
    target: Extraction, manifest: Manifest, request: Request
) -> Iterator[tuple[str, str]]:
    """The tensors are compared as the steps say, so those must do what was asked for."""
    plan = manifest.list_steps()
    ignored_options = [
        *_find_options_without_steps(plan, request, manifest.layout),
        *_find_options_with_other_values(plan, request),
    ]
    for option in ignored_options:
        yield option, "was made without it"
    if request.weights_only and target.model.has_optimizer:
        yield "--weights_only", "has optimizer state"


def _find_options_without_steps(plan: list[Step], request: Request, layout: str) -> Iterator[str]:
    """Yields each option whose step is missing. `step_list.py` adds a missing resize itself."""
    if request.dtype and not find_step(plan, steps.Cast):
        yield f"--dtype {request.dtype}"
    if request.from_ema and not find_step(plan, steps.TakeEma):
        yield "--from_ema"
    if request.merge_lora and not find_step(plan, steps.MergeLora):
        yield "--merge_lora"
    # PEFT's files have one form, whatever an example shows.
    if layout != "peft" and not find_step(plan, steps.FillExample):
        if request.like:
            yield "--like"
        if request.model:
            yield "--model"


def _find_options_with_other_values(plan: list[Step], request: Request) -> Iterator[str]:
    """Yields each option whose value is not the one that its step has."""
    choice = find_step(plan, steps.ChooseCopies) or steps.ChooseCopies()
    values_in_steps: dict[str, object] = {
        "replicas": choice.replicas,
        "shared_copy": choice.shared_copy,
    }
    for step in plan:
        match step:
            case steps.Cast():
                values_in_steps["dtype"] = step.dtype
                values_in_steps["cast_all"] = step.cast_all
            case steps.ResizeVocabulary():
                values_in_steps["dst_vocab_size"] = step.size
            case steps.MergeLora() | steps.FromPeft() | steps.ToPeft():
                values_in_steps["lora_alpha"] = step.alpha
    for name, value in values_in_steps.items():
        requested = getattr(request, name)
        if requested and requested != value:
            yield f"--{name}" if requested is True else f"--{name} {requested}"


def _find_ignored_form(target: Extraction, request: Request) -> Iterator[tuple[str, str]]:
    model = target.model
    job = target.job
    if request.dst_keys == "pipeline" and not model.has_pipeline_keys:
        yield "--dst_keys pipeline", "has the plain model's keys"
    if request.dst_keys == "model" and model.has_pipeline_keys:
        yield "--dst_keys model", "has a pipeline's keys"

    has_rank_files = job.files.is_per_rank
    if has_rank_files and job.ep.value > 1 and request.dst_experts not in (None, job.experts.value):
        yield f"--dst_experts {request.dst_experts}", f"has {job.experts.value} expert numbers"

    degrees = target.manifest.degrees if target.manifest else {}
    kind = job.sharding_plan.value.kind
    is_sharded = model.has_optimizer and degrees.get("sharding", 1) > 1
    if is_sharded and request.dst_sharding_kind not in (None, kind):
        yield f"--dst_sharding_kind {request.dst_sharding_kind}", f"is sharded as {kind}"

    library = (request.dst_library or "").lower()
    if library in roots_by_library(model) and not model.has_pipeline_keys:
        builders = libraries_with(model.full_keys(), model)
        if job.library.value == TRANSFORMERS:
            if job.layout not in ("huggingface", "peft"):
                yield f"--dst_library {library}", "has the keys of transformers"
        elif builders and library not in builders and not isinstance(model, Adapter):
            yield f"--dst_library {library}", f"has the keys of {builders[0]}"


def _find_ignored_file_style(target: Extraction, request: Request) -> Iterator[tuple[str, str]]:
    """A layout that has no use for one of these options ignores it, and says so."""
    job = target.job
    names = list(target.storage.tensor_files)
    has_format = any(name.lower().endswith(request.dst_format or "") for name in names)
    if job.layout == "single" and not has_format:
        yield f"--dst_format {request.dst_format}", f"is {names[0]}"
    if job.layout == "fleet" and request.no_rank_folder and "/" in names[0]:
        yield "--no_rank_folder", f"has {names[0]}"
    if job.layout == "trainer" and request.save_sharded_model:
        can_spread = job.sharding.value > 1 and not isinstance(target.model, Adapter)
        is_spread = any("shard" in name and name.endswith(".pdparams") for name in names)
        if can_spread and not is_spread:
            yield "--save_sharded_model", "has no weight files for its sharding ranks"
    if job.layout == "huggingface" and request.max_shard_size:
        yield from _find_oversized_files(target, request.max_shard_size)
    if request.reset_rng and target.manifest and job.layout in ("trainer", "unified", "flex"):
        for name in target.manifest.files:
            if name.startswith("rng_state") and name.endswith(".pth"):
                yield "--reset_rng", f"has {name}"


def _find_oversized_files(target: Extraction, max_shard_size: str) -> Iterator[tuple[str, str]]:
    """A tensor that is larger than the limit has a file to itself."""
    limit = parse_size(max_shard_size)
    for name in target.storage.tensor_files:
        tensors = read_safetensors(target.storage.files[name]).tensors
        size = sum(tensor.nbytes for tensor in tensors.values())
        if size > limit and len(tensors) > 1:
            yield f"--max_shard_size {max_shard_size}", f"has {size:,} bytes in {name}"


def _check_nothing_else_changed(manifest: Manifest, request: Request, findings: Findings) -> None:
    """Between layouts that have files for each rank, a degree that is not given stays."""
    source_layout = manifest.source.get("layout")
    source_degrees = manifest.source.get("degrees")
    if request.dst_layout is None and manifest.layout not in (source_layout, "single"):
        findings.differ(
            f"no other layout was asked for, but {source_layout} became {manifest.layout}"
        )
    layouts = (source_layout, manifest.layout)
    if not all(layout in _LAYOUTS_WITH_RANK_FILES for layout in layouts):
        return
    if not isinstance(source_degrees, dict):
        return
    names = ["pp", "mp", "sharding"]
    if _read_claim(manifest, "pp") > 1:
        names.append("vp")
    if manifest.layout == "trainer":
        names.append("ep")
    for name in names:
        before = source_degrees.get(name, 1)
        after = _read_claim(manifest, name)
        if getattr(request, f"dst_{name}") is None and before != after:
            findings.differ(f"no other {name} was asked for, but {name}={before} became {after}")
