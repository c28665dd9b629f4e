"""Moves an adapter between the form that Paddle's libraries give it and that of PEFT."""

from __future__ import annotations

import dataclasses
import re
from collections import Counter
from collections.abc import Collection
from itertools import accumulate

from msgspec.structs import replace

from ..conventions import fused, lora, patterns
from ..conventions.config import Config, whole_number
from ..errors import InputError, some
from ..families.catalog import libraries
from ..families.family import Family
from ..families.schema import HuggingFace
from ..families.spelling import Fusion, Spelling, is_tied_by_config
from ..model.model import WEIGHT, Layer, Model, Parameter, make_adapter
from ..model.notes import Notes
from ..model.tensor import Tensor, assemble, concatenate
from .adapters import UNTRANSLATABLE, AreEqual, LoraDelta, Update

_KEPT = ("lora_dropout", "base_model_name_or_path")


def to_peft(
    model: Model, adapter: LoraDelta, family: Family | None, are_equal: AreEqual, notes: Notes
) -> Model:
    family, spec = _translatable(family)
    spelling = Spelling(family, True, adapter.spelling.heads)
    adapter = _respelled(adapter, spelling, spec.fused, are_equal, notes)
    modules = [spelling.module(key) for key in adapter.updates]
    trained = [spelling.own(key) for key in adapter.trained]
    saved = [key.removesuffix(".weight") for key in trained if key.endswith(".weight")]
    if odd := [key for key in trained if not key.endswith((".weight", ".bias"))]:
        raise InputError(f"PEFT has no place for {some(odd)}\nMerge it with --merge_lora instead.")
    has_biases = any(key.rpartition(".")[0] not in saved for key in trained)
    config = _scaling(adapter) | {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "use_rslora": lora.is_rslora(adapter.config),
        "target_modules": _targets(modules, model),
        "modules_to_save": saved or None,
        "bias": "all" if has_biases else "none",
        "fan_in_fan_out": any(spelling.is_turned(key) is False for key in adapter.updates),
        "inference_mode": True,
    }
    return _holding(make_adapter(model, config), adapter)


def from_peft(
    model: Model, adapter: LoraDelta, family: Family | None, are_equal: AreEqual, notes: Notes
) -> Model:
    family, spec = _translatable(family)
    spelling = Spelling(
        family, False, adapter.spelling.heads, is_tied=is_tied_by_config(model.config, family)
    )
    if odd := [
        k for k, update in adapter.updates.items() if update.is_of_table or k == spelling.head
    ]:
        raise InputError(
            f"Paddle's libraries put no LoRA on {some(odd)}\nMerge it with --merge_lora instead."
        )
    if spelling.is_tied:
        adapter = _fit_to_tied_model(adapter, are_equal)
    wanted = _choose_fused_layers(model.config or {}, family, spec)
    adapter = _respelled(adapter, spelling, wanted, are_equal, notes)
    modules = [spelling.module(key) for key in adapter.updates]
    config = _scaling(adapter) | {
        "rslora": lora.is_rslora(adapter.config),
        "target_modules": [f"(.*\\.)?{re.escape(name)}" for name in _targets(modules, model)],
        "trainable_modules": [re.escape(spelling.own(key)) for key in adapter.trained] or None,
        "dtype": next(iter(adapter.updates.values())).a.dtype,
    }
    return _holding(make_adapter(model, config), adapter)


def _choose_fused_layers(config: Config, family: Family, spec: HuggingFace) -> set[str]:
    """Returns the sublayers that the base has fused. A LoRA for any others would be ignored."""
    fused_names = set(family.fusable if spec.fuse_on_import else family.build.fused)
    # Only transformers' config leaves the choice to the import. Paddle's flags are off by default.
    is_paddles_config = has_paddles_model_type(config, family) or any(
        library.config_mark in config for library in libraries().values()
    )
    for name, rule in family.fusable.items():
        if rule.config_flag and config.get(rule.config_flag):
            fused_names.add(name)
        elif rule.config_flag and (is_paddles_config or rule.config_flag in config):
            fused_names.discard(name)
    return fused_names


def has_paddles_model_type(config: Config, family: Family) -> bool:
    """Returns whether the config spells its sizes as Paddle does, where transformers differs."""
    _, spec = _translatable(family)
    model_type = config.get("model_type")
    has_other_keys = any(key.theirs for key in spec.config)
    return (
        has_other_keys and model_type != spec.model_type and model_type in family.file.model_types
    )


def _fit_to_tied_model(adapter: LoraDelta, are_equal: AreEqual) -> LoraDelta:
    """Paddle's model has one tensor for the table and the output layer, where PEFT trains two."""
    if lora.keeps_tie(adapter.config):
        adapter = adapter.share_tied_tensor()
    table = adapter.trained.get(adapter.spelling.table or "")
    head = adapter.trained.get(adapter.spelling.head)
    if table is None and head is None:
        return adapter
    if table and head and are_equal([table, head.transpose()]):
        return adapter
    raise InputError(
        "the adapter gives the word table and the output layer different values, but the config "
        "makes them one tensor\nMerge it with --merge_lora instead, or convert both the base and "
        "the adapter with a --config whose tie_word_embeddings is false."
    )


def _translatable(family: Family | None) -> tuple[Family, HuggingFace]:
    if family is None or family.file.huggingface is None:
        raise InputError(UNTRANSLATABLE)
    return family, family.file.huggingface


def _respelled(
    adapter: LoraDelta,
    spelling: Spelling,
    wanted: Collection[str],
    are_equal: AreEqual,
    notes: Notes,
) -> LoraDelta:
    """With the wanted sublayers fused and the others apart, and with one rank for all."""

    def stays(key: str) -> bool:
        return patterns.is_among(wanted, key) and spelling.fusion(key) == adapter.spelling.fusion(
            key
        )

    old_rank = max(update.rank for update in adapter.updates.values())
    adapter = adapter.taken_apart(stays)
    updates, trained = dict(adapter.updates), dict(adapter.trained)
    if len({update.scale for update in updates.values()}) > 1:
        raise InputError(
            "the adapter's layers differ in their scale, and the target has one for all\n"
            "Merge it with --merge_lora instead."
        )
    for key, fusion in _fusions(adapter, spelling, wanted).items():
        if not updates.keys().isdisjoint(fusion.parts):
            parts = [updates.pop(part, None) for part in fusion.parts]
            updates[key] = _fused(key, parts, fusion, spelling, are_equal)
        if held := [trained.pop(part) for part in fusion.parts if part in trained]:
            if len(held) < len(fusion.parts):
                raise InputError(f"the adapter has trained only a part of {key}")
            trained[key] = fused.fuse(held, fusion.order, spelling.heads, key)
    rank = max(update.rank for update in updates.values())
    if rank > old_rank:
        notes.add_notice(
            f"the rank grows from {old_rank} to {rank}, since a fused layer holds the adapters of "
            "all its parts. The model computes the same."
        )
    updates = {
        key: update._replace(a=update.a.resize(-1, rank), b=update.b.resize(-2, rank))
        for key, update in updates.items()
    }
    return dataclasses.replace(adapter, updates=updates, trained=trained, spelling=spelling)


def _fusions(adapter: LoraDelta, spelling: Spelling, wanted: Collection[str]) -> dict[str, Fusion]:
    family, wholes = spelling.family, set()
    for key in adapter.keys:
        found = family.plain.match(key) if family else None
        if family and not (found and found.rule.never_fused):
            names = (name for name in wanted if name in family.fusable)
            pairs = [(part, name) for name in names for part in family.fusable[name].parts]
            wholes |= {patterns.renamed(key, pairs)} - {key}
    return {key: fusion for key in sorted(wholes) if (fusion := spelling.fusion(key))}


def _fused(
    key: str, parts: list[Update | None], fusion: Fusion, spelling: Spelling, are_equal: AreEqual
) -> Update:
    """Parts with different A each keep their own rows of B. One without an adapter gets zeros."""
    given = [part for part in parts if part]
    is_shared = are_equal([part.a for part in given])
    a = given[0].a if is_shared else concatenate([part.a for part in given], 1)
    starts = iter([0] * len(given) if is_shared else accumulate((p.rank for p in given), initial=0))
    widths = fused.widths_of(fusion.order, spelling.heads, key)
    known, dtype = parts.index(given[0]), given[0].b.dtype

    def padded(part: Update | None, width: int) -> Tensor:
        if part is None:
            return Tensor(dtype, (a.shape[1], given[0].b.shape[1] * width // widths[known]))
        return assemble(dtype, (a.shape[1], part.b.shape[1]), [((next(starts), 0), part.b)])

    b = fused.fuse(list(map(padded, parts, widths)), fusion.order, spelling.heads, key)
    return Update(a, b, given[0].scale)


def _scaling(adapter: LoraDelta) -> Config:
    update = next(iter(adapter.updates.values()))
    alpha = float(f"{update.scale * lora.divisor(update.rank, adapter.config):.14g}")
    kept = {key: adapter.config[key] for key in _KEPT if key in adapter.config}
    return kept | {"r": update.rank, "lora_alpha": int(alpha) if alpha.is_integer() else alpha}


def _targets(modules: list[str], model: Model) -> list[str]:
    """Short names where they mean just these modules. PEFT finds experts by no others."""
    counts = Counter(module.rpartition(".")[2] for module in modules)
    config = model.config or {}
    is_in_every_block = set(counts.values()) == {whole_number(config, "num_hidden_layers")}
    has_experts = any(patterns.expert_of(f"{module}.") for module in modules)
    is_short = has_experts or (is_in_every_block and "vision_config" not in config)
    return sorted(counts) if is_short else sorted(modules, key=patterns.natural)


def _holding(model: Model, adapter: LoraDelta) -> Model:
    spelling, tensors = adapter.spelling, dict[str, Tensor]()
    for key, update in adapter.updates.items():
        if len(update.a.shape) != 2:
            raise InputError(
                f"{key} stacks its experts' adapters\nMerge it with --merge_lora instead."
            )
        module = spelling.module(key)
        tensors |= {f"{module}.lora_A": update.a, f"{module}.lora_B": update.b}
    for key, tensor in adapter.trained.items():
        is_turned = len(tensor.shape) == 2 and spelling.is_turned(key)
        tensors[spelling.own(key)] = tensor.transpose() if is_turned else tensor
    parameters = tuple(Parameter(key, "", {WEIGHT: (tensor,)}) for key, tensor in tensors.items())
    return replace(
        model,
        layers=(Layer(0, 0, parameters),),
        has_pipeline_keys=False,
        has_key_order=False,
        optimizer=None,
        lone_scheduler=None,
    )
