"""This module works out the sizes that a family file states in terms of a model's config.

A *formula* has whole numbers and settings, joined by `*`, `/` and `+`, as in
`2 * linear_num_key_heads * linear_key_head_dim`. A setting is read from the language model's
config, unless it starts with the key of a nested config, as in `vision_config.num_heads`.
"""

from __future__ import annotations

import re

from ..errors import InputError
from .config import Config, read_whole_number

_OPERAND = r"\s*(?:[1-9]\d{0,8}|[A-Za-z_]\w*(?:\.\w+)?)\s*"
_FORMULA = re.compile(rf"{_OPERAND}(?:[*/+]{_OPERAND})*", re.ASCII)
# This matches one factor of a product, with the sign before it. The first factor has no sign.
_FACTOR = re.compile(r"(?P<sign>[*/]?)\s*(?P<operand>[\w.]+)")


def check_formulas(formulas: list[str]) -> None:
    """Raises ValueError for a malformed formula, which makes the schema refuse the field."""
    for formula in formulas:
        if not _FORMULA.fullmatch(formula):
            raise ValueError(f"{formula!r} is not numbers and settings, joined by *, / and +")


def compute_size(formula: str, config: Config | None, key: str) -> int:
    """Returns the formula's value. `key` serves only to name the tensor in an error."""
    total = 0
    for term in formula.split("+"):
        product = 1
        for factor in _FACTOR.finditer(term):
            value = _read_operand(factor["operand"], config or {}, key)
            if factor["sign"] != "/":
                product *= value
            elif product % value == 0:
                product //= value
            else:
                raise InputError(f"{key}: the config's {formula} is no whole number")
        total += product
    return total


def _read_operand(operand: str, config: Config, key: str) -> int:
    if operand.isdigit():
        return int(operand)
    section, _, setting = operand.rpartition(".")
    settings = config.get(section) if section else config
    value = read_whole_number(settings, setting) if isinstance(settings, dict) else None
    if value is None:
        raise InputError(
            f"the order within {key} depends on the model's {operand}\n"
            "Pass --config with a config.json that states it."
        )
    return value
