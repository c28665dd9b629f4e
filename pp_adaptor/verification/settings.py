"""Compares what a checkpoint holds besides tensors: its config, its scheduler and its step."""

from __future__ import annotations

import re
from fnmatch import fnmatchcase
from typing import Any

from ..conventions.block_scales import QUANTISATION, block_size
from ..conventions.patterns import natural
from ..families.catalog import libraries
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
    _compare_scales(source.found.model, target.found.model, findings)
    if source.found.model.config is None or target.found.model.config is None:
        return
    builders = {side.family and side.family.library.title for side in (source, target)}
    is_translated = source.is_pytorch != target.is_pytorch or len(builders) > 1
    ours, theirs = (_computed_with(side, is_translated) for side in (source, target))
    # Libraries have different keys. Within one, a key that is lost falls back to a default.
    keys = ours.keys() & theirs.keys() if is_translated or changes.rules else ours.keys()
    if changes.dtype and block_size(source.found.model.config):  # It must be gone.
        ours[QUANTISATION], keys = None, keys | {QUANTISATION}
    if changes.rules:
        ours |= _with_the_layers_that_are_left(source, ours)
    unused = set(filter(_is_of_the_exporter, keys - theirs.keys())) if source.is_pytorch else set()
    for key in sorted(key for key in keys - unused if not _NOT_COMPUTED.fullmatch(key)):
        if ours[key] != theirs.get(key) and str(ours[key]) != str(theirs.get(key)):
            findings.differ(f"the config's {key} differs: {ours[key]} against {theirs.get(key)}")
    tied = _is_tied(source)
    if {tied, _is_tied(target)} == {True, False} and not changes.rules:
        findings.differ(f"the config's tie_word_embeddings differs: {tied} against {not tied}")


def _is_of_the_exporter(key: str) -> bool:
    """A library that writes Hugging Face folders leaves its own settings in them, to no effect."""
    exporters = (library for library in libraries().values() if library.saves_as_pytorch)
    return any(fnmatchcase(key, glob) for library in exporters for glob in library.own_settings)


def _compare_scales(source: Model, target: Model, findings: Findings) -> None:
    """Two adapters with the same tensors still differ, if they are scaled otherwise."""
    if source.lora and target.lora:
        for key in ("lora_alpha", "rslora", "use_rslora", "alpha_pattern"):
            ours, theirs = source.lora.get(key), target.lora.get(key)
            if (ours or None) != (theirs or None):
                findings.differ(f"the adapter's {key} differs: {ours} against {theirs}")


def _with_the_layers_that_are_left(source: Side, config: dict[str, Any]) -> dict[str, Any]:
    count = config.get("num_hidden_layers")
    if not isinstance(count, int) or count > len(source.found.job.blocks.value):
        return {}
    blocks = (c for c in source.copies if c.block is not None and c.block < count)
    left = list(dict.fromkeys(c.block for c in sorted(blocks, key=lambda c: natural(c.key))))
    if source.found.model.has_pipeline_keys or source.found.model.lora or not left:
        return {}
    lists = {k: v for k, v in config.items() if k.endswith(("layer_types", "rope_layers")) and v}
    kept = {key: [value[n] for n in left] for key, value in lists.items() if len(value) == count}
    return kept | {"num_hidden_layers": len(left)}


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
    given = side.found.model.config or {}
    is_paddlenlps = "paddlenlp_version" in given and not side.is_pytorch
    is_paddlenlps &= not (side.family and side.family.library.layout)
    nested = given.get("text_config")
    config = given | nested if isinstance(nested, dict) else dict(given)
    if is_paddlenlps:
        config.pop("rope_parameters", None)
    config = _with_flat_rope({key: value for key, value in config.items() if key != "text_config"})
    if isinstance(vision := config.pop("vision_config", None), dict):
        config |= {f"vision {k}": v for k, v in vision.items() if not _NOT_COMPUTED.fullmatch(k)}
    spec = side.family.file.huggingface if side.family and is_translated else None
    if spec is None or side.family is None:
        return config
    values = dict(config)
    for key in reversed(spec.config):
        told = config.get(key.theirs or key.key if side.is_pytorch else key.key)
        own = key.their_default if side.is_pytorch else side.family.build.defaults.get(key.key)
        values[key.key] = next((v for v in (told, own, key.default) if v is not None), None)
        if key.width_of or key.rows_of or key.blocks_with:  # The tensors show it.
            del values[key.key]
    if is_paddlenlps:  # It computes with these, whatever its config says.
        fixed = spec.their_fixed | side.family.build.computes_with
        values |= {key: value for key, value in fixed.items() if key != "rope_scaling"}
    return {key: value for key, value in values.items() if value is not None}


def _with_flat_rope(config: dict[str, Any]) -> dict[str, Any]:
    """The libraries spell these settings in three ways. Of two, the nested one counts."""
    flat = {key: value for key, value in config.items() if not key.startswith("rope_scaling")}
    nested = flat.pop("rope_parameters", None) or config.get("rope_scaling")
    rope = dict(nested) if isinstance(nested, dict) else {}
    if isinstance(local := rope.get("sliding_attention"), dict):
        flat["rope_local_base_freq"] = local.get("rope_theta")
    rope = dict(rope["full_attention"]) if isinstance(rope.get("full_attention"), dict) else rope
    if config.get("rope_scaling_type"):
        rope |= {"type": config["rope_scaling_type"], "factor": config.get("rope_scaling_factor")}
    flat |= {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    kind = rope.pop("rope_type", None) or rope.get("type") or "default"
    scaling = "none" if kind == "default" else f"{kind} by {rope.pop('factor', None)}"
    others = {f"rope's {key}": value for key, value in rope.items() if key != "type"}
    return flat | others | {"rope scaling": scaling}
