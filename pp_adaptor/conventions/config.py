"""What a model's config says."""

from __future__ import annotations

from typing import Any

from ..errors import InputError
from ..model.model import Heads

Config = dict[str, Any]
TEXT = "text_config"


def of_the_text(config: Config) -> Config:
    """A model that sees images too may nest the settings of its language model."""
    return config | nested if isinstance(nested := config.get(TEXT), dict) else config


def with_setting(config: Config, key: str, value: Any) -> Config:
    """Sets one of the language model's values, wherever the config has it."""
    nested = config.get(TEXT)
    if not isinstance(nested, dict):
        return config | {key: value}
    return config | {TEXT: nested | {key: value}} | ({key: value} if key in config else {})


def whole_number(config: Config, key: str) -> int | None:
    value = of_the_text(config).get(key)
    if value is not None and (not str(value).isdecimal() or not 0 < int(value) < 1 << 40):
        raise InputError(f"the config's {key} is {value!r}: expected a whole number from 1 up")
    return None if value is None else int(value)


def dtype_of(config: Config) -> str | None:
    dtype = config.get("dtype") or config.get("torch_dtype")
    return dtype if isinstance(dtype, str) else None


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
