"""Per-rank inference weights: a Hugging Face folder rank_<r> for each rank."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ..errors import NAME_THE_FAMILY, InputError
from ..families.catalog import TRANSFORMERS
from ..formats.json_file import json_file, read_json
from ..formats.manifest import MANIFEST, Manifest, read_manifest
from ..formats.output import OutputFile
from ..hints import Hints
from ..model.facts import Doubt, recorded
from ..model.files import ServingFiles
from ..model.job import Job, Parallelism
from ..model.model import WEIGHT, Layer, Model, Parameter, ServingRanks
from ..model.notes import Notes
from ..model.request import Request
from ..model.tensor import Tensor
from .common.advice import Advice
from .common.capacity import Capacity
from .common.layout import Layout, Listed, WriteContext
from .common.shards import has_shards, read_shards, shard_files
from .common.side_files import CONFIG
from .common.source import Source

STEM = "model"
MOST_FILE_BYTES = 5 * 10**9
_RANK = re.compile(r"rank_(0|[1-9]\d{0,5})")
_COPIED = re.compile(r"(tokenizer|tokenization|special_tokens_map|generation_config)[^/]*")


@dataclass
class ServingLayout(Layout):
    """One node's share of the ranks. A layout that only reads needs none of these fields."""

    name = "serving"
    capacity = Capacity(ServingFiles)
    sizes: Mapping[str, int] = field(default_factory=dict)
    """Into how many parts each of attn, moe and embed is cut."""
    world_size: int = 0
    ranks: range = range(0)
    dtype: str | None = None

    def recognises_source(self, source: Source) -> bool:
        return bool(rank_sources(source))

    def read_checkpoint(self, source: Source) -> tuple[Model, Job]:
        ranks = rank_sources(source)
        layers = (
            Layer(
                rank, 0, tuple(Parameter(k, "", {WEIGHT: (t,)}) for k, t in read_rank(own).items())
            )
            for rank, own in ranks.items()
        )
        text = "per-rank inference weights cannot be put together again"
        caveat = Doubt(text, "Pass the model that they were cut from.", is_contradicted=True)
        sizes = recorded_sizes(next(iter(ranks.values())))
        job = self._job(sizes, ranks=len(ranks))
        return ServingRanks(layers=tuple(layers), caveat=caveat), job

    def _job(self, sizes: Mapping[str, int], ranks: int = 0) -> Job:
        return Job(
            files=ServingFiles(sizes=dict(sizes)),
            library=recorded(TRANSFORMERS),
            parallelism=Parallelism(rank_count=recorded(ranks) if ranks else None),
        )

    def plan_target_job(self, model: Model, pattern: Job, request: Request, notes: Notes) -> Job:
        notes.assume(model.caveat)
        if model.config is None:
            raise InputError(f"the source's {CONFIG} is missing")
        if not model.family.value:
            raise InputError(
                f"no family has the model type {model.config.get('model_type')}\n{NAME_THE_FAMILY}"
            )
        return self._job(self._cut | {"ranks_per_node": len(self.ranks)})

    @property
    def _cut(self) -> dict[str, int]:
        return {f"{name}_tp_size": n for name, n in self.sizes.items()} | {
            "world_size": self.world_size
        }

    def list_target_folders(self) -> list[str]:
        return list(map(folder_name, self.ranks))

    def lay_out_files(self, context: WriteContext) -> Iterator[OutputFile]:
        if context.serving_plan is None:
            raise InputError("only split writes the serving layout")
        tensors = context.serving_plan.on_rank(rank_number(context.folder) or 0)
        yield from shard_files(STEM, tensors, MOST_FILE_BYTES, "pt")
        is_unchanged = context.model.config == read_json(context.source.files[CONFIG])
        yield (
            context.copy_source_file(CONFIG, CONFIG)
            if is_unchanged
            else json_file(CONFIG, context.model.config)
        )

    def compose_advice(self, context: WriteContext) -> Advice:
        return Advice.from_steps(
            [f"This node has rank_{self.ranks[0]} to rank_{self.ranks[-1]}, of {self.world_size}."]
        )

    def takes_side_file(self, name: str, context: WriteContext) -> bool:
        return is_copied(name)

    def find_surplus_folders(
        self, path: Path, context: WriteContext, overwrite: bool
    ) -> list[Path]:
        """Ranks that were cut in different ways can load together, and compute nonsense."""
        there = rank_sources(Source(path, Hints(), Notes())) if path.is_dir() else {}
        others = {
            n: own for n, own in there.items() if n not in self.ranks and has_shards(own, STEM)
        }
        past_the_end = [rank for rank in others if rank >= self.world_size and overwrite]
        for rank in sorted(others.keys() - past_the_end):
            if text := self._other_split(others[rank]):
                if not overwrite:
                    raise InputError(f"{text}\nChoose another --output_path, or pass --overwrite.")
                context.notes.add_notice(
                    f"warning: {text}. Have its node replace it, or delete it."
                )
        return [path / folder_name(rank) for rank in past_the_end]

    def _other_split(self, rank: Source) -> str:
        theirs = manifest_of(rank)
        cut = {name: theirs.degrees.get(name) for name in self._cut} if theirs else {}
        if theirs is None or (cut, theirs.changes.dtype) == (self._cut, self.dtype):
            return ""
        sizes = " ".join(f"{name}={size}" for name, size in cut.items())
        return f"{rank} is of another split: {sizes} dtype={theirs.changes.dtype}"

    def get_degrees(self, job: Job) -> Mapping[str, int]:
        return job.get_layout_files(ServingFiles).sizes

    def list_stored_tensors(self, source: Source) -> Iterator[Listed]:
        for rank, own in rank_sources(source).items():
            yield from ((folder_name(rank), key, "", t) for key, t in read_rank(own).items())


def folder_name(rank: int) -> str:
    return f"rank_{rank}"


def is_copied(name: str) -> bool:
    return bool(_COPIED.fullmatch(name))


class RankFolders(dict[int, Source]):
    """The folders of the ranks that are at hand."""

    are_picked = False
    """Whether the user named the folders themselves, so that others may well be absent."""


def rank_number(name: str) -> int | None:
    found = _RANK.fullmatch(name)
    return int(found[1]) if found else None


def rank_sources(source: Source) -> RankFolders:
    """The rank folders that a path holds, or is."""
    if source.lone_file:
        return RankFolders()
    inside = _ranks_among(root / name for root in source.roots for name in source.top_names)
    ranks = inside or _ranks_among(source.roots)
    ranks.are_picked = not inside
    return ranks if any(has_shards(rank, STEM) for rank in ranks.values()) else RankFolders()


def _ranks_among(paths: Iterable[Path]) -> RankFolders:
    folders = {n: path for path in paths if (n := rank_number(path.name)) is not None}
    return RankFolders(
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
    return source.read_if_present(MANIFEST, read_manifest)
