"""Translates config.json. Values are always spelled out, as the libraries' defaults differ."""

from __future__ import annotations

from collections import Counter
from typing import Any

from ...errors import InputError
from ...model.checkpoint import Checkpoint
from ...model.notes import Notes
from ...rules import patterns
from ...rules.family import Family
from ...rules.family_schema import ConfigKey, HuggingFace

_COMMON = (
    "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads "
    "num_key_value_heads head_dim initializer_range bos_token_id eos_token_id pad_token_id"
)


def _keys(spec: HuggingFace) -> list[ConfigKey]:
    own = {key.key for key in spec.config}
    return [*(ConfigKey(key) for key in _COMMON.split() if key not in own), *spec.config]


def _first_given(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)


def _from_tensors(key: ConfigKey, checkpoint: Checkpoint) -> int | None:
    for full_key, parameter in checkpoint.parameters() if key.width_of or key.rows_of else ():
        if patterns.find(key.width_of or key.rows_of, full_key) and len(parameter.shape) == 2:
            return parameter.shape[1 if key.width_of else 0]
    return None


def exported(
    checkpoint: Checkpoint, family: Family, spec: HuggingFace, notes: Notes
) -> dict[str, Any]:
    ours = dict(checkpoint.config or {})
    for key, fixed in spec.our_fixed.items():
        if ours.get(key, fixed) != fixed:
            raise InputError(f"config.json: transformers cannot compute {key}={ours[key]}")
    if scaling := ours.get("rope_scaling_type"):
        if scaling != "linear":
            raise InputError(f"config.json: transformers has no rope scaling like {scaling}")
        ours["rope_scaling"] = {"rope_type": "linear", "factor": ours.get("rope_scaling_factor")}
    ours.setdefault("num_hidden_layers", len(checkpoint.blocks))
    if heads := checkpoint.heads:
        ours["num_attention_heads"] = heads.query
        ours |= {"num_key_value_heads": heads.kv} if not spec.fused else {}
    for key, parameter in checkpoint.parameters():
        if (
            (found := family.match(key))
            and found.rule.split == "vocab"
            and len(parameter.shape) == 2
        ):
            ours["vocab_size"], ours["hidden_size"] = parameter.shape
    theirs: dict[str, Any] = {"architectures": [spec.architecture], "model_type": spec.model_type}
    for listed in _keys(spec):
        value = _first_given(
            _from_tensors(listed, checkpoint), ours.get(listed.key), listed.default
        )
        if value is not None and theirs.setdefault(listed.theirs or listed.key, value) != value:
            raise InputError(
                f"config.json: transformers needs {listed.key} to equal {listed.theirs}"
            )
    theirs["tie_word_embeddings"] = checkpoint.tied_head
    for key, fixed in spec.their_fixed.items():
        # PaddleNLP computes with the fixed value, whatever its config says.
        theirs[key] = fixed if "paddlenlp_version" in ours else ours.get(key, fixed)
        if ours.get(key) and ours[key] != theirs[key]:
            notes.notice(f"PaddleNLP ignores {key}={ours[key]}, so the target's config has {fixed}")
    sizes: Counter[str] = Counter()
    for _, parameter in checkpoint.parameters():
        sizes[parameter.first.dtype] += parameter.first.size
    return theirs | dict.fromkeys(("dtype", "torch_dtype"), sizes.most_common(1)[0][0])


def imported(
    theirs: dict[str, Any], family: Family, spec: HuggingFace, notes: Notes
) -> dict[str, Any]:
    theirs = dict(theirs)
    if isinstance(rope := theirs.pop("rope_parameters", None), dict):
        scaling = {key: value for key, value in rope.items() if key != "rope_theta"}
        theirs["rope_theta"] = rope.get("rope_theta", theirs.get("rope_theta"))
        theirs["rope_scaling"] = (
            None if scaling.get("rope_type", "default") == "default" else scaling
        )
    renamed = {key.theirs for key in spec.config} - {key.key for key in spec.config}
    left_out = {*renamed, "torch_dtype", "transformers_version", "auto_map"}
    ours = {key: value for key, value in theirs.items() if key not in left_out}
    for listed in reversed(spec.config):
        value = _first_given(
            theirs.get(listed.theirs or listed.key), listed.their_default, listed.default
        )
        ours |= {} if value is None else {listed.key: value}
    for key, fixed in spec.their_fixed.items():
        if theirs.get(key, fixed) != fixed:
            notes.notice(
                f"config.json has {key}={theirs[key]}, but PaddleNLP computes with {fixed}"
            )
    scaling = theirs.get("rope_scaling") or {}
    if isinstance(scaling, dict) and scaling.get("rope_type", scaling.get("type")) == "linear":
        ours |= {"rope_scaling_type": "linear", "rope_scaling_factor": scaling.get("factor")}
    if dtype := theirs.get("dtype") or theirs.get("torch_dtype"):
        ours["dtype"] = dtype
    model_type = next(iter(family.file.model_types), spec.model_type)
    return ours | {"model_type": model_type, "architectures": [family.file.architecture]}


def completed(checkpoint: Checkpoint, spec: HuggingFace) -> dict[str, Any]:
    """The config with the sizes that only the tensors show."""
    sizes = {key.key: size for key in spec.config if (size := _from_tensors(key, checkpoint))}
    return (checkpoint.config or {}) | sizes
