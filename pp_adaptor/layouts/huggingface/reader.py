"""Reads a Hugging Face folder as the Paddle model of its family."""

from __future__ import annotations

from msgspec.structs import replace

from ...families.catalog import load_family, shipped
from ...families.family import Family
from ...families.schema import HuggingFace
from ...formats.json_file import read_json
from ...model.checkpoint import WEIGHT, Checkpoint, Parameter
from ...model.notes import Guess
from ...model.tensor import Tensor
from ...rules import model_keys, reform
from ...rules.stages import arrange
from ..shards import framework, has_shards, read_shards
from ..side_files import CONFIG, heads_of, read_base
from ..source import Source
from . import config
from .keys import is_among, renamed, turned

STEM, HEAD = "model", "lm_head.weight"


def recognises(source: Source) -> bool:
    if source.lone_file not in (None, f"{STEM}.safetensors") or not has_shards(source, STEM):
        return False
    saved_by = framework(source, STEM)
    if saved_by is not None:
        return saved_by not in ("np", "pd", "paddle")
    keys = (source.look(CONFIG, read_json) or {}).keys()
    is_sharded = f"{STEM}.safetensors" not in source.names
    return is_sharded or bool(keys and not keys & {"paddlenlp_version", "paddleformers_version"})


def _family(source: Source, model_type: object) -> Family | None:
    if source.hints.family:
        return load_family(source.hints.family)
    specs = ((family, family.file.huggingface) for family in shipped())
    return next((family for family, spec in specs if spec and spec.model_type == model_type), None)


def read(source: Source) -> Checkpoint:
    base = replace(read_base(source, "huggingface"), ordered=False)
    tensors = read_shards(source, STEM)
    source.problems.raise_any()
    model_type = (base.config or {}).get("model_type")
    family = _family(source, model_type)
    spec = family.file.huggingface if family else None
    if family is None or spec is None or (base.config or {}).get("quantization_config"):
        text = f"no family says how Paddle spells a Hugging Face model of type {model_type}"
        text = "the Hugging Face model is quantised" if spec else text
        guess = Guess(text, "a --family with a huggingface section, and an unquantised model", True)
        parameters = [Parameter(key, "", {WEIGHT: (tensor,)}) for key, tensor in tensors.items()]
        return arrange(replace(base, guesses={"form": guess}), [parameters], source.hints, [])
    ours = config.imported(base.config or {}, family, spec, source.notes)
    base = replace(base, family=family.origin, config=ours, heads=heads_of(ours, source.hints))
    parameters = _parameters(tensors, base, family, spec)
    checkpoint = arrange(base, [parameters], source.hints, source.twins)
    for whole, layout in spec.fused.items():
        checkpoint = reform.unfuse(checkpoint, whole, reform.fusable(family)[whole].parts, layout)
    if spec.fuse_on_import:
        checkpoint = reform.with_fusion(checkpoint, family, set(reform.fusable(family)))
    checkpoint = model_keys.regroup(checkpoint, family)
    return replace(checkpoint, config=config.completed(checkpoint, spec))


def _parameters(
    tensors: dict[str, Tensor], base: Checkpoint, family: Family, spec: HuggingFace
) -> list[Parameter]:
    pairs = [(theirs, ours) for ours, theirs in reversed(spec.keys.items())]
    root = next(iter(spec.keys.values()), family.file.root).partition(".")[0] + "."
    has_root = any(key.startswith(root) for key in tensors)  # A bare model's keys have none.
    tied, head_rule = family.file.tied, family.match(HEAD)
    is_tied = tied and (base.config or {}).get("tie_word_embeddings", tied.by_default)
    is_head_a_linear = not is_tied and head_rule and head_rule.rule.split == "column"
    parameters = []
    for theirs, tensor in tensors.items():
        if not is_among(spec.ignored, theirs):
            key = renamed(theirs if has_root or theirs == HEAD else root + theirs, pairs)
            is_turned_head = key == HEAD and is_head_a_linear and len(tensor.shape) == 2
            weight = tensor.transpose() if is_turned_head else turned(key, tensor, spec)
            parameters.append(Parameter(key, "", {WEIGHT: (weight,)}))
    return parameters
