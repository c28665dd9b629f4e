"""How the libraries spell a LoRA's tensors and its config.

In a Model, `lora_A` is [in, rank] and `lora_B` is [rank, out], as Paddle's libraries have them.
"""

from __future__ import annotations

import math
import re
from typing import NamedTuple

from ..errors import InputError
from .config import Config

LAYOUTS_WITH_ADAPTER_FILES = ("trainer", "unified")
"""In these a Trainer saves only what a LoRA job trains, in files that are named for a LoRA."""
_FACTOR = re.compile(r"(.+)([._])lora_(embedding_)?([AB])")
# These change how an adapter is trained or run, and not what it adds to a weight.
_HARMLESS = (
    *("use_rslora", "use_quick_lora", "use_intermediate_api"),
    *("eva_config", "runtime_config", "megatron_config"),
)
_VARIANTS = (
    *("pissa", "loraga", "nola", "lora_use_mixer", "do_qat", "enable_lora_list", "lora_bias"),
    *("layer_replication", "target_parameters", "trainable_token_indices"),
    "alora_invocation_tokens",
)
_INITS_THAT_KEEP_THE_BASE = (None, True, False, "gaussian", "eva", "orthogonal")


class Factor(NamedTuple):
    weight: str
    """The key of the weight that the product is added to."""
    letter: str
    is_of_table: bool


def factor_of(key: str) -> Factor | None:
    found = _FACTOR.fullmatch(key) if "lora_" in key else None
    if found is None:
        return None
    return Factor(found[1] + ".weight" * (found[2] == "."), found[4], bool(found[3]))


def variant_of(config: Config) -> str:
    """The setting by which an adapter is more than scale × A @ B, if it has one."""
    if (kind := config.get("peft_type", "LORA")) != "LORA":
        return f"peft_type {kind}"
    if (init := config.get("init_lora_weights")) not in _INITS_THAT_KEEP_THE_BASE:
        return f"init_lora_weights {init}"
    switched_on = (key for key, value in config.items() if value and key not in _HARMLESS)
    odd = (
        k for k in switched_on if k in _VARIANTS or k.startswith("use_") or k.endswith("_config")
    )
    return next(odd, "")


def is_rslora(config: Config) -> bool:
    told = [config.get(key) for key in ("rslora", "use_rslora")]
    if any(isinstance(value, str) for value in told):
        raise InputError("the adapter's config has rslora as text\nRemove the quotes.")
    return any(told)


def keeps_tie(config: Config) -> bool:
    """Returns whether PEFT trained a tied pair as one tensor. It usually trains a copy of each."""
    return config.get("ensure_weight_tying") is True


def divisor(rank: int, config: Config) -> float:
    """What `lora_alpha` is divided by, to give the scale."""
    return math.sqrt(rank) if is_rslora(config) else rank
