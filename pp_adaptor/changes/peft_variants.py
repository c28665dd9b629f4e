"""Collects the tensors that PEFT's variants of LoRA save beside the factors A and B.

A DoRA has a *magnitude* for each adapted weight, and `trainable_token_indices` trains single *token
rows* of a table. Only a merge can use either, so they go by the keys of the base model.
"""

from __future__ import annotations

from ..conventions import peft_keys
from ..conventions.config import Config
from ..errors import InputError, list_some
from ..families.base_keys import BaseKeys
from ..families.spelling import Spelling
from ..model.dtypes import FLOATS
from ..model.tensor import Tensor
from .adapters import TokenRows, Update

_USE_ITS_CONFIG = "Use the adapter_config.json that was saved with it."


class VariantTensors:
    """This collects one adapter's magnitudes and token rows, and checks them against its config."""

    def __init__(self, config: Config, spelling: Spelling, base: BaseKeys) -> None:
        self._config = config
        self._spelling = spelling
        self._base = base
        self._magnitudes: dict[str, Tensor] = {}
        self._token_rows: dict[str, TokenRows] = {}

    def find_base_key(self, key: str) -> str:
        """Returns the base's key for one of the adapter's, which may be inside a wrapper."""
        plain_key = self._spelling.make_plain_key(peft_keys.unwrap_key(key))
        return self._base.find_key(plain_key)

    def take_tensor(self, key: str, tensor: Tensor) -> bool:
        """Keeps the tensor if it is a variant's, and returns whether it is."""
        if weight_key := peft_keys.parse_magnitude_key(key):
            self._magnitudes[self.find_base_key(weight_key)] = tensor
            return True
        if table_key := peft_keys.parse_token_rows_key(key):
            indices = peft_keys.read_token_indices(self._config, table_key)
            self._token_rows[self.find_base_key(table_key)] = TokenRows(indices, tensor)
            return True
        return False

    def attach_magnitudes(self, updates: dict[str, Update]) -> dict[str, Update]:
        """Gives each update of a DoRA its magnitude, and refuses a missing or a spare one."""
        dora_keys = updates.keys() if self._config.get("use_dora") else set()
        if odd_keys := sorted(dora_keys ^ self._magnitudes.keys()):
            raise InputError(
                f"the adapter's use_dora and its lora_magnitude_vector disagree on "
                f"{list_some(odd_keys)}\n{_USE_ITS_CONFIG}"
            )
        updates = dict(updates)
        for key, magnitude in self._magnitudes.items():
            b = updates[key].b
            # B is [rank, outputs] here, and the magnitude has one value for each output.
            fits_outputs = len(b.shape) == 2 and magnitude.shape == (b.shape[-1],)
            if not fits_outputs or magnitude.dtype not in FLOATS:
                raise InputError(f"the magnitude of {key} is {magnitude}, but its lora_B is {b}")
            updates[key] = updates[key]._replace(magnitude=magnitude)
        return updates

    def require_token_rows(self) -> dict[str, TokenRows]:
        """Returns the token rows by table, and refuses an adapter that has lost them."""
        if self._config.get("trainable_token_indices") and not self._token_rows:
            raise InputError(
                "the adapter's config has trainable_token_indices, but it has no such rows\n"
                f"{_USE_ITS_CONFIG}"
            )
        return self._token_rows
