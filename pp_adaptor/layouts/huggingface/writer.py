"""Writes a folder that transformers loads."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ...errors import InputError, either, some
from ...families.catalog import family_of, shipped
from ...families.family import LORA_LEAVES, Family
from ...families.schema import HuggingFace
from ...families.splits import Splits
from ...formats.json_file import json_file
from ...formats.output import OutputFile
from ...model.checkpoint import Checkpoint
from ...model.tensor import Tensor
from ...rules import model_keys, reform
from ..layout import Writing
from ..shards import shard_files
from ..side_files import CONFIG
from . import config
from .keys import is_among, renamed, turned
from .reader import HEAD, STEM

_SIZE = re.compile(r"\s*(\d{1,20}(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE | re.ASCII)


def parse_size(text: str) -> int:
    found = _SIZE.fullmatch(str(text))
    if found:
        number, prefix, binary = found.groups("")
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        if size := int(float(number) * (1024 if binary else 1000) ** power):
            return size
    raise InputError(f"--max_shard_size: expected a size such as 500MB or 5GiB, found {text!r}")


def write(target: Checkpoint, writing: Writing) -> Iterator[OutputFile]:
    family = family_of(target)
    spec = family.file.huggingface if family else None
    if family is None or spec is None:
        known = either(other.name for other in shipped() if other.file.huggingface)
        whose = f"the family {family.name}" if family else "a model of no known family"
        raise InputError(
            f"{whose} has no Hugging Face form\n"
            f"Pass --family {known}, or a file with a huggingface section."
        )
    if target.config is None:
        raise InputError("the source has no config.json to translate\nPass --config.")
    tensors = _tensors(target, family, spec, writing)
    yield from shard_files(STEM, tensors, parse_size(writing.options.max_shard_size or "5GB"), "pt")
    yield json_file(CONFIG, config.exported(target, family, spec, writing.notes))


def _tensors(
    target: Checkpoint, family: Family, spec: HuggingFace, writing: Writing
) -> dict[str, Tensor]:
    _refuse_unknown_parts(target, family, spec)
    target = reform.with_fusion(target, family, set())
    for whole, layout in spec.fused.items():
        target = reform.fuse(target, reform.fusable(family)[whole].parts, whole, layout)
    stem = model_keys.block_stem(key for key, _ in target.parameters())
    root = model_keys.rooted(f"{family.file.root}.", family, stem)
    splits, tensors = Splits(target, family), {}
    for key, parameter in target.parameters():
        if is_among(spec.ignored, key):
            writing.notes.notice("buffers that transformers computes for itself are left out")
        elif key != HEAD:
            usual = f"{family.file.root}.{key.removeprefix(root)}" if key.startswith(root) else key
            tensors[renamed(usual, spec.keys.items())] = turned(key, parameter.first, spec)
        elif not target.tied_head:
            split = splits.find(key, parameter)
            is_column = split is not None and split.vocabulary_axis == 1
            tensors[key] = parameter.first.transpose() if is_column else parameter.first
    return tensors


def _refuse_unknown_parts(target: Checkpoint, family: Family, spec: HuggingFace) -> None:
    """transformers only warns of a tensor that it does not know, or does not find."""
    keys = [key for key, _ in target.parameters()]
    if any(key.endswith(LORA_LEAVES) for key in keys):
        raise InputError("a LoRA has no Hugging Face form here\nMerge it into its model first.")
    if odd := [key for key in keys if family.match(key) is None or is_among(spec.refused, key)]:
        raise InputError(
            f"{spec.architecture} has no place for {some(odd)}\nDrop them with --rules."
        )
    before, after = model_keys.outer_entries(family, model_keys.block_stem(keys))
    for entry in [*before, *after]:
        is_tied_head = target.tied_head and HEAD.startswith(entry.model)
        if not is_tied_head and not any(key.startswith(f"{entry.model}.") for key in keys):
            raise InputError(f"{spec.architecture} needs {entry.model}, which the source lacks")


def advise(target: Checkpoint, writing: Writing) -> list[str]:
    return ["Load with transformers' AutoModelForCausalLM.from_pretrained."]
