"""Moves a model between one library's build of it and its plain form.

The plain form has the keys of the family's file, experts one by one, and every linear weight as
[in, out]. It lies between any two libraries, and between each of them and transformers.
"""

from __future__ import annotations

from msgspec.structs import replace

from ..conventions import patterns
from ..conventions.config import whole_number
from ..conventions.keys import NUMBERED
from ..errors import InputError
from ..families import entries
from ..families.catalog import ROOT
from ..families.family import Family
from ..families.splits import Splits
from ..model.model import Model, Parameter
from ..model.tensor import Tensor
from . import transformers_config as config
from .editing import drop, rekey
from .fusing import with_fused
from .stacking import stacked, unstacked

_BLOCK_PARTS = ("self_attn", "mlp", "input_layernorm", "post_attention_layernorm")
_EXTRA_BLOCKS_HAVE = "eh_proj"


def as_plain(model: Model, family: Family) -> Model:
    """`model` has whole tensors. What is fused stays so."""
    build = family.build
    pairs = [(own, plain) for plain, own in reversed(build.keys.items())]
    pairs += [(build.extra_block, "")] if build.extra_block else []
    _refuse_unknown_stacks(model, family)
    if family.library.first_block:
        model = _renumbered(model, family, -min(entries.block_numbers(model, family), default=0))
    model = rekey(model, lambda key: patterns.renamed(key, pairs)) if pairs else model
    return _turned(unstacked(model, family), family)


def as_built(model: Model, family: Family, stacks: bool) -> Model:
    """`model` is plain, and has whole tensors."""
    build, library, spec = family.build, family.library, family.file.huggingface
    _refuse_unknown_stacks(model, family)
    model = _turned(model, family)
    if stacks and library.stacking:
        model = stacked(with_fused(model, family, set()), library.stacking)
    is_all_fused = spec and spec.fuse_on_import
    if wanted := set(family.fusable if is_all_fused else build.fused) & family.fusable.keys():
        model = with_fused(model, family, wanted)
    if build.extra_block:
        model = _with_extra_blocks_nested(model, build.extra_block)
    if build.keys:
        model = rekey(model, lambda key: patterns.renamed(key, build.keys.items()))
    if (model.config or {}).get(library.first_block):
        model = _renumbered(
            model, family, whole_number(model.config or {}, library.first_block) or 0
        )
    return model


def asks_for_stacks(model: Model, family: Family) -> bool:
    stacking = family.library.stacking
    return bool(stacking and (model.config or {}).get(stacking.flag))


def _refuse_unknown_stacks(model: Model, family: Family) -> None:
    stacking = family.library.stacking
    if stacking and (model.config or {}).get(stacking.unknown_with):
        raise InputError(
            f"the config has {stacking.unknown_with}, whose experts change their order in training"
            "\nOnly the degrees of such a model can be changed."
        )


def _turned(model: Model, family: Family) -> Model:
    def changed(key: str, parameter: Parameter) -> Parameter:
        is_turned = key.endswith(".weight") and patterns.is_among(family.build.untransposed, key)
        return parameter.map_tensors(Tensor.transpose) if is_turned else parameter

    return model.map_parameters(changed) if family.build.untransposed else model


def _renumbered(model: Model, family: Family, shift: int) -> Model:
    """Some libraries count a pipeline's empty layers among the blocks."""
    stem = entries.stem_of(model.full_keys(), family)

    def shifted(key: str) -> str:
        found = NUMBERED.fullmatch(key)
        return f"{stem}{int(found[2]) + shift}.{found[3]}" if found and found[1] == stem else key

    return rekey(model, shifted) if shift and not model.has_pipeline_keys else model


def _with_extra_blocks_nested(model: Model, under: str) -> Model:
    """A block that predicts further tokens wraps an ordinary block."""
    marked = (patterns.find(_EXTRA_BLOCKS_HAVE, key) for key in model.full_keys())
    prefixes = {found.string[: found.start()] for found in marked if found}

    def nested(key: str) -> str:
        for prefix in filter(key.startswith, prefixes):
            if key.removeprefix(prefix).partition(".")[0] in _BLOCK_PARTS:
                return f"{prefix}{under}.{key.removeprefix(prefix)}"
        return key

    return rekey(model, nested)


def moved(model: Model, old: Family, new: Family, stacks: bool) -> Model:
    """The model as another library builds it, with its optimizer state."""
    model = with_fused(as_plain(model, old), old, set())
    old, plain, spec = old.plain, new.plain, old.file.huggingface
    if spec and model.config is not None:
        theirs = config.exported(model, old, spec)
        kept = config.settings_of(new.library, model.config)
        model = replace(model, config=kept | config.imported(theirs, plain, spec))
        model = drop(model, lambda key: patterns.is_among(spec.ignored, key))
    model = _with_head_of(plain, old, model)
    root = entries.rooted(f"{old.file.root}.", old, entries.stem_of(model.full_keys(), old))
    new_root = f"{plain.file.root or ROOT}."
    model = rekey(model, lambda k: new_root + k.removeprefix(root) if k.startswith(root) else k)
    model = as_built(model, new, stacks).map_parameters(lambda _, p: replace(p, name=""))
    return replace(model, has_key_order=False)


def _with_head_of(new: Family, old: Family, model: Model) -> Model:
    splits, wanted = Splits(model, old), int(new.library.head == "hidden_by_vocab")

    def changed(key: str, parameter: Parameter) -> Parameter:
        is_head = patterns.find_suffix(old.head, key) and not parameter.tied_to
        is_turned = is_head and splits.vocabulary_axis(key, parameter) != wanted
        return parameter.map_tensors(Tensor.transpose) if is_turned else parameter

    return model.map_parameters(changed)
