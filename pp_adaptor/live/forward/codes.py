"""Chooses the code that builds each side's model: the user's function, or a library's class."""

from __future__ import annotations

from ...extract import Extraction
from ...model.model import Adapter
from .library_codes import has_library_classes, has_lora_keys, list_library_codes
from .passes import ModelCode
from .saved_weights import collect_weights
from .transformers_codes import is_of_transformers, make_transformers_code


def list_model_codes(
    checkpoint: Extraction, other: Extraction, target: Extraction, function: str | None
) -> list[ModelCode]:
    """Returns the ways to run a checkpoint, the likeliest first.

    `checkpoint` is one side of the comparison (source or target), and `other` is the other side.
    `function` is the value of --model, which builds the target job's model.
    """
    if is_of_transformers(checkpoint):
        return [make_transformers_code(checkpoint)]
    if function and not _has_other_class(checkpoint, target):
        return _list_codes_of_function(checkpoint, target, function)
    return list_library_codes(checkpoint, other)


def _has_other_class(checkpoint: Extraction, target: Extraction) -> bool:
    """Tells whether the checkpoint needs a library class other than the target job's model."""
    if not has_library_classes(checkpoint) or is_of_transformers(target):
        return False
    is_merged = isinstance(checkpoint.model, Adapter) and not has_lora_keys(target.model)
    changes_library = checkpoint.job.library.value != target.job.library.value
    return is_merged or (changes_library and checkpoint.job.is_library_settled)


def _list_codes_of_function(
    checkpoint: Extraction, target: Extraction, function: str
) -> list[ModelCode]:
    # We try the target's pp first: the function may hard-code it, and the stage boundaries affect
    # no output. But a function may build a pipeline only at pp > 1, and the model's keys must match
    # the checkpoint's. So the target's pp is tried only if both sides have the same kind of keys.
    stage_counts = [checkpoint.job.pp.value]
    if checkpoint.model.has_pipeline_keys == target.model.has_pipeline_keys:
        stage_counts.insert(0, target.job.pp.value)
    weights = collect_weights(checkpoint.model)
    return [
        ModelCode(
            title="--model",
            packages=("paddle",),
            mp=checkpoint.job.mp.value,
            request={"task": "paddle_forward", "function": function, "pp": pp},
            weights=weights,
        )
        for pp in dict.fromkeys(stage_counts)
    ]
