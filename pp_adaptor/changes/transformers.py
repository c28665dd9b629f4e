"""Moves a model between Paddle's form and that of transformers, as its family says."""

from __future__ import annotations

from msgspec.structs import replace

from ..conventions import patterns
from ..conventions.config import heads_of, with_dtype, with_torch_dtype_alone
from ..conventions.stacks import is_stacked
from ..errors import InputError, some
from ..families import entries
from ..families.catalog import left_fused, load_family
from ..families.family import LORA_LEAVES, Family
from ..families.schema import HuggingFace
from ..families.splits import Splits, refuse_partial_heads
from ..model.facts import Doubt
from ..model.model import Model, Parameter
from ..model.notes import Notes
from ..model.tensor import Tensor
from . import transformers_config as config
from .adapters import NO_MODEL
from .builds import as_built, as_plain
from .config_fit import refuse_foreign_config
from .dequantising import refuse_quantised
from .editing import drop, rekey
from .fusing import fuse, unfuse, with_fused

_DESCRIBE = "Describe it in a family file with a huggingface section, and pass that as --family."


def _turned(model: Model, spec: HuggingFace, head: str, turns_head: bool) -> Model:
    """Linear weights are [in, out] in Paddle and [out, in] in PyTorch."""

    def changed(key: str, parameter: Parameter) -> Parameter:
        is_linear = turns_head if key == head else patterns.is_among(spec.transposed, key)
        is_turned = is_linear and len(parameter.shape) == 2
        return parameter.map_tensors(Tensor.transpose) if is_turned else parameter

    return model.map_parameters(changed)


def from_transformers(model: Model, built: Family | None, stacks: bool, notes: Notes) -> Model:
    spec, theirs = built.file.huggingface if built else None, model.config or {}
    if built is None or spec is None:
        raise InputError(
            "no family says how Paddle spells a Hugging Face model of type "
            f"{theirs.get('model_type', 'unknown')}\n{_DESCRIBE}"
        )
    refuse_quantised(model)
    family = _warned_of(built, notes).plain
    ours = config.imported(theirs, family, spec)
    told = (model.heads.query, model.heads.kv) if model.heads else (None, None)
    model = replace(model, config=ours, heads=heads_of(ours, *told))
    model = drop(model, lambda key: patterns.is_among(spec.ignored, key))
    model = _with_paddles_keys(model, family, spec)
    _doubt_unknown_matrices(model, family, notes)
    is_tied, head = family.file.tied and ours["tie_word_embeddings"], family.match(family.head)
    model = _turned(
        model, spec, family.head, not is_tied and head is not None and head.rule.split == "column"
    )
    for whole, order in spec.fused.items():
        model = unfuse(model, whole, family.fusable[whole].parts, order)
    if left := left_fused(model):
        notes.add_notice(
            f"PaddleFormers' export has left {some(sorted(left))} fused, as it builds them"
        )
        model = with_fused(model, load_family(family.origin), set())
    return as_built(replace(model, config=config.completed(model, family, spec)), built, stacks)


def _warned_of(family: Family, notes: Notes) -> Family:
    if family.build.warning:
        notes.add_notice(f"warning: {family.build.warning}")
    return family


def _with_paddles_keys(model: Model, family: Family, spec: HuggingFace) -> Model:
    pairs = [
        *spec.aliases.items(),
        *((theirs, ours) for ours, theirs in reversed(spec.keys.items())),
    ]
    root = next(iter(spec.keys.values()), family.file.root).partition(".")[0] + "."
    is_bare = not any(key.startswith(root) for key in model.full_keys()) and not spec.aliases
    head = patterns.renamed(family.head, spec.keys.items())
    return rekey(
        model, lambda key: patterns.renamed(root + key if is_bare and key != head else key, pairs)
    )


def _doubt_unknown_matrices(model: Model, family: Family, notes: Notes) -> None:
    odd = [key for key, p in model.parameters() if len(p.shape) > 1 and not family.match(key)]
    if piles := list(filter(is_stacked, odd)):
        raise InputError(
            f"{some(piles, 2)} hold the experts as transformers does in memory\n"
            "Save the model again with save_pretrained's default, save_original_format=True."
        )
    if odd:
        kinds = some(dict.fromkeys(map(patterns.generalised, odd)))
        text = (
            f"Paddle's model holds {kinds} as transformers does, since the family {family.name} "
            "has no rule for them"
        )
        notes.assume(Doubt(text, _DESCRIBE))


def to_transformers(model: Model, built: Family | None, notes: Notes) -> Model:
    """`model` has whole tensors, under the unpipelined model's keys."""
    spec = built.file.huggingface if built else None
    if built is None or spec is None:
        whose = f"the family {built.name}" if built else "a model of no known family"
        settle = "Pass --config, whose model_type names the family. " * (model.config is None)
        raise InputError(f"{whose} has no Hugging Face form\n{settle}{_DESCRIBE}")
    if model.config is None:
        raise InputError(
            "the source has no config.json to translate\n"
            "Pass --config with that of the model that the job started from."
        )
    _refuse_other_type(model, built, spec, notes)
    model, family = as_plain(model, built), _warned_of(built, notes).plain
    refuse_foreign_config(model, family)
    _refuse_unknown_parts(model, family, spec)
    refuse_partial_heads(model, family)
    theirs = config.exported(model, family, spec)
    theirs = with_torch_dtype_alone(with_dtype(theirs, theirs["dtype"]))
    model = _fused_as_theirs(model, family, spec)
    if any(patterns.is_among(spec.ignored, key) for key in model.full_keys()):
        notes.add_notice("buffers that transformers computes for itself are left out")
    model = drop(
        model,
        lambda key: (
            model.has_tied_head if key == family.head else patterns.is_among(spec.ignored, key)
        ),
    )
    head = dict(model.parameters()).get(family.head)
    is_column = head is not None and Splits(model, family).vocabulary_axis(family.head, head) == 1
    return replace(
        _with_their_keys(_turned(model, spec, family.head, is_column), family, spec), config=theirs
    )


def _refuse_other_type(model: Model, family: Family, spec: HuggingFace, notes: Notes) -> None:
    """Models that have the same keys can still compute different things."""
    found = (model.config or {}).get("model_type")
    if found in (None, "", spec.model_type, *family.file.model_types):
        notes.rely_on(model.family)
    elif model.family.is_given:
        notes.add_notice(f"the model type {found} becomes {spec.model_type}, as --family says")
    else:
        raise InputError(
            f"no family gives a Hugging Face form for the model type {found} with these keys\n"
            + _DESCRIBE
        )


def _fused_as_theirs(model: Model, family: Family, spec: HuggingFace) -> Model:
    model = with_fused(model, family, set())
    for whole, order in spec.fused.items():
        model = fuse(model, family.fusable[whole].parts, whole, order)
    return model if model.has_key_order else entries.in_family_order(model, family, 1)


def _with_their_keys(model: Model, family: Family, spec: HuggingFace) -> Model:
    usual = f"{family.file.root}."
    root = entries.rooted(usual, family, entries.stem_of(model.full_keys(), family))

    def theirs(key: str) -> str:
        key = usual + key.removeprefix(root) if key.startswith(root) else key
        return patterns.renamed(key, spec.keys.items())

    return rekey(model, theirs)


def _refuse_unknown_parts(model: Model, family: Family, spec: HuggingFace) -> None:
    """transformers only warns of a tensor that it does not know, or does not find."""
    keys = list(model.full_keys())
    if any(key.endswith(LORA_LEAVES) for key in keys):
        raise InputError(NO_MODEL)
    if odd := [k for k in keys if family.match(k) is None or patterns.is_among(spec.refused, k)]:
        raise InputError(
            f"{spec.architecture} has no place for {some(odd)}\n"
            f"The model is no plain {family.name}. {_DESCRIBE}"
        )
    before, after = entries.outer_entries(family, entries.stem_of(keys, family))
    for entry in [*before, *after]:
        is_tied_head = model.has_tied_head and family.head.startswith(entry.model)
        if not is_tied_head and not any(key.startswith(f"{entry.model}.") for key in keys):
            raise InputError(f"{spec.architecture} needs {entry.model}, which the source lacks")
