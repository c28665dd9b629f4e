"""Translates config.json. Values are always spelled out, as the libraries' defaults differ."""

from __future__ import annotations

import math
import re
from collections import Counter
from typing import Any

from ..conventions import patterns
from ..conventions.config import Config, whole_number
from ..conventions.keys import NUMBERED, block_stem
from ..errors import InputError
from ..families.family import Family
from ..families.schema import ConfigKey, HuggingFace
from ..model.model import Model
from ..model.notes import Notes

CONFIG = "config.json"
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
_COMMON = (
    "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads "
    "num_key_value_heads head_dim initializer_range bos_token_id eos_token_id pad_token_id"
)


def _keys(spec: HuggingFace) -> list[ConfigKey]:
    own = {key.key for key in spec.config}
    return [*(ConfigKey(key) for key in _COMMON.split() if key not in own), *spec.config]


def _first_given(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)


def _from_tensors(key: ConfigKey, model: Model) -> int | None:
    for full_key, parameter in model.parameters() if key.width_of or key.rows_of else ():
        if patterns.find(key.width_of or key.rows_of, full_key) and len(parameter.shape) == 2:
            return parameter.shape[1 if key.width_of else 0]
    return None


def exported(model: Model, family: Family, spec: HuggingFace, notes: Notes) -> Config:
    ours = _computable(_with_plain_rope(model.config or {}), spec) | _sizes(model, family, spec)
    theirs: Config = {"architectures": [spec.architecture], "model_type": spec.model_type}
    for listed in _keys(spec):
        shown = _from_tensors(listed, model)
        value = _first_given(shown, ours.get(listed.key), listed.default)
        if value is not None and theirs.setdefault(listed.theirs or listed.key, value) != value:
            raise InputError(f"{CONFIG}: transformers needs {listed.key} to equal {listed.theirs}")
    _refuse_odd_numbers(theirs)
    theirs["tie_word_embeddings"] = model.tied_head
    for key, fixed in spec.their_fixed.items():
        # PaddleNLP computes with the fixed value, whatever its config says.
        theirs[key] = fixed if "paddlenlp_version" in ours else ours.get(key, fixed)
        if ours.get(key) and ours[key] != theirs[key]:
            notes.notice(f"PaddleNLP ignores {key}={ours[key]}, so the target's config has {fixed}")
    return theirs | dict.fromkeys(("dtype", "torch_dtype"), _commonest_dtype(model))


def _refuse_odd_numbers(config: Config) -> None:
    """A library would load these, and then fail or compute something else."""
    for key, value in config.items():
        if isinstance(value, str) and _NUMBER.fullmatch(value.strip()):
            raise InputError(f"{CONFIG}: {key} is the text {value!r}\nRemove the quotes.")
        if isinstance(value, float) and not math.isfinite(value):
            raise InputError(f"{CONFIG}: {key} is {value}: expected a finite number")


def _computable(ours: Config, spec: HuggingFace) -> Config:
    """Refuses what transformers cannot compute, and spells rope scaling as it does."""
    for key, fixed in spec.our_fixed.items():
        if ours.get(key, fixed) != fixed:
            raise InputError(f"{CONFIG}: transformers cannot compute {key}={ours[key]}")
    scaling, factor = ours.get("rope_scaling_type"), ours.get("rope_scaling_factor")
    if scaling and scaling != "linear":
        raise InputError(f"{CONFIG}: transformers has no rope scaling like {scaling}")
    return ours | ({"rope_scaling": {"rope_type": "linear", "factor": factor}} if scaling else {})


def _sizes(model: Model, family: Family, spec: HuggingFace) -> Config:
    stem = block_stem(model.full_keys())
    numbers = (int(m[2]) for m in map(NUMBERED.fullmatch, model.full_keys()) if m and m[1] == stem)
    layers = max(numbers, default=-1) + 1
    # transformers only warns of layers that it drops, or fills with random weights.
    if (told := whole_number(model.config or {}, "num_hidden_layers")) not in (None, layers):
        raise InputError(f"{CONFIG}: num_hidden_layers is {told}, but the source holds {layers}")
    if model.heads is None:
        raise InputError(f"{CONFIG}: it has no num_attention_heads\nPass --num_heads.")
    sizes = {"num_hidden_layers": layers, "num_attention_heads": model.heads.query}
    if not spec.fused:
        sizes["num_key_value_heads"] = model.heads.kv
    for key, parameter in model.parameters():
        found = family.match(key)
        if found and found.rule.split == "vocab" and len(parameter.shape) == 2:
            sizes["vocab_size"], sizes["hidden_size"] = parameter.shape
    return sizes


def _commonest_dtype(model: Model) -> str:
    sizes: Counter[str] = Counter()
    for _, parameter in model.parameters():
        sizes[parameter.first.dtype] += parameter.first.size
    return sizes.most_common(1)[0][0]


def imported(theirs: Config, family: Family, spec: HuggingFace, notes: Notes) -> Config:
    theirs = _with_plain_rope(theirs)
    _refuse_odd_numbers(
        {name: theirs.get(name) for name in (k.theirs or k.key for k in _keys(spec))}
    )
    renamed = {key.theirs for key in spec.config} - {key.key for key in spec.config}
    left_out = {*renamed, "torch_dtype", "transformers_version", "auto_map"}
    ours = {key: value for key, value in theirs.items() if key not in left_out}
    for listed in reversed(spec.config):
        given = theirs.get(listed.theirs or listed.key)
        if (value := _first_given(given, listed.their_default, listed.default)) is not None:
            ours[listed.key] = value
    for key, fixed in spec.their_fixed.items():
        if theirs.get(key, fixed) != fixed:
            notes.notice(
                f"warning: {CONFIG} has {key}={theirs[key]}, but PaddleNLP computes with {fixed}"
            )
    ours |= _our_rope_scaling(theirs.get("rope_scaling"), notes)
    if dtype := theirs.get("dtype") or theirs.get("torch_dtype"):
        ours["dtype"] = dtype
    model_type = next(iter(family.file.model_types), spec.model_type)
    return ours | {"model_type": model_type, "architectures": [family.file.architecture]}


def _our_rope_scaling(scaling: object, notes: Notes) -> Config:
    if not isinstance(scaling, dict):
        return {}
    kind = scaling.get("rope_type", scaling.get("type"))
    if kind == "linear":
        return {"rope_scaling_type": "linear", "rope_scaling_factor": scaling.get("factor")}
    if kind not in ("default", "llama3"):
        notes.notice(f"warning: {CONFIG} has {kind} rope scaling, which PaddleNLP does not read")
    return {}


def _with_plain_rope(theirs: Config) -> Config:
    """transformers 5 writes rope_parameters, which PaddleNLP silently ignores."""
    plain = dict(theirs)
    if isinstance(rope := plain.pop("rope_parameters", None), dict):
        scaling = {key: value for key, value in rope.items() if key != "rope_theta"}
        is_scaled = scaling.get("rope_type", "default") != "default"
        plain["rope_theta"] = rope.get("rope_theta", plain.get("rope_theta"))
        plain["rope_scaling"] = scaling if is_scaled else None
    return plain


def completed(model: Model, spec: HuggingFace) -> Config:
    """The config with the sizes that only the tensors show."""
    sizes = {key.key: size for key in spec.config if (size := _from_tensors(key, model))}
    return (model.config or {}) | sizes
