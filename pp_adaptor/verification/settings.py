"""Compares what a checkpoint holds besides tensors: its config, its scheduler and its step."""

from __future__ import annotations

import re
from fnmatch import fnmatchcase
from typing import Any

from ..conventions.block_scales import QUANTISATION, block_size
from ..conventions.patterns import natural
from ..families.catalog import libraries
from ..formats.pickle_reader import parse_pickle
from ..model.model import Adapter, Model, get_lora_settings
from .expectations import Expectations
from .findings import Findings
from .library_settings import flatten_rope, is_library_certain, merge_nested_configs, read_settings
from .sides import Side
from .trainer_cuts import CUT_SETTINGS

# These say how a job runs, or how its tensors are stored. The tensors are compared themselves.
_NOT_COMPUTED = re.compile(
    r".*(parallel|_degree|_version|dtype).*|fuse_.*|_.*|architectures|model_type|auto_map"
    r"|use_cache|.*_token_id|initializer_range|vocab_size|(num_)?key_value_heads|tie_word_embeddings"
)


def compare_progress(
    source: Model, target: Model, is_same_layout: bool, findings: Findings
) -> None:
    source_extras = source.optimizer.extras if source.optimizer else {}
    target_extras = target.optimizer.extras if target.optimizer else {}
    for key in sorted(source_extras.keys() | target_extras.keys()):
        saved = [source_extras.get(key), target_extras.get(key)]
        if saved[0] != saved[1]:
            first, second = (str(parse_pickle(data))[:120] if data else "missing" for data in saved)
            findings.differ(f"{key} differs: {first} against {second}")
    for name in ("step", "epoch"):
        ours, theirs = getattr(source, name), getattr(target, name)
        if ours is not None and ours != theirs and (theirs is not None or is_same_layout):
            findings.differ(f"the {name} differs: {ours} against {theirs}")


def compare_configs(source: Side, target: Side, expected: Expectations, findings: Findings) -> None:
    _compare_scales(source.checkpoint.model, target.checkpoint.model, findings)
    if source.checkpoint.model.config is None or target.checkpoint.model.config is None:
        return
    _compare_settings(source, target, expected, findings)
    tied = _is_tied(source)
    if {tied, _is_tied(target)} == {True, False} and not expected.has_rules:
        findings.differ(f"the config's tie_word_embeddings differs: {tied} against {not tied}")


def _compare_settings(
    source: Side, target: Side, expected: Expectations, findings: Findings
) -> None:
    builders = {side.family and side.family.library.title for side in (source, target)}
    is_translated = source.is_pytorch != target.is_pytorch or len(builders) > 1
    # What the source computes. Unless its library is certain, that may be just what is written.
    meanings = [_read_config(source, is_translated, by_library=True)]
    if not is_library_certain(source):
        meanings.append(_read_config(source, is_translated, by_library=False))
    theirs = _read_config(target, is_translated, by_library=True)
    written = _read_config(target, is_translated, by_library=False)
    ours = meanings[0]
    # Libraries have different keys. Within one, a key that is lost falls back to a default.
    keys = ours.keys() & theirs.keys() if is_translated or expected.has_rules else set(ours)
    if expected.dtype and block_size(source.checkpoint.model.config):  # It must be gone.
        keys.add(QUANTISATION)
        for meaning in meanings:
            meaning[QUANTISATION] = None
    if expected.has_rules:
        for meaning in meanings:
            meaning |= _with_the_layers_that_are_left(source, meaning)
    unused = set(filter(_is_of_the_exporter, keys - theirs.keys())) if source.is_pytorch else set()
    for key in sorted(keys - unused):
        if _NOT_COMPUTED.fullmatch(key.removeprefix("vision ")) or key in CUT_SETTINGS:
            continue
        values = [meaning[key] for meaning in meanings if key in meaning]
        if _is_among(values, theirs.get(key)):
            continue
        if key in written and _is_among(values, written[key]):
            findings.accept(
                f"warning: the target's config has the source's {key}, {written[key]}, "
                f"but the target's library computes with {theirs.get(key)}"
            )
        else:
            findings.differ(f"the config's {key} differs: {ours[key]} against {theirs.get(key)}")


def _is_of_the_exporter(key: str) -> bool:
    """A library that writes Hugging Face folders leaves its own settings in them, to no effect."""
    exporters = (library for library in libraries().values() if library.saves_as_pytorch)
    return any(fnmatchcase(key, glob) for library in exporters for glob in library.own_settings)


def _compare_scales(source: Model, target: Model, findings: Findings) -> None:
    """Two adapters with the same tensors still differ, if they are scaled otherwise."""
    if get_lora_settings(source) and get_lora_settings(target):
        for key in ("lora_alpha", "rslora", "use_rslora", "alpha_pattern"):
            ours, theirs = get_lora_settings(source).get(key), get_lora_settings(target).get(key)
            if (ours or None) != (theirs or None):
                findings.differ(f"the adapter's {key} differs: {ours} against {theirs}")


def _with_the_layers_that_are_left(source: Side, config: dict[str, Any]) -> dict[str, Any]:
    count = config.get("num_hidden_layers")
    if not isinstance(count, int) or count > len(source.checkpoint.job.pipeline.blocks.value):
        return {}
    blocks = (c for c in source.copies if c.block is not None and c.block < count)
    left = list(dict.fromkeys(c.block for c in sorted(blocks, key=lambda c: natural(c.key))))
    if (
        source.checkpoint.model.has_pipeline_keys
        or get_lora_settings(source.checkpoint.model)
        or not left
    ):
        return {}
    lists = {k: v for k, v in config.items() if k.endswith(("layer_types", "rope_layers")) and v}
    kept = {key: [value[n] for n in left] for key, value in lists.items() if len(value) == count}
    return kept | {"num_hidden_layers": len(left)}


def _is_tied(side: Side) -> bool | None:
    model = side.checkpoint.model
    if isinstance(model, Adapter):  # An adapter need not hold the table, which would show a tie.
        return None
    if side.is_pytorch:
        return (model.config or {}).get("tie_word_embeddings")
    return (
        None
        if model.has_pipeline_keys or not side.family or not side.family.file.tied
        else model.has_tied_head
    )


def _read_config(side: Side, is_translated: bool, by_library: bool) -> dict[str, Any]:
    spec = side.family.file.huggingface if side.family and is_translated else None
    if spec is None:
        return flatten_rope(merge_nested_configs(side.checkpoint.model.config or {}))
    return read_settings(side, spec, by_library)


def _is_among(values: list[object], value: object) -> bool:
    return any(other == value or str(other) == str(value) for other in values)
