"""How the Trainer names a rank's files."""

import re
from collections.abc import Collection
from typing import NamedTuple

MODEL_META = "model_meta.json"
WEIGHTS, LORA_WEIGHTS, OPTIMIZER = "model_state", "lora_model_state", "optimizer"

SAFE_WEIGHTS = "model"
"""PaddleFormers saves these as safetensors, though it resumes only from pdparams."""
_FILE = re.compile(
    r"(?P<stem>(?:lora_)?model_state(?=.*params$)|optimizer(?=.*opt$)|model(?=.*tensors$))"
    r"(?:\.(?P<suffix>(?:(?:tp|pp|shard|moe|moe_sharding)\d{2,4}_?)+))?\.(?:pdparams|pdopt|safetensors)",
    re.ASCII,
)


class Place(NamedTuple):
    tp: int = 0
    pp: int = 0
    shard: int = 0
    moe: int = 0
    moe_sharding: int = 0
    """The expert rank, where the experts are dealt over the tp and sharding ranks themselves."""


def parse(name: str) -> tuple[str, dict[str, int]] | None:
    """A file's stem, and its rank on each axis that its name has."""
    if found := _FILE.fullmatch(name):
        axes = re.findall(r"([a-z][a-z_]*)(\d+)", found["suffix"] or "")
        return found["stem"], {axis: int(rank) for axis, rank in axes}
    return None


def spell(stem: str, place: Place, axes: Collection[str]) -> str:
    suffix = "_".join(f"{axis}{rank:02d}" for axis, rank in place._asdict().items() if axis in axes)
    ending = {OPTIMIZER: "pdopt", SAFE_WEIGHTS: "safetensors"}.get(stem, "pdparams")
    return ".".join(filter(None, (stem, suffix, ending)))


def meta_key(place: Place, has_groups: bool = False) -> str:
    return f"tp{place.tp:02d}_pp{place.pp:02d}" + f"_ep{place.moe_sharding:02d}" * has_groups
