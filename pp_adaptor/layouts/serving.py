"""Per-rank inference weights: a Hugging Face folder rank_<r> for each rank.

They are cut from a Hugging Face folder as it stands, and are no source of a conversion.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..families.catalog import load_family, recognise
from ..families.family import Family
from ..families.serving import ServingPlan, Sizes
from ..formats.json_file import json_file, read_json
from ..formats.manifest import MANIFEST, Manifest, read_manifest
from ..formats.output import OutputFile
from ..model.dtypes import FLOATS
from ..model.notes import Notes
from ..model.tensor import Tensor
from ..options import AnyPath, Hints
from .shards import has_shards, read_shards, shard_files
from .side_files import CONFIG
from .source import Source

NAME, STEM = "serving", "model"
MOST_FILE_BYTES = 5 * 10**9
_RANK = re.compile(r"rank_(0|[1-9]\d{0,5})")
_COPIED = re.compile(r"(tokenizer|tokenization|special_tokens_map|generation_config)[^/]*")


@dataclass(frozen=True)
class Model:
    """A whole model, to be cut."""

    tensors: dict[str, Tensor]
    config: dict[str, Any]
    family: Family
    side_files: dict[str, Tensor]

    def plan(self, sizes: Sizes) -> ServingPlan:
        if self.family.file.serving is None:
            raise InputError(f"the family {self.family.name} has no serving rules\nPass --family.")
        return ServingPlan(self.tensors, self.config, self.family.file.serving, sizes)


def read_model(source: Source, family_name: AnyPath | None) -> Model:
    if not has_shards(source, STEM):
        raise InputError(f"{source}: expected {STEM}.safetensors, or an index of such files")
    config = source.look(CONFIG, read_json)
    tensors = read_shards(source, STEM)
    source.problems.raise_any()
    if config is None:
        raise InputError(f"{source.where(CONFIG)}: the file is missing")
    family = load_family(family_name) if family_name else recognise([], config)
    if family is None:
        raise InputError(f"no family has the model type {config.get('model_type')}\nPass --family.")
    return Model(tensors, config, family, source.side_files())


def folder_name(rank: int) -> str:
    return f"rank_{rank}"


def cast(tensors: Mapping[str, Tensor], dtype: str | None) -> dict[str, Tensor]:
    return {k: t.cast(dtype) if dtype and t.dtype in FLOATS else t for k, t in tensors.items()}


def is_copied(name: str) -> bool:
    return name == CONFIG or bool(_COPIED.fullmatch(name))


def rank_files(
    model: Model, tensors: Mapping[str, Tensor], dtype: str | None
) -> Iterator[OutputFile]:
    yield from shard_files(STEM, cast(tensors, dtype), MOST_FILE_BYTES, "pt")
    for name, data in model.side_files.items():
        if name == CONFIG and dtype:
            keys = [key for key in ("dtype", "torch_dtype") if key in model.config]
            yield json_file(CONFIG, model.config | dict.fromkeys(keys or ["torch_dtype"], dtype))
        elif is_copied(name):
            yield OutputFile(name, [data])


class Ranks(dict[int, Source]):
    """The folders of the ranks that are at hand."""

    are_picked = False
    """Whether the user named the folders themselves, so that others may well be absent."""


def rank_number(name: str) -> int | None:
    found = _RANK.fullmatch(name)
    return int(found[1]) if found else None


def rank_sources(source: Source) -> Ranks:
    """The rank folders that a path holds, or is."""
    if source.lone_file:
        return Ranks()
    inside = _ranks_among(root / name for root in source.roots for name in source.names)
    ranks = inside or _ranks_among(source.roots)
    ranks.are_picked = not inside
    return ranks if any(has_shards(rank, STEM) for rank in ranks.values()) else Ranks()


def _ranks_among(paths: Iterable[Path]) -> Ranks:
    folders = {n: path for path in paths if (n := rank_number(path.name)) is not None}
    return Ranks(
        (rank, Source(folder, Hints(), Notes()))
        for rank, folder in sorted(folders.items())
        if folder.is_dir()
    )


def read_rank(source: Source) -> dict[str, Tensor]:
    tensors = read_shards(source, STEM)
    source.problems.raise_any()
    return tensors


def recorded_sizes(source: Source) -> dict[str, int]:
    manifest = manifest_of(source)
    return manifest.degrees if manifest else {}


def manifest_of(source: Source) -> Manifest | None:
    return source.look(MANIFEST, read_manifest)
