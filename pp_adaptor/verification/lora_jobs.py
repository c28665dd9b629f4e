"""Checks a LoRA job's save against what a Trainer looks for in each of its layouts."""

from __future__ import annotations

from ..conventions.lora import LAYOUTS_WITH_ADAPTER_FILES, factor_of
from ..extract import Extraction
from ..families.catalog import is_of_a_trainers_library
from ..model.files import FlexFiles
from ..model.model import Adapter
from .copies import Copy
from .findings import Findings
from .sides import Side


def check_lora_files(source: Extraction, target: Extraction, findings: Findings) -> None:
    """Reports a target that has the right tensors, but where its job would not find them."""
    target_keys = set(target.model.full_keys())
    if not any(map(factor_of, target_keys)):
        return
    if _is_saved_as_whole_model(target) and _is_lora_job(source):
        findings.differ(
            f"{target.storage} has a LoRA in the files of a whole model, so a Trainer would go on "
            "with a new adapter"
        )
    has_folders = bool(target.job.get_layout_files(FlexFiles).folders)
    is_for_flex_trainer = has_folders and target.model.has_optimizer
    has_become_flex = target.job.layout == "flex" and source.job.layout != "flex"
    if is_for_flex_trainer and has_become_flex and not _has_every_adapted_weight(target_keys):
        findings.differ(
            f"{target.storage} has a LoRA without its base, and a Trainer loads both from flex"
        )


def leave_out_frozen_base(source: Side, target: Side, findings: Findings) -> list[Copy]:
    """Returns the source's copies that the target must have."""
    has_adapter_files = target.checkpoint.job.layout in LAYOUTS_WITH_ADAPTER_FILES
    if not has_adapter_files or not isinstance(target.checkpoint.model, Adapter):
        return source.copies
    source_has_base = _has_every_adapted_weight({copy.key for copy in source.copies})
    target_has_base = _has_every_adapted_weight({copy.key for copy in target.copies})
    if target_has_base or not source_has_base:
        return source.copies
    findings.accept("lossy: the frozen weights of the LoRA's base were left out")
    return [copy for copy in source.copies if copy.parameter.is_trained or factor_of(copy.key)]


def _is_lora_job(checkpoint: Extraction) -> bool:
    """A model of the user's own may have parameters of these names without any LoRAModel."""
    model = checkpoint.model
    if _is_saved_as_whole_model(checkpoint):
        return False
    if isinstance(model, Adapter) or is_of_a_trainers_library(model, checkpoint.job):
        return True
    return not _has_every_adapted_weight(set(model.full_keys()))


def _is_saved_as_whole_model(checkpoint: Extraction) -> bool:
    return checkpoint.job.layout in LAYOUTS_WITH_ADAPTER_FILES and not isinstance(
        checkpoint.model, Adapter
    )


def _has_every_adapted_weight(keys: set[str]) -> bool:
    adapted = {factor.weight for factor in map(factor_of, keys) if factor}
    return bool(adapted) and adapted <= keys
