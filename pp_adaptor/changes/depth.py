"""Updates the config after a user's rules file has dropped or renumbered blocks.

A block is one of the model's repeated transformer layers, which `num_hidden_layers` counts.
"""

from __future__ import annotations

from msgspec.structs import replace

from ..conventions.config import (
    Config,
    flatten_text_config,
    read_whole_number,
    replace_text_setting,
)
from ..conventions.keys import NUMBERED_KEY
from ..families.entries import find_block_stem
from ..families.family import Family
from ..model.job import Job
from ..model.model import Adapter, Model
from ..model.notes import Notes

_PER_BLOCK_SETTINGS = ("layer_types", "mlp_layer_types", "no_rope_layers")
"""Each of these settings is a list with one item for each block."""


def update_layer_count(model: Model, job: Job, family: Family | None, notes: Notes) -> Model:
    """Makes the config describe the blocks that the rules have left, in their new order.

    The model has its new keys, but each layer still has its old `index`, its position among all
    the layers. `job.pipeline.blocks.value` lists the blocks' old indexes: if it is (1, 2, 3), the
    layer with index 2 was block number 1.
    """
    config = model.config or {}
    old_count = read_whole_number(config, "num_hidden_layers")
    # A config that counts more blocks than the source had does not describe it, and is left alone.
    if old_count is None or old_count > len(job.pipeline.blocks.value):
        return model
    if isinstance(model, Adapter):  # A LoRA's config describes its base model, which is unchanged.
        return model
    # Blocks beyond the config's count are extra ones, such as those for multi-token prediction.
    old_numbers = [n for n in _list_old_block_numbers(model, job, family) if n < old_count]
    if not old_numbers or old_numbers == list(range(old_count)):
        return model

    config = _reorder_per_block_settings(config, old_count, old_numbers)
    new_count = len(old_numbers)
    if new_count != old_count:
        notes.add_notice(f"the config's num_hidden_layers becomes {new_count}")
    return replace(model, config=replace_text_setting(config, "num_hidden_layers", new_count))


def _list_old_block_numbers(model: Model, job: Job, family: Family | None) -> list[int]:
    """Returns the number that each block had before the rules, in the blocks' new order."""
    old_number_by_index = {index: number for number, index in enumerate(job.pipeline.blocks.value)}
    block_stem = find_block_stem(model.full_keys(), family)
    old_number_by_new = {}
    for layer in model.layers:
        match = NUMBERED_KEY.fullmatch(layer.prefix + layer.parameters[0].key)
        if match is None or layer.index not in old_number_by_index:
            continue
        # The key is split at its first number: `llama.layers.`, `2`, `mlp.up_proj.weight`.
        stem, new_number, _ = match.groups()
        if stem == block_stem:
            old_number_by_new[int(new_number)] = old_number_by_index[layer.index]
    return [old_number_by_new[number] for number in sorted(old_number_by_new)]


def _reorder_per_block_settings(config: Config, old_count: int, old_numbers: list[int]) -> Config:
    for key, value in flatten_text_config(config).items():
        if key in _PER_BLOCK_SETTINGS and isinstance(value, list) and len(value) == old_count:
            config = replace_text_setting(config, key, [value[number] for number in old_numbers])
    return config
