"""split: per-rank weights for serving."""

from __future__ import annotations

import dataclasses
import time
from dataclasses import dataclass, field
from math import lcm
from pathlib import Path

from ..errors import Problems, reading, some
from ..formats.manifest import Changes, Manifest
from ..formats.yaml_file import read_yaml
from ..layouts import serving
from ..layouts.source import Source, absolute
from ..merge import explaining_failures, merge, workers_for
from ..merge.delivery import Delivery, refuse_overlap
from ..merge.workspace import Workspace, free_bytes
from ..model.fingerprints import take_fingerprints
from ..model.notes import Notes
from ..options import AnyPath, Hints, SplitOptions
from ..rules.patterns import generalised
from ..rules.serving import SIZE_NAMES
from .listener import Listener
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
            deliveries, report = _plan(options)
        due = [delivery for delivery in deliveries if not delivery.is_there(options.checksum)]
        for delivery in due if not options.overwrite else ():
            delivery.refuse_other()
        if workers:
            # Each node locks only its own ranks, so nodes can share one output folder.
            first, last = deliveries[0].path, deliveries[-1].path
            workspace = Workspace(
                first.with_name(f"{first.name}-{last.name}"), [d.names for d in deliveries]
            )
            with explaining_failures(first.parent), workspace:
                if due:
                    listener.planned(report)
                written = merge(workspace, deliveries, workers, options, listener)
            report = dataclasses.replace(
                report, status="written" if due else "unchanged", bytes_written=written
            )
    return dataclasses.replace(report, seconds=round(time.monotonic() - started, 3))


def _read_runner(path: AnyPath | None) -> _ParallelConfig:
    if path is None:
        return _ParallelConfig()
    return read_yaml(Path(path).expanduser(), _Runner, other_keys=True).parallel_config


def _sizes(options: SplitOptions) -> dict[str, int]:
    origin, new = map(_read_runner, (options.origin_yaml_file_path, options.new_yaml_file_path))
    problems, sizes = Problems(), {}
    for name in SIZE_NAMES:
        key = f"{name}_tp_size"
        told, saved = getattr(options, key), getattr(new, key)
        sizes[name] = told or saved
        if getattr(origin, key) not in (None, 1):
            problems.add(
                f"{options.origin_yaml_file_path}: {key} is {getattr(origin, key)}, but the source must be whole"
            )
        if told and saved is not None and told != saved:
            problems.add(f"--{key} is {told}, but {options.new_yaml_file_path} says {saved}")
        elif sizes[name] is None:
            where = options.new_yaml_file_path or "a --new_yaml_file_path"
            problems.add(
                f"{key} is not given\nPass --{key}, or put it under parallel_config in {where}."
            )
        elif sizes[name] < 1:
            problems.add(f"{options.new_yaml_file_path}: {key} is {saved}, and must be 1 or more")
    problems.raise_any()
    return sizes


def _own_ranks(options: SplitOptions, sizes: dict[str, int], world: int) -> range:
    problems = Problems()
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


def _plan(options: SplitOptions) -> tuple[list[Delivery], AdaptReport]:
    sizes, notes = _sizes(options), Notes()
    world = options.world_size or lcm(*sizes.values())
    ranks, output = _own_ranks(options, sizes, world), absolute(options.output_path)
    source = Source(options.model_path, Hints(), notes)
    refuse_overlap(output, source.roots)
    model = serving.read_model(source, options.family)
    used = [*source.taken, *filter(serving.is_copied, model.side_files)]
    fingerprints = take_fingerprints(source.files[name] for name in used)
    plan = model.plan(sizes)
    if plan.left_out:
        layers = dict.fromkeys(".".join(key.split(".")[:3]) for key in plan.left_out)
        kinds = dict.fromkeys(generalised(key.split(".", 3)[-1]) for key in plan.left_out)
        notes.loss(
            f"{len(plan.left_out)} tensors past the last layer are left out, in {some(layers)}: {some(kinds, 64)}"
        )
    if others := [name for name in model.side_files if not serving.is_copied(name)]:
        notes.notice(f"not copied to the ranks: {some(others, 6)}")
    if options.dtype:
        notes.loss(f"weights are cast to {options.dtype}")
    degrees = {f"{name}_tp_size": size for name, size in sizes.items()} | {"world_size": world}
    manifest = Manifest(
        source={"paths": [str(source)], "layout": "huggingface"},
        layout=serving.NAME,
        degrees=degrees | {"ranks_per_node": len(ranks)},
        losses=notes.losses,
        changes=Changes(dtype=options.dtype),
    )
    deliveries = [
        Delivery(
            output / serving.folder_name(rank),
            list(serving.rank_files(model, plan.on_rank(rank), options.dtype)),
            manifest,
            fingerprints,
        )
        for rank in ranks
    ]
    return deliveries, AdaptReport(
        status="planned",
        source=[str(source)],
        target=str(output),
        source_layout="huggingface",
        source_degrees={},
        layout=serving.NAME,
        degrees=degrees,
        family=model.family.name,
        notices=notes.notices,
        losses=notes.losses,
        advice=[f"This node has rank_{ranks[0]} to rank_{ranks[-1]}, of {world}."],
        files=sum(len(delivery.files) for delivery in deliveries),
        bytes=sum(delivery.size for delivery in deliveries),
        bytes_free=free_bytes(output),
    )
