"""Pads or trims the vocabulary."""

from __future__ import annotations

from msgspec.structs import replace

from ..conventions.config import with_setting
from ..errors import NAME_THE_FAMILY, InputError
from ..families.family import Family
from ..families.splits import Splits
from ..model.model import Model, Parameter
from ..model.notes import Notes


def _axes(model: Model, family: Family | None) -> dict[str, tuple[int, int]]:
    """For each tensor over the vocabulary: that axis, and its length on one rank."""
    splits = Splits(model, family)
    found = ((key, p, splits.vocabulary_axis(key, p)) for key, p in model.parameters())
    return {key: (axis, p.shape[axis]) for key, p, axis in found if axis is not None}


def vocabulary_size(model: Model, family: Family | None) -> int | None:
    """`model` has whole tensors."""
    lengths = {length: key for key, (_, length) in _axes(model, family).items()}
    if len(lengths) > 1:
        found = " and ".join(f"{length} in {key}" for length, key in lengths.items())
        raise InputError(
            f"the vocabulary has two sizes: {found}\nThe family may not be the model's."
        )
    return next(iter(lengths), None)


def whole_size(model: Model, family: Family | None) -> int | None:
    """As vocabulary_size, for a model whose tensors may be in parts."""
    parameters = dict(model.parameters())
    for key, (_, length) in _axes(model, family).items():
        parts = parameters[key].part_count
        was_left_whole = length % parts and length == (model.config or {}).get("vocab_size")
        return length if was_left_whole else length * parts
    return None


def resized(model: Model, family: Family | None, size: int, notes: Notes) -> Model:
    old, axes = vocabulary_size(model, family), _axes(model, family)
    if old is None:
        raise InputError(
            f"no rule of the family marks a tensor as the vocabulary's\n{NAME_THE_FAMILY}"
        )
    if size < old:
        notes.add_loss(
            f"the vocabulary is trimmed from {old} to {size}: rows {size} to {old - 1} are dropped"
        )
    elif size > old:
        notes.add_notice(
            f"the vocabulary is padded from {old} to {size}: rows {old} to {size - 1} are zero"
        )

    def changed(key: str, parameter: Parameter) -> Parameter:
        return (
            parameter.map_tensors(lambda t: t.resize(axes[key][0], size))
            if key in axes
            else parameter
        )

    config = model.config and with_setting(model.config, "vocab_size", size)
    return replace(model.map_parameters(changed), config=config)


def advise_padding(model: Model, family: Family | None, old_mp: int, mp: int, notes: Notes) -> None:
    size, unit = vocabulary_size(model, family), family.file.vocab_multiple if family else 0
    if not size or not unit or size % (unit * old_mp):
        return
    step = unit * mp
    fewest = size - unit * old_mp + 1
    sizes = range(-(-fewest // step) * step, size + step, step)
    if list(sizes) != [size]:
        flags = " or ".join(f"--dst_vocab_size {n}" for n in sizes if n != size)
        notes.add_notice(
            f"the vocabulary stays at {size}. If the job pads it to a multiple of {unit} × mp, "
            f"check its size at mp={mp} and pass {flags}"
        )
