"""Translates config.json. Values are always spelled out, as the libraries' defaults differ.

This only respells it. library_settings.py deals with keys that the libraries read differently.
"""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

from ..conventions import patterns, rope
from ..conventions.config import TEXT, Config, dtype_of, of_the_text, whole_number, with_setting
from ..errors import InputError
from ..families import entries
from ..families.catalog import USUAL_TRAINER, libraries
from ..families.family import Family
from ..families.schema import ConfigKey, HuggingFace, Library
from ..families.splits import Splits
from ..model.model import Model
from .vocabulary import vocabulary_size

CONFIG = "config.json"
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
_COMMON = (
    "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads "
    "num_key_value_heads head_dim initializer_range bos_token_id eos_token_id pad_token_id"
)


_ABOUT_THE_FILES = ("*_version", "_name_or_path", "auto_map", "quantization_config")


def _keys(spec: HuggingFace) -> list[ConfigKey]:
    own = {key.key for key in spec.config}
    return [*(ConfigKey(key) for key in _COMMON.split() if key not in own), *spec.config]


def _first_given(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)


def _from_tensors(key: ConfigKey, model: Model, family: Family) -> int | None:
    if key.blocks_with:
        return len(entries.block_numbers(model, family, key.blocks_with))
    for full_key, parameter in model.parameters() if key.width_of or key.rows_of else ():
        if patterns.find(key.width_of or key.rows_of, full_key) and len(parameter.shape) == 2:
            return parameter.shape[1 if key.width_of else 0]
    return None


def settings_of(library: Library, config: Config) -> Config:
    """Those that say how this library runs a model, and not what the model computes."""
    return {key: value for key, value in config.items() if _is_among(library.own_settings, key)}


def _is_among(globs: Iterable[str], key: str) -> bool:
    return any(fnmatchcase(key, glob) for glob in globs)


def _fixed(family: Family, spec: HuggingFace) -> Config:
    return spec.their_fixed | family.build.computes_with


def exported(model: Model, family: Family, spec: HuggingFace) -> Config:
    given = model.config or {}
    ours = _computable(rope.flat(given, spec.rope_by_layer), spec)
    for key, size in _sizes(model, family, spec).items():
        ours = with_setting(ours, key, size)
    theirs = _listed(ours, model, family, spec) | {"tie_word_embeddings": model.has_tied_head}
    for key, fixed in _fixed(family, spec).items():
        theirs[key] = ours.get(key, fixed)
    theirs |= dict.fromkeys(("dtype", "torch_dtype"), _commonest_dtype(model))
    theirs |= {key: value for key, value in _kept(ours, spec).items() if key not in theirs}
    if rope.NESTED in given and not spec.rope_by_layer:
        theirs[rope.NESTED] = rope.nested(theirs)
    return with_setting(theirs, "tie_word_embeddings", model.has_tied_head) | {
        "tie_word_embeddings": model.has_tied_head
    }


def _listed(ours: Config, model: Model, family: Family, spec: HuggingFace) -> Config:
    """The values whose keys or defaults differ between the libraries."""
    theirs: Config = {"architectures": [spec.architecture], "model_type": spec.model_type}
    for listed in _keys(spec):
        shown, usual = _from_tensors(listed, model, family), family.build.defaults.get(listed.key)
        value = _first_given(shown, ours.get(listed.key), usual, listed.default)
        if value is not None and theirs.setdefault(listed.theirs or listed.key, value) != value:
            raise InputError(f"{CONFIG}: transformers needs {listed.key} to equal {listed.theirs}")
    _refuse_odd_numbers(theirs)
    return theirs


def _kept(ours: Config, spec: HuggingFace) -> Config:
    """Every value that there is no reason to change. A config may have served several libraries."""
    left_out = [
        *(glob for library in libraries().values() for glob in library.own_settings),
        *(glob for glob in _ABOUT_THE_FILES if glob != "auto_map" or not spec.remote_code),
        *(key.key for key in spec.config if key.theirs),
        *spec.our_fixed,
    ]
    return {
        key: _kept(value, spec) if key.endswith("_config") and isinstance(value, dict) else value
        for key, value in ours.items()
        if not _is_among(left_out, key)
    }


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
    numbers = entries.block_numbers(model, family)
    extra = sum(_from_tensors(key, model, family) or 0 for key in spec.config if key.blocks_with)
    layers = len(numbers) - extra
    # transformers only warns of layers that it drops, or fills with random weights.
    if (told := whole_number(model.config or {}, "num_hidden_layers")) not in (None, layers):
        raise InputError(f"{CONFIG}: num_hidden_layers is {told}, but the source holds {layers}")
    if missing := set(range(len(numbers))) - numbers:
        raise InputError(
            f"the model has no layer {min(missing)}, but has later ones\n"
            "If a rule drops it, add rules that rename the later layers."
        )
    if model.heads is None:
        raise InputError(f"{CONFIG}: it has no num_attention_heads\nPass --num_heads.")
    sizes = {"num_hidden_layers": layers, "num_attention_heads": model.heads.query}
    if any(rule.heads == "kv" for rule in family.file.tensors):
        sizes["num_key_value_heads"] = model.heads.kv
    if size := vocabulary_size(model, family):
        sizes |= {"vocab_size": size, "hidden_size": Splits(model, family).hidden_size or 0}
    return sizes


def _commonest_dtype(model: Model) -> str:
    sizes: Counter[str] = Counter()
    for _, parameter in model.parameters():
        sizes[parameter.main_tensor.dtype] += parameter.main_tensor.size
    return sizes.most_common(1)[0][0]


def imported(theirs: Config, family: Family, spec: HuggingFace) -> Config:
    theirs = rope.flat(theirs, spec.rope_by_layer)
    if family.build.flat_config:
        theirs = {key: value for key, value in of_the_text(theirs).items() if key != TEXT}
    _refuse_odd_numbers(
        {name: theirs.get(name) for name in (k.theirs or k.key for k in _keys(spec))}
    )
    renamed = {key.theirs for key in spec.config} - {key.key for key in spec.config}
    left_out = {
        *renamed,
        "torch_dtype",
        "transformers_version",
        *["auto_map"] * (not spec.remote_code),
    }
    ours = {key: value for key, value in theirs.items() if key not in left_out}
    for listed in reversed(spec.config):
        given = theirs.get(listed.theirs or listed.key)
        if (value := _first_given(given, listed.their_default, listed.default)) is not None:
            ours[listed.key] = value
    if tied := family.file.tied:  # Paddle's libraries tie unless they are told not to.
        usual = of_the_text(theirs).get("tie_word_embeddings", tied.by_default)
        ours.setdefault("tie_word_embeddings", usual)
    ours |= _scaling_as_built(ours, family)
    if dtype := dtype_of(theirs):
        ours["dtype"] = dtype
    model_type = next(iter(family.file.model_types), spec.model_type)
    return ours | {"model_type": model_type, "architectures": [family.file.architecture]}


def _scaling_as_built(config: Config, family: Family) -> Config:
    """Returns the keys that spell the rope scaling as the family's library reads it."""
    scaling = config.get("rope_scaling")
    if not isinstance(scaling, dict):
        return {}
    build = family.build
    kind = rope.kind_of(scaling)
    spelled: Config = {}
    if kind == "linear" and family.library is libraries()[USUAL_TRAINER]:
        spelled = {"rope_scaling_type": "linear", "rope_scaling_factor": scaling.get("factor")}
    if build.rope_kind_key and kind in build.rope_scalings:
        spelled["rope_scaling"] = scaling | {build.rope_kind_key: kind}
    if build.scaling_key == rope.NESTED and kind != "default":
        spelled[rope.NESTED] = rope.nested(config)
    return spelled


def completed(model: Model, family: Family, spec: HuggingFace) -> Config:
    """The config with the sizes that only the tensors show."""
    shown = {key.key: _from_tensors(key, model, family) for key in spec.config}
    return (model.config or {}) | {key: size for key, size in shown.items() if size is not None}
