"""split: adapt to the serving layout, under the flags of the model's own script."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from math import lcm

from ..errors import Problems, divisors, reading
from ..families.serving import SIZE_NAMES
from ..formats.yaml_file import read_yaml
from ..layouts.huggingface import HuggingFaceLayout
from ..layouts.serving import ServingLayout
from ..option_types import MOST_DEGREE, MOST_RANKS
from ..paths import AnyPath, expanded
from .adapt import run_adapt
from .listener import Listener
from .options import AdaptOptions, RunOptions, SplitOptions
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
    with reading():
        sizes = _sizes(options)
    world = options.world_size or lcm(*sizes.values())
    serving = ServingLayout(sizes, world, _own_ranks(options, sizes, world), options.dtype)
    names = [
        *(field.name for field in dataclasses.fields(RunOptions)),
        "family",
        "dtype",
        "cast_all",
    ]
    shared = {name: getattr(options, name) for name in names}
    as_adapt = AdaptOptions(options.model_path, options.output_path, **shared)
    return run_adapt(as_adapt, listener, source_layout=HuggingFaceLayout(), target_layout=serving)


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
            problems.add(
                f"--world_size {world} is no multiple of {name}_tp_size={size}\n"
                f"Choose a multiple of {lcm(*sizes.values())}."
            )
    if world % options.node_num:
        problems.add(
            f"--node_num {options.node_num} does not divide --world_size {world}\n"
            f"Choose --node_num {divisors(world)}."
        )
    if options.node_rank >= options.node_num:
        problems.add(
            f"--node_rank is {options.node_rank}, but must be below --node_num {options.node_num}"
        )
    problems.raise_any()
    run = world // options.node_num
    return range(options.node_rank * run, (options.node_rank + 1) * run)
