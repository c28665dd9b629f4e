"""split: per-rank weights for serving."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from math import lcm
from pathlib import Path

from ..conventions.patterns import generalised, natural
from ..errors import InputError, Problems, reading, some
from ..families.serving import SIZE_NAMES
from ..formats.manifest import Changes, Manifest
from ..formats.yaml_file import read_yaml
from ..layouts import serving
from ..layouts.shards import has_shards
from ..layouts.source import Source
from ..merge import merge, workers_for
from ..merge.delivery import Delivery, Origin
from ..merge.failures import explaining_failures
from ..merge.handover import Handover
from ..merge.overlap import refuse_overlap
from ..merge.workers import Workers
from ..merge.workspace import Workspace, check_place, free_bytes
from ..model.fingerprints import take_fingerprints
from ..model.notes import Notes
from ..options import MOST_DEGREE, MOST_RANKS, AnyPath, Hints, SplitOptions
from ..paths import absolute, expanded
from .listener import Listener
from .old_target import why_kept
from .reports import AdaptReport


@dataclass(frozen=True)
class _ParallelConfig:
    attn_tp_size: int | None = None
    moe_tp_size: int | None = None
    embed_tp_size: int | None = None


@dataclass(frozen=True)
class _Runner:
    parallel_config: _ParallelConfig = field(default_factory=_ParallelConfig)


def run_split(options: SplitOptions, listener: Listener) -> AdaptReport:
    started = time.monotonic()
    with workers_for(options) as workers:
        with reading():
            node = _Node(options)
        report = node.rehearse() if workers is None else node.perform(workers, listener)
    return dataclasses.replace(report, seconds=round(time.monotonic() - started, 3))


class _Node:
    """One node's share of the ranks."""

    def __init__(self, options: SplitOptions) -> None:
        self.options, self.notes = options, Notes()
        sizes = _sizes(options)
        self.world = options.world_size or lcm(*sizes.values())
        self.degrees = {f"{name}_tp_size": size for name, size in sizes.items()}
        self.degrees["world_size"] = self.world
        self.ranks = _own_ranks(options, sizes, self.world)
        self.output = absolute(options.output_path)
        self.source = Source(options.model_path, Hints(), self.notes)
        refuse_overlap(self.output, self.source.roots)
        self.model = serving.read_model(self.source, options.family)
        used = [*self.source.taken, *filter(serving.is_copied, self.model.side_files)]
        self.origin = Origin(
            self.source.roots, take_fingerprints(self.source.files[name] for name in used)
        )
        first, last = map(serving.folder_name, (self.ranks[0], self.ranks[-1]))
        # Each node locks only its own ranks, so nodes can share one output folder.
        self.locked = self.output / f"{first}-{last}"
        check_place(self.locked, [*self.source.roots, *options.other_inputs()])
        self.surplus: list[Path] = []
        self.plan = self.model.plan(sizes)
        self._note_losses()
        self._check_other_ranks()

    def rehearse(self) -> AdaptReport:
        with reading():
            self._handover([rank for rank in self.ranks if self._folder(rank).exists()])
        return self._report()

    def perform(self, workers: Workers, listener: Listener) -> AdaptReport:
        workspace = Workspace(self.locked, [[serving.folder_name(rank)] for rank in self.ranks])
        with explaining_failures(self.output), workspace:
            handover, report = self._handover(self.ranks), self._report()
            if handover.due:
                listener.planned(report)
            written = merge(workspace, handover, workers, listener)
        for notice in workspace.notices:
            listener.noted(notice)
        return dataclasses.replace(
            report, status="written" if handover.due else "unchanged", bytes_written=written
        )

    def _handover(self, ranks: Iterable[int]) -> Handover:
        options, deliveries = self.options, [self._delivery(rank) for rank in ranks]
        handover = Handover(
            deliveries,
            self.surplus,
            partial(why_kept, options.other_inputs(), self.source.files),
            overwrite=options.overwrite,
            checksum=options.checksum,
        )
        self.notes.notices.extend(handover.notices)
        return handover

    def _note_losses(self) -> None:
        if left_out := self.plan.left_out:
            layers = dict.fromkeys(sorted(left_out.values(), key=natural))
            kinds = {generalised(key.removeprefix(f"{at}.")): None for key, at in left_out.items()}
            self.notes.loss(
                f"{len(left_out)} tensors past the last layer are left out, "
                f"in {some(layers, 16)}: {some(kinds, 64)}"
            )
        if others := [name for name in self.model.side_files if not serving.is_copied(name)]:
            self.notes.notice(f"not copied to the ranks: {some(others, 6)}")
        if self.options.dtype:
            self.notes.loss(f"weights are cast to {self.options.dtype}")

    def _check_other_ranks(self) -> None:
        """Ranks that were cut in different ways can load together, and compute nonsense."""
        if not self.output.is_dir():
            return
        for rank, folder in serving.rank_sources(Source(self.output, Hints(), Notes())).items():
            if rank >= self.world and self.options.overwrite and has_shards(folder, serving.STEM):
                self.surplus.append(self._folder(rank))
                continue
            theirs = None if rank in self.ranks else serving.manifest_of(folder)
            if theirs is None:
                continue
            cut = {name: theirs.degrees.get(name) for name in self.degrees}
            if (cut, theirs.changes.dtype) != (self.degrees, self.options.dtype):
                sizes = " ".join(f"{name}={size}" for name, size in cut.items())
                text = f"{folder} is of another split: {sizes} dtype={theirs.changes.dtype}"
                if not self.options.overwrite:
                    raise InputError(f"{text}\nChoose another --output_path, or pass --overwrite.")
                self.notes.notice(f"warning: {text}. Have its node replace it, or delete it.")

    def _folder(self, rank: int) -> Path:
        return self.output / serving.folder_name(rank)

    def _delivery(self, rank: int) -> Delivery:
        files = serving.rank_files(self.model, self.plan.on_rank(rank), self.options.dtype)
        manifest = Manifest(
            source={"paths": [str(self.source)], "layout": "huggingface"},
            layout=serving.NAME,
            degrees=self.degrees | {"ranks_per_node": len(self.ranks)},
            losses=self.notes.losses,
            changes=Changes(dtype=self.options.dtype),
        )
        return Delivery(self._folder(rank), list(files), manifest, self.origin)

    def _report(self) -> AdaptReport:
        """All ranks have the same shapes, so a dry run need lay out only one."""
        first, last = self.ranks[0], self.ranks[-1]
        delivery = self._delivery(first)
        return AdaptReport(
            status="planned",
            source=[str(self.source)],
            target=str(self.output),
            source_layout="huggingface",
            source_degrees={},
            layout=serving.NAME,
            degrees=self.degrees,
            family=self.model.family.name,
            notices=self.notes.notices,
            losses=self.notes.losses,
            advice=[f"This node has rank_{first} to rank_{last}, of {self.world}."],
            files=len(delivery.files) * len(self.ranks),
            bytes=delivery.size * len(self.ranks),
            bytes_free=free_bytes(self.output),
        )


def _read_runner(path: AnyPath | None) -> _ParallelConfig:
    if path is None:
        return _ParallelConfig()
    return read_yaml(expanded(path), _Runner, other_keys=True).parallel_config


def _sizes(options: SplitOptions) -> dict[str, int]:
    origin_path, path = options.origin_yaml_file_path, options.new_yaml_file_path
    origin, runner = _read_runner(origin_path), _read_runner(path)
    problems, sizes = Problems(), {}
    for name in SIZE_NAMES:
        key = f"{name}_tp_size"
        told, saved, before = (getattr(place, key) for place in (options, runner, origin))
        sizes[name] = told or saved
        if before not in (None, 1):
            problems.add(f"{origin_path}: {key} is {before}, but the source must be whole")
        if told and saved not in (None, told):
            problems.add(f"--{key} is {told}, but {path} says {saved}")
        elif sizes[name] is None:
            where = f"under parallel_config in {path or 'a --new_yaml_file_path'}"
            problems.add(f"{key} is not given\nPass --{key}, or put it {where}.")
        elif not 1 <= sizes[name] <= MOST_DEGREE:
            problems.add(f"{path}: {key} is {saved}, and must be 1 or more, up to {MOST_DEGREE:,}")
    problems.raise_any()
    return sizes


def _own_ranks(options: SplitOptions, sizes: dict[str, int], world: int) -> range:
    problems = Problems()
    if world > MOST_RANKS:
        problems.add(f"these sizes need {world:,} ranks, and at most {MOST_RANKS:,} are written")
    for name, size in sizes.items():
        if world % size:
            problems.add(f"--world_size {world} is no multiple of {name}_tp_size={size}")
    if world % options.node_num:
        problems.add(f"--node_num {options.node_num} does not divide --world_size {world}")
    if options.node_rank >= options.node_num:
        problems.add(
            f"--node_rank is {options.node_rank}, but must be below --node_num {options.node_num}"
        )
    problems.raise_any()
    run = world // options.node_num
    return range(options.node_rank * run, (options.node_rank + 1) * run)
