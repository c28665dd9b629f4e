"""Checks a LoRA job's save against what a Trainer looks for in each of its layouts.

A LoRA job trains two small factors for each adapted weight of a frozen base model. In some layouts
the Trainer saves only what it trains, in an adapter's files, whose names differ from a whole
model's. In the flex layout it saves and loads the base too.

A layout is a format of checkpoint files. A `Copy` is one pipeline stage's copy of a parameter.
An `Extraction` is an indexed checkpoint, and a `Side` is one with its copies. A model is an
`Adapter` if it was read as a LoRA job's save. A parameter `is_trained` if it has optimizer state.
"""

from __future__ import annotations

from ..conventions.lora import LAYOUTS_WITH_ADAPTER_FILES, parse_factor_key
from ..extract import Extraction
from ..families.catalog import has_library_with_trainer
from ..model.files import FlexFiles
from ..model.model import Adapter
from .copies import Copy
from .findings import Findings
from .sides import Side


def check_lora_files(source: Extraction, target: Extraction, findings: Findings) -> None:
    """Records a target that has the right tensors, but where its job would not find them."""
    target_keys = set(target.model.full_keys())
    has_lora_factors = any(parse_factor_key(key) for key in target_keys)
    if not has_lora_factors:
        return
    if _is_saved_as_whole_model(target) and _is_lora_job(source):
        findings.differ(
            f"{target.storage} has a LoRA in the files of a whole model, so a Trainer would go on "
            "with a new adapter"
        )
    # A Trainer's flex save has its weights and its optimizer state in subfolders.
    has_folders = bool(target.job.get_layout_files(FlexFiles).folders)
    is_for_flex_trainer = has_folders and target.model.has_optimizer
    # A source that was already flex is exempt: only a change of layout is checked.
    has_become_flex = target.job.layout == "flex" and source.job.layout != "flex"
    if is_for_flex_trainer and has_become_flex and not _has_every_adapted_weight(target_keys):
        findings.differ(
            f"{target.storage} has a LoRA without its base, and a Trainer loads both from flex"
        )


def leave_out_frozen_base(source: Side, target: Side, findings: Findings) -> list[Copy]:
    """Returns the source's parameter copies that the target must have.

    Those are all of them, unless the target is an adapter that was extracted from a whole model.
    """
    has_adapter_files = target.checkpoint.job.layout in LAYOUTS_WITH_ADAPTER_FILES
    if not has_adapter_files or not isinstance(target.checkpoint.model, Adapter):
        return source.copies
    source_has_base = _has_every_adapted_weight({copy.key for copy in source.copies})
    target_has_base = _has_every_adapted_weight({copy.key for copy in target.copies})
    if target_has_base or not source_has_base:
        return source.copies
    findings.accept("lossy: the frozen weights of the LoRA's base were left out")
    return [
        copy for copy in source.copies if copy.parameter.is_trained or parse_factor_key(copy.key)
    ]


def _is_lora_job(checkpoint: Extraction) -> bool:
    """Tells whether the job wraps its model in a library's LoRAModel.

    A model of the user's own may have parameters that are named like factors without doing so.
    """
    model = checkpoint.model
    if _is_saved_as_whole_model(checkpoint):
        return False
    if isinstance(model, Adapter) or has_library_with_trainer(model, checkpoint.job):
        return True
    # Factors that were saved without their base weights can only be a LoRA job's.
    return not _has_every_adapted_weight(set(model.full_keys()))


def _is_saved_as_whole_model(checkpoint: Extraction) -> bool:
    """Tells whether the layout has special adapter files, but this checkpoint does not use them."""
    if isinstance(checkpoint.model, Adapter):
        return False
    return checkpoint.job.layout in LAYOUTS_WITH_ADAPTER_FILES


def _has_every_adapted_weight(keys: set[str]) -> bool:
    """Tells whether the keys have LoRA factors, and also the base weight that each one adapts."""
    adapted_weights = set()
    for key in keys:
        factor = parse_factor_key(key)
        if factor:
            adapted_weights.add(factor.weight)
    return bool(adapted_weights) and adapted_weights <= keys
