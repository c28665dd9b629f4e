"""Passes the splits that were found by running a job's model from one conversion to the next.

A *split* says how tensor parallelism divides one tensor. The target's manifest lists them by key,
so that neither `verify` nor a later conversion needs the model or a family file.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from ..errors import InputError
from ..formats.manifest import MANIFEST
from ..model.model import Model, Parameter
from ..model.splitting import KeyedSplit, TensorSplit


def list_keyed_splits(model: Model) -> list[KeyedSplit]:
    keys_by_split: dict[TensorSplit, list[str]] = defaultdict(list)
    for key, parameter in model.parameters():
        if parameter.split:
            keys_by_split[parameter.split].append(key)
    return [KeyedSplit(split, list(dict.fromkeys(keys))) for split, keys in keys_by_split.items()]


def restore_splits(model: Model, keyed_splits: Sequence[KeyedSplit]) -> Model:
    """Gives the parameters their recorded splits.

    If the user has named a family, splits that were not proved are ignored in favour of its rules.
    """
    split_by_key = {}
    for record in keyed_splits:
        split = record.split
        if split.is_proved:
            # A proved split has a `reason` only if the run at the other degree found another split.
            split = replace(split, basis="assumed" if split.reason else "recorded")
        if record.split.is_proved or not model.family.is_given:
            split_by_key.update(dict.fromkeys(record.keys, split))
    if not split_by_key:
        return model

    def restore_split(key: str, parameter: Parameter) -> Parameter:
        split = split_by_key.get(key)
        if split is None:
            return parameter
        for axis in (split.axis, split.vocabulary_axis):
            if axis is not None and axis >= len(parameter.shape):
                raise InputError(
                    f"{MANIFEST}: it splits {key} on axis {axis}, but that is "
                    f"{parameter.main_tensor}"
                )
        return replace(parameter, split=split)

    return model.map_parameters(restore_split)
