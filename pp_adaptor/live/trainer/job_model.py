"""Lets the job's own model make up for what a checkpoint leaves out.

A flex save has no config, so it gives neither the number of attention heads nor a *family*, which
is a description of an architecture. A save also has no optimizer state for a part of the model that
no step has used yet, such as a vision tower in a job that has seen only text.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from msgspec.structs import replace

from ...conventions.config import read_head_counts
from ...errors import list_some
from ...evidence.family import recognise_transformers_family
from ...extract import Extraction
from ...model.notes import Notes
from ..paddle_objects import unwrap_model


def find_better_family(extraction: Extraction, live_model: Any) -> str | None:
    """Returns the family that the job's config names, if the checkpoint's keys suggest another."""
    if extraction.model.config is not None or extraction.model.family.is_given:
        return None
    family = recognise_transformers_family(_read_config(live_model)).value
    if family in ("", extraction.model.family.value):
        return None
    return family


def lend_head_counts(extraction: Extraction, live_model: Any) -> Extraction:
    """Takes the attention head counts from the job's config, if the checkpoint records none."""
    if extraction.model.heads is not None:
        return extraction
    heads = read_head_counts(_read_config(live_model), given_query=None, given_kv=None)
    return dataclasses.replace(extraction, model=replace(extraction.model, heads=heads))


def _read_config(live_model: Any) -> dict[str, Any]:
    config = getattr(unwrap_model(live_model), "config", None)
    if config is None or not hasattr(config, "to_dict"):
        return {}
    settings: dict[str, Any] = config.to_dict()
    return settings


@contextmanager
def freezing_unused_layers(extraction: Extraction, live_model: Any, notes: Notes) -> Iterator[None]:
    """Freezes the layers that have no optimizer state, so that a load in the context skips them.

    The optimizer then creates their state when they are first trained, as the old job's would have.
    We do this only for the save of an unsharded job. In a sharded save, missing state may mean that
    a rank's file was lost.
    """
    tensor_by_key = {}
    if extraction.arguments and extraction.arguments.degrees.sharding == 1:
        tensor_by_key = _find_tensors_of_unused_layers(extraction, live_model)
    if tensor_by_key:
        notes.add_notice(
            f"warning: the old job never trained {list_some(tensor_by_key)}, "
            "so their optimizer state starts afresh"
        )
    for tensor in tensor_by_key.values():
        tensor.stop_gradient = True
    try:
        yield
    finally:
        for tensor in tensor_by_key.values():
            tensor.stop_gradient = False


def _find_tensors_of_unused_layers(extraction: Extraction, live_model: Any) -> dict[str, Any]:
    """Returns the job's trainable tensors whose saved layer has no optimizer state, by key."""
    keys_of_used_layers = set()
    keys_of_unused_layers = set()
    for layer in extraction.model.layers:
        keys = [layer.prefix + parameter.key for parameter in layer.parameters]
        # A tied weight may have its state under its other key.
        if any(parameter.is_trained or parameter.tied_to for parameter in layer.parameters):
            keys_of_used_layers.update(keys)
        else:
            keys_of_unused_layers.update(keys)

    unused_keys = keys_of_unused_layers - keys_of_used_layers  # A shared layer can be in both.
    live_tensors = unwrap_model(live_model).state_dict()
    used_names = {tensor.name for key, tensor in live_tensors.items() if key not in unused_keys}
    return {
        key: tensor
        for key, tensor in live_tensors.items()
        if tensor.name not in used_names and not tensor.stop_gradient
    }
