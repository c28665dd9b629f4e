"""What a model's config says."""

from __future__ import annotations

from typing import Any

from ..errors import InputError
from ..model.model import Heads

Config = dict[str, Any]
TEXT = "text_config"
TIE = "tie_word_embeddings"
_PARTS = (TEXT, "vision_config")
_DTYPE_KEYS = ("dtype", "torch_dtype")


def of_the_text(config: Config) -> Config:
    """A model that sees images too may nest the settings of its language model."""
    return config | nested if isinstance(nested := config.get(TEXT), dict) else config


def with_setting(config: Config, key: str, value: Any) -> Config:
    """Sets one of the language model's values, wherever the config has it."""
    nested = config.get(TEXT)
    if not isinstance(nested, dict):
        return config | {key: value}
    return config | {TEXT: nested | {key: value}} | ({key: value} if key in config else {})


def tie_setting(config: Config) -> bool | None:
    """Returns whether the output layer is the word table, or None if the config is silent."""
    setting = config.get(TIE, of_the_text(config).get(TIE))
    return None if setting is None else bool(setting)


def whole_number(config: Config, key: str) -> int | None:
    value = of_the_text(config).get(key)
    if value is not None and (not str(value).isdecimal() or not 0 < int(value) < 1 << 40):
        raise InputError(f"the config's {key} is {value!r}: expected a whole number from 1 up")
    return None if value is None else int(value)


def dtype_of(config: Config) -> str | None:
    dtype = config.get("dtype") or config.get("torch_dtype")
    return dtype if isinstance(dtype, str) else None


def with_dtype(config: Config, dtype: str) -> Config:
    """Sets the type under each key that names one, in the nested configs too."""
    changed = dict(config)
    for key, value in config.items():
        if key in _DTYPE_KEYS:
            changed[key] = dtype
        elif key in _PARTS and isinstance(value, dict) and dtype_of(value):
            changed[key] = with_dtype(value, dtype)
    return changed


def has_both_dtype_keys(config: Config) -> bool:
    """FastDeploy refuses a config that spells its type in both ways."""
    parts = [config, *(config[key] for key in _PARTS if isinstance(config.get(key), dict))]
    return all(any(key in part for part in parts) for key in _DTYPE_KEYS)


def with_torch_dtype_alone(config: Config) -> Config:
    """Every transformers reads this spelling, and FastDeploy knows PyTorch's form by it."""
    changed: Config = {}
    for key, value in config.items():
        if key in _DTYPE_KEYS:
            changed["torch_dtype"] = dtype_of(config)
        elif key in _PARTS and isinstance(value, dict):
            changed[key] = with_torch_dtype_alone(value)
        else:
            changed[key] = value
    return changed


def heads_of(config: Config, told_query: int | None, told_kv: int | None) -> Heads | None:
    query = _count(config, "num_attention_heads", told_query, "--num_heads")
    kv = _count(config, "num_key_value_heads", told_kv, "--num_kv_heads")
    if kv and not query:
        raise InputError("--num_kv_heads needs --num_heads")
    if query and kv and query % kv:
        raise InputError(f"{kv} key and value heads do not divide {query} attention heads")
    return Heads(query, kv or query) if query else None


def _count(config: Config, key: str, told: int | None, flag: str) -> int | None:
    found = whole_number(config, key)
    if told and found and told != found:
        raise InputError(f"{flag} is {told}, but the config says {found}")
    return found or told
