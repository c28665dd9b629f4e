"""Moves a model between Paddle's form and that of transformers, as its family says."""

from __future__ import annotations

from msgspec.structs import replace

from ..conventions import patterns
from ..conventions.config import heads_of
from ..conventions.keys import block_stem
from ..errors import InputError, either, some
from ..families import entries
from ..families.catalog import shipped
from ..families.family import HEAD, LORA_LEAVES, Family
from ..families.schema import HuggingFace
from ..families.splits import Splits
from ..model.model import Model, Parameter
from ..model.notes import Notes
from ..model.tensor import Tensor
from . import transformers_config as config
from .editing import drop, rekey
from .fusing import fuse, unfuse, with_fused


def _turned(model: Model, spec: HuggingFace, turns_head: bool) -> Model:
    """Linear weights are [in, out] in Paddle and [out, in] in PyTorch."""

    def changed(key: str, parameter: Parameter) -> Parameter:
        is_linear = turns_head if key == HEAD else patterns.is_among(spec.transposed, key)
        is_turned = is_linear and len(parameter.shape) == 2
        return parameter.map_tensors(Tensor.transpose) if is_turned else parameter

    return model.map(changed)


def from_transformers(model: Model, family: Family | None, notes: Notes) -> Model:
    spec, theirs = family.file.huggingface if family else None, model.config or {}
    if family is None or spec is None:
        raise InputError(
            "no family says how Paddle spells a Hugging Face model of type "
            f"{theirs.get('model_type', 'unknown')}\nPass a --family with a huggingface section."
        )
    if theirs.get("quantization_config"):
        raise InputError("the Hugging Face model is quantised\nUse an unquantised one.")
    ours = config.imported(theirs, family, spec, notes)
    told = (model.heads.query, model.heads.kv) if model.heads else (None, None)
    model = replace(model, config=ours, heads=heads_of(ours, *told))
    model = drop(model, lambda key: patterns.is_among(spec.ignored, key))
    model = _with_paddles_keys(model, family, spec)
    tied, head = family.file.tied, family.match(HEAD)
    is_tied = tied and ours.get("tie_word_embeddings", tied.by_default)
    model = _turned(model, spec, not is_tied and head is not None and head.rule.split == "column")
    for whole, order in spec.fused.items():
        model = unfuse(model, whole, family.fusable[whole].parts, order)
    if spec.fuse_on_import:
        model = with_fused(model, family, set(family.fusable))
    return replace(model, config=config.completed(model, spec))


def _with_paddles_keys(model: Model, family: Family, spec: HuggingFace) -> Model:
    pairs = [(theirs, ours) for ours, theirs in reversed(spec.keys.items())]
    root = next(iter(spec.keys.values()), family.file.root).partition(".")[0] + "."
    has_root = any(
        key.startswith(root) for key in model.full_keys()
    )  # A bare model's keys have none.
    return rekey(
        model, lambda key: patterns.renamed(key if has_root or key == HEAD else root + key, pairs)
    )


def to_transformers(model: Model, family: Family | None, notes: Notes) -> Model:
    """`model` has whole tensors, under the unpipelined model's keys."""
    spec = family.file.huggingface if family else None
    if family is None or spec is None:
        known = either(other.name for other in shipped() if other.file.huggingface)
        whose = f"the family {family.name}" if family else "a model of no known family"
        raise InputError(
            f"{whose} has no Hugging Face form\n"
            f"Pass --family {known}, or a file with a huggingface section."
        )
    if model.config is None:
        raise InputError("the source has no config.json to translate\nPass --config.")
    _refuse_other_type(model, family, spec, notes)
    _refuse_unknown_parts(model, family, spec)
    theirs = config.exported(model, family, spec, notes)
    model = _fused_as_theirs(model, family, spec)
    if any(patterns.is_among(spec.ignored, key) for key in model.full_keys()):
        notes.notice("buffers that transformers computes for itself are left out")
    model = drop(
        model, lambda key: model.tied_head if key == HEAD else patterns.is_among(spec.ignored, key)
    )
    head = dict(model.parameters()).get(HEAD)
    is_column = head is not None and Splits(model, family).vocabulary_axis(HEAD, head) == 1
    return replace(_with_their_keys(_turned(model, spec, is_column), family, spec), config=theirs)


def _refuse_other_type(model: Model, family: Family, spec: HuggingFace, notes: Notes) -> None:
    """Models that have the same keys can still compute different things."""
    found = (model.config or {}).get("model_type")
    if found in (None, "", spec.model_type, *family.file.model_types):
        notes.rely_on(model.family)
    elif model.family.basis == "given":
        notes.notice(f"the model type {found} becomes {spec.model_type}, as --family says")
    else:
        raise InputError(
            f"no family gives a Hugging Face form for the model type {found} with these keys\n"
            f"They look like {family.name}'s. Only if the model computes just as that does, "
            f"pass --family {family.name}. Otherwise describe it in a family file."
        )


def _fused_as_theirs(model: Model, family: Family, spec: HuggingFace) -> Model:
    model = with_fused(model, family, set())
    for whole, order in spec.fused.items():
        model = fuse(model, family.fusable[whole].parts, whole, order)
    return model if model.has_key_order else entries.in_family_order(model, family, 1)


def _with_their_keys(model: Model, family: Family, spec: HuggingFace) -> Model:
    usual = f"{family.file.root}."
    root = entries.rooted(usual, family, block_stem(model.full_keys()))

    def theirs(key: str) -> str:
        key = usual + key.removeprefix(root) if key.startswith(root) else key
        return patterns.renamed(key, spec.keys.items())

    return rekey(model, theirs)


def _refuse_unknown_parts(model: Model, family: Family, spec: HuggingFace) -> None:
    """transformers only warns of a tensor that it does not know, or does not find."""
    keys = list(model.full_keys())
    if any(key.endswith(LORA_LEAVES) for key in keys):
        raise InputError("a LoRA has no Hugging Face form here\nMerge it into its model first.")
    if odd := [k for k in keys if family.match(k) is None or patterns.is_among(spec.refused, k)]:
        raise InputError(
            f"{spec.architecture} has no place for {some(odd)}\nDrop them with --rules."
        )
    before, after = entries.outer_entries(family, block_stem(keys))
    for entry in [*before, *after]:
        is_tied_head = model.tied_head and HEAD.startswith(entry.model)
        if not is_tied_head and not any(key.startswith(f"{entry.model}.") for key in keys):
            raise InputError(f"{spec.architecture} needs {entry.model}, which the source lacks")
