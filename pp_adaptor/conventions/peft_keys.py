"""This module reads the keys and the settings that only PEFT's adapters have.

DoRA gives each adapted weight a *magnitude*: the length that each output's weights are scaled to.
`trainable_token_indices` trains single *token rows* of a table. `target_parameters` names tensors
that are no linear layer's weight, such as those that stack a layer's experts.
"""

from __future__ import annotations

import re
from collections.abc import Container

from ..errors import InputError
from .config import Config

MERGEABLE_VARIANTS = ("use_dora", "target_parameters", "trainable_token_indices")
"""An adapter with these settings can be merged, but Paddle's libraries cannot hold it."""
TOKEN_WRAPPER = ".token_adapter"

_MAGNITUDE_KEY = re.compile(r"(?P<module>.+)\.lora_magnitude_vector(\.weight)?")
_TOKEN_ROWS_ENDING = f"{TOKEN_WRAPPER}.trainable_tokens_delta"
_SPARE_WRAPPER = re.compile(r"\.(original_module|modules_to_save)\.")
_RELEASE = re.compile(r"(\d{1,4})\.(\d{1,4})")
_RELEASE_WITH_TRUE_INPUTS = (0, 22)


def parse_magnitude_key(key: str) -> str | None:
    """Returns the key of the weight that a magnitude belongs to, or None for any other key."""
    match = _MAGNITUDE_KEY.fullmatch(key)
    return f"{match['module']}.weight" if match else None


def parse_token_rows_key(key: str) -> str | None:
    """Returns the key of the table that token rows belong to, or None for any other key."""
    if not key.endswith(_TOKEN_ROWS_ENDING):
        return None
    return key.removesuffix(_TOKEN_ROWS_ENDING) + ".weight"


def unwrap_key(key: str) -> str:
    """Returns the model's own key for a whole tensor that PEFT has saved from inside a wrapper."""
    return key.replace(f"{TOKEN_WRAPPER}.", ".")


def is_spare_copy(key: str, saved_keys: Container[str]) -> bool:
    """Tells whether a key is a wrapper's extra copy of a tensor that is saved under its own key.

    PEFT saves such a copy of a resized table or output layer that is among the `modules_to_save`.
    """
    own_key = _SPARE_WRAPPER.sub(".", key)
    return own_key != key and own_key in saved_keys


def read_token_indices(config: Config, table_key: str) -> list[int]:
    """Returns the numbers of a table's trained rows, in the order in which they are saved."""
    indices = config.get("trainable_token_indices")
    if isinstance(indices, dict):
        module = table_key.removesuffix(".weight")
        # A tied output layer shares the table's trained rows, and has no entry of its own.
        is_tied_head = module.endswith("lm_head") and len(indices) == 1
        entries = (rows for name, rows in indices.items() if is_tied_head or module.endswith(name))
        indices = next(entries, None)
    is_list = isinstance(indices, list) and all(type(index) is int for index in indices)
    if not indices or not is_list or min(indices) < 0 or len(set(indices)) < len(indices):
        raise InputError(
            f"the adapter has trained rows of {table_key}, but trainable_token_indices does not "
            "list each of them once\nUse the adapter_config.json that was saved with it."
        )
    return list(indices)


def list_target_parameters(config: Config) -> list[str]:
    """Returns the endings of the names of the parameters that are adapted directly."""
    names = config.get("target_parameters") or []
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise InputError("the adapter's config has target_parameters that is no list of names")
    return names


def is_target_parameter(key: str, config: Config) -> bool:
    return any(f".{key}".endswith(f".{name}") for name in list_target_parameters(config))


def spell_pattern_key(key: str, config: Config) -> str:
    """Returns the key by which `ModuleSetting` finds the rank and the alpha of a weight.

    PEFT matches its patterns against a module's name, or against a target parameter's full name.
    `ModuleSetting` expects `<name>.weight`, so we append `.weight` to a target parameter's key.
    """
    return f"{key}.weight" if is_target_parameter(key, config) else key


def has_true_stack_inputs(config: Config) -> bool:
    """Tells whether the PEFT release that saved the adapter puts lora_A on a stack's input axis.

    Earlier releases treated the first axis of each expert's matrix as the inputs, even where it
    was the outputs. The result is False if the config names no release.
    """
    match = _RELEASE.match(str(config.get("peft_version")))
    return match is not None and (int(match[1]), int(match[2])) >= _RELEASE_WITH_TRUE_INPUTS
