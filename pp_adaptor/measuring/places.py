"""Says where a tensor is: in which layer and of which kind, and in which rank's file."""

from __future__ import annotations

import re
from pathlib import PurePath
from typing import NamedTuple

from ..conventions.patterns import mask_numbers
from ..layouts.fleet.folders import RANK_FOLDER
from ..layouts.trainer.file_names import parse_file_names
from ..model.job import Job
from ..model.model import Model

_FLEX_DATA_FILE = re.compile(r"(\d+)_\d+\.distcp", re.ASCII)


class Place(NamedTuple):
    """A place is where a parameter is in the model."""

    layer: int | None
    """This is the number of its transformer layer, if it is in one."""
    kind: str
    """The kind is its key within the layer, such as `mlp.experts.*.up_proj`, or else its key."""

    @property
    def layer_name(self) -> str:
        """In a table by layer, a parameter outside the layers has a row of its own."""
        if self.layer is None:
            return self.kind
        return str(self.layer)


def find_places(model: Model, job: Job) -> dict[str, Place]:
    """Returns the place of each of the model's keys."""
    number_by_index = {index: number for number, index in enumerate(job.pipeline.blocks.value)}
    places = {}
    known_places: dict[Place, Place] = {}  # Thousands of experts share a place, to save memory.
    for layer in model.layers:
        number = number_by_index.get(layer.index)
        for parameter in layer.parameters:
            key = layer.prefix + parameter.key
            kind = key
            if number is not None:
                kind = mask_numbers(parameter.key)
            place = Place(number, kind.removesuffix(".weight"))
            places[key] = known_places.setdefault(place, place)
    return places


def describe_rank(path: str) -> str | None:
    """Returns the rank that has saved a file, such as "tp=1 pp=0", if its path shows that."""
    file = PurePath(path)
    if match := RANK_FOLDER.fullmatch(file.parent.name):
        mp, sharding, pp = map(int, match.groups())
        return f"mp={mp} sharding={sharding} pp={pp}"
    if match := _FLEX_DATA_FILE.fullmatch(file.name):
        return str(int(match[1]))
    for name in parse_file_names([file.name]):
        return " ".join(f"{axis}={rank}" for axis, rank in name.ranks.items()) or None
    return None
