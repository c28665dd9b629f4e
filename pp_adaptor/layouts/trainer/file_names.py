"""This module knows how a library's Trainer names the files of each rank.

A name is a stem, a suffix and an extension, as in `optimizer.tp00_pp01_shard02.pdopt`. The suffix
gives the rank on each axis of parallelism, and leaves out the axes whose degree is 1. Only `moe`
may appear at degree 1.
"""

import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

MODEL_META = "model_meta.json"
"""In this file the Trainer describes the parameters of each rank."""

WEIGHTS_STEM = "model_state"
LORA_STEM = "lora_model_state"
OPTIMIZER_STEM = "optimizer"
SAFETENSORS_STEM = "model"
"""PaddleFormers saves weights as safetensors under this stem, but resumes only from pdparams."""

_EXTENSIONS = {
    WEIGHTS_STEM: "pdparams",
    LORA_STEM: "pdparams",
    OPTIMIZER_STEM: "pdopt",
    SAFETENSORS_STEM: "safetensors",
}
_FILE_NAME = re.compile(
    r"""
    (?P<stem> \w+ )
    (?: \. (?P<suffix> (?: (?:tp|pp|shard|moe|moe_sharding) \d{2,4} _? )+ ) )?
    \. (?P<extension> \w+ )
    """,
    re.ASCII | re.VERBOSE,
)
_AXIS_AND_RANK = re.compile(r"([a-z][a-z_]*)(\d+)")
"""This matches one item of a suffix, such as `pp01`."""


class RankPosition(NamedTuple):
    """A position is a process's rank on each axis. The fields are named as in the suffix."""

    tp: int = 0
    pp: int = 0
    shard: int = 0
    moe: int = 0
    """This is the expert rank, where the experts are divided among data-parallel ranks."""
    moe_sharding: int = 0
    """This is the expert rank, where the experts are divided among the tp and sharding ranks."""


class RankFileName(NamedTuple):
    """This is the parsed name of a rank's file."""

    name: str
    stem: str
    ranks: dict[str, int]
    """`ranks` has the rank on each axis that the suffix names."""


def parse_file_names(names: Iterable[str]) -> list[RankFileName]:
    """Parses the names of per-rank files, and skips all other names."""
    parsed_names = []
    for name in names:
        match = _FILE_NAME.fullmatch(name)
        if match is None or _EXTENSIONS.get(match["stem"]) != match["extension"]:
            continue
        suffix_items = _AXIS_AND_RANK.findall(match["suffix"] or "")
        ranks = {axis: int(rank) for axis, rank in suffix_items}
        parsed_names.append(RankFileName(name, match["stem"], ranks))
    return parsed_names


def make_file_name(stem: str, position: RankPosition, axes: Collection[str]) -> str:
    """Returns the name of a rank's file, whose suffix has only the given axes."""
    ranks = position._asdict()
    suffix = "_".join(f"{axis}{rank:02d}" for axis, rank in ranks.items() if axis in axes)
    if not suffix:
        return f"{stem}.{_EXTENSIONS[stem]}"
    return f"{stem}.{suffix}.{_EXTENSIONS[stem]}"


def make_meta_key(position: RankPosition, has_expert_groups: bool = False) -> str:
    """Returns the key under which model_meta.json describes the parameters of a rank."""
    key = f"tp{position.tp:02d}_pp{position.pp:02d}"
    if has_expert_groups:
        key += f"_ep{position.moe_sharding:02d}"
    return key
