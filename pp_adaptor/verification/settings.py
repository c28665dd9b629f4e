"""Compares what a checkpoint holds besides tensors: its config, its scheduler and its step."""

from __future__ import annotations

import re
from typing import Any

from ..formats.manifest import Changes
from ..formats.pickle_reader import parse_pickle
from ..model.model import Model
from .findings import Findings
from .forms import Side

# These say how a job runs, or how its tensors are stored. The tensors are compared themselves.
_NOT_COMPUTED = re.compile(
    r".*(parallel|_degree|_version|dtype).*|fuse_.*|_.*|architectures|model_type|auto_map"
    r"|use_cache|.*_token_id|initializer_range|vocab_size|(num_)?key_value_heads|tie_word_embeddings"
)


def compare_progress(
    source: Model, target: Model, is_same_layout: bool, findings: Findings
) -> None:
    for key in sorted(source.optimizer_extras.keys() | target.optimizer_extras.keys()):
        saved = [model.optimizer_extras.get(key) for model in (source, target)]
        if saved[0] != saved[1]:
            first, second = (str(parse_pickle(data))[:120] if data else "missing" for data in saved)
            findings.differ(f"{key} differs: {first} against {second}")
    for name in ("step", "epoch"):
        ours, theirs = getattr(source, name), getattr(target, name)
        if ours is not None and ours != theirs and (theirs is not None or is_same_layout):
            findings.differ(f"the {name} differs: {ours} against {theirs}")


def compare_configs(source: Side, target: Side, changes: Changes, findings: Findings) -> None:
    if source.found.model.config is None or target.found.model.config is None:
        return
    is_translated = source.is_pytorch != target.is_pytorch
    ours, theirs = (_computed_with(side, is_translated) for side in (source, target))
    # Libraries have different keys. Within one, a key that is lost falls back to a default.
    keys = ours.keys() & theirs.keys() if is_translated or changes.rules else ours.keys()
    for key in sorted(key for key in keys if not _NOT_COMPUTED.fullmatch(key)):
        if ours[key] != theirs.get(key) and str(ours[key]) != str(theirs.get(key)):
            findings.differ(f"the config's {key} differs: {ours[key]} against {theirs.get(key)}")
    tied = _is_tied(source)
    if {tied, _is_tied(target)} == {True, False} and not changes.rules:
        findings.differ(f"the config's tie_word_embeddings differs: {tied} against {not tied}")


def _is_tied(side: Side) -> bool | None:
    model = side.found.model
    if side.is_pytorch:
        return (model.config or {}).get("tie_word_embeddings")
    return (
        None
        if model.has_pipeline_keys or not side.family or not side.family.file.tied
        else model.tied_head
    )


def _computed_with(side: Side, is_translated: bool) -> dict[str, Any]:
    """The values that the side's library would use, under Paddle's keys."""
    config = _with_flat_rope(side.found.model.config or {})
    spec = side.family.file.huggingface if side.family and is_translated else None
    if spec is None:
        return config
    values = dict(config)
    for key in reversed(spec.config):
        told = config.get(key.theirs or key.key if side.is_pytorch else key.key)
        default = (
            key.their_default if side.is_pytorch and key.their_default is not None else key.default
        )
        values[key.key] = default if told is None else told
        if key.width_of or key.rows_of:  # The tensors show it.
            del values[key.key]
    if "paddlenlp_version" in config:  # It computes with these, whatever its config says.
        values |= {key: fixed for key, fixed in spec.their_fixed.items() if key != "rope_scaling"}
    return {key: value for key, value in values.items() if value is not None}


def _with_flat_rope(config: dict[str, Any]) -> dict[str, Any]:
    """The libraries spell these settings in three ways. Of two, the nested one counts."""
    flat = {key: value for key, value in config.items() if not key.startswith("rope_scaling")}
    nested = flat.pop("rope_parameters", None) or config.get("rope_scaling")
    rope = dict(nested) if isinstance(nested, dict) else {}
    if config.get("rope_scaling_type"):
        rope |= {"type": config["rope_scaling_type"], "factor": config.get("rope_scaling_factor")}
    if theta := rope.pop("rope_theta", None):
        flat["rope_theta"] = theta
    kind = rope.pop("rope_type", None) or rope.get("type") or "default"
    return flat | {
        "rope scaling": "none" if kind == "default" else f"{kind} by {rope.get('factor')}"
    }
