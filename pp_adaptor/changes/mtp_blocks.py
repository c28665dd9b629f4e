"""Renumbers the blocks for multi-token prediction (MTP), where transformers lists them separately.

Paddle's libraries number MTP blocks after the ordinary blocks, as in
`model.layers.61.enorm.weight`. Some models are published with a separate list of MTP blocks, as in
`mtp.layers.0.enorm.weight`. A *stem* is the part of a key before the block's number. Apart from the
MTP blocks, the models here have the family's plain keys, which are the same for every library.
"""

from __future__ import annotations

from ..conventions import patterns
from ..conventions.config import read_whole_number
from ..errors import InputError
from ..families import entries
from ..families.family import MTP_ONLY_SUBLAYERS, Family
from ..model.model import Model
from .editing import rename_keys


def number_mtp_blocks_on(model: Model, family: Family, mtp_stem: str) -> Model:
    """Moves the MTP blocks after the ordinary ones."""
    stem = _get_block_stem(family)
    first_number = _count_ordinary_blocks(model)
    model = _move_blocks(model, f"{mtp_stem}.", stem, first=0, shift=first_number)

    all_numbers = entries.find_block_numbers(model, family)
    # Each block after the ordinary ones must contain a sublayer that only MTP blocks have.
    unmarked_numbers = {number for number in all_numbers if number >= first_number}
    for sublayer in MTP_ONLY_SUBLAYERS:
        unmarked_numbers -= entries.find_block_numbers(model, family, sublayer)
    if unmarked_numbers:
        raise InputError(
            f"the config has {first_number} layers, and block {min(unmarked_numbers)} is no whole "
            "layer for multi-token prediction either\n"
            "Pass --config with the config.json of this very model, or remove that block."
        )
    return model


def number_mtp_blocks_apart(model: Model, family: Family, mtp_stem: str) -> Model:
    """Moves the MTP blocks into their own list under `mtp_stem`, numbered from 0."""
    first_number = _count_ordinary_blocks(model)
    stem = _get_block_stem(family)
    return _move_blocks(model, stem, f"{mtp_stem}.", first=first_number, shift=-first_number)


def _get_block_stem(family: Family) -> str:
    for entry in family.file.pipeline:
        if entry.blocks:
            return f"{entry.model}."
    raise InputError(f"the family {family.name} has mtp_blocks, and so needs a pipeline section")


def _count_ordinary_blocks(model: Model) -> int:
    count = read_whole_number(model.config or {}, "num_hidden_layers")
    if count is None:
        raise InputError("config.json: it has no num_hidden_layers\nPass a --config that has.")
    return count


def _move_blocks(model: Model, old_stem: str, new_stem: str, first: int, shift: int) -> Model:
    """Gives the blocks from number `first` on another stem, and adds `shift` to their numbers."""

    def move_key(key: str) -> str:
        number, _, rest = key.removeprefix(old_stem).partition(".")
        if key.startswith(old_stem) and patterns.is_number(number) and int(number) >= first:
            return f"{new_stem}{int(number) + shift}.{rest}"
        return key

    return rename_keys(model, move_key)
